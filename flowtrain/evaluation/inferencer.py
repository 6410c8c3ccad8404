"""The protocol for turning a validation pass into stats."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from .._util.classes import describes
from ..loop.hooks.callback_api import TrainerHandle
from ..model.context import Forward
from ..model.state import Batch, Tree

T = TypeVar("T")
_OUTSIDE_A_PASS = {"runner_prefix": "validation", "in_trial": False, "pass_name": "validation"}
_current_pass: ContextVar[Mapping[str, Any]] = ContextVar("current_pass")


@contextlib.contextmanager
def during_pass(**attributes: Any) -> Iterator[None]:
    """Gives every inferencer these attributes, including one that another inferencer wraps."""
    token = _current_pass.set(attributes)
    try:
        yield
    finally:
        _current_pass.reset(token)


class _PassAttribute(Generic[T]):
    """Read from the current pass. Unlike a property, it yields to a subclass's own attribute."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> T:
        attributes = _current_pass.get(_OUTSIDE_A_PASS)
        # On the class it is absent, or a dataclass would take it for a field's default.
        if instance is None or self._name not in attributes:
            raise AttributeError(f"An inferencer has its {self._name} only during a pass.")
        value: T = attributes[self._name]
        return value


class _InPass:
    """What an inferencer can read of the current pass."""

    trainer = _PassAttribute[TrainerHandle]()
    runner_prefix = _PassAttribute[str]()
    in_trial = _PassAttribute[bool]()
    pass_name = _PassAttribute[str]()


class Inferencer(_InPass):
    """Computes stats from a validation pass. It sees each batch once, in NumPy and unpadded.

    Attributes:
        trainer: The trainer, during a pass. Log a picture or a text with `self.trainer.monitors`.
        runner_prefix: The `prefix` of the runner that is using it.
        in_trial: True during the trial before step 1. Nothing is logged then, and
            no file should be written.
        pass_name: For the names of files, so that `trainer.evaluate` does not replace the run's.
            It is the prefix, with "-restored" for other weights. A script's own data under the
            default prefix gives "validation-other".
        provides: Optional. Stats that `result` may leave out on the first batch, such as a rare
            class's. Name them here if a callback reads them.
        reads_outputs: Set it to False, in the class that defines `update`, if that reads only
            `values`. The outputs then stay on the devices.
        reads_values: Whether `update` reads `values`, for which `loss` must run. By default it
            does, unless the runner has an `fn`. Set it to False for data that has no labels.
        higher_is_better: Optional. By a stat's name, True if it should rise and False if it should
            fall. It is read after `result`.
        quiet_stats: Optional. The stats to keep off the console and out of `flowtrain status`.
        sample_names: Optional. The texts and pictures that it logs, so that a `SendStat` may name
            them. It is read after the trial.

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

    reads_outputs: bool = True
    # These have no values here, which a dataclass would take for its own fields' defaults.
    reads_values: bool
    provides: Sequence[str]
    higher_is_better: Mapping[str, bool]
    quiet_stats: Collection[str]
    sample_names: Collection[str]

    def reset(self) -> None:
        """Runs before each pass."""

    def update(self, outputs: Tree, values: Mapping[str, Any], batch: Batch) -> None:
        """Takes one batch.

        Args:
            outputs: What `forward` returned.
            values: What `loss` returned. See `reads_values`.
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


def reads_outputs(inferencer: Inferencer) -> bool:
    return inferencer.reads_outputs or not describes(inferencer, "reads_outputs", "update")


def reads_values(inferencer: Inferencer, fn: Forward | None) -> bool:
    if hasattr(inferencer, "reads_values") and describes(inferencer, "reads_values", "update"):
        return inferencer.reads_values
    return fn is None
