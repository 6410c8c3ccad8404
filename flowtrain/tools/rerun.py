"""What is asked of a run afterwards: its steps with new callbacks, or one step's state."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from .._util.checks import Refusal, choices, whole_number
from .._util.log import logger
from .._util.text import without_number
from ..callbacks import Callback, JSONWriter, ProgressBar, SampleWriter, TFEventWriter
from ..config import TrainConfig
from ..loop.hooks.hooks import with_wrapped
from ..loop.stats.monitors import Monitors
from ..model.state import Batch
from ..parallel import processes
from ..parallel.layout import Layout
from ..rundir import reruns
from .replayer import replaying
from .timeline import Timeline


def rerun(
    config: TrainConfig,
    layout: Layout,
    timeline: Timeline,
    callbacks: Sequence[Callback],
    start: int,
    stop: int | None,
) -> Monitors:
    if not isinstance(callbacks, list | tuple):
        raise TypeError(f"rerun takes a list, such as [LayerStats()], but got {callbacks!r:.80}.")
    start = whole_number("start", start, minimum=0) or timeline.began_after()
    timeline.check_has(stop := max(timeline.last_step, start + 1) if stop is None else stop)
    if stop <= start:
        raise Refusal(f"There is no step after {start} and up to {stop}. Give the earlier first.")
    folder = reruns.folder_of(
        timeline.folder, processes.gather(reruns.count(timeline.folder))[0] + 1
    )
    with replaying(config, layout, timeline, start + 1, folder) as replayer:
        replayer.is_strict = True
        if replayer.first_step <= start and processes.is_chief():
            print(f"First replaying steps {replayer.first_step} to {start}.", flush=True)
        writers = ProgressBar(), JSONWriter(), SampleWriter(), TFEventWriter()
        replayer.add_callbacks([*callbacks, *writers], start)
        replayer.end_at(stop)
        matches, verdict = replayer.compare()
    (logger.info if matches else logger.warning)("%s", verdict)
    logger.info("What the callbacks have logged is in %s.", folder)
    return replayer.run.monitors


def gained(config: TrainConfig, timeline: Timeline, start: int) -> list[Callback]:
    """The config's callbacks of which the run lacked a kind, but for those that steer or save."""
    keys = timeline.callbacks_at(start + 1)
    if keys is None:
        raise Refusal(
            f"{timeline.folder} has no record of the run's callbacks. Name the new ones with "
            "--callbacks."
        )
    now = Counter(map(_kind, {id(x): x for x in with_wrapped(config.callbacks)}.values()))
    new = now - Counter(map(without_number, keys))
    logging = [one for one in config.callbacks if one.phase not in ("decide", "save")]
    return [one for one in logging if _kind(one) in new]


def named(config: TrainConfig, names: Sequence[str]) -> list[Callback]:
    """The config's callbacks that have, or wrap one that has, one of these keys or classes."""
    own = config.callbacks
    known = [{n for x in with_wrapped([one]) for n in (_kind(x), type(x).__name__)} for one in own]
    for name in set(names).difference(*known):
        raise Refusal(f"The script has no callback {name!r}. {choices(name, set().union(*known))}")
    return [one for one, its in zip(own, known, strict=True) if its.intersection(names)]


def _kind(callback: Callback) -> str:
    """Its key in a run, without the number that tells two of a kind apart."""
    wrapped = callback.wrapped_callback
    return without_number(callback.state_key) + (f"({_kind(wrapped)})" if wrapped else "")


class Replay(NamedTuple):
    """One past step of a run, as `trainer.replay` returns it.

    Attributes:
        state: What the step began with, as `trainer.state` was but with NumPy arrays.
        batch: What it trained on, after all the dataflow's stages. With several processes, this
            may be only this one's part.
        loss: The loss that it has had in the replay.
        matches_log: True if every replayed loss is the logged one, bit for bit. It is None if the
            run has logged none of them.
    """

    state: Any
    batch: Batch
    loss: float
    matches_log: bool | None


def replay(config: TrainConfig, layout: Layout, timeline: Timeline, step: int) -> Replay:
    with replaying(config, layout, timeline, step) as replayer:
        replayer.go_to(step)
        learner = replayer.run.learner
        state = learner.trainable.users_state(jax.tree.map(_on_host, learner.state._replace()))
        loss = replayer.take_step()
        matches, verdict = replayer.compare()
    if not matches:
        logger.warning("%s", verdict)
    return Replay(state, replayer.batch, loss, matches)


def _on_host(array: Any) -> Any:
    is_key = jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key)
    return array.copy() if is_key else processes.to_host(array)
