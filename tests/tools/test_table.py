"""`flowtrain status` and `flowtrain plot` over a folder of runs."""

import csv
import io
import json
import math
import random
import re
from pathlib import Path

import numpy as np
import pytest

from flowtrain.callbacks import MaxSaver
from tests.helpers import python, scripted, trained, write_script
from tests.sweep.sweeps import table


def write_run(name, values, state="finished", detail="", stat="val-error", script="a.py", **given):
    """The files that a run with these values of one stat leaves, as far as a table reads them."""
    (folder := Path("runs", name)).mkdir(parents=True)
    texts = [x if math.isfinite(x) else json.dumps(x) for x in values]
    rows = [{"global_step": i, "epoch_num": i, stat: x} for i, x in enumerate(texts, 1)]
    (folder / "stats.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    finite = list(filter(math.isfinite, values))
    status = {"state": state, "detail": detail, "host": "elsewhere", "pid": 1, "time": 0}
    status |= {"global_step": len(values), "epoch_num": 1, "last_step": 9, "max_epoch": 9}
    status |= {"latest": {stat: texts[-1]}, "best": {stat: min(finite)} if finite else {}}
    (folder / "status.json").write_text(json.dumps({**status, "seconds_left": None}))
    launch = {"command": [], "cwd": "", "is_first": True, "git": None, "config": {}, "packages": {}}
    launch |= {"script": {"path": script, "digest": "0"}, "settings": given}
    if given:
        (folder / "run.json").write_text(json.dumps({"flowtrain_launches": [launch]}))


def ranks(cli, *options):
    return [(run["rank"], run["run"]) for run in table(cli, "runs", *options)]


@pytest.mark.slow
def test_real_runs_are_ranked_by_what_they_save_with_the_settings_that_differ(cli):
    write_script("""
        from flowtrain.callbacks import MaxSaver
        def get_config(top: float = 0, seed: int = 0, same: str = "x", log_dir: str = ""):
            callbacks = validation(), scripted("merit", [top + seed, 0]), MaxSaver("merit")
            return config(*callbacks, seed=seed, log_dir=log_dir)
    """)
    for name, top, seed in [("a", 1, 0), ("b", 1, 1), ("c", 3, 0), ("d", 3, 1)]:
        settings = "--top", top, "--seed", seed, "--log_dir", f"runs/{name}"
        assert cli("run", "script.py", *settings)[0] == 0
    assert cli("status", "runs") == (
        0,
        "runs: 4 finished. Ranked by each run's highest merit.\n\n"
        "rank  top  mean         seed  merit  steps  state     run\n"
        "1     3.0  3.5 +- 0.71  0     3      8      finished  c\n"
        "                        1     4      8      finished  d\n"
        "2     1.0  1.5 +- 0.71  0     1      8      finished  a\n"
        "                        1     2      8      finished  b\n\n"
        "+- is the standard deviation among the runs of a mean.\n",
    )
    assert [run["value"] for run in table(cli, "runs", "--minimize", "merit")] == [0] * 4
    assert "each run's last loss, lowest first" in cli("status", "runs", "--minimize", "loss")[1]
    assert "Did you mean 'merit'" in cli("status", "runs", "--maximize", "merits")[1]
    assert "give one folder that has runs" in cli("status", "runs/a", "--format", "csv")[1]
    code = "import sys; from flowtrain.cli.main import main; main(['status', 'runs'])"
    assert python("-c", f"{code}; print('jax' in sys.modules)").stdout.endswith("False\n")


def test_runs_with_no_stat_to_rank_by_are_listed_and_one_value_shows_no_direction(cli):
    trained(log_dir="plain/a")
    assert "name a stat: --minimize STAT" in cli("status", "plain")[1]
    for name, value in (("low", 1), ("high", 2)):
        trained(scripted("m", [value]), MaxSaver("m"), max_epoch=1, log_dir=f"runs/{name}")
    assert ranks(cli) == [(1, "high"), (2, "low")]


@pytest.mark.parametrize("seed", range(8))
def test_only_settings_whose_runs_all_finished_are_ranked_and_by_their_mean(cli, seed):
    rng, sign, expected = random.Random(seed), (-1) ** seed, {}
    for lr in range(6):
        scores = []
        for repeat in range(3):
            values = [rng.random() for _ in range(rng.randint(1, 4))]
            fate = rng.choices(["finished", "stopped", "failed", "alive", "nan"], [20, 1, 1, 1, 1])
            state = fate[0].replace("nan", "finished")
            values += [math.nan] * (fate == ["nan"])
            write_run(f"{lr}-{repeat}", values, state, lr=lr, seed=repeat)
            scores += [sign * min(sign * x for x in values)] if fate == ["finished"] else []
        if len(scores) == 3:
            expected[lr] = np.mean(scores), np.std(scores, ddof=1)
    runs = table(cli, "runs", "--minimize" if sign > 0 else "--maximize", "val-error")
    order = sorted(expected, key=lambda lr: sign * expected[lr][0])
    assert [run["settings"]["lr"] for run in runs[: 3 * len(order) : 3]] == order
    for run in runs:
        lr = run["settings"]["lr"]
        assert run["rank"] == (order.index(lr) + 1 if lr in order else None)
        assert (run["mean"], run["std"]) == pytest.approx(expected.get(lr, (None, None)))
        assert (run["value"] is None) == (run["state"] != "finished")


def test_runs_that_may_differ_in_more_than_the_seed_are_not_averaged(cli):
    write_run("adam-0", [0.1], secret="<withheld>", seed=0)
    write_run("adam-1", [0.2], secret="<withheld>", seed=1)
    write_run("sgd-2", [0.3], secret="<withheld>", seed=2)
    write_run("mlp", [0.4], script="mlp.py", seed=0)
    write_run("cnn", [0.5], script="cnn.py", seed=1)
    write_run("once", [0.6], lr=1, seed=0)
    write_run("twice", [0.7], lr=1, seed=0)
    write_run("unrecorded", [0.8])
    write_run("unrecorded-too", [0.8])
    assert [rank for rank, _ in ranks(cli)] == [1, 1, 2, 3, 4, 5, 6, 7, 7]
    assert "do not all come from the same seeds" in cli("status", "runs")[1]


def test_a_mean_needs_every_fold_and_a_damaged_run_spoils_no_other(cli):
    for name, value, lr, fold in [("a", 0.3, 1, 0), ("b", 0.5, 1, 1), ("easy", 0.1, 2, 0)]:
        write_run(name, [value], lr=lr, fold=fold)
    write_run("blown", [0.2], "failed", "FloatingPointError: The loss is nan.", lr=3, fold=0)
    write_run("torn", [0.2], lr=4, fold=0)
    Path("runs/torn/status.json").write_text("{")
    write_run("cut", [0.2], lr=5, fold=0)
    Path("runs/cut/stats.jsonl").write_text('"val-error"\n')
    text = cli("status", "runs")[1]
    assert [name for rank, name in ranks(cli) if rank] == ["a", "b"]
    assert re.search(r"\(0.2\) +1 +diverged +blown", text)
    assert "not been run on every fold" in text
    assert "torn: its status.json cannot be read" in text
    assert "cut: Line 1 of runs/cut/stats.jsonl is damaged" in text


def test_text_stays_text_in_every_form(cli):
    texts = ["=1+1", " @SUM(A1)", "-x", "\x1b[2J[bold]a", 'a,"b"\nc', "<script>$\\bad{$", "宽"]
    for number, text in enumerate(texts):
        write_run(f"+{number}<i>", [0.1, -number], stat="=s", **{"@name": text, "shift": -number})
    write_run("nan", [math.nan], "failed", "\x1b[31m<u>", stat="=s", **{"@name": "", "shift": 1})
    runs = table(cli, "runs")
    assert [run["settings"]["@name"] for run in runs] == [*texts[::-1], ""]
    assert runs[-1]["latest"] == {"=s": "NaN"}

    text = cli("status", "runs")[1]
    assert "?[2J[bold]a" in text
    assert len(text.split("\n\n")[1].splitlines()) == len(runs) + 1
    sheet = cli("status", "runs", "--format", "csv")[1]
    rows = list(csv.DictReader(io.StringIO(sheet)))
    assert [float(row["settings.shift"]) for row in rows] == [*range(-6, 2)]
    assert rows[-2]["settings.@name"] == "'=1+1"
    for cell in [*rows[0], *(cell for row in rows for cell in row.values())]:
        assert re.fullmatch(r"-[\d.]+", cell) or not re.match(r"\s*[-=+@]", cell)
    assert "\x1b" not in text + sheet + cli("status", "runs", "--format", "json")[1]

    assert cli("plot", "runs", "-o", "report.html")[0] == 0
    page = Path("report.html").read_text()
    assert "<td>2</td><td>&lt;script&gt;$\\bad{$</td><td>-5</td>" in page
    assert not re.search("<script|<i>|<u>", page)
