"""Showing the validation examples with the highest loss."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flowtrain._util import checks
from flowtrain.dataflow.core import datapoints

from ..base import Inferencer, Weighted
from ..watching import prefixed
from . import pictures
from .labelled import Field, class_names, field, main_output

_CHANNELS = 1, 3, 4
_LONGEST_FIELD = 500


class Example(NamedTuple):
    position: int
    loss: float
    text: str
    image: Any


class WorstExamples(Inferencer):
    """Logs the examples with the highest loss: as a text, and as a picture if they are images.

    They are often the ones with wrong labels. A loss of NaN counts as the highest, and an example
    with no weight is left out.

    Args:
        count: How many to show.
        value: The value of `loss` to rank by. It needs an entry for each example, or several, as
            for tokens, of which the mean counts.
        image: The batch's field with the images: a key, an index or a function of the batch. By
            default the first field with the shape of images. False shows none.
        classes: The names of the classes, for the label and the prediction.
        label: The key or index of the batch's field that `classes` names.
        describe: `describe(example)` returns the text for one example of the batch, such as its
            decoded tokens. By default its fields are listed.

    Attributes:
        examples: Those of the last pass, the worst first. Each has its `position` in the pass,
            its `loss`, its `text` and its `image`.

    Examples:
        >>> worst = WorstExamples(1)
        >>> worst.update(None, {"loss": np.array([0.1, 2.5])}, {"text": np.array(["good", "bad"])})
        >>> print(worst.examples[0].text)
        example 1, loss 2.5
        text: bad
    """

    reads_values = True

    def __init__(
        self,
        count: int = 8,
        value: str = "loss",
        *,
        image: Field | None = None,
        classes: Sequence[str] | None = None,
        label: str | int = "label",
        describe: Callable[[Any], str] | None = None,
    ) -> None:
        if describe is not None:
            checks.function("describe", describe)
        self._count, self._value = checks.whole_number("count", count), value
        self._image, self._label, self._describe = image, label, describe
        self._classes = {} if classes is None else dict(enumerate(class_names(classes)))
        self.reset()

    def reset(self) -> None:
        self.examples: list[Example] = []
        self._seen = 0

    def update(self, outputs: Any, values: Mapping[str, Any], batch: Any) -> None:
        size = datapoints.batch_size(batch)
        (losses, counted), images = self._losses(values[self._value], size), self._images(batch)
        for i in sorted(counted, key=lambda i: _rank(losses[i]))[: self._count]:
            if len(self.examples) == self._count:
                if _rank(losses[i]) >= _rank(self.examples[-1].loss):
                    break
                self.examples.pop()
            heading = f"example {self._seen + i}, {self._value} {losses[i]:.4g}"
            text = "\n".join([heading, *self._prediction(outputs, i, size), *self._lines(batch, i)])
            image = None if images is None else images[i].copy()
            self.examples.append(Example(self._seen + i, float(losses[i]), text, image))
            self.examples.sort(key=lambda example: _rank(example.loss))
        self._seen += size

    def _losses(self, value: Any, size: int) -> tuple[Any, list[int]]:
        """The sum of the terms that are per example, and the examples that have weight in one."""
        means, has_weight = [], np.zeros(size, bool)
        for term in value if isinstance(value, list) else [value]:
            pair = term if isinstance(term, Weighted) else (term, np.ones(np.shape(term)))
            if np.shape(pair[0])[:1] == (size,):
                losses, weights = (np.asarray(x, np.float64).reshape(size, -1) for x in pair)
                total = weights.sum(1)
                has_weight |= total != 0
                weighted = np.where(weights != 0, losses, 0) * weights
                means.append(weighted.sum(1) / np.where(total != 0, total, 1))
        if not means:
            raise ValueError(
                f"WorstExamples needs {self._value!r} for each example, but loss() returns it "
                "without the batch's axis first. Leave the mean out: flowtrain takes it."
            )
        return sum(means), np.flatnonzero(has_weight).tolist()

    def _images(self, batch: Any) -> Any:
        if self._image is False:
            return None
        if (key := self._image) is None:
            fields = datapoints.fields(batch).items()
            found = [x for path, x in fields if _are_images(x, "image" in str(path))]
            return max(found, key=np.ndim, default=None)  # a mask has no channels
        images = np.asarray(field(batch, key))
        if not _are_images(images, True):
            raise ValueError(
                f"WorstExamples needs images of shape (B, H, W), or with 1, 3 or 4 channels, but "
                f"they have the shape {images.shape}. A function as image= can reshape them."
            )
        return images

    def _prediction(self, outputs: Any, i: int, size: int) -> list[str]:
        if (key := main_output(outputs)) is None:
            return []
        output = field(outputs, key)
        if not isinstance(output, np.ndarray) or output.shape[:1] != (size,) or output.ndim > 2:
            return []
        if output[i].size > 1 and (self._classes or key == "logits"):
            return [f"predicted: {self._class(output[i].astype(np.float32).argmax())}"]
        return [f"output: {_shown(output[i])}"]

    def _lines(self, batch: Any, i: int) -> list[str]:
        example = datapoints.map_fields(lambda _, x: x[i] if hasattr(x, "__len__") else x, batch)
        if self._describe is not None:
            return [str(self._describe(example))]
        fields = sorted(datapoints.fields(example).items(), key=lambda item: np.size(item[1]))
        return [
            f"label: {self._class(x)}"
            if path == (self._label,) and not np.ndim(x)
            else f"{_field_name(path)}: {_shown(x)}"
            for path, x in fields
            if np.ndim(x) < 2
        ]

    def _class(self, number: Any) -> str:
        if not self._classes:
            return str(number)
        return self._classes.get(np.asarray(number).item(), str(number))  # JAX arrays have no hash

    def result(self) -> Mapping[str, float]:
        name = prefixed(self.runner_prefix, f"worst_{self._value}")
        has_images = self.examples and self.examples[0].image is not None
        text = "\n\n".join(example.text for example in self.examples)
        pictures.log(self, name, text, self.figure if has_images else None)
        return {}

    def figure(self) -> Any:
        """Returns the images of the last pass as a Matplotlib figure."""
        if not self.examples or self.examples[0].image is None:
            raise ValueError("WorstExamples has seen no images. Name their field with image=.")
        return pictures.gallery([x.image for x in self.examples], [x.text for x in self.examples])


def _rank(loss: float) -> tuple[bool, float]:
    return (False, 0.0) if math.isnan(loss) else (True, -loss)


def _field_name(path: Sequence[str | int]) -> str:
    name = "/".join(map(str, path)) or "input"
    return f"field {name}" if name.isdigit() else name


def _are_images(array: Any, is_named: bool) -> bool:
    """Without channels, only its name or 8 bits tell an image from a sequence of vectors."""
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biufV":
        return False
    if array.ndim == 3:
        return is_named or array.dtype == np.uint8
    return array.ndim == 4 and (array.shape[3] in _CHANNELS or array.shape[1] in _CHANNELS)


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return np.array2string(value, max_line_width=10**6, precision=3, threshold=32, edgeitems=8)
    text = str(value)
    return text if len(text) <= _LONGEST_FIELD else text[:_LONGEST_FIELD] + "..."
