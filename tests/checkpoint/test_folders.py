"""Odd names for a run's folder, losing the folder, its lock, and what errors say of it."""

import contextlib
import errno
import fcntl
import logging
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from flowtrain import ParamRestore, export_weights
from flowtrain.callbacks import MinSaver, ModelSaver
from flowtrain.rundir import lock
from tests.helpers import (
    assert_identical,
    environment,
    hooks,
    scripted,
    trained,
    trainer,
    wait_until,
    write_script,
)


@pytest.mark.parametrize(
    "name", ["hidden=[128, 64]", "**/gs:/a\\b.__lock", "~é {0} %s?#\n", os.fsdecode(b"\xff")]
)
def test_any_legal_folder_name_works(name, monkeypatch):
    # pytest's own handlers would keep text that its workers cannot send to one another.
    monkeypatch.setattr(logging.getLogger("flowtrain"), "handlers", [])
    for epochs in (1, 2):
        best = scripted("e[1]", [2, 1]), MinSaver("e[1]")
        resumed = trained(ModelSaver(), *best, log_dir=name, max_epoch=epochs)
    assert "Restored step 4" in Path(name, "log.log").read_text()
    assert len(os.listdir()) == 1
    export_weights(Path(name, "min-e_1_").absolute(), "best.safetensors")
    best = trainer(session_init=ParamRestore("best.safetensors"), log_dir="new")
    assert_identical([resumed.params, best.params], [trained().params] * 2)


def test_a_checkpoint_that_does_not_read_back_is_not_called_saved(monkeypatch, capsys):
    from flowtrain.checkpoint import arrays

    trained(ModelSaver(1), max_epoch=1, log_dir="[1]")
    monkeypatch.setattr(arrays, "plain_path", contextlib.nullcontext)
    with pytest.raises(OSError, match=r"Could not save step 8.*Mend that") as caught:
        trained(ModelSaver(1), log_dir="[1]")
    assert "Free some space" not in str(caught.value)
    assert "Saved checkpoints/step-8" not in capsys.readouterr().out
    assert os.listdir("[1]/checkpoints") == ["step-4"]


@pytest.mark.parametrize(
    ("number", "advice"),
    [
        (errno.ENOSPC, "Free some space"),
        (errno.EACCES, "Make the folder"),
        (errno.EIO, "Mend that"),
    ],
)
def test_a_failed_save_names_the_path_and_the_real_cause(number, advice, monkeypatch):
    def write_bytes(path, data, real=Path.write_bytes):
        if path.name == "host.safetensors":
            raise OSError(number, os.strerror(number))
        return real(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    with pytest.raises(OSError, match=f"run/checkpoints: .*{os.strerror(number)}.*{advice}"):
        trained(ModelSaver())


@pytest.mark.parametrize("saves", [True, False])
@pytest.mark.parametrize("fate", ["deleted", "moved", "replaced"])
def test_a_run_that_loses_its_folder_stops_and_writes_nothing_there(fate, saves):
    def before_epoch(self):
        if self.epoch_num == 2:
            wait_until(lambda: not saves or "Saved" in Path("run/log.log").read_text())
            os.rename("run", "moved") if fate == "moved" else shutil.rmtree("run")
            if fate == "replaced":
                Path("run/control").mkdir(parents=True)
                Path("run/control/1.command").write_text("stop")

    with pytest.raises(RuntimeError, match="run was deleted, moved or taken over"):
        trained(*[ModelSaver()] * saves, hooks(before_epoch=before_epoch), max_epoch=None)
    left = [str(path) for path in sorted(Path().glob("run/**/*"))]
    assert left == ["run/control", "run/control/1.command"] * (fate == "replaced")
    if fate == "moved" and saves:
        assert trainer(ModelSaver(), log_dir="moved").global_step == 4


NO_FLOCK = """
    import errno, fcntl, socket
    from flowtrain.rundir import lock

    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    fcntl.flock, lock._LEASE_SECONDS = flock, 3
    socket.gethostname = lambda: "another-node"
    trained(hooks(trigger=lambda _: (Path("training").touch(), time.sleep(300))))
"""


@pytest.mark.slow
def test_without_flock_a_live_run_is_refused_and_a_dead_one_is_no_obstacle(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(lock, "_LEASE_SECONDS", 3)
    with subprocess.Popen([sys.executable, write_script(NO_FLOCK)], env=environment()) as process:
        try:
            wait_until(Path("training").exists)
            with pytest.raises(RuntimeError, match=r"Another live process \(\d+ on another-node\)"):
                trained()
        finally:
            process.kill()
    assert Path("run/.lease-1").read_text() != "released"
    assert trained().global_step == 8


ON_A_TERMINAL = """
    import fcntl, termios
    from flowtrain.callbacks import ModelSaver

    def trigger_step(self, metrics):
        if self.global_step == 3:
            Path("training").touch()
            wait_until(Path("closed").exists)
            time.sleep(0.2)
        print("a step", flush=True)

    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    trained(ModelSaver(), hooks(trigger_step=trigger_step))
"""


@pytest.mark.slow
def test_a_closed_terminal_saves_the_run():
    window, terminal = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    command, env = [sys.executable, write_script(ON_A_TERMINAL)], environment(TERM="xterm")
    with subprocess.Popen(command, env=env, start_new_session=True, **streams) as process:
        try:
            wait_until(Path("training").exists)
        finally:
            os.close(window)
            os.close(terminal)
            Path("closed").touch()
        assert process.wait(120) == 128 + signal.SIGHUP
    assert os.listdir("run/checkpoints") == ["step-3"]


def test_under_nohup_a_hangup_stays_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert trained(hooks(trigger=lambda _: signal.raise_signal(signal.SIGHUP))).global_step == 8
    finally:
        signal.signal(signal.SIGHUP, before)
