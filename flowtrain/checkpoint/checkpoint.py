"""One checkpoint on disk. docs/checkpoints.md describes the format."""

import hashlib
import json
import re
import time
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from ..parallel import processes
from . import arrays, format1, format2, format3, format4
from .frozen import FrozenFiles

NAME = re.compile(r"step-(\d+)(?:\.(\d+))?")
_CONTENTS, _SUMS = "checkpoint.json", "SHA256SUMS"
_RESCUE = " (it holds frozen weights; export_weights(..., only=) still reads the trained ones)"


class DamagedCheckpoint(ValueError):
    pass


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Checkpoint:
    """The folder of one checkpoint, in any format."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._frozen_unchecked = False

    @staticmethod
    def is_at(path: Path) -> bool:
        return bool(NAME.fullmatch(path.name)) or (path / _CONTENTS).exists()

    @property
    def order(self) -> tuple[int, int]:
        """The step, and which save of that step this is."""
        match = NAME.fullmatch(self.path.name)
        return (int(match[1]), int(match[2] or 1)) if match else (self.contents["step"], 1)

    @cached_property
    def contents(self) -> dict[str, Any]:
        """What checkpoint.json holds, upgraded to the current format if it is older."""
        contents: dict[str, Any] = json.loads((self.path / _CONTENTS).read_bytes())
        for older in (format1, format2, format3):
            if contents["format"] <= older.VERSION:
                contents = older.upgrade(contents)
        return contents

    def verify(self, with_frozen: bool = True) -> "Checkpoint":
        """Checks every byte, since Orbax restores flipped bits without complaint.

        Without `with_frozen`, the frozen weights are checked only once one of them is read.
        """
        if (problem := self._problem(with_frozen)) is not None:
            raise DamagedCheckpoint(f"The checkpoint {self.path} is damaged: {problem}.")
        if self.contents["format"] > format4.VERSION:
            raise ValueError(
                f"The checkpoint {self.path} has format {self.contents['format']}, but this "
                f"flowtrain reads formats up to {format4.VERSION}. Upgrade flowtrain."
            )
        self._frozen_unchecked = not with_frozen
        return self

    def _problem(self, with_frozen: bool) -> str | None:
        if not (self.path / _SUMS).is_file():
            return f"{_SUMS} is missing"
        lines = (self.path / _SUMS).read_bytes().decode("ascii", "replace")
        if not re.fullmatch(rf"([0-9a-f]{{64}}  [ -~]+\n)+(?<=  {_CONTENTS}\n)", lines):
            return f"{_SUMS} is cut short or garbled"
        frozen = {name for name in self.digests if name.startswith(f"{format4.FROZEN}/")}
        for name in sorted(self.digests, key=frozen.__contains__):
            rescue = _RESCUE if name in frozen else ""
            if name in frozen and not with_frozen:
                break
            if not (self.path / name).is_file():
                return f"{name} is missing{rescue}"
            if _digest(self.path / name) != self.digests[name]:
                return f"{name} does not match its checksum{rescue}"
        return None

    @cached_property
    def digests(self) -> dict[str, str]:
        """What each file's checksum should be, by its path in the checkpoint."""
        lines = (self.path / _SUMS).read_text().splitlines()
        return {name: digest for digest, name in (line.split("  ", 1) for line in lines)}

    def specs(self, part: str) -> dict[str, dict[str, Any]]:
        """The index entries of the arrays under `part`, such as "params", by their names in it."""
        index = self.contents["arrays"]
        return {n[len(part) + 1 :]: e for n, e in index.items() if f"{n}/".startswith(f"{part}/")}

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
        if not self.path.is_dir():
            raise FileNotFoundError(
                f"The checkpoint {self.path} was removed or moved while it was in use. A live run "
                "removes its old ones: make a copy first, such as with `cp -al`, and use that."
            )
        if self._frozen_unchecked and any("under" in entry for entry in index.values()):
            self.verify()
        try:
            return arrays.read(self.path, index, shardings or {})
        except ValueError as error:  # as TensorStore reports anything
            raise ValueError(f"Cannot read the checkpoint {self.path}: {error!s:.300}") from error

    def saved_run(self) -> format4.SavedRun:
        """Everything that a resume needs besides the state on the devices."""
        if format4.RUN not in self.contents:
            raise ValueError(
                f"{self.path} holds weights alone, so no run can go on from it. "
                "Use ParamRestore for it."
            )
        found = {f"{format4.RUN}/{name}": x for name, x in self.read(format4.RUN).items()}
        return format4.decode(self.contents[format4.RUN], found)


def start_writing(
    partial: Path,
    contents: Mapping[str, Any],
    named_arrays: Mapping[str, Any],
    frozen: Mapping[str, Any],
    files: FrozenFiles,
) -> Callable[[], dict[str, str]]:
    """Begins a checkpoint in `partial`. The function returned finishes it, and gives its digests.

    Every process calls both, and the chief does all but the writing of shards. `frozen` are the
    arrays that `files` writes once for the run.
    """
    partial.mkdir(parents=True, exist_ok=True)
    finish_frozen = files.start_writing(partial, frozen)
    shared = {name: entry for name, x in named_arrays.items() if (entry := files.entry(x))}
    own = {name: array for name, array in named_arrays.items() if name not in shared}
    index, wait = arrays.start_writing(partial, own)
    index = {name: shared.get(name) or index[name] for name in named_arrays}
    whole = {"format": format4.VERSION, "time": time.time(), **contents, "arrays": index}

    def finish() -> dict[str, str]:
        try:
            linked = finish_frozen()
        finally:
            wait()
        if not processes.is_chief():
            return {}
        # The contents come last, which shows that the list itself is whole.
        paths = [*sorted(filter(Path.is_file, partial.rglob("*"))), partial / _CONTENTS]
        (partial / _CONTENTS).write_text(json.dumps(whole, allow_nan=False, indent=1))
        names = [path.relative_to(partial).as_posix() for path in paths]
        digests = {name: linked.get(name) or _digest(partial / name) for name in names}
        (partial / _SUMS).write_text("".join(f"{digests[name]}  {name}\n" for name in names))
        return digests

    return finish
