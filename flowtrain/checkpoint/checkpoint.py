"""One checkpoint on disk. docs/checkpoints.md describes the format."""

import hashlib
import json
import re
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from ..parallel import processes
from . import arrays, format1, format2, format4

NAME = re.compile(r"step-(\d+)(?:\.(\d+))?")
_CONTENTS, _SUMS = "checkpoint.json", "SHA256SUMS"


class DamagedCheckpoint(ValueError):
    pass


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Checkpoint:
    """The folder of one checkpoint, in any format."""

    def __init__(self, path: Path) -> None:
        self.path = path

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
        for older in (format1, format2):
            if contents["format"] <= older.VERSION:
                contents = older.upgrade(contents)
        return contents

    def verify(self) -> "Checkpoint":
        """Checks every byte, since Orbax restores flipped bits without complaint."""
        if (problem := self._problem()) is not None:
            raise DamagedCheckpoint(f"The checkpoint {self.path} is damaged: {problem}.")
        if self.contents["format"] > format4.VERSION:
            raise ValueError(
                f"The checkpoint {self.path} has format {self.contents['format']}, but this "
                f"flowtrain reads formats up to {format4.VERSION}. Upgrade flowtrain."
            )
        return self

    def _problem(self) -> str | None:
        if not (self.path / _SUMS).is_file():
            return f"{_SUMS} is missing"
        lines = (self.path / _SUMS).read_bytes().decode("ascii", "replace")
        if not re.fullmatch(rf"([0-9a-f]{{64}}  [ -~]+\n)+(?<=  {_CONTENTS}\n)", lines):
            return f"{_SUMS} is cut short or garbled"
        for line in lines.splitlines():
            digest, name = line.split("  ", 1)
            if not (self.path / name).is_file():
                return f"{name} is missing"
            if _digest(self.path / name) != digest:
                return f"{name} does not match its checksum"
        return None

    def specs(self, part: str) -> dict[str, dict[str, Any]]:
        """The index entries of the arrays under `part`, such as "params", by their names in it."""
        index = self.contents["arrays"]
        return {n[len(part) + 1 :]: e for n, e in index.items() if f"{n}/".startswith(f"{part}/")}

    def read(self, part: str, shardings: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Reads the arrays under `part` as NumPy arrays, or those in `shardings` onto devices."""
        index = {n: e for n, e in self.specs(part).items() if shardings is None or n in shardings}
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
    partial: Path, contents: Mapping[str, Any], named_arrays: Mapping[str, Any]
) -> Callable[[], None]:
    """Begins a checkpoint in `partial`. The function returned finishes it.

    Every process calls both, and the chief does all but the writing of shards.
    """
    partial.mkdir(parents=True, exist_ok=True)
    index, wait = arrays.start_writing(partial, named_arrays)
    whole = {"format": format4.VERSION, "time": time.time(), **contents, "arrays": index}

    def finish() -> None:
        wait()
        if not processes.is_chief():
            return
        arrays.check_readable(partial, index)
        # The contents come last, which shows that the list itself is whole.
        files = [*sorted(filter(Path.is_file, partial.rglob("*"))), partial / _CONTENTS]
        (partial / _CONTENTS).write_text(json.dumps(whole, allow_nan=False, indent=1))
        lines = [f"{_digest(file)}  {file.relative_to(partial).as_posix()}\n" for file in files]
        (partial / _SUMS).write_text("".join(lines))

    return finish
