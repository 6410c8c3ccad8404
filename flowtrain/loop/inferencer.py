"""The protocol for turning a validation pass into stats."""

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from ..model.state import Batch, Tree
from .handle import TrainerHandle


class Inferencer:
    """Computes stats from a validation pass. It sees each batch once, in NumPy and unpadded.

    Attributes:
        trainer: The trainer. Log a picture or a text with `self.trainer.monitors`.
        runner_prefix: The `prefix` of the runner that is using it.
        in_trial: True during the trial before step 1. Nothing is logged then, and
            no file should be written.
        on_live_weights: False while `trainer.evaluate` scores the `weights` that it was given.
        provides: Stats that `result` may leave out on the first batch, such as a rare class's.
            Name them here if a callback reads them.
        reads_outputs: Set it to False, in the class that defines `update`, if that reads only
            `values`. The outputs then stay on the devices.
        higher_is_better: By a stat's name, True if it should rise and False if it should fall.
            It is read after `result`.
        quiet_stats: The stats to keep off the console and out of `flowtrain status`.

    Examples:
        >>> import numpy as np
        >>> class Accuracy(Inferencer):
        ...     higher_is_better = {"accuracy": True}
        ...
        ...     def reset(self):
        ...         self.right = []
        ...
        ...     def update(self, outputs, values, batch):
        ...         self.right.extend(outputs.argmax(-1) == batch["label"])
        ...
        ...     def result(self):
        ...         return {"accuracy": float(np.mean(self.right))}
        >>> accuracy = Accuracy()
        >>> accuracy.reset()
        >>> accuracy.update(np.eye(2), {}, {"label": np.array([0, 0])})
        >>> accuracy.result()
        {'accuracy': 0.5}
    """

    trainer: TrainerHandle
    runner_prefix: str = "validation"
    in_trial: bool = False
    on_live_weights: bool = True
    provides: Sequence[str] = ()
    reads_outputs: bool = True
    higher_is_better: Mapping[str, bool] = MappingProxyType({})
    quiet_stats: Collection[str] = ()

    def reset(self) -> None:
        """Runs before each pass."""

    def update(self, outputs: Tree, values: Mapping[str, Any], batch: Batch) -> None:
        """Takes one batch.

        Args:
            outputs: What `forward` returned.
            values: What `loss` returned. `loss` runs only if some inferencer reads them.
            batch: The batch, with its text fields too.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define update(self, outputs, values, batch)."
        )

    def result(self) -> Mapping[str, float]:
        """Runs after each pass. Returns the stats to log, under exactly these names.

        If two runners would log the same name, each puts its prefix in front.
        """
        raise NotImplementedError(f"{type(self).__name__} must define result(self).")
