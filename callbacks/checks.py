"""Stopping or rescuing a run that has diverged."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

from flowtrain._util.checks import whole_number
from flowtrain._util.text import how_to_explain
from flowtrain.dataflow.core.warn import warn_once

from .base import Event, Monitor, Record

_WINDOW, _LEAST_HISTORY = 100, 20
_MOST_ZEROS = 100


class NaNCheck(Monitor):
    """Ends the run with a `FloatingPointError` if the loss is NaN or infinite.

    It learns of that a few steps late, but always before the next validation or checkpoint. With a
    `DivergenceGuard`, the run is rolled back instead.

    A batch with no weight has a loss of 0. If that lasts for an epoch, for 100 steps or for the
    whole run, it warns.
    """

    not_saved = ("_zeros",)
    _zeros = 0  # the steps in a row whose loss was 0

    def process_scalars(self, records: Sequence[Record]) -> None:
        for step, _, scalars in records:
            if (loss := scalars.get("loss")) is None:
                continue
            if not math.isfinite(loss):
                self.trainer.report_divergence(step, f"The loss is {loss} at step {step}.")
            self._zeros = 0 if loss else self._zeros + 1
            if not loss and self._zeros >= min(self.trainer.progress.steps_per_epoch, _MOST_ZEROS):
                self._warn_of_zeros()

    def after_train(self) -> None:
        if 0 < self._zeros == self.global_step:
            self._warn_of_zeros()

    def _warn_of_zeros(self) -> None:
        warn_once(
            "The training loss stays at exactly 0, as it does if no example has any weight. Check "
            "the mask in loss(), and that padding or truncation leaves some labels."
        )


class DivergenceGuard(Monitor):
    """On NaN or a loss spike, goes back to a healthy checkpoint and skips the batches to blame.

    It needs a `ModelSaver` that keeps two checkpoints or more.

    Args:
        max_tries: After so many rollbacks in a run, the next divergence is an error.
        spike: A loss is a spike if it exceeds the highest of the last 100 by this many times
            their range. With None, only NaN and infinity count.
        skip_batches: How many batches to leave out, up to and including the bad step's. A bad
            update shows only in the next step's loss, hence the default of 2.
    """

    state_per_run = True

    def __init__(
        self, *, max_tries: int = 3, spike: float | None = 10.0, skip_batches: int = 2
    ) -> None:
        if spike is not None and not spike > 0:
            raise ValueError(f"spike must be above 0, or None, but it is {spike}.")
        self._skip = whole_number("skip_batches", skip_batches)
        self._max_tries, self._spike = whole_number("max_tries", max_tries), spike
        self._recent: deque[float] = deque(maxlen=_WINDOW)

    def before_train(self) -> None:
        checkpoints = self.trainer.checkpoints
        if not checkpoints.enabled or checkpoints.max_to_keep == 1:
            raise ValueError(
                "DivergenceGuard needs checkpoints, of which the newest may be spoilt. Add a "
                "ModelSaver to the callbacks, with max_to_keep of 2 or more."
            )
        if not self.global_step:
            self.trainer.request_save()  # to have one to go back to

    def process_scalars(self, records: Sequence[Record]) -> None:
        for step, _, scalars in records:
            if (loss := scalars.get("loss")) is None:
                continue
            if not math.isfinite(loss) or self._is_spike(loss):
                self.trainer.report_divergence(step, f"The loss is {loss:.4g} at step {step}.")
            self._recent.append(loss)

    def _is_spike(self, loss: float) -> bool:
        if self._spike is None or len(self._recent) < _LEAST_HISTORY or loss <= self._recent[-1]:
            return False
        low, high = min(self._recent), max(self._recent)
        return loss > high + self._spike * max(high - low, 0.1 * abs(high), 1e-8)

    def on_event(self, event: Event) -> None:
        if event.kind != "divergence":
            return
        if (tries := self.trainer.progress.rollbacks) >= self._max_tries:
            raise FloatingPointError(
                f"{event.text} Giving up after {tries} rollback(s). Try a lower learning rate or "
                'gradient clipping, with resume="anyway". '
                + how_to_explain(self.trainer.log_dir, event.step)
            )
        self.trainer.request_rollback(event.step, self._skip, event.text)

    def state_dict(self) -> Any:
        return list(self._recent)

    def load_state_dict(self, state: Any) -> None:
        self._recent = deque(state, _WINDOW)
