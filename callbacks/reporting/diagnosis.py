"""Where the time goes."""

import math
import resource
import sys
from collections.abc import Mapping
from typing import NamedTuple

import jax

from flowtrain._util.checks import usable_cores, whole_number
from flowtrain._util.log import FILE_ONLY, logger

from ..base import Callback

_DEVICE = "device"
_NOTABLE, _MARGIN = 0.3, 0.1
_ADVICE = {
    "data": (
        "waiting for data",
        "Put PrefetchData last in the dataflow, with more workers or processes=True. "
        "TestDataSpeed times the flow alone.",
    ),
    "live data": (
        "making live batches",
        "LiveData is never prefetched, so only a quicker function helps.",
    ),
    "compiling": (
        "compiling again",
        "The batch's shape keeps changing. Pad to a few fixed shapes, as BucketByLength does.",
    ),
    "saving": (
        "saving checkpoints",
        "Save less often: PeriodicTrigger(ModelSaver(), every_seconds=900).",
    ),
}


class _Span(NamedTuple):
    """A stretch of training, and the seconds that each activity took in it."""

    steps: int = 0
    seconds: Mapping[str, float] = {}

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    def plus(self, other: "_Span", times: int = 1) -> "_Span":
        changed = {k: self.seconds.get(k, 0) + times * x for k, x in other.seconds.items()}
        return _Span(self.steps + times * other.steps, {**self.seconds, **changed})

    def shares(self) -> dict[str, float]:
        """The largest comes first."""
        ranked = sorted(self.seconds, key=lambda kind: -self.seconds[kind])
        return {kind: self.seconds[kind] / self.total for kind in ranked}


class Verdict(Callback):
    """Says where the time goes and what to try, and speaks again whenever that changes.

    Each epoch's shares, throughput and peak memory go to log.log.

    Args:
        min_seconds: The least training time that it judges. Shorter epochs are added up, except
            for a launch's first, in which one-off costs such as compiling would dominate.

    Examples:
        >>> default_callbacks = [Verdict(min_seconds=60)]
    """

    phase, provides, not_saved = "report", (), ("_culprit",)

    def __init__(self, *, min_seconds: float = 10.0) -> None:
        if not min_seconds >= 0:
            raise ValueError(f"min_seconds must be at least 0, but it is {min_seconds}.")
        self._min_seconds = min_seconds

    def before_train(self) -> None:
        self._culprit: str | None = None
        self._launch = _Span()  # up to the last trigger
        self._unjudged = _Span()

    def trigger(self) -> None:
        epoch = _Span(*self.trainer.timings).plus(self._launch, times=-1)
        if epoch.steps <= 0 or not epoch.total:
            return
        logger.info("%s", self._summary(epoch), extra=FILE_ONLY)
        if self._launch.steps or epoch.total >= self._min_seconds:
            self._unjudged = self._unjudged.plus(epoch)
            if self._unjudged.total >= self._min_seconds:
                self._judge(self._unjudged)
                self._unjudged = _Span()
        # Read again, so that the verdict never blames its own printing.
        self._launch = _Span(*self.trainer.timings)

    def _summary(self, span: _Span) -> str:
        rate = span.steps * self.trainer.batch_size / span.total
        parts = ", ".join(f"{kind} {x:.0%}" for kind, x in span.shares().items() if x >= 0.01)
        return (
            f"{rate:,.{2 if rate < 10 else 0}f} examples/s; {parts}; peak memory {self._memory()}."
        )

    def _judge(self, span: _Span) -> None:
        shares = span.shares()
        culprit = next((k for k in shares if k != _DEVICE and shares[k] >= _NOTABLE), _DEVICE)
        if self._changed(culprit, shares):
            self._culprit = culprit
            what, advice = self._advice(culprit, span.seconds.get(_DEVICE, 0) / span.steps)
            verdict = f"{shares.get(culprit, 0):.0%} of the time goes to {what}."
            self.trainer.set_status(verdict)
            logger.info("Verdict: %s %s\n  %s", verdict, advice, self._summary(span))

    def _changed(self, culprit: str, shares: Mapping[str, float]) -> bool:
        """With a margin, so that a close call is not announced again after every epoch."""
        if self._culprit in (None, _DEVICE):
            return culprit != self._culprit
        rival = _NOTABLE if culprit == _DEVICE else shares[culprit]
        return shares.get(self._culprit or "", 0) < rival - _MARGIN

    def _advice(self, culprit: str, step_seconds: float) -> tuple[str, str]:
        if culprit in _ADVICE:
            return _ADVICE[culprit]
        if culprit != _DEVICE:
            return (
                f"the callback {culprit}",
                "Run it less often with PeriodicTrigger, or make it do less.",
            )
        devices, advice = self.trainer.arrays.step.devices(), "Nothing else holds it up."
        if next(iter(devices)).platform != "cpu":
            advice += ' Try precision="bf16".' * (self.trainer.config.precision == "fp32")
        elif len(devices) == 1 < usable_cores() and step_seconds > 0.02:
            advice += " On a CPU, devices=2 for the trainer often makes such a step quicker."
        return "the step itself", advice

    def _memory(self) -> str:
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
        stats = [device.memory_stats() for device in jax.local_devices()]
        peaks = ", ".join(f"{one['peak_bytes_in_use'] / 1e9:.2f}" for one in stats if one)
        return f"{host / 1e9:.2f} GB" + f" on the host and {peaks} GB on its devices" * bool(peaks)


class Profiler(Callback):
    """Traces some steps, for TensorBoard's profile tab or Perfetto.

    Args:
        start: The step after which the trace begins.
        steps: How many steps it covers.
    """

    provides, not_saved = (), ("_tracing",)

    def __init__(self, start: int = 10, steps: int = 5) -> None:
        self._start = whole_number("start", start)
        self._end = start + whole_number("steps", steps)
        self._tracing = False

    def next_trigger_step(self) -> float:
        return next((s for s in (self._start, self._end) if s > self.global_step), math.inf)

    def trigger_step(self, metrics: Mapping[str, float]) -> None:
        if self.global_step == self._start and not self._tracing:
            jax.block_until_ready(self.trainer.arrays)
            jax.profiler.start_trace(self.trainer.local_path("plugins").parent)
            self._tracing = True
        elif self.global_step == self._end and self._tracing:
            jax.block_until_ready(self.trainer.arrays)
            self._stop_trace()

    def on_close(self) -> None:
        self._stop_trace()

    def _stop_trace(self) -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
            logger.info("Wrote a trace to %s.", self.trainer.log_dir / "plugins/profile")
