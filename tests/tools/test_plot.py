"""`flowtrain plot`, and a message's picture, with more stats than fit."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from flowtrain.callbacks import SendStat
from flowtrain.cli.main import main
from flowtrain.rundir.trials import Plan, write_plan
from tests.helpers import hooks, trained
from tests.tools.test_table import write_run as write_run_of_folder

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


def test_the_loss_and_validation_lead_and_a_family_has_one_panel(figures):
    names = [*LAYERS[::-1], "fidelity", "val-error", "a/x", "a/y", "validation_loss", "loss"]
    write_run(names)
    assert main(["plot", "run"]) == 0
    (figure,) = figures
    families = [f"{kind}/*" for kind in KINDS[::-1]]
    assert titles(figure) == ["validation_loss", "val-error", "fidelity", "a/x", "a/y", *families]
    assert not figure.get_supxlabel()
    grads = figure.axes[-1]
    assert [line.get_ydata()[0] for line in grads.lines] == [
        names.index(name) + 1 for name in LAYERS[:166]
    ]
    assert [text.get_text() for text in grads.get_legend().get_texts()] == [
        "first: block_0",
        "last: block_165",
        "highest: block_0",
        "lowest: block_165",
    ]


def test_a_few_layers_are_named_and_several_runs_get_their_ranges(figures):
    norms = {"a": [100.0, 0.0, 1.0], "b": [1.0, 2.0, 6.0]}
    for run, values in norms.items():
        write_curves(run, **{f"grad_norm/_{i}": {1: x, 2: x} for i, x in enumerate(values)})
    assert main(["plot", "a"]) == main(["plot", "a", "b"]) == 0
    (one,), (both,) = (figure.axes for figure in figures)
    assert [text.get_text() for text in one.get_legend().get_texts()] == ["_0", "_1", "_2"]
    assert one.get_yscale() == "symlog"  # on a log scale, the dead layer would be lost
    assert [line.get_ydata()[0] for line in both.lines] == [0, 100, 1, 1, 6, 2]


def test_of_500_stats_some_of_each_sort_are_drawn_and_all_are_listed(figures, capsys):
    names = [f"{sort}{i}" for sort in ("<i>", "<b>/") for i in range(250)] + ["fidelity", "loss"]
    write_run(names)
    assert main(["plot", "run", "-o", "report.html"]) == 0
    wide, narrow = figures
    drawn = titles(wide)
    assert drawn == titles(narrow) == ["loss", *names[:8], *names[250:258], "fidelity"]
    for title, axes in zip(drawn, wide.axes, strict=True):
        assert list(axes.lines[0].get_ydata()) == [names.index(title) + step for step in (1, 2)]
    assert wide.get_supxlabel().startswith("Showing 18 of 502 stats.")
    assert wide.get_supxlabel() in capsys.readouterr().out
    page = Path("report.html").read_text()
    assert "484 more" in page
    assert "<th>&lt;i&gt;100</th><td>102</td>" in page
    assert not re.search("<[bi]>", page)


def test_reruns_join_the_runs_curves_and_eval_adds_its_own(figures):
    write_curves("run", loss={1: 5, 3: 3})
    write_curves("run/reruns/1", loss={2: 4}, probe={2: 7})
    write_curves("run/eval", loss={4: 9}, bleu={3: 1})
    assert main(["plot", "run"]) == 0
    drawn = {x.get_title("left"): list(x.lines[0].get_ydata()) for x in figures[0].axes}
    assert drawn == {"loss": [5, 4, 3], "probe": [7], "bleu": [1]}


def test_the_loss_is_drawn_however_many_families_come_first(figures):
    write_run([*(letter * 2 for letter in "abcdefghijklmnopqrstuvwxyz"), "loss"])
    main(["plot", "run"])
    assert "loss" in titles(figures[0])


@pytest.mark.parametrize(
    ("stats", "expected"),
    [
        (["a[0]", "*/block_7"], ["a[0]", *(f"{kind}/block_7" for kind in KINDS)]),
        (LAYERS[:20], LAYERS[:20]),
        (["grad_norm/*", "a0"], ["grad_norm/*", "a0"]),
    ],
)
def test_stats_are_chosen_by_name_or_pattern(stats, expected, figures):
    write_run([*LAYERS, "a[0]", "a0"])
    main(["plot", "run", "--stats", *stats])
    assert titles(figures[0]) == expected
    assert not figures[0].get_supxlabel()


@pytest.mark.parametrize("line", ["[]", '{"global_step": 3, "epoch_num": 1, "loss": null}'])
def test_a_damaged_line_is_named(line, capsys):
    write_run(["loss"])
    with open("run/stats.jsonl", "a") as file:
        print(line, file=file)
    assert main(["plot", "run"]) == 1
    assert "Line 3 of run/stats.jsonl is damaged" in capsys.readouterr().err


def test_a_messages_picture_has_a_few_panels_and_says_so(server, figures):
    names = [*"abcdefgh", "val-error"]

    def put(self):
        for name in names:
            self.trainer.monitors.put_scalar(name, self.epoch_num, quiet=True)

    trained(hooks(trigger=put), SendStat(f"ntfy://{server.host}/topic", names, alerts=False))
    (figure,) = figures
    assert (len(figure.axes), figure.get_supxlabel()) == (6, "6 of 9 stats")
    assert titles(figure)[0] == "val-error"


def write_curves(folder, **curves):
    """Each curve maps steps to values."""
    Path(folder).mkdir(parents=True)
    with open(f"{folder}/stats.jsonl", "w") as file:
        for step in sorted({step for curve in curves.values() for step in curve}):
            row = {name: curve[step] for name, curve in curves.items() if step in curve}
            print(json.dumps({"global_step": step, "epoch_num": 1, **row}), file=file)


@pytest.mark.parametrize(
    ("stats", "expected"),
    [
        ([], {"validation_loss": [2, 1], "val-error": [4, 3]}),
        (["--stats", "loss,val-error", "wrong"], {"val-error": [4, 1], "wrong": [3]}),
        (["--stats", "loss,wrong", "wrong,loss"], {"wrong": [3, 1]}),
    ],
)
def test_training_is_drawn_dashed_beside_validation(stats, expected, figures):
    names = "loss", "validation_loss", "wrong", "val-error"
    write_curves("run", **{name: {1: value} for value, name in enumerate(names, 1)})
    assert main(["plot", "run", *stats]) == 0
    panels = dict(zip(titles(figures[0]), figures[0].axes, strict=True))
    assert {
        name: [x.get_ydata()[0] for x in axes.lines] for name, axes in panels.items()
    } == expected
    for axes in panels.values():
        assert [line.get_linestyle() for line in axes.lines] == ["-", "--"][: len(axes.lines)]


def test_a_log_scale_hides_no_negative_value(figures):
    write_curves("run", loss={1: 5, 2: 0}, reward={1: -1, 2: 3}, zero={1: 0})
    assert main(["plot", "run", "--log"]) == 0
    assert [axes.get_yscale() for axes in figures[0].axes] == ["log", "linear", "linear"]


@pytest.mark.parametrize("window", [2, 5, 30, 1000])
def test_smoothing_is_a_centred_mean_that_spares_sparse_stats(window, figures):
    rng = np.random.default_rng(window)
    dense = dict(enumerate(rng.random(100).tolist(), 1)) | {1: 1e30, 50: np.nan}
    write_curves("run", dense=dense, sparse={1: 3, 1001: 1, 2001: 2})
    assert main(["plot", "run", "--smooth", str(window)]) == 0
    reaches = {step: min(window // 2, step - 1) for step in dense}
    means = [
        np.nanmean([dense[other] for other in dense if abs(other - step) <= reaches[step]])
        for step in dense
    ]
    means[49] = np.nan
    drawn = [axes.lines[0].get_ydata() for axes in figures[0].axes]
    np.testing.assert_allclose(drawn[0], means)
    assert list(drawn[1]) == [3, 1, 2]


def test_of_a_folder_the_best_runs_are_drawn_each_in_its_own_colour(figures, capsys):
    for number in range(25):
        write_run_of_folder(f"_{number}", [1, 1 / (1 + number)])
    assert main(["plot", "runs", "-o", "report.html"]) == 0
    assert "Showing the first 20 of the 25 runs" in capsys.readouterr().out
    labels = [text.get_text() for text in figures[0].legends[0].get_texts()]
    assert labels == [f"_{number}" for number in range(24, 4, -1)]
    assert len({line.get_color() for line in figures[0].axes[0].lines}) == 20
    assert "<td>25</td><td>1</td>" in Path("report.html").read_text()


@pytest.mark.parametrize("scale", [[], ["--log"]])
def test_runs_that_diverge_do_not_flatten_the_others(scale, figures):
    curves = {"good": [2, 1, 0.5], "nan": [2, 1e20, np.nan], "huge": [2, 1e9, 1e16]}
    for name, values in curves.items():
        write_run_of_folder(name, values, stat="loss")
    assert main(["plot", "runs", *scale]) == 0
    low, high = figures[0].axes[0].get_ylim()
    assert 0.3 < low < 0.5 < 2 < high < 3
    labels = {text.get_text() for text in figures[0].legends[0].get_texts()}
    assert labels == {"good", "nan (diverged)", "huge (diverged)"}
    assert main(["plot", "runs/huge", *scale]) == 0
    assert figures[1].axes[0].get_ylim()[1] > 1e16


def test_trials_are_labelled_by_their_settings(figures):
    settings = {"a-1f": {"hidden": "[16]"}, "b-2e": {"hidden": "[16,8]"}}
    for name in settings:
        write_run_of_folder(name, [2, 1])
    write_plan(Path("runs"), Plan("", "", "val-error", False, {}, {}, 1, None, 0, settings))
    assert main(["plot", "runs"]) == 0
    labels = [text.get_text() for text in figures[0].legends[0].get_texts()]
    assert labels == ["hidden=[16]", "hidden=[16,8]"]
