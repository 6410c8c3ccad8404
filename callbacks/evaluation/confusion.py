"""Counting which class is taken for which."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..base import Inferencer
from ..watching import prefixed
from . import pictures
from .labelled import Field, Labelled, class_names, is_float


class ConfusionMatrix(Inferencer):
    """Logs the accuracy, macro F1, mean IoU, each class's figures and a picture of the matrix.

    The stats are `<prefix>_accuracy`, `<prefix>_macro_f1` and `<prefix>_mean_iou`, and for each
    class `<prefix>_precision/<class>`, with the like for `recall`, `f1` and `iou`. The means leave
    out a class that is ignored, or is neither present nor predicted. Each label counts once, be it
    an example's, a token's or a pixel's. Only the counts are kept.

    Args:
        classes: The names of the classes, in the order of their numbers, or their count.
        output: The output with the logits: a key, an index or a function of the outputs. By default
            the only one, or "logits". It may also hold predicted classes, as integers, or for two
            classes a single logit.
        label: The batch's field with the true classes: a key, an index or a function of the batch.
        ignore: A label that does not count, such as 255 or -100, or several. If it is one of the
            classes, its own figures are NaN, and to predict it is a mistake.
        from_logits: Whether a single output for two classes is a logit or a probability. By
            default a logit, and outputs that all lie between 0 and 1 are an error.
        prefix: Of the stats' names. By default the runner's, which is "validation".

    Attributes:
        counts: The matrix of the last pass, with a row for each true class.

    Examples:
        >>> matrix = ConfusionMatrix(["cat", "dog"])
        >>> logits = np.array([[2.0, 0.0], [1.0, 0.0], [0.0, 3.0], [0.0, 1.0]])
        >>> matrix.update(logits, {}, {"label": np.array([0, 1, 1, 1])})
        >>> stats = matrix.result()
        >>> stats["validation_accuracy"], stats["validation_iou/cat"], matrix.counts.tolist()
        (0.75, 0.5, [[1, 0], [1, 2]])
    """

    reads_values = False

    def __init__(
        self,
        classes: int | Sequence[str],
        *,
        output: Field | None = None,
        label: Field = "label",
        ignore: int | Sequence[int] | None = None,
        from_logits: bool | None = None,
        prefix: str | None = None,
    ) -> None:
        names = class_names(classes)
        uses = Counter(names)  # ImageNet has two classes called "crane"
        self._names = [f"{name}-{i}" if uses[name] > 1 else name for i, name in enumerate(names)]
        self._data = Labelled("ConfusionMatrix", output, label, ignore, from_logits)
        self._prefix = prefix
        self.reset()

    def reset(self) -> None:
        self.counts = np.zeros((len(self._names),) * 2, np.int64)
        self._data.reset()

    def update(self, outputs: Any, values: Mapping[str, Any], batch: Any) -> None:
        data, size = self._data, len(self._names)
        labels, scores = data.arrays(outputs, batch)
        label_per_class = labels.shape == scores.shape and labels.shape[-1:] == (size,)
        if label_per_class and is_float(scores) and data.are_one_hot(labels):
            raise data.one_hot_error()
        labels, scores = data.rows(labels, scores)
        width = scores.shape[1] if scores.ndim == 2 else 2 if is_float(scores) else size
        if width != size:
            raise ValueError(
                f"ConfusionMatrix has {size} classes, but the outputs tell {width} apart. Give it "
                "all the model's classes, or name other outputs with output=."
            )
        predicted = data.numbers(data.predictions(scores, scores.ndim == 2), size, "prediction")
        pairs = data.numbers(labels, size) * size + predicted
        np.add.at(self.counts.reshape(-1), pairs, 1)

    def result(self) -> Mapping[str, float]:
        counts = self.counts * (np.nan if self._data.has_nan else 1.0)
        right, true, predicted = counts.diagonal(), counts.sum(1), counts.sum(0)
        predicted[self._data.is_ignored(np.arange(len(counts)))] = np.nan
        occurs = true + predicted > 0
        with np.errstate(invalid="ignore"):  # 0 / 0 is undefined, and logged as NaN
            figures = {
                "precision": right / predicted,
                "recall": right / true,
                "f1": 2 * right / (true + predicted),
                "iou": right / (true + predicted - right),
            }
            overall = {
                self._stat("accuracy"): right.sum() / true.sum(),
                self._stat("macro_f1"): figures["f1"][occurs].sum() / occurs.sum(),
                self._stat("mean_iou"): figures["iou"][occurs].sum() / occurs.sum(),
            }
        per_class = {
            self._stat(f"{figure}/{name}"): value
            for figure, column in figures.items()
            for name, value in zip(self._names, column, strict=True)
        }
        stats = {name: float(value) for name, value in (overall | per_class).items()}
        self.higher_is_better, self.quiet_stats = dict.fromkeys(stats, True), set(per_class)
        self._data.refuse_probabilities(self.in_trial)
        draw = None if self._data.has_nan else self.figure
        pictures.log(self, self._stat("confusion"), self._table(figures), draw)
        return stats

    def figure(self) -> Any:
        """Returns the matrix of the last pass as a Matplotlib figure."""
        return pictures.confusion(self.counts, self._names)

    def _table(self, figures: Mapping[str, Any]) -> str:
        lines = ["".join(f"{heading:>10}" for heading in [*figures, "count"]) + "  class"]
        for i, name in enumerate(self._names):
            cells = "".join(f"{column[i]:10.4f}" for column in figures.values())
            lines.append(f"{cells}{self.counts[i].sum():10d}  {name}")
        return "\n".join(lines)

    def _stat(self, name: str) -> str:
        return prefixed(self.runner_prefix if self._prefix is None else self._prefix, name)
