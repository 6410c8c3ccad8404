"""Which files of an Orbax store a process needs, so that it downloads only its own shards."""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..rundir.storage.working_copy import WorkingCopy

ZARR = ".zarray"


def fetch(copy: WorkingCopy, store: str, shardings: Mapping[str, list[Any]]) -> None:
    """`shardings` has those of each key that will be read, and None for reading all of it."""
    names = copy.names_in(store)
    if not any(name.endswith(f"/{ZARR}") for name in names):  # its arrays share their files
        copy.fetch(names)
        return
    on_top = [name for name in names if name.count("/") == store.count("/") + 1]
    folder = copy.fetch([*on_top, *(f"{store}/{key}/{ZARR}" for key in shardings)]) / store
    copy.fetch(
        f"{store}/{key}/{chunk}"
        for key, wanted in shardings.items()
        for sharding in wanted
        for chunk in _chunks(folder / key, sharding)
    )


def _chunks(array: Path, sharding: Any) -> Iterator[str]:
    """Zarr names a chunk for its place in the grid, such as "0.3", and a scalar's "0"."""
    layout = json.loads((array / ZARR).read_bytes())
    shape, sizes = tuple(layout["shape"]), layout["chunks"]
    whole = [(slice(None),) * len(shape)]
    for shard in sharding.addressable_devices_indices_map(shape).values() if sharding else whole:
        spans = [part.indices(length)[:2] for part, length in zip(shard, shape, strict=True)]
        grid = [range(a // n, -(-b // n)) for (a, b), n in zip(spans, sizes, strict=True)]
        yield from (".".join(map(str, place)) or "0" for place in itertools.product(*grid))


def written(store: Path) -> list[Path]:
    """The chunks in a store that has a folder for each array."""
    return [path for path in store.glob("*/*") if path.name[0].isdigit()]
