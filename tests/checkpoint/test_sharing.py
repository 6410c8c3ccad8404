"""Two real processes share the summing, syncing and verifying of a checkpoint."""

import os
import shutil
from pathlib import Path

import pytest

from tests.checkpoint import sharing_job
from tests.parallel.test_processes import launch, seen

pytestmark = pytest.mark.slow


def run(case):
    statuses, outputs = launch(sharing_job, case=case)
    assert statuses == [0, 0], outputs
    return seen(0), seen(1)


def test_each_process_reads_and_syncs_only_its_share():
    ranks = run("shares")
    for one in ranks:
        assert one["two saves"] == pytest.approx(2 * 0.5, abs=0.1)
        # Half to verify, give or take a block, and then its shards or all of the weights.
        assert one["resume"] == pytest.approx(0.5 + 0.5, abs=0.15)
        assert one["load"] == pytest.approx(0.5 + 0.5, abs=0.15)
        assert one["weights"] == pytest.approx(0.5 + 1, abs=0.15)
    for path in Path("run/checkpoints/step-8").rglob("*"):
        writer = int(path.is_file() and "ocdbt.process_1" in path.parts)
        assert [path.stat().st_ino in one["synced"] for one in ranks] == [not writer, writer], path
    assert Path("alone.npz").exists()


def test_damage_in_either_share_is_caught_by_both():
    shutil.unpack_archive(Path(__file__).with_name("format-1-brackets.tar.gz"), filter="data")
    first, second = run("damage")
    assert "is damaged, as process 0 found" in first.pop("copies")
    assert "is damaged, as process 0 found" in second.pop("copies")
    assert first == second
    for writer in range(2):
        assert first[f"flipped {writer}"] == first[f"hidden {writer}"] == 4
        assert f"process {writer} found: arrays/ocdbt.process_{writer}/" in first[f"named {writer}"]
    assert len(first["format 1"]) > 1
    assert all("does not match its checksum" in error for error in first["format 1"])


def test_both_write_a_large_state_in_the_same_groups():
    assert run("groups") == ({"step": 8}, {"step": 8})
    for folder in ("step-8", "step-8/frozen"):
        assert Path("run/checkpoints", folder, "arrays.4/ocdbt.process_1").is_dir()


def test_a_failed_sync_in_one_process_fails_the_save():
    statuses, outputs = launch(sharing_job, case="full_disk")
    assert statuses == [1, 1], outputs
    assert "Could not save step 8" in outputs[0]
    assert "No space left on device" in outputs[0]
    assert os.listdir("run/checkpoints") == ["step-4"]
