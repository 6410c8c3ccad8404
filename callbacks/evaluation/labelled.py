"""Pairing a model's outputs with a batch's labels, for the metrics that compare the two."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from flowtrain.dataflow.core import datapoints

from . import chances

Field = str | int | Callable[[Any], Any]
"""A key or an index, or a function that takes the whole and returns the array."""


class Labelled:
    """Reads labels and outputs, batch by batch. `owner` names the metric in messages.

    Attributes:
        has_nan: True if an output that counts was NaN, of which `argmax` would make a class.
        ignores: True if some label is to be ignored.
    """

    def __init__(
        self,
        owner: str,
        output: Field | None,
        label: Field,
        ignore: int | Sequence[int] | None,
        from_logits: bool | None,
    ) -> None:
        self._owner, self._output, self._label = owner, output, label
        self._ignore = np.atleast_1d([] if ignore is None else ignore)
        self.ignores = bool(self._ignore.size)
        if self._ignore.dtype.kind not in "iuf":
            raise TypeError(f"ignore must be a label's number, such as 255, but it is {ignore!r}.")
        self._from_logits = from_logits is None or from_logits
        self._is_known = from_logits is not None  # or some outputs have shown themselves as logits
        self.reset()

    def reset(self) -> None:
        self.has_nan = False
        self._seem_probabilities = self._add_up = False

    def arrays(self, outputs: Any, batch: Any) -> tuple[Any, Any]:
        """The labels and the outputs, in the shapes that they came in."""
        key = main_output(outputs) if self._output is None else self._output
        if key is None:
            raise ValueError(
                f"{self._owner} cannot tell which of the outputs to score. Name it, as in "
                'output="scores", or have forward return it as "logits".'
            )
        return self._array("label", batch, self._label), self._array("output", outputs, key)

    def _array(self, argument: str, whole: Any, key: Field) -> Any:
        try:
            array = np.asarray(field(whole, key))
        except (KeyError, TypeError) as error:
            error.add_note(
                f"{self._owner} was looking for its {argument}. Set it with {argument}=."
            )
            raise
        if array.dtype.kind not in "biufV":
            raise TypeError(
                f"{self._owner} needs numbers, but its {argument} has the type {array.dtype}. "
                f"Number the classes in the dataflow, or with a function as {argument}=."
            )
        return array.astype(np.float32) if array.dtype.kind == "V" else array  # such as bfloat16

    def is_ignored(self, labels: Any) -> Any:
        ignore = self._ignore.astype(labels.dtype) if is_float(labels) else self._ignore
        found = np.isin(labels, ignore)
        return found | np.isnan(labels) if np.isnan(ignore).any() else found

    def are_one_hot(self, labels: Any) -> bool:
        """A row may also be padding, in which every entry is ignored."""
        if labels.ndim < 2 or labels.shape[-1] < 2:
            return False
        return bool((np.isclose(labels.sum(-1), 1) | self.is_ignored(labels).all(-1)).all())

    def rows(self, labels: Any, outputs: Any, keep_columns: bool = False) -> tuple[Any, Any]:
        """A row for each label that is not ignored, with one output or with one for each class.

        With `keep_columns`, a table of labels and one of outputs stay tables, unless the outputs
        are classes' numbers. The output for an ignored label is then 0.
        """
        if labels.shape[:1] == (1,) and outputs.shape[:1] != (1,):  # `squeeze` took the batch axis
            outputs = outputs[None]
        shape, wider = _squeezed(labels.shape), _squeezed(outputs.shape)
        if shape not in (wider, _squeezed(wider[:-1])):
            raise ValueError(
                f"{self._owner} got labels of shape {labels.shape} and outputs of shape "
                f"{outputs.shape}. The outputs need the labels' shape, or that and a last axis for "
                "the classes. A function as output= or label= can move an axis or shift a sequence."
            )
        is_table = len(shape) == 2 and shape == outputs.shape and outputs.dtype.kind in "fb"
        if keep_columns and is_table:
            labels = labels.reshape(shape)
            outputs = np.where(self.is_ignored(labels), False, outputs)
        else:
            labels = labels.ravel()
            outputs = outputs.ravel() if shape == wider else outputs.reshape(-1, wider[-1])
            if (ignored := self.is_ignored(labels)).any():
                labels, outputs = labels[~ignored], outputs[~ignored]
        self.has_nan |= bool(np.isnan(outputs).any())
        return labels, outputs

    def numbers(self, values: Any, classes: int, what: str = "label") -> Any:
        """`values` as class numbers, which they must be."""
        if (wrong := (values < 0) | (values >= classes) | (values != np.floor(values))).any():
            example = values[wrong][0].item()
            fix = f" If it marks padding, pass ignore={example}." if what == "label" else ""
            raise ValueError(
                f"{self._owner} got the {what} {example}, but the {classes} classes are numbered "
                f"from 0 to {classes - 1}.{fix}"
            )
        return values.astype(np.int64)

    def predictions(self, outputs: Any, per_class: bool) -> Any:
        """The predicted classes. Without `per_class`, each output is a decision of two."""
        if per_class:
            return outputs.argmax(-1)
        if not is_float(outputs):
            return outputs.astype(np.int64)
        self._check_kind(outputs, per_class)
        return (outputs > (0 if self._from_logits else 0.5)).astype(np.int64)

    def log_odds(self, outputs: Any, per_class: bool) -> Any:
        """Those of each class, or of the second of two."""
        if not (per_class or is_float(outputs)):
            raise TypeError(
                f"{self._owner} needs probabilities, but the output is {outputs.dtype}. "
                "Name the logits with output=."
            )
        self._check_kind(outputs, per_class)
        if not self._from_logits:
            given = outputs.astype(np.float64)
            with np.errstate(divide="ignore"):
                outputs = np.log(given) if per_class else np.log(given) - np.log1p(-given)
        found = chances.log_odds(outputs, per_class)
        return found[:, 1] if per_class and found.shape[1] == 2 else found

    def _check_kind(self, outputs: Any, per_class: bool) -> None:
        in_range = not ((outputs < 0) | (outputs > 1)).any()
        if not (in_range or self._from_logits):
            raise ValueError(
                f"{self._owner} has from_logits=False, but the outputs go from {outputs.min():g} "
                f"to {outputs.max():g}, so they are not probabilities. Leave from_logits out."
            )
        if outputs.any():  # a head that starts at zero says nothing
            add_up = not per_class or (in_range and np.allclose(outputs.sum(-1), 1, atol=0.02))
            self._is_known |= not (in_range and add_up)
            self._seem_probabilities, self._add_up = True, per_class

    def refuse_probabilities(self, in_trial: bool) -> None:
        """Asks for `from_logits` if all outputs so far could be probabilities.

        An untrained model's single logits may well lie between 0 and 1, so a trial lets them pass.
        """
        if self._seem_probabilities and not self._is_known and (self._add_up or not in_trial):
            raise ValueError(
                f"{self._owner} expects logits, but all the outputs lie between 0 and 1. If they "
                "are probabilities, pass from_logits=False. If they are logits, from_logits=True."
            )

    def one_hot_error(self) -> ValueError:
        """Each entry of one-hot labels would be scored as a decision of its own."""
        return ValueError(
            f"{self._owner} needs each label as a class's number, but they are one-hot. "
            'Pass label=lambda batch: batch["label"].argmax(-1).'
        )


def field(whole: Any, key: Field) -> Any:
    return key(whole) if callable(key) else datapoints.get_field(_as_dict(whole, key), key)


def _as_dict(whole: Any, key: str | int) -> Any:
    """A named tuple or a dataclass by its fields' names, if the key is a name."""
    if isinstance(key, str) and dataclasses.is_dataclass(whole):
        return {each.name: getattr(whole, each.name) for each in dataclasses.fields(whole)}
    return whole._asdict() if isinstance(key, str) and hasattr(whole, "_asdict") else whole


def main_output(outputs: Any) -> Field | None:
    """The field of the outputs that holds the logits, or None if that is not clear."""
    outputs = _as_dict(outputs, "logits")
    if isinstance(outputs, Mapping):
        return (
            "logits" if "logits" in outputs else next(iter(outputs)) if len(outputs) == 1 else None
        )
    return (lambda whole: whole) if isinstance(outputs, np.ndarray) else None


def is_float(array: Any) -> bool:
    return bool(array.dtype.kind == "f")


def class_names(classes: int | Sequence[str]) -> list[str]:
    if isinstance(classes, int | np.integer):
        classes = list(map(str, range(classes)))
    if (
        isinstance(classes, str | Mapping | set)
        or not hasattr(classes, "__len__")
        or len(classes) < 2
    ):
        raise ValueError(
            "classes must be a list of two or more names, in the order of their numbers, or "
            f"their count, but it is {classes!r:.80}."
        )
    return [str(name) for name in classes]


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Without the axes of length 1 at its end. The batch's axis stays."""
    return _squeezed(shape[:-1]) if len(shape) > 1 and shape[-1] == 1 else shape
