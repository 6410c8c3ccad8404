"""How the examples that fill no batch come to be trained on.

Training takes only full batches, so data in a fixed order would lose the same tail in every pass.
The tail therefore takes turns with the examples of the last full batch: in each pass, that batch
begins among them where it ended in the pass before. No other batch, position or count changes, and
the data's length need not be known, so arrays, filtered data and streams all give the same batches.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from . import batches
from .keys import Indices
from .values import Path, as_array

T = TypeVar("T")


def in_turn(size: int, count: int, pass_num: int) -> Indices:
    """Which `size` of the last `count` examples a pass trains on."""
    return np.sort((pass_num * size + np.arange(size)) % count)


def with_next(items: Iterable[T]) -> Iterator[tuple[T, T | None]]:
    """Yields each item with the one after it. An error comes after the items that preceded it."""
    items = iter(items)
    item = next(items, None)
    while item is not None:
        try:
            following = next(items, None)
        except Exception:
            yield item, None
            raise
        yield item, following
        item = following


def rows_in_turn(last: Sequence[Any], pass_num: int) -> list[tuple[int, int]]:
    """For a finished batch and the short ones after it: the batch and row of each chosen example.

    Batches that cannot be joined, such as those padded to different lengths, take turns whole.
    """
    rows = [[(n, row) for row in range(batches.size_of(one))] for n, one in enumerate(last)]
    if not _can_join(last):
        return rows[pass_num % len(last)]
    pool = list(itertools.chain(*rows))
    return [pool[index] for index in in_turn(len(rows[0]), len(pool), pass_num)]


def batch_in_turn(last: Sequence[Any], pass_num: int) -> Any:
    """The batch of the examples that `rows_in_turn` names."""
    chosen = rows_in_turn(last, pass_num)
    number = chosen[0][0]
    if chosen == [(number, row) for row in range(batches.size_of(last[number]))]:
        return last[number]
    columns = [_columns(batch) for batch in last]

    def gathered(path: Path, value: Any) -> Any:
        if path not in columns[0]:
            return value
        return np.concatenate([columns[n][path][row : row + 1] for n, row in chosen])

    return batches.map_batch(gathered, last[0])


def _columns(batch: Any) -> dict[Path, Any]:
    return {path: as_array(path, value) for path, value in batches.fields_of(batch).items()}


def _can_join(last: Sequence[Any]) -> bool:
    shapes = [{path: x.shape[1:] for path, x in _columns(batch).items()} for batch in last]
    return all(map(batches.has_rows, last)) and all(one == shapes[0] for one in shapes)
