"""Where the time goes."""

import math
import resource
import sys
from collections.abc import Mapping

import jax

from flowtrain._util.checks import usable_cores, whole_number

from ..run.callback import Builtin
from ..run.log import FILE_ONLY, logger
from ..run.timer import COMPILING, DATA, DEVICE, SAVING

_NOTABLE, _MARGIN = 0.3, 0.1
_ADVICE = {
    DATA: (
        "waiting for data",
        "Put PrefetchData last in the dataflow, with more workers or processes=True. "
        "TestDataSpeed times the flow alone.",
    ),
    COMPILING: (
        "compiling again",
        "The batch's shape keeps changing. Pad to a few fixed shapes, as BucketByLength does.",
    ),
    SAVING: (
        "saving checkpoints",
        "Save less often: PeriodicTrigger(ModelSaver(), every_seconds=900).",
    ),
}


class Verdict(Builtin):
    """Says where the time goes, and what to try: after the first epoch and whenever that changes.

    Each epoch's shares, throughput and peak memory go to log.log.
    """

    phase = "report"

    def before_train(self) -> None:
        self._culprit: str | None = None

    def trigger(self) -> None:
        spent, steps = dict(self._run.timer.seconds), self.global_step - self._run.timer.from_step
        if steps <= 0 or not (total := sum(spent.values())):
            return
        shares = {kind: seconds / total for kind, seconds in spent.items()}
        rate = steps * self._run.learner.batch_size / total
        ranked = sorted(shares, key=lambda kind: -shares[kind])
        parts = ", ".join(f"{kind} {shares[kind]:.0%}" for kind in ranked if shares[kind] >= 0.01)
        summary = f"{rate:,.0f} examples/s; {parts}; peak memory {self._memory()}."
        culprit = next((k for k in ranked if k != DEVICE and shares[k] >= _NOTABLE), DEVICE)
        if self._changed(culprit, shares):
            self._culprit = culprit
            what, advice = self._advice(culprit, spent.get(DEVICE, 0) / steps)
            self._run.steering.verdict = f"{shares.get(culprit, 0):.0%} of the time goes to {what}."
            logger.info("Verdict: %s %s\n  %s", self._run.steering.verdict, advice, summary)
        else:
            logger.info("%s", summary, extra=FILE_ONLY)
        self._run.timer.restart()  # last, so that the verdict never blames its own printing

    def _changed(self, culprit: str, shares: Mapping[str, float]) -> bool:
        """With a margin, so that a close call is not announced again after every epoch."""
        if self._culprit in (None, DEVICE):
            return culprit != self._culprit
        rival = _NOTABLE if culprit == DEVICE else shares[culprit]
        return shares.get(self._culprit or "", 0) < rival - _MARGIN

    def _advice(self, culprit: str, step_seconds: float) -> tuple[str, str]:
        if culprit in _ADVICE:
            return _ADVICE[culprit]
        if culprit != DEVICE:
            return (
                f"the callback {culprit}",
                "Run it less often with PeriodicTrigger, or make it do less.",
            )
        learner, advice = self._run.learner, "Nothing else holds it up."
        if learner.layout.devices[0].platform != "cpu":
            advice += ' Try precision="bf16".' * (learner.precision == "fp32")
        elif len(learner.layout.devices) == 1 < usable_cores() and step_seconds > 0.02:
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


class Profiler(Builtin):
    """Traces `steps` steps after step `start`, for TensorBoard's profile tab or Perfetto."""

    def __init__(self, start: int = 10, steps: int = 5) -> None:
        self._start = whole_number("start", start)
        self._end = start + whole_number("steps", steps)
        self._tracing = False

    def _next_step(self) -> float:
        return next((s for s in (self._start, self._end) if s > self.global_step), math.inf)

    def trigger_step(self, metrics: Mapping[str, float]) -> None:
        if self.global_step == self._start and not self._tracing:
            jax.block_until_ready(self.trainer.state)
            jax.profiler.start_trace(self._run.folder.path)
            self._tracing = True
        elif self.global_step == self._end and self._tracing:
            jax.block_until_ready(self.trainer.state)
            self._close()

    def _close(self) -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
            logger.info("Wrote a trace to %s.", self._run.folder.path / "plugins/profile")
