"""`flowtrain plot`, and a message's picture, with more stats than fit."""

import json
import re
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from flowtrain.callbacks import SendStat
from flowtrain.cli.main import main
from tests.helpers import hooks, trained

KINDS = ("grad_norm", "update_norm", "weight_norm")
LAYERS = [f"{kind}/block_{number}" for kind in KINDS for number in range(166)]


@pytest.fixture
def figures(monkeypatch):
    """The figures that would have been rendered."""
    found = []
    monkeypatch.setattr(Figure, "savefig", lambda self, file, **options: found.append(self))
    return found


def titles(figure):
    return [axes.get_title("left") for axes in figure.axes]


def write_run(names):
    Path("run").mkdir()
    rows = [
        {"global_step": step, "epoch_num": 1, **{name: i + step for i, name in enumerate(names)}}
        for step in (1, 2)
    ]
    Path("run/stats.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def test_of_500_stats_some_of_each_family_are_drawn_and_all_are_listed(figures, capsys):
    names = [*LAYERS, "loss", "fidelity", "<b>/1", "<b>/2"][::-1] + [f"<i>{i}" for i in range(9)]
    write_run(names)
    assert main(["plot", "run", "-o", "report.html"]) == 0
    (figure,) = figures
    drawn = titles(figure)
    assert len(drawn) == 18
    assert {"loss", "fidelity", *KINDS} <= {title.partition("/")[0] for title in drawn}
    for title, axes in zip(drawn, figure.axes, strict=True):
        assert list(axes.lines[0].get_ydata()) == [names.index(title) + step for step in (1, 2)]
    assert figure.get_supxlabel().startswith("Showing 18 of 511 stats.")
    assert figure.get_supxlabel() in capsys.readouterr().out
    page = Path("report.html").read_text()
    assert "493 more, not drawn" in page
    assert f"<th>{LAYERS[0]}</th><td>{names.index(LAYERS[0]) + 2}</td>" in page
    assert all(f"<th>{name}</th>" in page for name in LAYERS)
    assert not re.search("<[bi]>", page)


def test_the_loss_is_drawn_however_many_families_come_first(figures):
    write_run([*(letter * 2 for letter in "abcdefghijklmnopqrstuvwxyz"), "loss"])
    main(["plot", "run"])
    assert "loss" in titles(figures[0])


@pytest.mark.parametrize(
    ("stats", "expected", "note"),
    [
        (["a[0]", "*/block_7"], ["a[0]", *(f"{kind}/block_7" for kind in KINDS)], ""),
        (LAYERS[:20], LAYERS[:20], ""),
        (["grad_norm/*", "a0"], [*LAYERS[:17], "a0"], "Showing 18 of 167 stats"),
    ],
)
def test_stats_are_chosen_by_name_or_pattern(stats, expected, note, figures):
    write_run([*LAYERS, "a[0]", "a0"])
    main(["plot", "run", "--stats", *stats])
    assert titles(figures[0]) == expected
    assert figures[0].get_supxlabel().partition(".")[0] == note


@pytest.mark.parametrize("line", ["[]", '{"global_step": 3, "epoch_num": 1, "loss": null}'])
def test_a_damaged_line_is_named(line, capsys):
    write_run(["loss"])
    with open("run/stats.jsonl", "a") as file:
        print(line, file=file)
    assert main(["plot", "run"]) == 1
    assert "Line 3 of run/stats.jsonl is damaged" in capsys.readouterr().err


def test_a_messages_picture_has_a_few_panels_and_says_so(server, figures):
    names = [*LAYERS, "val-error"]

    def put(self):
        for name in names:
            self.trainer.monitors.put_scalar(name, self.epoch_num, quiet=True)

    trained(hooks(trigger=put), SendStat(f"ntfy://{server.host}/topic", names, alerts=False))
    (figure,) = figures
    assert (len(figure.axes), figure.get_supxlabel()) == (6, "6 of 499 stats")
    assert "val-error" in titles(figure)
