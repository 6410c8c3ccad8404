"""A function in the style of scikit-learn: what it declares, and how to call it on classes."""

import contextlib
import functools
import inspect
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

# By scikit-learn's conventions, the names of a function and its second argument declare these.
TAKES = {
    "labels": ("y_pred", "y2", "labels_pred"),
    "probabilities": ("y_score", "y_prob", "y_proba"),
    "outputs": ("pred_decision",),
}
_LOWER = re.compile(r"(loss|error|deviance|^brier_score)$")
_HIGHER = re.compile(r"(score|corrcoef)$")
# Its metrics for regression have an argument `multioutput`, except these.
_REGRESSION = re.compile(r"^max_error$|deviance$|tweedie")
_OVER_ENTRIES = re.compile(r"^mean_|^hamming_loss$")
# Of a table, these would take each row for one example's shares of the classes.
_NEED_ENTRIES = "log_loss", "d2_log_loss_score", "brier_score_loss", "d2_brier_score"
_RANKINGS = "roc_auc_score", "average_precision_score"


class Metric:
    """Calls `fn(y_true, y_pred, **options)`.

    Attributes:
        takes: The key of `TAKES` that it declares, if any.
        maximize: Whether higher is better, if its name tells.
        average: As the options give it, or else by the function's own default.
        multi_class: Likewise.
        ranks: Whether it ranks each class's examples against the others, as AUROC does.
    """

    def __init__(self, fn: Callable[..., Any], options: Mapping[str, Any]) -> None:
        whole = functools.partial(fn, **options)
        self._fn, self.options = functools.partial(whole.func, *whole.args), whole.keywords
        self.name: str = getattr(whole.func, "__name__", type(fn).__name__)
        parameters: Mapping[str, inspect.Parameter] = {}
        with contextlib.suppress(ValueError):  # a function written in C may have no signature
            parameters = inspect.signature(self._fn).parameters
        second, *self._accepted = list(parameters)[1:] or [""]

        self.is_log_loss = self.name.endswith(("log_loss", "log_loss_score"))
        declared = next((kind for kind, names in TAKES.items() if second in names), None)
        self.takes = "probabilities" if self.is_log_loss else declared  # it long said y_pred
        self.is_regression = "multioutput" in parameters or bool(_REGRESSION.search(self.name))
        self.maximize = (
            False if _LOWER.search(self.name) else True if _HIGHER.search(self.name) else None
        )
        settings = {key: parameters[key].default for key in self._accepted} | self.options
        self.average, self.multi_class = settings.get("average"), settings.get("multi_class")
        self.needs_entries = self.name in _NEED_ENTRIES
        self.ranks = self.name in _RANKINGS and self.average is not None

    def __call__(self, labels: Any, predicted: Any) -> float:
        return self._call(labels, predicted, self.options)

    def _call(self, labels: Any, predicted: Any, options: Mapping[str, Any]) -> float:
        value = self._fn(labels, predicted, **options)
        value = getattr(value, "statistic", value)  # as SciPy returns a correlation
        if np.ndim(value) or np.asarray(value).dtype.kind not in "biuf":
            raise TypeError(
                f"{self.name} must give one number, but it gave {value!r:.80}. Pass an option "
                'such as average="macro", or use ConfusionMatrix for the figures of each class.'
            )
        return float(value)

    def of_classes(self, labels: Any, predicted: Any, classes: Any) -> float:
        """Tells it the classes, if it can be told and the options do not."""
        if "labels" in self._accepted and self.options.get("labels") is None:
            return self._call(labels, predicted, self.options | {"labels": classes})
        return self(labels, predicted)

    def of_table(self, labels: Any, predicted: Any, kept: Any) -> tuple[float, list[int]]:
        """Scores the `kept` entries. Also returns the columns that have no score of their own."""
        if "multioutput" in self.options:
            raise ValueError(
                f"With ignore=, {self.name} gets one column at a time, so multioutput= would do "
                'nothing. Remove it, and pass average="macro" for the mean of the columns.'
            )
        options = {key: x for key, x in self.options.items() if key not in ("average", "labels")}
        if "average" in self._accepted and not self.ranks:
            options["average"] = "binary"
        columns = self.options.get("labels")
        columns = np.arange(labels.shape[1]) if columns is None else np.asarray(columns)
        tables = [table[:, columns] for table in (labels, predicted, kept)]
        if self.average in ("micro", "binary") or (
            self.average is None and (self.needs_entries or _OVER_ENTRIES.search(self.name))
        ):
            return self._mean([table.reshape(1, -1) for table in tables], options)[0], []
        others = ("weighted", "samples") if "average" in self._accepted else ()
        if self.average not in ("macro", *others):
            raise ValueError(
                f"With ignore=, {self.name} cannot be given a whole table of labels. To score each "
                'column and take the mean, pass average="macro". To score all entries together, '
                'as for the tokens of sequences, pass average="micro".'
            )
        if self.average == "samples":
            return self._mean(tables, options)[0], []
        value, scored = self._mean([table.T for table in tables], options)
        return value, np.delete(columns, scored).tolist()

    def _mean(self, tables: list[Any], options: Mapping[str, Any]) -> tuple[float, list[int]]:
        """The mean over the rows that can be scored, and their numbers."""
        values, weights = {}, []
        for i, (labels, predicted, kept) in enumerate(zip(*tables, strict=True)):
            labels, predicted = labels[kept], predicted[kept]
            if labels.size and not (self.ranks and labels.min() == labels.max()):
                values[i] = self._call(labels, predicted, options)
                weights.append(labels.sum() if self.average == "weighted" else 1)
        mean = np.average([*values.values()], weights=weights) if any(weights) else math.nan
        return float(mean), list(values)
