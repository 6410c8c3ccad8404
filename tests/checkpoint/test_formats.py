"""Runs written in each format resume here, and end where their own code ended them."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest

from flowtrain import export_weights
from flowtrain.callbacks import ModelSaver
from tests.checkpoint import large, released_runs
from tests.helpers import assert_close, stats_rows, trained, trainer

HERE = Path(__file__).parent
SIXTEEN_BITS = ("fp16", "frozen_bfloat16")  # JAX's versions round these differently


@pytest.fixture
def _per_device(monkeypatch):
    """The meaning that several devices had when the runs were recorded."""
    monkeypatch.setattr(released_runs, "trainer", partial(trainer, per_device=True))


@pytest.mark.usefixtures("_per_device")
@pytest.mark.parametrize(
    ("version", "build"),
    [(version, build) for version, builds in released_runs.RUNS.items() for build in builds],
)
def test_a_run_ends_on_its_recorded_values(version, build, monkeypatch):
    shutil.unpack_archive(HERE / f"format-{version}-runs.tar.gz", filter="data")
    monkeypatch.chdir(build.__name__)
    run = build(cut=False)
    assert 0 < run.global_step < 12
    run.train()
    assert "WARNING" not in Path("run/log.log").read_text()
    expected = json.loads(Path("ending.json").read_text())
    tolerance = 2e-3 if build.__name__ in SIXTEEN_BITS else 1e-5
    found = released_runs.ending(run)
    # Before format 6, a run that ended in mid-epoch was not validated there.
    found["stats"][-1] = {name: found["stats"][-1][name] for name in expected["stats"][-1]}
    assert_close(found, expected, tolerance)


def test_a_run_that_was_per_device_goes_on_as_one_device_and_says_so(monkeypatch):
    shutil.unpack_archive(HERE / "format-4-runs.tar.gz", filter="data")
    monkeypatch.chdir("freezing")
    run = released_runs.freezing(cut=False)
    run.train()
    assert run.global_step == 12
    assert "To go on as before, pass per_device=True" in Path("run/log.log").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("_per_device")
@pytest.mark.parametrize("build", released_runs.RUNS[1])
def test_a_released_runs_steps_can_be_replayed(build, monkeypatch):
    shutil.unpack_archive(HERE / "format-1-runs.tar.gz", filter="data")
    monkeypatch.chdir(build.__name__)
    row = stats_rows()[-1]
    tolerance = 2e-3 if build.__name__ in SIXTEEN_BITS else 1e-5
    assert_close(build(cut=False).replay(row["global_step"]).loss, row["loss"], tolerance)


@pytest.mark.parametrize("version", released_runs.RUNS)
def test_a_flipped_bit_in_any_file_of_any_format_is_caught(version):
    shutil.unpack_archive(HERE / f"format-{version}-runs.tar.gz", filter="data")
    folder = min(Path("skips/run/checkpoints").iterdir())
    for path in filter(Path.is_file, folder.rglob("*")):
        with large.flipped(path), pytest.raises(ValueError, match="is damaged"):
            export_weights(folder, "weights.npz")
    export_weights(folder, "weights.npz")


@pytest.mark.parametrize("folder", ["one[1]", "two[2]"])
def test_a_checkpoint_that_orbax_left_unmerged_opens(folder):
    """Format 1's code wrote these under a path with brackets, in one process and in two."""
    shutil.unpack_archive(HERE / "format-1-brackets.tar.gz", filter="data")
    assert not list(Path(folder).glob("checkpoints/*/arrays/manifest.ocdbt"))
    before = sorted(Path(folder, "checkpoints/step-4").rglob("*"))
    resumed = trained(ModelSaver(), log_dir=folder)
    assert "Restored step 4" in Path(folder, "log.log").read_text()
    assert_close(resumed.params, trained().params)
    assert sorted(Path(folder, "checkpoints/step-4").rglob("*")) == before
