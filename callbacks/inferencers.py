"""Inferencers: they turn a validation pass into stats."""

import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..dataflow.core import datapoints
from ..device.state import named
from ..model.losses import RunningMean
from ..remote import durable
from ..storage.folder import PREDICTIONS, file_name
from .watching import stat_names

if TYPE_CHECKING:
    from .validation import InferenceRunner


class Inferencer:
    """Sees each validation batch once, as NumPy arrays and without padding."""

    def reset(self) -> None:
        """Before each pass."""

    def update(self, outputs: Any, values: Mapping[str, Any], batch: Any) -> None:
        """Takes the results of `forward` and of `loss` for one batch, and the batch."""
        raise NotImplementedError(
            f"{type(self).__name__} must define update(self, outputs, values, batch)."
        )

    def result(self) -> Mapping[str, float]:
        """After each pass: the stats to log, under exactly these names."""
        raise NotImplementedError(f"{type(self).__name__} must define result(self).")


class StockInferencer(Inferencer):
    _runner: "InferenceRunner"
    _reads_outputs = False  # if none does, the outputs stay on the devices


class ScalarStats(StockInferencer):
    """Logs the mean of each named value of `loss` as `<prefix>_<name>`.

    The prefix is the runner's, by default "validation".
    """

    def __init__(self, names: str | Sequence[str] = "loss", prefix: str | None = None) -> None:
        self._names, self._prefix = stat_names(names), prefix

    def reset(self) -> None:
        self._means = {name: RunningMean() for name in self._names}

    def update(self, outputs: Any, values: Mapping[str, Any], batch: Any) -> None:
        for name, mean in self._means.items():
            mean.add(values[name], datapoints.batch_size(batch))

    def _stat(self, name: str) -> str:
        prefix = self._runner._prefix if self._prefix is None else self._prefix
        return f"{prefix}_{name}" if prefix else name

    def result(self) -> Mapping[str, float]:
        return {self._stat(name): mean.result() for name, mean in self._means.items()}


class ClassificationError(ScalarStats):
    """Logs the mean of a value of `loss` that is true for each wrong example.

    The stat is `summary_name`, by default `<prefix>_error`.
    """

    def __init__(self, wrong: str, summary_name: str | None = None) -> None:
        super().__init__([wrong])
        self._summary_name = summary_name

    def _stat(self, name: str) -> str:
        return self._summary_name or super()._stat("error")


class SavePredictions(StockInferencer):
    """Writes each validation's outputs to `<log_dir>/predictions/<prefix>-step-<step>.npz`.

    `outputs` chooses among `forward`'s, by default all. The batch's `fields`, such as an id or the
    label, are written too, as "batch/<field>".
    """

    _reads_outputs = True

    def __init__(
        self, outputs: str | Sequence[str] | None = None, fields: Sequence[str | int] = ()
    ) -> None:
        self._outputs = None if outputs is None else stat_names(outputs)
        self._fields = [fields] if isinstance(fields, str) else list(fields)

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
        runner = self._runner
        if not runner._trying and runner._run.is_chief:
            file = io.BytesIO()
            arrays: dict[str, Any] = {name: _joined(parts) for name, parts in self._parts.items()}
            np.savez(file, **arrays)
            folder = runner._run.folder.path / PREDICTIONS
            folder.mkdir(parents=True, exist_ok=True)
            name = f"{file_name(runner._prefix)}-step-{runner.global_step}.npz"
            durable.write(folder / name, file.getvalue())
        self.reset()
        return {}


def _joined(parts: list[Any]) -> Any:
    """Batches end to end. Those of a shorter bucket are padded with zeros."""
    shape = np.max([part.shape for part in parts], axis=0)
    widths = [[(0, 0), *((0, gap) for gap in (shape - part.shape)[1:])] for part in parts]
    return np.concatenate([np.pad(p, w) for p, w in zip(parts, widths, strict=True)])
