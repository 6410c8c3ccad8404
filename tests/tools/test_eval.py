"""`flowtrain eval`, against the scores that the run logged itself."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from flowtrain.callbacks import ModelSaver
from flowtrain.checkpoint.checkpoint import Checkpoint
from tests.helpers import environment, python, stats_rows, trained, write_script

SCRIPT = """
    from flowtrain.callbacks import *

    def forward(params, batch, ctx):
        return {"logits": batch["x"] @ params["w"] * (1 + ctx.step)}

    def get_config(count: int = 21, url: str = "", topic: str = "", keep: int = 9):
        callbacks = [
            ModelSaver(keep),
            MaxSaver("validation_loss", weights_only=True),
            PeriodicTrigger(validation(count), every_k_epochs=1),
            InferenceRunner(flow(8, 8), [ScalarStats(), SavePredictions()], "raw", averaged=False),
            *([SendStat(url, "loss")] if url else []),
        ]
        return trainer(*callbacks, model=linear(forward=forward), max_epoch=3, ema_decay=0.9)
"""


def scores(folder):
    """What validation gave, by step."""
    names = "epoch_num", "validation_loss", "validation_error", "raw_loss"
    rows = [row for row in stats_rows(folder) if "validation_loss" in row]
    return {row["global_step"]: [row.get(name) for name in names] for row in rows}


def files(folder="run"):
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {p: (p.stat().st_mtime_ns, p.read_bytes()) for p in paths if "eval" not in p.parts}


@pytest.mark.slow
def test_each_checkpoint_gets_the_runs_own_scores_once(cli):
    Path("settings.yaml").write_text("count: 13")
    assert cli("run", write_script(SCRIPT), "--config", "settings.yaml", "--keep=7")[0] == 0
    before = files()
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    status, out = cli("eval", "../run")
    os.chdir("..")
    assert status == 0, out
    assert "WARNING" not in out
    assert scores("run/eval") == scores("run")
    assert list(scores("run/eval")) == [4, 8, 12]
    assert f"validation_loss {scores('run')[8][1]:.6g}" in out
    for step in (4, 12):
        name = f"predictions/raw-step-{step}.npz"
        with np.load(f"run/{name}") as ours, np.load(f"run/eval/{name}") as again:
            np.testing.assert_array_equal(ours["logits"], again["logits"])
    status, out = cli("eval", "run", "--watch")
    assert (status, out.count("scored before"), out.count("validation_loss")) == (0, 3, 3)
    assert files() == before
    trained(resume=False, max_epoch=1)
    assert not Path("run/eval/stats.jsonl").exists()  # it has moved aside with its run


@pytest.mark.slow
def test_no_secret_is_recorded_and_nothing_is_sent(cli, server):
    command = ["run", write_script(SCRIPT), f"--url={server.url}/hunter2", "--topic", "9182736"]
    assert cli(*command, "--keep", 1)[0] == 0
    sent = len(server.requests)
    status, out = cli("eval", "run")
    assert status == 1
    assert "-- flowtrain run script.py '--url=<withheld>' --topic '<withheld>' --keep 1" in out
    shutil.move("run", "moved")
    status, out = cli("eval", "moved", "-o", "scores", "--", "flowtrain", *command)
    assert status == 0, out
    assert len(server.requests) == sent
    best = max(scores("moved"), key=lambda step: scores("moved")[step][1])
    found = scores("scores")
    assert best < 12
    assert {step: row[1:] for step, row in found.items()} == {
        step: scores("moved")[step][1:] for step in (best, 12)
    }
    assert not Path("run").exists()
    assert not any(b"hunter2" in data for _, data in files(".").values())


@pytest.mark.slow
def test_watching_sends_each_new_score_and_keeps_the_samples(cli, server):
    script = write_script("""
        from flowtrain.callbacks import *

        def score(self):
            monitors, value = self.trainer.monitors, [2, 1, 3][self.epoch_num - 1]
            monitors.put_scalar("mark", value)
            monitors.put_text("reply", f"<b>{value}")
            monitors.put_image("dot", [[value]])

        def get_config(host: str):
            names = ["mark", "reply", "dot", "loss"]
            senders = [
                SendStat(f"http://{host}/all", names),
                SendStat(f"http://{host}/best", "mark", only_improved=True),
                SendStat(f"http://{host}/rare", "mark", min_seconds=1000),
                SendStat(f"ntfy://{host}/phone", "mark", buttons=True),
            ]
            scorer = hooks("evaluate", trigger=score, answers_eval=True)
            return trainer(ModelSaver(), scorer, MaxSaver("mark"), *senders, max_epoch=3)
    """)
    command = ["run", script, "--host", server.host]
    assert cli(*command)[0] == 0
    for count in (1, 0):  # the second time, nothing is new
        server.requests.clear()
        assert cli("eval", "run", "--watch", "--", "flowtrain", *command)[0] == 0
        hooked = [one for one in server.requests if one.path in ("/all", "/best", "/rare")]
        steps = sorted((one.path, one.json["data"]["global_step"]) for one in hooked)
        expected = {"/all": (4, 8, 12), "/best": (4, 12), "/rare": (4, 12)}
        assert steps == [(path, step) for path in expected for step in expected[path]] * count
        others = [one.ntfy for one in server.requests if one not in hooked]
        assert [x["title"] for x in others] == [
            f"run: eval of step {s}" for s in (4, 8, 12)
        ] * count
        assert not any({"actions", "delay"} & fields.keys() for fields in others)
        if count:
            second = [one.json["data"] for one in hooked if one.path == "/all"][1]
            assert second["text"] == "mark 1 (best 2)\ndot (picture)\nreply:\n<b>1"
    kept = [
        {x.name: x.read_bytes() for x in Path(run, "samples").iterdir()}
        for run in ("run", "run/eval")
    ]
    assert kept[0] == kept[1]
    assert len(kept[0]) == 6
    trained(resume=False, max_epoch=1)
    assert not any(Path("run/eval/samples").iterdir())


@pytest.mark.slow
def test_a_best_checkpoint_of_weights_alone_is_scored_as_the_run_scored_it(cli):
    script = write_script("""
        from flowtrain.callbacks import MinSaver, Unfreeze

        def forward(params, batch, ctx):
            return {"logits": batch["x"] @ params["w"] + params["b"] * (not ctx.frozen)}

        def get_config():
            params = {**first_weights(), "b": np.arange(3, dtype=np.float32) / 9}
            model = FunctionalModel(params, forward, classify, optax.contrib.schedule_free_sgd(0.5))
            saver = MinSaver("validation_loss", weights_only=True)
            return trainer(saver, validation(), Unfreeze("b", 1), model=model, freeze="b")
    """)
    cli("run", script)
    assert cli("eval", "run")[0] == 0
    assert scores("run/eval") == {8: scores("run")[8]}


@pytest.mark.slow
def test_checkpoints_that_vanish_or_are_damaged_are_skipped(cli, monkeypatch):
    cli("run", write_script(SCRIPT.replace("max_epoch=3", "max_epoch=5")))
    shutil.rmtree("run/max-validation_loss")
    Path("run/checkpoints/step-16/checkpoint.json").write_text("{")
    read = Checkpoint.read

    def removed_in_mid_read(self, part, *args, **options):
        if part == "average" and self.path.name in ("step-4", "step-12"):
            subprocess.run(["rm", "-r", self.path], check=True)  # as the run's process would
        return read(self, part, *args, **options)

    monkeypatch.setattr(Checkpoint, "read", removed_in_mid_read)
    status, out = cli("eval", "run")
    assert (status, out.count("was removed"), out.count("is damaged")) == (1, 2, 1), out
    assert scores("run/eval") == {step: scores("run")[step] for step in (8, 20)}


@pytest.mark.slow
def test_watching_follows_a_run_that_python_started():
    script = write_script("""
        from flowtrain.callbacks import ModelSaver

        def wait(self):
            if done := self.epoch_num - 1:
                wait_until(Path("run/eval/stats.jsonl").exists)
                wait_until(lambda: len(stats_rows("run/eval")) == done)

        def get_config(count: int):
            def log_a_weight(self):
                self.trainer.monitors.put_scalar("raw_loss", run.params["w"][0, 0])

            weight = hooks("evaluate", trigger=log_a_weight, answers_eval=True)
            callbacks = ModelSaver(1), validation(count), hooks(before_epoch=wait), weight
            run = trainer(*callbacks, max_epoch=3)
            return run

        if __name__ == "__main__":
            print(os.getpid(), file=open("main", "a"), flush=True)
            get_config(int(sys.argv.pop())).train()
    """)
    command = [sys.executable, "-u", script, "--count", "5"]
    with subprocess.Popen(command, env=environment()) as process:
        try:
            python("-m", "flowtrain", "eval", "run", "--watch")
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert scores("run/eval") == scores("run")
    assert len(scores("run")) == 3
    assert Path("main").read_text().split() == [str(process.pid)]


@pytest.mark.slow
def test_what_cannot_be_scored_says_why(cli):
    assert "holds no checkpoint" in cli("eval", "run")[1]
    trained(ModelSaver(), max_epoch=1)
    record = Path("run/run.json")
    (launch,) = json.loads(record.read_text())["flowtrain_launches"]
    record.unlink()
    assert "run -- flowtrain run train.py" in cli("eval", "run")[1]
    assert "folder of its own" in cli("eval", "run", "-o", "run")[1]
    assert "There is no Python script" in cli("eval", "run", "--", "python", "gone.py")[1]
    assert "python -m MODULE" in cli("eval", "run", "--", "bash", "job.sh")[1]
    write_script("def get_config(): return trainer()")
    assert "Add an InferenceRunner" in cli("eval", "run", "--", "python3", "script.py")[1]
    write_script("def get_config(): return trainer(validation(), model=Mlp())")
    with pytest.raises(ValueError, match="the model has changed"):
        cli("eval", "run", "--", "python3", "script.py")
    write_script("def get_config(): return trainer(validation(), log_dir='fold-1')", "folds.py")
    command = ["python", "-m", "folds"]
    record.write_text(json.dumps({"flowtrain_launches": [launch | {"command": command}]}))
    assert "get_config gives the run in" in cli("eval", "run")[1]
    assert cli("eval", "run", "--", *command)[0] == 0
