"""Scoring a whole validation set with a function in the style of scikit-learn."""

import functools
import inspect
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from flowtrain._util import checks

from ..base import Inferencer
from ..watching import prefixed
from .labelled import Field, Labelled, are_one_hot, is_float

# By scikit-learn's conventions, the names of a function and its second argument declare these.
_TAKES = {
    "labels": ("y_pred", "y2", "labels_pred"),
    "probabilities": ("y_score", "y_prob", "y_proba"),
    "outputs": ("pred_decision",),
}
_LOWER = re.compile(r"(loss|error|deviance|^brier_score)$")
_HIGHER = re.compile(r"(score|corrcoef)$")
# Its metrics for regression have an argument `multioutput`, except these.
_REGRESSION = re.compile(r"^max_error$|deviance$|tweedie")


class Score(Inferencer):
    """Logs `fn(y_true, y_pred)`, called once on the whole validation set.

    It keeps every label and prediction until the pass ends. Labels and logits that both have the
    shape (examples, columns) stay a table, as for a multi-label task.

    Args:
        fn: A metric such as `sklearn.metrics.f1_score`. It returns one number.
        name: The stat's name, by default `<prefix>_<fn's name>`.
        takes: What `fn` gets after the true labels. "labels" are the predicted classes.
            "probabilities" are the softmax or sigmoid of the logits, and of two classes the
            second's. "outputs" are as the model gave them. By default, an argument called `y_pred`
            takes labels, or in a regression outputs, and `y_score` or `y_proba` probabilities.
        maximize: True if higher is better. By default it is for a function called `..._score`, and
            lower is for `..._loss` and `..._error`.
        output: The output with the logits: a key, an index or a function of the outputs. By default
            the only one, or "logits".
        label: The batch's field with the truth: a key, an index or a function of the batch.
        ignore: A label that does not count, such as -100 for padding, or several.
        from_logits: Whether the output holds logits or probabilities. By default logits, and an
            output that looks like probabilities is an error.
        **options: Passed on to `fn`, such as `average="macro"`.

    Examples:
        >>> def accuracy_score(y_true, y_pred):
        ...     return np.mean(y_true == y_pred)
        >>> score = Score(accuracy_score)
        >>> score.update(np.array([[2.0, 0.0], [1.0, 0.0]]), {}, {"label": np.array([0, 1])})
        >>> score.result(), score.higher_is_better
        ({'validation_accuracy_score': 0.5}, {'validation_accuracy_score': True})
    """

    reads_values = False

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str | None = None,
        *,
        takes: str | None = None,
        maximize: bool | None = None,
        output: Field | None = None,
        label: Field = "label",
        ignore: int | Sequence[int] | None = None,
        from_logits: bool | None = None,
        **options: Any,
    ) -> None:
        checks.function("fn", fn)
        self._fn, self._name = functools.partial(fn, **options), name
        self._fn_name: str = getattr(self._fn.func, "__name__", type(fn).__name__)
        if name is None and not self._fn_name.isidentifier():
            raise ValueError('A lambda has no name to log it under. Give one: Score(fn, "val-f1").')
        self._owner = f"Score({name or self._fn_name})"
        parameters = [] if takes else list(inspect.signature(fn).parameters)
        self._takes = takes or self._declared_input(parameters)
        self._may_be_regression = takes is None and self._takes == "labels"
        self._is_regression = self._may_be_regression and (
            "multioutput" in parameters or bool(_REGRESSION.search(self._fn_name))
        )
        if self._takes not in _TAKES:
            raise ValueError(f"takes cannot be {takes!r}. {checks.choices(takes, _TAKES)}")
        if maximize is None and (_LOWER.search(self._fn_name) or _HIGHER.search(self._fn_name)):
            maximize = not _LOWER.search(self._fn_name)
        self._maximize = maximize
        self._data = Labelled(self._owner, output, label, ignore, from_logits)
        self.reset()

    def _declared_input(self, parameters: Sequence[str]) -> str:
        if self._fn_name.endswith(("log_loss", "log_loss_score")):  # it long called them y_pred
            return "probabilities"
        for kind, names in _TAKES.items():
            if len(parameters) > 1 and parameters[1] in names:
                return kind
        raise ValueError(
            f"{self._owner} cannot tell what the function expects, and the wrong thing may give a "
            'wrong number with no error. Pass takes="labels" for predicted classes (F1), '
            '"probabilities" (AUROC) or "outputs" (a correlation).'
        )

    def reset(self) -> None:
        self._parts: list[tuple[Any, Any]] = []
        self._per_class, self._all_one_hot = False, True
        self._data.reset()

    def update(self, outputs: Any, values: Mapping[str, Any], batch: Any) -> None:
        labels, scores = self._data.arrays(outputs, batch)
        self._all_one_hot &= are_one_hot(labels)
        labels, scores = self._data.rows(labels, scores, keep_columns=True)
        self._per_class = scores.ndim > labels.ndim
        if self._per_class and self._takes != "outputs":  # at once, since logits may be large
            labels, scores = self._data.numbers(labels, scores.shape[1]), self._convert(scores)
        self._parts.append((labels.copy(), scores.copy()))

    def _convert(self, scores: Any) -> Any:
        if self._takes == "labels":
            return self._data.predictions(scores, self._per_class)
        found = self._data.probabilities(scores, self._per_class)
        return 1 - found if found.ndim == 1 and self._fn.keywords.get("pos_label") == 0 else found

    def _whole_set(self) -> tuple[Any, Any]:
        parts = self._parts
        if len({labels.shape[1:] for labels, _ in parts}) > 1:  # sequences, and not columns
            parts = [(labels.ravel(), scores.ravel()) for labels, scores in parts]
        labels, scores = (np.concatenate(part) for part in zip(*parts, strict=True))
        if self._per_class or self._takes == "outputs" or self._is_regression:
            return labels, scores.astype(np.float64) if is_float(scores) else scores
        if self._all_one_hot:
            raise self._data.one_hot_error()
        if self._takes == "labels" and not is_float(scores):  # the model has chosen the classes
            return labels, scores
        if self._may_be_regression and (labels != np.floor(labels)).any():
            return labels, scores.astype(np.float64)
        if not (is_binary := np.isin(labels, (0, 1))).all():
            raise ValueError(
                f"{self._owner} got one output for each label, but the label "
                f"{labels[~is_binary][0].item()} is neither 0 nor 1. For a regression, pass "
                'takes="outputs". For two classes, number them 0 and 1, with ignore= for padding.'
            )
        return labels.astype(np.int64), self._convert(scores)

    def result(self) -> Mapping[str, float]:
        stat = self._name or prefixed(self.runner_prefix, self._fn_name)
        self.higher_is_better = {} if self._maximize is None else {stat: self._maximize}
        labels, predicted = self._whole_set()
        self._parts = []
        if self._data.has_nan or not labels.size:
            return {stat: math.nan}
        self._data.refuse_probabilities(self.in_trial)
        with warnings.catch_warnings():
            if self.in_trial:  # of what is undefined on one batch
                warnings.simplefilter("ignore")
            value = self._fn(labels, predicted)
        value = getattr(value, "statistic", value)  # as SciPy returns a correlation
        if np.ndim(value) or np.asarray(value).dtype.kind not in "biuf":
            raise TypeError(
                f"{self._owner} must give one number, but it gave {value!r:.80}. Pass an option "
                'such as average="macro", or use ConfusionMatrix for the figures of each class.'
            )
        return {stat: float(value)}
