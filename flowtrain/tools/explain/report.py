"""Choosing the step to explain, replaying the run up to it, and saying what is found there."""

import contextlib
import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from ..._util.checks import Refusal
from ..._util.text import printable, some
from ..._util.trees import named
from ...config import TrainConfig
from ...parallel import processes
from ...parallel.layout import Layout
from ...rundir import status
from ...rundir.storage.locations import Location
from ..replayer import Replayer, replaying
from ..timeline import Timeline
from . import nan, spike
from .examples import Examples


def explain(config: TrainConfig, layout: Layout, folder: Location, step: int | None) -> None:
    """Prints the report line by line, since each may take a while."""
    if not processes.is_alone():
        raise Refusal("It runs in a single process. Start it as one task.")
    timeline, step, why = _choose(folder, step)
    for line in itertools.chain([why] if why else [], _report(config, layout, timeline, step)):
        print(printable(line), flush=True)


def _choose(run: Location, step: int | None) -> tuple[Timeline, int, str]:
    """Returns the timeline and the step to explain, with a sentence on why those."""
    timeline = Timeline.of(run)
    losses, abandoned = timeline.logged["loss"], timeline.before_rollback()
    failed = min((at for at, loss in losses.items() if not math.isfinite(loss)), default=None)
    failed = failed or _reported_step(run)
    if step is None and failed:
        return timeline, failed, f"The run diverged at step {failed}."
    if abandoned and step in (None, abandoned.last_step) and not (step and step == failed):
        why = (
            f"The run was rolled back for step {abandoned.last_step}. This is that step as it was."
        )
        return abandoned, abandoned.last_step, why
    if step is not None:
        timeline.check_has(step)
        kept = "The run was rolled back, and this is the step that it kept." * bool(abandoned)
        return timeline, step, kept
    if not losses:
        raise Refusal(f"{run} has logged no loss. Name the step to look at with --step.")
    step = spike.largest(losses)
    return timeline, step, f"No loss is NaN. The sharpest rise is at step {step}."


def _reported_step(run: Location) -> int | None:
    """The step that the run ended for, which may have logged only finite losses."""
    with contextlib.suppress(OSError, ValueError):
        return status.read(run).diverged_step
    return None


def _report(config: TrainConfig, layout: Layout, timeline: Timeline, step: int) -> Iterator[str]:
    was_finite = math.isfinite(timeline.logged["loss"].get(step, 0))
    # A NaN loss mostly comes from its own step or the one before. If not, every step is checked.
    for first_checked in (step - 1, 0):
        looks = [spike.Look(at) for at in (step, step - 1) if at]
        with replaying(config, layout, timeline, step) as replayer:
            yield f"Replaying from step {replayer.first_step}."
            replayer.add_callbacks(looks, replayer.first_step - 1)
            replayer.go_to(max(first_checked, replayer.first_step))
            if replayer.run.learner.is_finite():
                yield from _search(replayer, step, looks, was_finite)
                return
            if first_checked <= replayer.first_step:
                yield _bad_state(replayer, "The run began with")
                return
            yield f"The state is not finite by step {first_checked}, so the cause lies before it."


def _search(
    replayer: Replayer, last: int, looks: list[spike.Look], was_finite: bool
) -> Iterator[str]:
    learner, progress = replayer.run.learner, replayer.run.progress
    while True:
        state, before = jax.tree.map(jnp.copy, learner.live.donated), replayer.batch
        start, loss = progress.position, replayer.take_step()
        is_bad = not (math.isfinite(loss) and learner.is_finite())
        if is_bad or progress.step == last:
            break
        revision = learner.live.revision
        replayer.go_to(progress.step + 1)
        if learner.live.revision != revision and not learner.is_finite():
            yield _bad_state(replayer, f"After step {progress.step}, a callback set")
            return
    yield replayer.compare()[1]
    yield ""
    dataflow = replayer.run.config.dataflow
    examples = Examples(replayer.batch, start, progress.position, dataflow, learner.trainable.seed)
    if is_bad:
        yield f"Step {progress.step} is the first to give NaN or infinity. Its loss is {loss:.4g}."
        yield from nan.explain(learner, state, examples, before)
        return
    if not was_finite:
        raise Refusal(f"The replay does not diverge at step {last}, so it cannot tell why.")
    yield f"Step {last} has a loss of {loss:.4g}, and gives no NaN."
    now, *earlier = looks
    yield from spike.explain(now, next(iter(earlier), None), examples)


def _bad_state(replayer: Replayer, who: str) -> str:
    arrays = named(replayer.run.learner.live.donated)
    floats = {name: x for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.inexact)}
    bad = [name for name, x in floats.items() if not jnp.isfinite(x).all()]
    return f"{who} NaN or infinity in {some(bad, 3)}."
