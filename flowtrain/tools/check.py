"""What a config would cost to train, and a setting with which it fits, found from shapes alone."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterator
from typing import Any

from .._util.trees import named
from ..callbacks import StepCallback
from ..checkpoint.store import RunCheckpoints
from ..config import TrainConfig
from ..dataflow.core import batches
from ..dataflow.core.datapoints import Part
from ..dataflow.iterables import RanOut, reader_for
from ..dataflow.reader import Reader
from ..dataflow.stages.padding import largest_batch
from ..evaluation.memory import validations
from ..learner import memory
from ..learner.budget import Budget
from ..learner.learner import plan_learner
from ..loop.hooks.hooks import with_wrapped
from ..loop.start.origin import Origin
from ..model.networks.network import Pretrained
from ..model.state import Batch
from ..model.step_model import StepModel
from ..parallel.layout import Layout
from ..parallel.sharding import fully_sharded
from ..rundir.folder import RunFolder
from ..rundir.storage.locations import Location

_LOADING_SECONDS, _MOST_BATCHES = 3.0, 2000


class _DryRun:
    """A config's planned learner, with its validations compiled."""

    def __init__(
        self, config: TrainConfig, layout: Layout, batch: Batch, pretrained: Pretrained
    ) -> None:
        self.config, self.layout, self._batch, self._pretrained = config, layout, batch, pretrained
        count = 1 if config.accumulate == "auto" else config.accumulate
        settings = dataclasses.replace(config, accumulate=count)
        self.learner = plan_learner(settings, layout, batch, pretrained, is_dry=True)
        self.callbacks = with_wrapped([*config.callbacks, *config.default_callbacks])
        self.validations = validations(self.learner, self.callbacks)
        self.measured = [one.measured(one.batch) for one in self.validations]
        self.budget = self.budget_with(self.measured)

    def budget_with(self, validations: list[tuple[str, float]]) -> Budget:
        return Budget(self.learner, self._batch, self.config.device_memory, validations)

    def changed(self, layout: Layout, **settings: Any) -> "_DryRun":
        config = dataclasses.replace(self.config, **settings)
        return _DryRun(config, layout, self._batch, self._pretrained)


def check(config: TrainConfig, layout: Layout, folder: Location) -> bool:
    """Prints the figures as they come. Returns False if training needs more than a device has."""
    seed = int(config.seed)
    with contextlib.closing(reader_for(config.dataflow, seed, layout.share)) as reader:
        stores = RunCheckpoints(RunFolder(folder))
        origin = Origin(stores, config.session_init, resume=False)
        first = reader.first_batch(training=True)
        batch = largest_batch(config.dataflow, seed, layout.share, first, training=True)
        dry = _DryRun(config, layout, batch, origin.pretrained)
        learner = dry.learner
        step, params = learner.compiled, named(learner.state.params)
        total = learner.parameter_count
        trained = total - sum(params[name].size for name in learner.live.treatment.untrained)
        _say(f"Batches of {learner.batch_size} on {layout}.")
        _say(f"{total:,} parameters, {trained:,} of them trained.")
        _say(f"{step.flops(step.example[2]):.3g} floating-point operations in a step.")
        fits = _report_memory(dry)
        if not reader.is_live:  # which may need the model and the callbacks
            rate = _batches_per_second(reader, learner.steps_per_call)
            examples = rate * learner.batch_size
            _say(f"The loader gives {rate:,.1f} batches, or {examples:,.0f} examples, a second.")
    if not fits:
        _say("It does not fit.")
        _say(_remedy(dry))
    return fits


def _say(text: str) -> None:
    print(text, flush=True)


def _report_memory(dry: _DryRun) -> bool:
    budget = dry.budget
    if dry.config.accumulate == "auto" and (count := budget.fewest_micro_batches()):
        _say(f'accumulate="auto" takes {count}, the fewest micro-batches that fit.')
    sizes = budget.sizes()
    _say(f"Memory on each device:\n{memory.listing(sizes, budget.limit)}")
    for name, size in dry.measured:
        if name not in sizes:
            _say(f"{memory.readable(size):>12}  at other times, in place of the step: {name}")
    if any(isinstance(callback.validates_on, Iterator) for callback in dry.callbacks):
        _say("Validation on an iterator is not counted, since it can be read only once.")
    if dry.config.freeze or any(isinstance(one, StepCallback) for one in dry.callbacks):
        _say('What callbacks add to the step or unfreeze is counted only by accumulate="auto".')
    return budget.fits(sizes)


def _remedy(dry: _DryRun) -> str:
    """A change with which the compiled step and validations fit, or why there is none."""
    if isinstance(dry.config.model, StepModel):
        return (
            "flowtrain has no setting that shrinks a StepModel's step, which it does not look "
            "into. Change the batch size or your train_step, and check again."
        )
    why = "No count of micro-batches fits"
    for candidate, changes in _candidates(dry):
        try:
            if found := _fitting(candidate, changes):
                return found
        except ValueError as refusal:  # the loss or the batch cannot be cut into parts
            why = f"It cannot have micro-batches: {refusal}\nThe whole batch does not fit"
    return (
        f"{why}, even with remat and with the state split as far as these devices allow. It needs "
        "more devices, a smaller model or smaller examples."
    )


def _candidates(dry: _DryRun) -> Iterator[tuple[_DryRun, list[str]]]:
    """Configs that save more and more memory, each with its changes. `accumulate` is left open."""
    yield dry, []
    remat = ["remat=True"] * (not dry.config.remat)
    if remat:
        yield dry.changed(dry.layout, remat=True), remat
    if (layout := fully_sharded(dry.layout)) is not None:
        fsdp = f"a ShardedTrainer's fsdp={layout.slices}"
        yield dry.changed(layout), [fsdp]
        if remat:
            yield dry.changed(layout, remat=True), [*remat, fsdp]


def _fitting(dry: _DryRun, changes: list[str]) -> str | None:
    """Adds the fewest micro-batches that fit, and halves validation's batches as need be."""
    held, measured = dry.budget.held(), []
    if not dry.budget.fits(held):
        return None
    for one, (name, size) in zip(dry.validations, dry.measured, strict=True):
        batch = one.batch
        while not dry.budget.fits({**held, name: size}) and _can_halve(batch):
            batch = batches.rows_of(batch, slice(batches.size_of(batch) // 2))
            name, size = one.measured(batch)
        if batch is not one.batch:
            changes = [*changes, f"batches of {batches.size_of(batch)} for {one.name}"]
        measured.append((name, size))
    budget = dry.budget_with(measured)
    if (count := budget.fewest_micro_batches()) is None:
        return None
    if dry.config.accumulate not in (count, "auto"):
        changes = [f"accumulate={count}", *changes]
    total = memory.readable(sum(budget.sizes().values()))
    return f"It fits with {' and '.join(changes)}: {total} on each device."


def _can_halve(batch: Batch) -> bool:
    return batches.has_rows(batch) and batches.size_of(batch) > 1 and not isinstance(batch, Part)


def _batches_per_second(reader: Reader, width: int) -> float:
    with contextlib.closing(reader.training_batches(width=width)) as loaded:
        next(loaded)  # which waits for the workers to start
        began, count = time.perf_counter(), 0
        with contextlib.suppress(RanOut):
            for _ in itertools.islice(loaded, _MOST_BATCHES):
                count += 1
                if time.perf_counter() - began > _LOADING_SECONDS:
                    break
        return count / (time.perf_counter() - began)
