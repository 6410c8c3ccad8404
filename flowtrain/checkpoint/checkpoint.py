"""One checkpoint on disk. `formats/format6.py` has the names in it."""

import json
import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from .._util import durable, pulse
from .._util.trees import fitting, named, same_but_for_precision, typed_like, with_named
from ..model.state import Tree
from ..parallel import processes
from ..rundir.storage import files as run_files
from ..rundir.storage import outage
from ..rundir.storage.locations import Location, storage_of
from ..rundir.storage.working_copy import WorkingCopy
from . import arrays, checksums
from .constant_files import ConstantFiles
from .formats import format6, values
from .formats.upgrades import upgraded
from .staging import Staging

NAME = re.compile(r"step-(\d+)(?:\.(\d+))?")
CONTENTS, _SUMS = "checkpoint.json", "SHA256SUMS"
_RESCUE = " (it holds frozen weights; export_weights(..., only=) still reads the trained ones)"

Scope = Literal["all", "trained", "contents"]
"""What to verify: every file, all but the frozen weights, or only checkpoint.json."""


class SavedShape(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class DamagedCheckpoint(ValueError):
    pass


def _is_frozen(name: str) -> bool:
    return name.startswith(f"{format6.FROZEN}/")


class Checkpoint:
    """The folder of one checkpoint, in any format."""

    def __init__(self, path: Location) -> None:
        self.path, self.copy = path, WorkingCopy(path)
        self._frozen_unchecked = False

    @staticmethod
    def is_at(path: Location) -> bool:
        return bool(NAME.fullmatch(path.name)) or (path / CONTENTS).exists()

    @property
    def order(self) -> tuple[int, int]:
        """The step, and which save of that step this is."""
        match = NAME.fullmatch(self.path.name)
        return (int(match[1]), int(match[2] or 1)) if match else (self.contents["step"], 1)

    @cached_property
    def contents(self) -> dict[str, Any]:
        """What checkpoint.json holds, upgraded to the current format if it is older."""
        try:  # with no limit of our own, since a callback's state may nest as deeply as it likes
            found = json.loads((self.path / CONTENTS).read_bytes())
        except (ValueError, RecursionError) as error:
            raise DamagedCheckpoint(
                f"The checkpoint {self.path} is damaged: {CONTENTS} cannot be read ({error})."
            ) from None
        return upgraded(found)

    @property
    def files(self) -> format6.Files:
        """The checksums in checkpoint.json. Older formats have them all in SHA256SUMS instead."""
        files: format6.Files = self.contents.get(format6.FILES, {})
        return files

    @pulse.long_work()
    def verify(self, scope: Scope = "all", together: bool = False) -> "Checkpoint":
        """Checks every byte, since Orbax restores flipped bits without complaint.

        Frozen weights that `scope` leaves out are checked once one of them is read. With
        `together`, all processes must call this: each checks a share, and all get one verdict.
        """
        gather = processes.gather_results if together else lambda work: [work()]
        problems, identities = zip(*gather(self._open), strict=True)
        self._raise_first(problems)
        if self.contents["format"] > format6.VERSION:
            raise ValueError(
                f"The checkpoint {self.path} has format {self.contents['format']}, but this "
                f"flowtrain reads formats up to {format6.VERSION}. Upgrade flowtrain."
            )
        if scope != "contents":
            # Each node may have a copy of its own, for which the others cannot vouch.
            me = jax.process_index() if together else 0
            peers = [rank for rank, identity in enumerate(identities) if identity == identities[me]]
            self._raise_first(gather(lambda: self._damage(scope, peers.index(me), len(peers))))
        self._frozen_unchecked = scope != "all"
        return self

    def _raise_first(self, problems: Sequence[str | None]) -> None:
        for rank, problem in enumerate(problems):
            if problem is not None:
                where = f", as process {rank} found" if len(problems) > 1 else ""
                raise DamagedCheckpoint(f"The checkpoint {self.path} is damaged{where}: {problem}.")

    def _open(self) -> tuple[str | None, tuple[int, int] | None]:
        """Checks the lists of checksums. Returns a problem, or else the folder's `identity`."""
        if not (sums := self.path / _SUMS).is_file():
            return f"{_SUMS} is missing", None
        lines = sums.read_bytes().decode("ascii", "replace")
        if not re.fullmatch(rf"([0-9a-f]{{64}}  [ -~]+\n)+(?<=  {CONTENTS}\n)", lines):
            return f"{_SUMS} is cut short or garbled", None
        contents = checksums.sha256_blocks(self.copy, {CONTENTS: self._digests[CONTENTS]})
        if damage := checksums.first_damage(self.copy, [*contents]):
            return " ".join(damage), None
        return None, storage_of(sums).identity(sums)

    def _damage(self, scope: Scope, number: int, count: int) -> str | None:
        """What is wrong in one of `count` shares of the files."""
        digests = {name: digest for name, digest in self._digests.items() if name != CONTENTS}
        blocks = [
            *checksums.sha256_blocks(self.copy, digests),
            *checksums.crc32c_blocks(self.copy.path, self.files),
        ]
        blocks = [block for block in blocks if scope == "all" or not _is_frozen(block.name)]
        # In this order a process tends to get the shards that it will load, and caches them.
        blocks.sort(key=lambda block: (arrays.writer_of(block.name), _is_frozen(block.name)))
        if damage := checksums.first_damage(self.copy, checksums.share(blocks, number, count)):
            return " ".join(damage) + (_RESCUE if _is_frozen(damage[0]) else "")
        return None

    @cached_property
    def _digests(self) -> dict[str, str]:
        """What SHA256SUMS lists, by each file's path in the checkpoint."""
        lines = (self.path / _SUMS).read_text().splitlines()
        return {name: digest for digest, name in (line.split("  ", 1) for line in lines)}

    def specs(self, part: str) -> dict[str, dict[str, Any]]:
        """The index entries of the arrays under `part`, such as "params", by their names in it."""
        index = self.contents["arrays"]
        return {n[len(part) + 1 :]: e for n, e in index.items() if f"{n}/".startswith(f"{part}/")}

    def shapes(self, part: str) -> dict[str, SavedShape]:
        return {n: SavedShape(tuple(e["shape"]), e["dtype"]) for n, e in self.specs(part).items()}

    def fitting(self, part: str, wanted: Mapping[str, Any]) -> list[str]:
        """The wanted arrays that it has under `part`, if perhaps in another precision."""
        return fitting(wanted, self.shapes(part), same_but_for_precision)

    def load_into(
        self, tree: Tree, part: str, sources: Mapping[str, str] | None = None, cast: bool = True
    ) -> tuple[Tree, list[str]]:
        """Reads arrays straight into the shards of those of `tree`, which are deleted to make room.

        Args:
            tree: Its shardings stay.
            part: The part of the checkpoint to read.
            sources: For each array to replace, its saved name. By default, all that fit.
            cast: Whether the dtypes of `tree` stay too.

        Returns:
            The new tree, and the names of the arrays that were replaced.
        """
        old = named(tree)
        if sources is None:
            sources = {name: name for name in self.fitting(part, old)}
        shardings = {source: old[name].sharding for name, source in sources.items()}
        for name in sources:
            old[name].delete()
        read = self.read(part, shardings)
        loaded, uses_left = {}, Counter(sources.values())
        for name, source in sources.items():
            uses_left[source] -= 1
            # A step cannot donate one array twice.
            array = jnp.copy(read[source]) if uses_left[source] else read.pop(source)
            loaded[name] = typed_like(old[name], array) if cast else array
        return with_named(tree, loaded), list(loaded)

    @pulse.long_work()
    def read(
        self,
        part: str,
        shardings: Mapping[str, Any] | None = None,
        only: Collection[str] | None = None,
    ) -> dict[str, Any]:
        """Reads the arrays under `part`, or `only` some, as NumPy arrays.

        Given `shardings`, it reads those arrays onto the devices instead.
        """
        only = only if shardings is None else shardings
        index = {n: e for n, e in self.specs(part).items() if only is None or n in only}
        if not index:
            return {}
        if not run_files.is_whole(self.path):
            raise FileNotFoundError(
                f"The checkpoint {self.path} was removed or moved while it was in use. A live run "
                "removes its old ones: make a copy first, such as with `cp -al`, and use that."
            )
        if self._frozen_unchecked and any("under" in entry for entry in index.values()):
            self.verify()
        try:
            return arrays.read(self.copy, index, shardings or {})
        except ValueError as error:  # as TensorStore reports anything
            raise ValueError(f"Cannot read the checkpoint {self.path}: {error!s:.300}") from error

    @property
    def origin(self) -> format6.Origin:
        origin: format6.Origin = self.plain_part("origin")
        return origin

    def plain_part(self, name: Literal["experiment", "origin", "journal"]) -> Any:
        """That part of `saved_run`, for which no array is read."""
        return values.decode(self._run[name], {})

    def saved_run(self) -> format6.SavedRun:
        """Everything that a resume needs besides the state on the devices."""
        return format6.decode(self._run, self._run_arrays)

    @cached_property
    def _run_arrays(self) -> dict[str, Any]:
        """They are read once, since a resume asks several times. Decoding copies them."""
        return {f"{format6.RUN}/{name}": x for name, x in self.read(format6.RUN).items()}

    @property
    def _run(self) -> Any:
        if format6.RUN not in self.contents:
            raise ValueError(
                f"{self.path} holds weights alone, so no run can go on from it. "
                "Use ParamRestore for it."
            )
        return self.contents[format6.RUN]


@pulse.long_work()
def start_writing(
    partial: WorkingCopy,
    contents: Mapping[str, Any],
    named_arrays: Mapping[str, Any],
    frozen: Mapping[str, Any],
    files: ConstantFiles,
    staging: Staging,
) -> Callable[[], format6.Files]:
    """Begins a checkpoint in `partial`. The function returned puts all of it in its place.

    Every process calls both, to write, sum and sync its shards. The chief does the rest, and gets
    the checksums. `frozen` are the arrays that `files` writes once for the run.
    """
    partial.path.mkdir(parents=True, exist_ok=True)
    finish_frozen = files.start_writing(partial, frozen, staging)
    shared = {name: entry for name, x in named_arrays.items() if (entry := files.entry(x))}
    own = {name: array for name, array in named_arrays.items() if name not in shared}
    index, wait = arrays.start_writing(partial, own, staging)
    index = {name: shared.get(name) or index[name] for name in named_arrays}
    whole = {"format": format6.VERSION, "time": time.time(), **contents, "arrays": index}
    seconds = arrays.timeout(named_arrays.values()) + outage.PATIENCE_SECONDS * partial.is_temporary

    def finish() -> format6.Files:
        try:
            frozen_shards, linked = finish_frozen()
        finally:
            shards = wait()
        shares = processes.collect_results(
            partial.place.name, lambda: _deliver(partial, frozen_shards + shards), seconds
        )
        if not processes.is_chief():
            return {}
        synced = {name: sums for share in shares for name, sums in share.items()}
        return _complete(partial, whole, synced, linked)

    return finish


def _deliver(partial: WorkingCopy, paths: Sequence[Path]) -> format6.Files:
    """Syncs the files to the disk or uploads them, and returns their checksums."""
    sums = checksums.sync_and_sum(partial.path, paths)
    partial.upload(paths)
    return sums


def _complete(
    partial: WorkingCopy, contents: Mapping[str, Any], synced: format6.Files, linked: format6.Files
) -> format6.Files:
    """Delivers what is not a process's shards, and writes the two lists of checksums."""
    folder = partial.path
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    rest = [path for name, path in paths.items() if name not in synced and name not in linked]
    others = _deliver(partial, [path for path in rest if path.is_file()])
    files = dict(sorted((synced | linked | others).items()))
    text = json.dumps({**contents, format6.FILES: files}, allow_nan=False, indent=1)
    (folder / CONTENTS).write_text(text)
    (folder / _SUMS).write_text(f"{checksums.sha256(folder / CONTENTS)}  {CONTENTS}\n")
    _deliver(partial, [folder / CONTENTS, folder / _SUMS])
    for path in [*(path for path in rest if path.is_dir()), folder]:
        durable.sync(path)
    return files
