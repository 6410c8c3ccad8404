"""Reading stats.jsonl."""

import json
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence

from .._util.filenames import STATS
from .locations import Location


def read_stats(
    folder: Location, only: str | None = None
) -> Mapping[str, tuple[Sequence[float], Sequence[float]]]:
    """The steps and values of each stat. With `only`, lines that lack that stat are skipped."""
    found: dict[str, tuple[array[float], array[float]]] = defaultdict(
        lambda: (array("d"), array("d"))
    )
    wanted = b"" if only is None else json.dumps(only).encode()
    with (path := folder / STATS).open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                break  # a live run is still writing it
            if wanted not in line:
                continue
            try:
                row = json.loads(line)
                step, _ = row.pop("global_step"), row.pop("epoch_num")
                for name, value in row.items():
                    steps, values = found[name]
                    steps.append(step)
                    values.append(float(value))
            except (ValueError, KeyError, TypeError, AttributeError):
                raise ValueError(f"Line {number} of {path} is damaged. Remove it.") from None
    return dict(found)
