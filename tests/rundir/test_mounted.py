"""A folder that behaves like a mounted bucket: no folder can be renamed and no file linked."""

import errno
import itertools
import json
import os
import shutil
import threading
import time
from pathlib import Path

import pytest

from flowtrain import export_weights
from flowtrain.callbacks import ModelSaver
from flowtrain.rundir import status
from flowtrain.rundir.storage import outage
from tests.checkpoint import experiment
from tests.helpers import Crash, assert_identical, crash_at, trained, trainer


@pytest.fixture(autouse=True)
def _mounted(monkeypatch):
    def guarded(rename):
        def refusing(source, target, **options):
            if os.path.isdir(source) and "/mount/" in os.path.realpath(source):
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))  # as Cloud Storage FUSE does
            return rename(source, target, **options)

        return refusing

    def link(*arguments, **options):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(os, "rename", guarded(os.rename))
    monkeypatch.setattr(os, "replace", guarded(os.replace))
    monkeypatch.setattr(os, "link", link)


@pytest.mark.slow
def test_a_broken_run_on_a_mount_leaves_what_a_whole_one_leaves_on_a_disk():
    def build(folder, crash):
        return experiment.build(folder, "linen", epochs=2, more=[crash_at(crash)], freeze="hidden")

    build("whole", 99).train()
    with pytest.raises(Crash):
        build("mount/run", 12).train()
    build("mount/run", 99).train()
    assert experiment.outcome("mount/run") == experiment.outcome("whole")
    for store in ("checkpoints", "min-validation_error"):
        assert sorted(os.listdir(f"mount/run/{store}")) == sorted(os.listdir(f"whole/{store}"))
    trained(ModelSaver(), log_dir="mount/run", resume=False)
    (earlier,) = Path("mount/run/previous").iterdir()
    export_weights(earlier, "weights.npz")


def test_starting_over_ignores_a_deleted_folder_that_is_still_listed(monkeypatch):
    def lagging(folder):
        return [*iterdir(folder), *[folder / ".partial-deleted"] * (folder.name == "checkpoints")]

    trained(ModelSaver(), log_dir="mount/run")
    iterdir = Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lagging)
    trained(ModelSaver(), log_dir="mount/run", resume=False, max_epoch=1)
    (earlier,) = Path("mount/run/previous").iterdir()
    assert sorted(os.listdir(earlier / "checkpoints")) == ["step-4", "step-8"]


@pytest.mark.slow
def test_a_kill_between_any_two_changes_of_a_save_leaves_a_whole_checkpoint(monkeypatch, capsys):
    """A copy of the folder, taken before a file is moved or deleted, is what a kill leaves."""
    trained(ModelSaver(1), log_dir="mount/run", max_epoch=1)
    numbers, copies = itertools.count(), []

    def copying_first(change):
        def changed(path, *arguments, **options):
            is_saving = threading.current_thread().name.startswith(("flowtrain-c", "flowtrain-f"))
            if is_saving and next(numbers) % 4 == 0:
                copies.append(Path(f"mount/{len(copies)}"))
                shutil.copytree("mount/run/checkpoints", copies[-1] / "checkpoints")
            return change(path, *arguments, **options)

        return changed

    with monkeypatch.context() as patch:
        patch.setattr(outage, "_AT_ONCE", 1)
        for name in ("replace", "unlink"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        whole = trained(ModelSaver(1), log_dir="mount/run")
    marks = {mark.name for mark in Path("mount").glob("*/checkpoints/.unfinished-*")}
    assert marks == {".unfinished-step-4", ".unfinished-step-8"}
    for copy in copies:
        resumed = trainer(ModelSaver(1), log_dir=copy)
        assert resumed.global_step in (4, 8)
        resumed.train()
        assert_identical(resumed.params, whole.params)
        assert os.listdir(copy / "checkpoints") == ["step-8"]
    assert "damaged" not in capsys.readouterr().out


def test_a_run_that_is_alive_on_another_host_keeps_the_folder(monkeypatch):
    """Each host has its own flock on a mounted bucket."""
    monkeypatch.setattr(status, "_WATCH_SECONDS", 0.5)
    trained(ModelSaver(), log_dir="mount/run", max_epoch=1)
    file, over = Path("mount/run/status.json"), threading.Event()
    report = {**json.loads(file.read_text()), "state": "alive", "host": "elsewhere"}

    def beat():
        Path("mount/next").write_text(json.dumps({**report, "time": time.time() - 3600}))
        Path("mount/next").replace(file)

    def keep_beating():
        while not over.wait(0.05):
            beat()

    beat()
    (other := threading.Thread(target=keep_beating)).start()
    try:
        with pytest.raises(RuntimeError, match="Another live process"):
            trained(ModelSaver(), log_dir="mount/run")
    finally:
        over.set()
        other.join()
    assert trained(ModelSaver(), log_dir="mount/run").global_step == 8
