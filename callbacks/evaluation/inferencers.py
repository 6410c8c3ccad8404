"""Inferencers: they turn a validation pass into stats."""

import io
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowtrain._util import durable
from flowtrain._util.filenames import PREDICTIONS, file_name
from flowtrain._util.trees import named
from flowtrain.dataflow.core import batches, datapoints
from flowtrain.dataflow.core.warn import warn_once

from ..base import Inferencer, Weighted
from ..watching import prefixed, stat_names

_BY_BATCH_SIZE = -np.inf  # in place of a scalar's weight, which is known only after the pass


class ScalarStats(Inferencer):
    """Logs the exact mean of some of the values that `loss` returns, as `<prefix>_<name>`.

    A scalar is taken to be its batch's mean, and counts by the batch's size. It is refused if that
    size is not known, as for batches of graphs that differ in shape.

    A mean with no weight in the whole pass is NaN. A sum leaves out such a term, and is NaN if only
    scalars remain, such as weight decay.

    Args:
        names: The name of a value, or several.
        prefix: By default the runner's, which is "validation".

    Examples:
        >>> stats = ScalarStats("loss")
        >>> stats.reset()
        >>> stats.update(None, {"loss": np.array([1.0, 2.0])}, np.zeros(2))
        >>> stats.update(None, {"loss": np.array([6.0])}, np.zeros(1))
        >>> stats.result()
        {'validation_loss': 3.0}
    """

    reads_outputs, reads_values = False, True

    def __init__(self, names: str | Sequence[str] = "loss", prefix: str | None = None) -> None:
        self._names, self._prefix = stat_names(names), prefix

    def reset(self) -> None:
        self._means = {name: _RunningMean() for name in self._names}
        self._lengths: list[list[int]] = []  # those that the fields of each batch have

    def update(self, outputs: Any, values: Mapping[str, Any], batch: Any) -> None:
        self._lengths.append(sorted({*filter(None, batches.lengths(batch).values())}) or [1])
        for name, mean in self._means.items():
            mean.add(values[name])

    def _stat(self, name: str) -> str:
        return prefixed(self.runner_prefix if self._prefix is None else self._prefix, name)

    def result(self) -> Mapping[str, float]:
        lengths = self._lengths
        is_known = all(len(one) == 1 for one in lengths) or all(
            one == lengths[0] for one in lengths
        )
        for name, mean in self._means.items():
            if mean.has_scalar and not is_known:
                raise ValueError(
                    f"{name!r} is a scalar, but the validation batches vary and their fields "
                    "differ in length, so it is not known how many examples it stands for. Return "
                    "an entry for each example, or say how many with Weighted(mean, count)."
                )
        sizes, stats = np.array([one[0] for one in lengths]), {}
        for name, mean in self._means.items():
            stats[self._stat(name)], has_empty_term = mean.result(sizes)
            if has_empty_term and not self.in_trial:
                warn_once(
                    f"{name!r}, or a term of it, has no weight in the whole validation pass, so "
                    f"{self._stat(name)} is NaN or lacks that term. Check its mask."
                )
        return stats


class ClassificationError(ScalarStats):
    """Logs the mean of a value of `loss` that is true for each wrong example.

    Args:
        wrong: The name of that value.
        summary_name: The stat's name, by default `<prefix>_error`.

    Examples:
        >>> error = ClassificationError("wrong", "val-error")
        >>> error.reset()
        >>> error.update(None, {"wrong": np.array([True, False, False, False])}, np.zeros(4))
        >>> error.result()
        {'val-error': 0.25}
    """

    def __init__(self, wrong: str, summary_name: str | None = None) -> None:
        super().__init__([wrong])
        self._summary_name = summary_name

    def _stat(self, name: str) -> str:
        return self._summary_name or super()._stat("error")


class SavePredictions(Inferencer):
    """Writes each validation's outputs to `<log_dir>/predictions/<prefix>-step-<step>.npz`.

    Under `trainer.evaluate`, `pass_name` takes the prefix's place, so the run's own files are kept.

    Args:
        outputs: The names of the outputs of `forward` to write. By default, all of them.
        fields: Fields of the batch to write too, such as an id. They are named "batch/<field>".
    """

    reads_values = False

    def __init__(
        self, outputs: str | Sequence[str] | None = None, fields: Sequence[str | int] = ()
    ) -> None:
        self._outputs = None if outputs is None else stat_names(outputs)
        self._fields = datapoints.listed(fields)

    def reset(self) -> None:
        self._parts: dict[str, list[Any]] = defaultdict(list)

    def update(self, outputs: Any, values: Mapping[str, Any], batch: Any) -> None:
        if self._outputs is not None:
            outputs = {name: datapoints.get_field(outputs, name) for name in self._outputs}
        found = {name or "output": array for name, array in named(outputs).items()}
        found |= {f"batch/{key}": datapoints.get_field(batch, key) for key in self._fields}
        for name, value in found.items():
            array = np.atleast_1d(value)
            plain = {"O": str, "V": np.float32}.get(array.dtype.kind, array.dtype)  # no pickles
            self._parts[name].append(array.astype(plain))

    def result(self) -> Mapping[str, float]:
        if self.trainer.is_chief and not self.in_trial:
            file = io.BytesIO()
            arrays: dict[str, Any] = {name: _joined(parts) for name, parts in self._parts.items()}
            np.savez(file, **arrays)
            name = f"{file_name(self.pass_name)}-step-{self.trainer.global_step}.npz"
            durable.write(self.trainer.local_path(f"{PREDICTIONS}/{name}"), file.getvalue())
        self.reset()
        return {}


class _RunningMean:
    """The mean of one value of `loss` over many batches, in float64."""

    def __init__(self) -> None:
        self._batches: list[list[tuple[float, float]]] = []  # each term's sum and weight

    def add(self, value: Any) -> None:
        terms = value if isinstance(value, list) else [value]
        self._batches.append([_sum_and_weight(term) for term in terms])

    @property
    def has_scalar(self) -> bool:
        return any(weight == _BY_BATCH_SIZE for _, weight in self._batches[0])

    def result(self, batch_sizes: Any) -> tuple[float, bool]:
        """The sum of the terms' means, and whether some term has no weight."""
        sums, weights = np.array(self._batches).T
        is_scalar = weights == _BY_BATCH_SIZE
        sums = np.where(is_scalar, sums * batch_sizes, sums).sum(1)
        weights = np.where(is_scalar, batch_sizes, weights).sum(1)
        counts = weights != 0
        is_defined = counts.all() or (counts & ~is_scalar.all(1)).any()
        mean = float((sums[counts] / weights[counts]).sum()) if is_defined else math.nan
        return mean, not counts.all()


def _sum_and_weight(term: Any) -> tuple[float, float]:
    if isinstance(term, Weighted):
        values, weights = np.broadcast_arrays(*(np.asarray(array, np.float64) for array in term))
        return (np.where(weights != 0, values, 0) * weights).sum(), weights.sum()
    values = np.asarray(term, np.float64)
    return values.sum(), values.size if values.ndim else _BY_BATCH_SIZE


def _joined(parts: list[Any]) -> Any:
    """Concatenates the batches. Those of a shorter bucket are padded with zeros."""
    shape = np.max([part.shape for part in parts], axis=0)
    widths = [[(0, 0), *((0, gap) for gap in (shape - part.shape)[1:])] for part in parts]
    return np.concatenate([np.pad(p, w) for p, w in zip(parts, widths, strict=True)])
