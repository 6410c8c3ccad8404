"""Reading stats.jsonl. A path may be a `Path` or one in a bucket."""

import json
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .filenames import STATS
from .nesting import parse_json


class Row(NamedTuple):
    step: int
    values: dict[str, float]


def parse_row(line: bytes) -> Row | None:
    """None for a line that is not a step's JSON."""
    try:
        fields = parse_json(line.decode().removeprefix("\ufeff"))
        step, _ = fields.pop("global_step"), fields.pop("epoch_num", None)
        return Row(int(step), {name: float(value) for name, value in fields.items()})
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
        return None


def read_rows(path: Any, only: str | None = None, skip_damaged: bool = False) -> Iterator[Row]:
    """With `only`, lines that lack that stat are skipped."""
    wanted = b"" if only is None else json.dumps(only).encode()
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                break  # a live run is still writing it
            if wanted not in line:
                continue
            if (row := parse_row(line)) is not None:
                yield row
            elif not skip_damaged:
                raise ValueError(
                    f"Line {number} of {path} is damaged: it is not a step's JSON in UTF-8. "
                    "Remove it."
                )


def read_stats(
    folder: Any, only: str | None = None
) -> Mapping[str, tuple[Sequence[float], Sequence[float]]]:
    """The steps and values of each stat of a run."""
    found: dict[str, tuple[array[float], array[float]]] = defaultdict(
        lambda: (array("d"), array("d"))
    )
    for step, row in read_rows(folder / STATS, only):
        for name, value in row.items():
            steps, values = found[name]
            steps.append(step)
            values.append(value)
    return dict(found)
