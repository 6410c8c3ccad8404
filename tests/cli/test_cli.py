"""The `flowtrain` command, and hyper.txt."""

import contextlib
import io
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from flowtrain.callbacks import (
    DivergenceGuard,
    HumanHyperParamSetter,
    HyperParamSetterWithFunc,
    ModelSaver,
    ScheduledHyperParamSetter,
)
from flowtrain.cli.main import main
from flowtrain.loop import control
from tests.helpers import (
    Crash,
    assert_close,
    assert_identical,
    crash_at,
    environment,
    flow,
    history,
    hooks,
    injected,
    linear,
    python,
    scripted,
    stats_rows,
    trained,
    trainer,
    validation,
    wait_until,
    write_script,
)


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr(control, "_POLL_SECONDS", 0.01)


def cli(*arguments):
    out = io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
        return main(list(map(str, arguments))), out.getvalue()


@pytest.mark.slow
def test_a_live_process_is_watched_steered_and_found_dead():
    script = write_script("""
        from flowtrain.callbacks import ModelSaver
        slow = hooks(trigger_step=lambda self, metrics: time.sleep(0.02))
        model = linear(optimizer=injected())
        trained(ModelSaver(), validation(), slow, model=model, max_epoch=200, steps_per_epoch=20)
    """)
    with subprocess.Popen(
        [sys.executable, script], env=environment(), stdout=subprocess.DEVNULL
    ) as process:
        try:
            shown = wait_until(
                lambda: re.search(
                    r"(?s)run: alive.*ETA.*validation_error.*", cli("status", "run")[1]
                )
            )[0]
            assert re.search(r"epoch \d+/200, step \d+/4,000", shown)
            assert re.search(r"validation_loss +[\d.]+ +best [\d.]+", shown)
            assert (
                "learning_rate went from 0.1 to 0.0001"
                in cli("ctl", "run", "set", "learning_rate=1e-4", "--wait")[1]
            )
            assert "validation_loss 0." in cli("ctl", "run", "eval", "--wait")[1]
            status, answer = cli("ctl", "run", "set", "learning_rat=1", "--wait")
            assert status == 1
            assert "Did you mean 'learning_rate'" in answer
        finally:
            process.kill()
    assert re.search(
        r"(?s)run: dead.*> set learning_rate=0.0001: learning_rate went", cli("status", "run")[1]
    )
    assert cli("ctl", "run", "save") == (
        1,
        "flowtrain ctl: The run in run is dead, so it cannot save.\n",
    )
    resumed = trainer(model=linear(optimizer=injected()))
    assert resumed.state.opt_state.hyperparams["learning_rate"] == np.float32(1e-4)

    code = "import sys; from flowtrain.cli.main import main; main(['status', 'run'])"
    code += "; main(['ctl', 'run', 'stop'])"
    assert python("-c", f"{code}; print({{'jax', 'numpy'}} & sys.modules.keys())").stdout.endswith(
        "set()\n"
    )


def told(step, *command):
    def tell(self, metrics):
        if self.global_step == step:
            assert cli("ctl", "run", *command)[0] == 0
            time.sleep(0.5)

    return hooks(provides=(), trigger_step=tell)


def test_stop_saves_and_ends_normally_and_the_same_command_resumes():
    assert trained(ModelSaver(), told(2, "save"), told(5, "stop")).global_step == 5
    assert sorted(os.listdir("run/checkpoints")) == ["step-2", "step-4", "step-5"]
    assert "run: stopped" in cli("status", "run")[1]
    assert_identical(trained(ModelSaver()).params, trained(log_dir="whole").params)
    assert re.search(r"(?s)run: finished.*whole: finished", cli("status", "run", "whole")[1])


def test_a_setting_is_applied_once_whenever_the_kill_comes():
    model = linear(optimizer=injected())
    halve = HyperParamSetterWithFunc("learning_rate", lambda epoch, rate: rate / 2)
    trained(ModelSaver(), halve, model=model, max_epoch=1)
    assert "next launched" in cli("ctl", "run", "set", "learning_rate=0.8")[1]
    (command,) = Path("run/control").iterdir()
    text = command.read_text()
    trained(ModelSaver(), halve, model=model, max_epoch=2)
    command.with_suffix(".answer").unlink()  # as if it had died between saving and answering
    command.write_text(text)
    run = trained(ModelSaver(), halve, model=model, max_epoch=3)
    assert_close(history(run, "learning_rate")[::4], [0.1, 0.8, 0.4])


@pytest.mark.parametrize("first_crash", [2, 6])
def test_a_setting_for_a_dead_run_outlasts_another_crash(first_crash):
    model = linear(optimizer=injected())
    with pytest.raises(Crash):
        trained(ModelSaver(), crash_at(first_crash), model=model)
    cli("ctl", "run", "set", "learning_rate=0.5")
    with pytest.raises(Crash):
        trained(ModelSaver(), crash_at(first_crash), model=model)
    assert history(trained(ModelSaver(), model=model), "learning_rate")[-4:] == [0.5] * 4


@pytest.mark.parametrize(("told_at", "last_rate"), [(2, 0.25), (17, 0.5)])
def test_a_rollback_keeps_only_the_settings_since_its_checkpoint(told_at, last_rate):
    data = [batch for batch in flow(16 * 30)]
    data[18]["x"] = data[18]["x"] * np.nan
    schedule = ScheduledHyperParamSetter("learning_rate", [(2, 0.25)])
    tell = told(told_at, "set", "learning_rate=0.5")
    options = {"model": linear(optimizer=injected()), "steps_per_epoch": 4, "max_epoch": 6}
    run = trained(ModelSaver(), DivergenceGuard(), schedule, tell, dataflow=data, **options)
    assert history(run, "learning_rate")[-1] == last_rate


def test_eval_runs_no_callback_of_the_users():
    steps = []
    mine = hooks("evaluate", trigger=lambda self: steps.append(self.global_step))
    trained(mine, validation(), told(2, "eval"))
    assert steps == [4, 8]
    assert "> eval: validation_error" in cli("status", "run")[1]


def test_the_notification_test_fills_a_commands_placeholders():
    assert cli("notify-test", "echo {val-error:.1f} > got")[0] == 0
    assert Path("got").read_text() == "0.0\n"


def test_a_failure_and_a_silent_host_show_in_the_status():
    with pytest.raises(Crash):
        trained(crash_at(3))
    assert re.search(r"run: failed, epoch 1/2, step 3/8.*\n  Crash", cli("status", "run")[1])
    report = json.loads(Path("run/status.json").read_text())
    # The other host's clock is an hour off.
    for age, skew, state in ((10, -3600, "alive"), (200, 3600, "dead")):
        report.update(state="alive", host="elsewhere", time=time.time() + skew)
        Path("run/status.json").write_text(json.dumps(report))
        os.utime("run/status.json", (time.time() - age,) * 2)
        assert f"run: {state}" in cli("status", "run")[1]
    assert cli("status", "absent")[0] == 1
    assert "Its runs are *." in cli("ctl", ".", "stop")[1]
    assert re.search(r"dead +run\n", cli("status", ".")[1])


@pytest.mark.slow
def test_plots_export_and_the_notification_test(server):
    name = r"<script>$\bad{$"
    run = trained(ModelSaver(), scripted(name, [1, np.nan]), log_dir="_a<b>")
    trained(validation(), steps_per_epoch=300)
    with open("run/stats.jsonl", "a") as file:
        file.write('{"global_st')
    assert (
        cli("plot", "_a<b>", "run")[0] == cli("plot", "_a<b>", "run", "-o", "report.html")[0] == 0
    )
    with Image.open("curves.png") as image:
        assert {(31, 119, 180, 255), (255, 127, 14, 255)} <= {
            colour for _, colour in image.getcolors(10**6)
        }
    page = Path("report.html").read_text()
    assert "&lt;script&gt;" in page
    assert not re.search(r"<script|<b>|https?:", page)
    assert "Did you mean 'loss'" in cli("plot", "run", "--stats", "los")[1]

    assert cli("export", "_a<b>", "w.safetensors", "--dtype", "float16")[0] == 0
    assert_identical(
        safetensors.numpy.load_file("w.safetensors"), {"w": np.float16(run.params["w"])}
    )
    np.savez("a.npz", w=[1.0], b=[1.0])
    np.savez("b.npz", w=[4.0], b=[1.0])
    assert cli("export", "a.npz", "b.npz", "mean.safetensors", "--only", "^w")[0] == 0
    assert_identical(safetensors.numpy.load_file("mean.safetensors"), {"w": np.array([2.5])})
    assert cli("notify-test", server.url) == (0, "The message was accepted.\n")
    assert len(server.posted("test")) == 1
    server.respond = lambda request: (403, {}, b"")
    assert cli("notify-test", server.url)[0] == 1


SCRIPT = """
    def get_config(
        lr: float = 0.1, epochs: int = 1, name="a", layers: tuple[int, ...] = (), fast: bool = False
    ):
        Path("got.json").write_text(json.dumps([lr, epochs, name, layers, fast]))
        return TrainConfig(model=linear(), dataflow=flow(), max_epoch=epochs)
"""


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    return write_script(SCRIPT, "mine.py")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_run_feeds_typed_settings_from_files_and_flags(encoding, script):
    Path("x.yaml").write_bytes(
        "# mine\r\nlr:\xa01e-4\r\nepochs: 5\r\nname: été\r\nlayers: [2, 3]\r\n".encode(encoding)
    )
    assert cli("run", script, "--epochs", 2, "--config", "x.yaml", "--fast", "true")[0] == 0
    assert json.loads(Path("got.json").read_text()) == [1e-4, 2, "été", [2, 3], True]
    assert len(stats_rows("train_log/mine")) == 8


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 0,1", "float"),
        ("lrr: 1", "lrr"),
        ("name:", "no value"),
        ("epochs: 1.5", "int"),
        ("lr: 1\nlr: 2", "twice"),
        ("lr:1", "space after"),
    ],
)
def test_run_refuses_bad_settings(text, message, script, cli):
    Path("x.yaml").write_text(text)
    status, out = cli("run", script, "--config", "x.yaml")
    assert status
    assert message in str(out.splitlines()[-3:])
    assert not Path("got.json").exists()


def test_hyper_txt_is_forgiving_and_a_bad_line_stops_nothing(capsys):
    contents = [
        "\ufeff# slower\r\n\r\n  learning_rate :\t0.5  # why\r\n".encode(),
        b"learning_rate: 0,25\nnonsense\nmomentun: 1\nlearning_rate: nan",
        b"learning_rate: 0,25\nnonsense\nmomentun: 1\nlearning_rate: nan",
        "learning_rate=1e-2".encode("utf-16"),
        "learning_rate: 0.7  # été".encode("cp1252"),
        b"",
    ]
    write = hooks(
        trigger=lambda self: Path("run/hyper.txt").write_bytes(contents[self.epoch_num - 1])
    )
    later = ScheduledHyperParamSetter("learning_rate", [(5, 0.3)])
    run = trained(
        later, HumanHyperParamSetter(), write, model=linear(optimizer=injected()), max_epoch=6
    )
    assert_close(history(run, "learning_rate")[::4], [0.1, 0.5, 0.5, 0.5, 0.01, 0.3])
    out = capsys.readouterr().out
    assert re.findall(r"Ignored line (\d)", out) == list("1234")
    assert re.search(r"Cannot read .*hyper.txt: .*Save it as UTF-8", out)


@pytest.mark.parametrize(
    ("flag", "is_refused"), [("--clip=None", True), ("--clip=null", False), ("--norm=None", False)]
)
def test_run_refuses_a_none_that_would_be_text(cli, flag, is_refused):
    write_script("def get_config(clip=None, norm: str = 'batch'): return config()")
    status, out = cli("run", "script.py", flag)
    assert (status, "write null" in out) == (is_refused, is_refused)


@pytest.mark.parametrize("words", ["--resume-anyway script.py", "script.py --resume-anyway"])
def test_run_can_be_told_to_resume_anyway(cli, words):
    write_script("""
        class Telling(SyncMultiDeviceTrainer):
            def train(self):
                print(self.config.resume)

        def get_config(): return Telling(config())
    """)
    assert cli("run", *words.split()) == (0, "anyway\n")


def test_export_leaves_the_accelerator_alone():
    run = trained(ModelSaver())
    python("-m", "flowtrain", "export", "run", "w.safetensors", JAX_PLATFORMS="absent")
    assert_identical(safetensors.numpy.load_file("w.safetensors"), run.params)


def test_a_deeply_nested_file_of_a_run_is_called_damaged(cli):
    trained(ModelSaver(), log_dir="runs/a")
    Path("runs/a/control").mkdir(exist_ok=True)
    for name, *command in [
        ("a/stats.jsonl", "plot", "runs/a"),
        ("a/status.json", "status", "runs/a"),
        ("a/control/1.answer", "status", "runs/a"),
        ("sweep.json", "status", "runs"),
    ]:
        path = Path("runs", name)
        whole = path.read_bytes() if path.exists() else None
        path.write_text("[" * 100_000 + "\n")
        status, out = cli(*command)
        assert (status, f"{path} is damaged" in out) == (1, True), out
        path.write_bytes(whole) if whole else path.unlink()
    Path("runs/a/run.json").write_text('{"flowtrain_launches": ' + "[" * 100_000)
    assert trained(ModelSaver(), log_dir="runs/a", max_epoch=3).global_step == 12
    assert "run.json was damaged" in Path("runs/a/log.log").read_text()
