"""Stopping or rescuing a run that has diverged."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

from flowtrain._util.checks import whole_number

from ..run.callback import Builtin, Monitor, Record

_WINDOW, _LEAST_HISTORY = 100, 20


class NaNCheck(Builtin, Monitor):
    """Ends the run with a `FloatingPointError` if the loss is NaN or infinite.

    It hears a few steps late, but always before the next validation or checkpoint.
    """

    def process_scalars(self, records: Sequence[Record]) -> None:
        for step, _, scalars in records:
            if not math.isfinite(loss := scalars.get("loss", 0.0)):
                self._run.diverged(f"The loss is {loss} at step {step}.", step)


class DivergenceGuard(Builtin, Monitor):
    """On NaN or a loss spike, goes back to a healthy checkpoint and skips the batches to blame.

    Those are the last `skip_batches` up to the bad step: a bad update shows only in the next loss.
    A spike exceeds the highest of the last 100 losses by `spike` times their range; None ignores
    spikes. After `max_tries` rollbacks in a run, the next divergence is an error.
    """

    def __init__(
        self, *, max_tries: int = 3, spike: float | None = 10.0, skip_batches: int = 2
    ) -> None:
        if spike is not None and not spike > 0:
            raise ValueError(f"spike must be above 0, or None, but it is {spike}.")
        self._policy = (
            whole_number("skip_batches", skip_batches),
            whole_number("max_tries", max_tries),
        )
        self._spike = spike
        self._recent: deque[float] = deque(maxlen=_WINDOW)

    def _prepare(self) -> None:
        self._run.guard = self._policy

    def before_train(self) -> None:
        if self._run.saving.regular is None or self._run.saving.regular.keep == 1:
            raise ValueError(
                "DivergenceGuard needs checkpoints, of which the newest may be spoilt. Add a "
                "ModelSaver to the callbacks, with max_to_keep of 2 or more."
            )
        self._run.saving.unsaved |= not self.global_step  # a checkpoint to go back to

    def process_scalars(self, records: Sequence[Record]) -> None:
        for step, _, scalars in records:
            if (loss := scalars.get("loss")) is None:
                continue
            if not math.isfinite(loss) or self._is_spike(loss):
                self._run.diverged(f"The loss is {loss:.4g} at step {step}.", step)
            self._recent.append(loss)

    def _is_spike(self, loss: float) -> bool:
        if self._spike is None or len(self._recent) < _LEAST_HISTORY or loss <= self._recent[-1]:
            return False
        low, high = min(self._recent), max(self._recent)
        return loss > high + self._spike * max(high - low, 0.1 * abs(high), 1e-8)

    def state_dict(self) -> Any:
        return list(self._recent)

    def load_state_dict(self, state: Any) -> None:
        self._recent = deque(state, _WINDOW)
