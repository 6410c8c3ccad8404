"""Format 6, the one that is written: every name in checkpoint.json.

Changing a name here needs a new format. Beside the `STATE_PARTS`, a checkpoint has whatever arrays
the run's `LiveState.hidden_arrays` names.

A store is in Orbax's OCDBT layout, unless several processes wrote it to a bucket. It then has a
Zarr folder for each array. An array that has several names is written once.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

from ..._util.trees import named
from ...learner.freezing import Unfreezing
from ...learner.traced_update import TracedUpdate
from ...model.state import Params, TrainState
from . import values

VERSION = 6
RUN, BEST, EVALUATION, FILES = "run", "best", "evaluation", "files"
INTERIM = "interim"  # true if flowtrain took it unasked, so that the next one replaces it
FROZEN_SUMS = "frozen_sums"  # a checksum of each frozen array's values, by its parameter's name
FROZEN = "frozen"  # the folder, within a checkpoint, of the arrays that a run writes once
STATE_PARTS = ("params", "model_state", "opt_state", "average", "loss_scale", "extra")
BLOCK_BYTES = 1 << 25


class FileSums(TypedDict):
    size: int
    crc32c: list[str]  # of each `BLOCK_BYTES` of the file, in hexadecimal


Files = dict[str, FileSums]
"""The files that hold arrays, by their paths in the checkpoint."""


class Data(TypedDict):
    """What a dataflow read."""

    sources: list[dict[str, Any]]  # as `fingerprint` in dataflow/identity.py describes them
    fields: dict[str, str]  # a digest of each in the first batch, unless it is a loader's or live
    size: int  # of that batch
    share: list[int]  # which of how many parts of it the chief had


class Experiment(TypedDict):
    """The settings, as they were at the start of a launch, that a resume compares."""

    seed: int
    batch_size: int
    frozen: list[str]
    freeze_batch_norm: bool | list[str]
    devices: str
    per_device: bool  # a checkpoint may lack it: read it with `was_per_device`
    precision: str
    accumulate: int
    ema_decay: float | None
    dense: bool
    hyperparams: dict[str, float]
    update: TracedUpdate | None  # None before format 6
    packages: dict[str, str]  # the version of each that was installed
    data: Data | None  # None before format 3
    validation: dict[str, Data]  # by its callback's key


def was_per_device(experiment: Mapping[str, Any]) -> bool:
    """Where it is not recorded, `SyncMultiDeviceTrainer` ran several devices in no other way."""
    is_sync_on_several = re.fullmatch(r".* devices( in \d+ processes)?", experiment["devices"])
    return bool(experiment.get("per_device", is_sync_on_several))


class Parent(TypedDict):
    """The checkpoint that a `Branch` began from."""

    path: str
    step: int


class Origin(TypedDict):
    parent: Parent | None
    session_inits: list[str]
    slurm_job: str | None
    has_saver: bool  # False if no callback has ever asked for checkpoints


class SavedProgress(TypedDict):
    step: int
    epoch: int
    epoch_end: int
    steps_per_epoch: int
    epoch_is_a_pass: bool
    max_epoch: int | None
    max_steps: int | None
    position: list[Any]
    pending_hooks: list[tuple[str, str]]
    stop_reason: str | None


class Journal(TypedDict):
    """What a rollback must not undo."""

    skips: list[list[int]]  # a step, and how many batches are left out after it
    commands: dict[str, dict[str, float]]  # by its name, each obeyed command and what it set
    held: dict[str, list[Any]]  # for a hyperparameter that a command set: that step, and its value


Series = dict[str, list[Any]]
"""By its name, each stat's array of steps and array of values."""


class Block(TypedDict):
    """Where in history.bin some points are."""

    offset: int
    size: int
    sha256: str


class Rollback(TypedDict):
    """rollback.json: the latest rollback, written before it moves any checkpoint aside."""

    step: int  # that it goes back to
    text: str
    journal: Journal


class SavedStats(TypedDict):
    series: Series  # all points, or only the last if there is an archive
    archive: Block | None
    extremes: dict[str, list[float]]
    put_at: dict[str, int]
    quiet: list[str]


class Best(TypedDict):
    stat: str
    value: float
    averaged: bool
    is_last: bool  # from the validation of a run that ended in mid-epoch; absent before format 6


class SavedRun(NamedTuple):
    """What a checkpoint holds of the host's side of a run.

    `callbacks` has each one's state, still encoded: a custom pytree can only be decoded with the
    callback's help. For each that has no `state_dict`, `attributes` has a digest of its "settings"
    and the encoded "values" of those that have changed. The arrays of both are in `arrays`.
    """

    experiment: Experiment
    origin: Origin
    progress: SavedProgress
    unfreezing: Unfreezing
    journal: Journal
    stats: SavedStats
    callbacks: dict[str, Any]
    attributes: dict[str, dict[str, Any]]
    arrays: dict[str, Any]


_RUN_PARTS = ("experiment", "origin", "progress", "unfreezing", "journal", "stats")


def encode_callbacks(
    states: Mapping[str, Any], classes: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the `callbacks` and `arrays` of a `SavedRun`, and fills `classes`."""
    arrays: dict[str, Any] = {}
    places = {key: f"{RUN}/callbacks/{key}" for key in states}
    return {k: values.encode(x, arrays, places[k], classes) for k, x in states.items()}, arrays


def encode(
    step: int, state: TrainState, evaluation: Params, run: SavedRun | None, best: Best | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the contents of checkpoint.json, and the arrays by their names."""
    arrays = named({**{part: getattr(state, part) for part in STATE_PARTS}, EVALUATION: evaluation})
    contents: dict[str, Any] = {"step": step, **({BEST: best} if best else {})}
    if run is not None:
        arrays |= run.arrays
        parts = {
            key: values.encode(getattr(run, key), arrays, f"{RUN}/{key}") for key in _RUN_PARTS
        }
        contents[RUN] = {**parts, "callbacks": run.callbacks, "attributes": run.attributes}
    return contents, arrays


def decode(run: Mapping[str, Any], arrays: dict[str, Any]) -> SavedRun:
    parts = {key: values.decode(run[key], arrays) for key in _RUN_PARTS}
    return SavedRun(
        **parts, callbacks=run["callbacks"], attributes=run["attributes"], arrays=arrays
    )
