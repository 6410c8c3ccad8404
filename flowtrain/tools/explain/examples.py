"""Which examples of a batch are to blame, and what they are called in their source."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from ...dataflow import lineage
from ...dataflow.core.batches import size_of
from ...dataflow.iterables import reader_for
from ...dataflow.reader import Position
from ...model.inputs import numeric_part
from ...model.state import Batch

MOST_LISTED = 8
_BATCHES_TRIED = 8


class Examples(NamedTuple):
    """A training batch, with the places in the data before and after it."""

    batch: Batch
    start: Position
    position: Position
    dataflow: Any
    seed: int

    @property
    def size(self) -> int:
        return size_of(self.batch)

    def sources(self, row: int) -> list[lineage.Source]:
        return lineage.trace(self.dataflow, self.seed, self.start, self.position, row)

    def listing(self, notes: Mapping[int, str]) -> list[str]:
        """A line for each of the first few rows, with a note on it."""
        lines = []
        for row, note in itertools.islice(notes.items(), MOST_LISTED):
            names = " + ".join(source.name for source in self.sources(row))
            lines.append(
                f"  {names or 'The example'}, in row {row} of the batch{note and ': '}{note}"
            )
        if lineage.may_move_rows(self.dataflow):
            lines.append(
                "These names hold if your functions after batching keep the rows in order."
            )
        return lines

    def following(self) -> Iterator[Batch]:
        reader = reader_for(self.dataflow, self.seed)
        with (
            contextlib.closing(reader),
            contextlib.closing(reader.training_batches(self.position)) as batches,
        ):
            yield from (batch for batch, _ in itertools.islice(batches, _BATCHES_TRIED))


def to_blame(
    examples: Examples, before: Batch, fails: Callable[[Batch], bool]
) -> tuple[list[int], str]:
    """Swaps rows for those of a sound batch, to find the ones that make the step fail.

    A row keeps its place, and so its device and its dropout mask. An example's own loss would not
    tell: BatchNorm spreads one example's NaN to all, and the loss hides a NaN gradient.

    Returns:
        Up to one more row than is listed, and a line that says what they are.
    """
    batch = numeric_part(examples.batch)
    others = itertools.chain([] if before is None else [before], examples.following())
    alike = (other for other in map(numeric_part, others) if _shapes(other) == _shapes(batch))
    if (first := next(alike, None)) is None:
        return [], "No example can be singled out, since no batch nearby has the same shapes."
    sound = next((other for other in itertools.chain([first], alike) if not fails(other)), None)
    if sound is None:
        return [], (
            "The batches around it fail too, so the cause is not in a few of its examples. If the "
            "numbers above are huge, try a lower learning rate or gradient clipping."
        )

    def fails_with(rows: list[int]) -> bool:
        kept = np.isin(np.arange(examples.size), rows)
        return fails(jax.tree.map(lambda x, y: np.where(kept, x.T, y.T).T, batch, sound))

    def culprits(rows: list[int]) -> Iterator[int]:
        if fails_with(rows):
            half = len(rows) // 2
            yield from (
                itertools.chain(culprits(rows[:half]), culprits(rows[half:])) if half else rows
            )

    found = list(itertools.islice(culprits(list(range(examples.size))), MOST_LISTED + 1))
    if not found:
        return [], "No example causes it alone, but other batches are sound with these weights."
    return found, "Each of these examples causes it alone, when put in a sound batch:"


def _shapes(batch: Batch) -> Any:
    return jax.tree.map(np.shape, batch)
