"""What a source reads from. Each source declares one, so that a run can recognise its data."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Arrays(NamedTuple):
    """A datapoint whose fields are columns, each of which can be indexed with an array of rows."""

    columns: Any


class Items(NamedTuple):
    """A list of datapoints, or a user's object with `__len__` and `__getitem__`."""

    items: Any


class Records(NamedTuple):
    """A sequence of byte strings on disk."""

    records: Any


class Classes(NamedTuple):
    """The class names of an image folder, in label order."""

    folder: str
    names: Sequence[str]


class Files(NamedTuple):
    """One file for each datapoint. `labels` is an array or None.

    `masks` has a second file for each datapoint, and `fields` has further columns of values.
    """

    paths: Sequence[str]
    labels: Any
    classes: Classes | None
    masks: Sequence[str] | None = None
    fields: Mapping[str, Any] | None = None


Origin = Arrays | Items | Records | Files
