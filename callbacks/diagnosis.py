"""Where the time goes."""

import math
import resource
import sys
from collections.abc import Mapping

import jax

from flowtrain._util.checks import usable_cores, whole_number
from flowtrain._util.log import FILE_ONLY, logger

from .base import Callback

_DEVICE = "device"
_NOTABLE, _MARGIN = 0.3, 0.1
_ADVICE = {
    "data": (
        "waiting for data",
        "Put PrefetchData last in the dataflow, with more workers or processes=True. "
        "TestDataSpeed times the flow alone.",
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


class Verdict(Callback):
    """Says where the time goes, and what to try: after the first epoch and whenever that changes.

    Each epoch's shares, throughput and peak memory go to log.log.
    """

    phase, provides = "report", ()

    def before_train(self) -> None:
        self._culprit: str | None = None
        self._steps = 0
        self._seconds: Mapping[str, float] = {}

    def trigger(self) -> None:
        timings = self.trainer.timings
        steps = timings.steps - self._steps
        spent = {kind: x - self._seconds.get(kind, 0) for kind, x in timings.seconds.items()}
        if steps <= 0 or not (total := sum(spent.values())):
            return
        shares = {kind: seconds / total for kind, seconds in spent.items()}
        rate = steps * self.trainer.batch_size / total
        ranked = sorted(shares, key=lambda kind: -shares[kind])
        parts = ", ".join(f"{kind} {shares[kind]:.0%}" for kind in ranked if shares[kind] >= 0.01)
        summary = f"{rate:,.0f} examples/s; {parts}; peak memory {self._memory()}."
        culprit = next((k for k in ranked if k != _DEVICE and shares[k] >= _NOTABLE), _DEVICE)
        if self._changed(culprit, shares):
            self._culprit = culprit
            what, advice = self._advice(culprit, spent.get(_DEVICE, 0) / steps)
            verdict = f"{shares.get(culprit, 0):.0%} of the time goes to {what}."
            self.trainer.set_status(verdict)
            logger.info("Verdict: %s %s\n  %s", verdict, advice, summary)
        else:
            logger.info("%s", summary, extra=FILE_ONLY)
        # Read again, so that the verdict never blames its own printing.
        self._steps, self._seconds = self.trainer.timings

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
        devices, advice = self.trainer.state.step.devices(), "Nothing else holds it up."
        if next(iter(devices)).platform != "cpu":
            advice += ' Try precision="bf16".' * (self.trainer.config.precision == "fp32")
        elif len(devices) == 1 < usable_cores() and step_seconds > 0.02:
            advice += " On a CPU, devices=2 for the trainer often makes such a step quicker."
        return "the step itself", advice

    def _memory(self) -> str:
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
        peak = max(
            (device.memory_stats() or {}).get("peak_bytes_in_use", 0)
            for device in jax.local_devices()
        )
        return f"{host / 1e9:.2f} GB" + (
            f" on the host and {peak / 1e9:.2f} GB on a device" if peak else ""
        )


class Profiler(Callback):
    """Traces some steps, for TensorBoard's profile tab or Perfetto.

    Args:
        start: The step after which the trace begins.
        steps: How many steps it covers.
    """

    provides = ()

    def __init__(self, start: int = 10, steps: int = 5) -> None:
        self._start = whole_number("start", start)
        self._end = start + whole_number("steps", steps)
        self._tracing = False

    def next_trigger_step(self) -> float:
        return next((s for s in (self._start, self._end) if s > self.global_step), math.inf)

    def trigger_step(self, metrics: Mapping[str, float]) -> None:
        if self.global_step == self._start and not self._tracing:
            jax.block_until_ready(self.trainer.state)
            jax.profiler.start_trace(self.trainer.log_dir)
            self._tracing = True
        elif self.global_step == self._end and self._tracing:
            jax.block_until_ready(self.trainer.state)
            self._stop_trace()

    def on_close(self) -> None:
        self._stop_trace()

    def _stop_trace(self) -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
            logger.info("Wrote a trace to %s.", self.trainer.log_dir / "plugins/profile")
