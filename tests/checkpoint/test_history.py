"""The stats across a resume: their history, and a stats.jsonl that someone has edited."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest

from flowtrain import SaverRestore
from flowtrain.callbacks import ModelSaver
from tests.helpers import Crash, classify, crash_at, hooks, linear, stats_rows, trained, trainer


def many(outputs, batch, ctx):
    values = classify(outputs, batch, ctx)
    return {**values, **{f"v{i}": values["loss"] * i for i in range(98)}}


def long_run(*callbacks, **options):
    defaults = {"model": linear(many), "steps_per_epoch": 250, "default_callbacks": []}
    return trained(ModelSaver(None), *callbacks, **{**defaults, **options})


def histories(run):
    return {name: run.monitors.get_history(name) for name in run.monitors.peek()}


@pytest.mark.slow
def test_checkpoints_do_not_grow_and_the_history_comes_back_whole():
    def roll_back(self):
        if self.global_step == 750 and not self.trainer.progress.rollbacks:
            self.trainer.request_rollback(400)

    expected = histories(long_run(max_epoch=5, log_dir="whole"))
    long_run(hooks(trigger=roll_back), max_epoch=4)
    first, last = (
        sum(path.stat().st_size for path in Path("run/checkpoints", name).rglob("*"))
        for name in ("step-500", "step-1000")
    )
    assert last < 1.01 * first
    with Path("run/history.bin").open("ab") as file:
        file.write(b"a block that a kill cut short")
    assert histories(long_run(max_epoch=5)) == expected
    [undone] = Path().glob("run/previous/*/checkpoints/step-500")
    long_run(session_init=SaverRestore(undone), log_dir="branch", max_epoch=3)
    shutil.rmtree("run")
    assert histories(long_run(log_dir="branch", max_epoch=5)) == expected


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 999)])
@pytest.mark.slow
def test_without_its_history_file_a_run_goes_on_and_says_so(damage):
    expected = long_run().monitors.get_history("loss")
    damage("run/history.bin")
    found = long_run(max_epoch=3).monitors.get_history("loss")
    assert found[:200] == expected[300:]
    assert Path("run/log.log").read_text().count("history.bin") == 1
    assert long_run(max_epoch=4).monitors.get_history("loss")[:450] == found
    assert Path("run/log.log").read_text().count("history.bin") == 1


EDITS = {
    "a line deleted": lambda lines: "".join(lines[:2] + lines[3:]).encode(),
    "a note added": lambda lines: "".join(["# a good run\n", *lines]).encode(),
    "shuffled": lambda lines: "".join(random.Random(0).sample(lines, len(lines))).encode(),
    "cut short": lambda lines: "".join(lines[:4])[:-9].encode(),
    "no last newline": lambda lines: "".join(lines[:3]).rstrip().encode(),
    "Notepad": lambda lines: "".join(lines).replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": lambda lines: "".join(lines).encode("utf-16"),
    "nested": lambda lines: "".join([lines[0], "[" * 100_000 + "\n", *lines[1:]]).encode(),
    "emptied": lambda lines: b"",
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_stats_file_keeps_its_lines_and_gets_each_new_step_once(edit):
    trained(log_dir="whole", max_epoch=3)
    with pytest.raises(Crash):
        trained(ModelSaver(), crash_at(11), max_epoch=3)
    path = Path("run/stats.jsonl")
    path.write_bytes(EDITS[edit](path.read_text().splitlines(keepends=True)))
    trained(ModelSaver(), max_epoch=3)
    earlier = {"a line deleted": [1, 2, 4, 5, 6, 7], "cut short": [1, 2, 3], "emptied": []}
    earlier["no last newline"] = [1, 2, 3]
    earlier["PowerShell"] = []
    steps = [*earlier.get(edit, range(1, 8)), *range(8, 13)]
    found = sorted(stats_rows(), key=lambda row: row["global_step"])
    assert found == [stats_rows("whole")[step - 1] for step in steps]
    if edit == "a note added":
        assert "# a good run\n" in Path("run/stats.abandoned.jsonl").read_text()
    if named := {"nested": "2.", "PowerShell": "1, 2, 3"}.get(edit):
        assert f"UTF-8, and go to stats.abandoned.jsonl: {named}" in Path("run/log.log").read_text()


def test_a_stats_file_that_an_editor_replaces_during_the_run_goes_on_growing():
    def trigger(self):
        if self.epoch_num == 1:
            self.trainer.monitors.get_latest("loss")
            Path("edited").write_text(json.dumps(stats_rows()[0]))
            os.replace("edited", "run/stats.jsonl")

    trainer(hooks(trigger=trigger)).train()
    assert [row["global_step"] for row in stats_rows()] == [1, 4, 5, 6, 7, 8]


def test_a_resume_from_step_0_logs_each_step_once():
    def save_first():
        return hooks(before_train=lambda self: self.trainer.request_save())

    with pytest.raises(Crash):
        trained(ModelSaver(), save_first(), crash_at(3))
    trained(ModelSaver(), save_first())
    assert "Restored step 0" in Path("run/log.log").read_text()
    assert [row["global_step"] for row in stats_rows()] == [1, 2, 3, 4, 5, 6, 7, 8]


@pytest.mark.slow
def test_the_history_is_found_when_the_checkpoints_lie_on_another_disk():
    os.makedirs("scratch/a/b/c/d")
    os.mkdir("run")
    os.symlink("../scratch/a/b/c/d", "run/checkpoints")
    expected = histories(long_run())
    assert histories(long_run()) == expected
