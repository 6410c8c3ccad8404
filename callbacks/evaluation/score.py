"""Scoring a whole validation set with a function in the style of scikit-learn."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from flowtrain._util import checks
from flowtrain._util.text import some
from flowtrain.dataflow.core.warn import warn_once

from ..base import Inferencer
from ..watching import prefixed
from . import chances
from .labelled import Field, Labelled, is_float
from .metric import TAKES, Metric


class Score(Inferencer):
    """Logs `fn(y_true, y_pred)`, called once on the whole validation set.

    It keeps every label and prediction until the pass ends. Labels and logits that both have the
    shape (examples, columns) stay a table, as for a multi-label task. With `ignore`, each column is
    then scored on its own labels, and `average` joins the scores, even if `fn` has no such option.
    Labels of any other shape are scored together, as are those with integer outputs.

    AUROC and average precision leave out a class or a column whose labels are all alike, and the
    log names it. Under average="samples" they leave out such rows. A score of no labels, or of
    outputs with a NaN, is NaN.

    Args:
        fn: A metric such as `sklearn.metrics.f1_score`. It returns one number.
        name: The stat's name, by default `<prefix>_<fn's name>`.
        takes: What `fn` gets after the true labels. "labels" are the predicted classes.
            "probabilities" are the softmax or sigmoid of the logits, and of two classes the
            second's. Those of confident logits differ in their last digits, so they rank alike.
            "outputs" are as the model gave them. By default, an argument called `y_pred` takes
            labels, or in a regression outputs, and `y_score` or `y_proba` probabilities.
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
        self._metric = metric = Metric(fn, options)
        if name is None and not metric.name.isidentifier():
            raise ValueError('A lambda has no name to log it under. Give one: Score(fn, "val-f1").')
        self._name, self._owner = name, f"Score({name or metric.name})"
        self._takes = takes or metric.takes
        if self._takes is None:
            raise ValueError(
                f"{self._owner} cannot tell what the function expects, and the wrong thing may "
                'give a wrong number with no error. Pass takes="labels" for predicted classes '
                '(F1), "probabilities" (AUROC) or "outputs" (a correlation).'
            )
        if self._takes not in TAKES:
            raise ValueError(f"takes cannot be {takes!r}. {checks.choices(self._takes, TAKES)}")
        self._may_be_regression = takes is None and self._takes == "labels"
        self._is_regression = self._may_be_regression and metric.is_regression
        self._maximize = metric.maximize if maximize is None else maximize
        self._data = Labelled(self._owner, output, label, ignore, from_logits)
        self.reset()

    def reset(self) -> None:
        self._parts: list[tuple[Any, Any]] = []
        self._per_class, self._all_one_hot = False, True
        self._data.reset()

    def update(self, outputs: Any, values: Mapping[str, Any], batch: Any) -> None:
        labels, scores = self._data.arrays(outputs, batch)
        self._all_one_hot &= self._data.are_one_hot(labels)
        labels, scores = self._data.rows(labels, scores, keep_columns=True)
        self._per_class = scores.ndim > labels.ndim
        if self._per_class and self._takes != "outputs":  # at once, since logits may be large
            labels, scores = self._data.numbers(labels, scores.shape[1]), self._convert(scores)
        self._parts.append((labels.copy(), scores.copy()))

    def _convert(self, scores: Any) -> Any:
        convert = self._data.predictions if self._takes == "labels" else self._data.log_odds
        return convert(scores, self._per_class)

    def result(self) -> Mapping[str, float]:
        stat = self._name or prefixed(self.runner_prefix, self._metric.name)
        self.higher_is_better = {} if self._maximize is None else {stat: self._maximize}
        parts, self._parts = self._parts, []
        if len({labels.shape[1:] for labels, _ in parts}) > 1:  # sequences, and not columns
            parts = [self._data.rows(*part) for part in parts]
        labels, scores = (np.concatenate(part) for part in zip(*parts, strict=True))
        kept = ~self._data.is_ignored(labels)
        if not kept.any():
            self._warn(f"{stat} is NaN, since every label is ignored.")
            return {stat: math.nan}
        labels, predicted = self._arguments(np.where(kept, labels, False), scores)
        if self._data.has_nan or (self._is_regression and np.isinf(predicted).any()):
            return {stat: math.nan}
        self._data.refuse_probabilities(self.in_trial)
        with warnings.catch_warnings():
            if self.in_trial:  # of what is undefined on one batch
                warnings.simplefilter("ignore")
            return {stat: self._score(stat, labels, predicted, kept)}

    def _arguments(self, labels: Any, scores: Any) -> tuple[Any, Any]:
        """The whole set, as the function takes it."""
        if self._takes == "outputs" or self._is_regression:
            return labels, scores.astype(np.float64) if is_float(scores) else scores
        if not self._per_class:
            if self._all_one_hot:
                raise self._data.one_hot_error()
            if self._takes == "labels" and not is_float(scores):  # the model has chosen classes
                self._refuse_labels(labels[labels < 0], "is no class's number")
                return labels, scores
            if self._may_be_regression and (labels != np.floor(labels)).any():
                return labels, scores.astype(np.float64)
            self._refuse_labels(labels[~np.isin(labels, (0, 1))], "is neither 0 nor 1")
            labels, scores = labels.astype(np.int64), self._convert(scores)
        if self._takes == "labels" or self._data.has_nan:
            return labels, scores
        is_flipped = self._metric.options.get("pos_label") == 0 and scores.ndim == labels.ndim
        # A log loss would magnify the last digits.
        return labels, chances.probabilities(
            -scores if is_flipped else scores, keep_order=not self._metric.is_log_loss
        )

    def _refuse_labels(self, wrong: Any, problem: str) -> None:
        if wrong.size:
            raise ValueError(
                f"{self._owner} got one output for each label, but the label {wrong[0].item()} "
                f'{problem}. For a regression, pass takes="outputs". Otherwise number the classes '
                "from 0, and name padding with ignore=."
            )

    def _score(self, stat: str, labels: Any, predicted: Any, kept: Any) -> float:
        metric, data = self._metric, self._data
        if labels.ndim == 2 and (data.ignores or metric.ranks or metric.needs_entries):
            value, left_out = metric.of_table(labels, predicted, kept)
            if left_out:
                lack = "only one value among its labels" if metric.ranks else "no labels"
                self._warn(f"{stat} leaves out each column that has {lack}: {_listed(left_out)}.")
            return value
        has_class_scores = predicted.ndim == 2 and metric.takes in ("probabilities", "outputs")
        if labels.ndim == 1 and (self._takes == "probabilities" or has_class_scores):
            return self._score_classes(stat, labels, predicted)
        if self._takes == "labels" and metric.average == "macro":
            classes = np.union1d(labels, predicted)
            if (ignored := data.is_ignored(classes)).any():  # it was predicted
                return metric.of_classes(labels, predicted, classes[~ignored])
        return metric(labels, predicted)

    def _score_classes(self, stat: str, labels: Any, scores: Any) -> float:
        """scikit-learn takes the classes from the labels, which may lack some."""
        metric, classes = self._metric, np.arange(scores.shape[1] if scores.ndim == 2 else 2)
        absent = np.setdiff1d(classes, labels)
        if not absent.size or (scores.ndim == 2 and metric.multi_class == "raise"):
            return metric(labels, scores)
        lack = f"The validation data has no example of class {_listed(absent)}"
        if metric.ranks and len(absent) == len(classes) - 1:
            self._warn(f"{lack}, so {stat} is NaN.")
            return math.nan
        if metric.ranks and metric.average != "micro" and not self._data.is_ignored(absent).all():
            self._warn(f"{lack}, so {stat} is the mean over the other classes.")
        if metric.ranks and metric.multi_class != "ovo":
            table = labels[:, None] == classes
            return metric.of_table(table, scores, np.ones_like(table))[0]
        try:
            return metric.of_classes(labels, scores, classes)
        except ValueError as error:
            error.add_note(f"{lack}. If {self._owner} needs each class, split the data by class.")
            raise

    def _warn(self, message: str) -> None:
        if not self.in_trial:
            warn_once(message)


def _listed(numbers: Any) -> str:
    return some([str(number) for number in numbers])
