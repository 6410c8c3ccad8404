"""Stopping a run that has diverged."""

import math
from collections.abc import Sequence

from ..run.callback import Monitor, Record


class NaNCheck(Monitor):
    """Ends the run with a `FloatingPointError` if the loss is NaN or infinite.

    It hears a few steps late, but always before the next validation or checkpoint.
    """

    def process_scalars(self, records: Sequence[Record]) -> None:
        for step, _, scalars in records:
            if not math.isfinite(loss := scalars.get("loss", 0.0)):
                raise FloatingPointError(
                    f"The loss is {loss} at step {step}. Try a lower learning rate or gradient "
                    "clipping, and look for NaN in the data. JAX_DEBUG_NANS=1 finds the operation."
                )
