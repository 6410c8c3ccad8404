"""Logged pictures and texts as files. A path may be a `Path` or one in a bucket.

A file's name tells all about it, so there is no index to fall out of step after a kill. The name
ends in a checksum, which tells it from a user's file, and "a" from "A" on a disk that ignores case.
"""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from . import durable, png
from .filenames import SAMPLES

MOST_OF_A_NAME, MOST_FILES = 50, 1000
_LONGEST_NAME = 180  # in bytes, once it is quoted
_FILE = re.compile(r"(.*)-step-(\d+)-[0-9a-f]{8}\.(png|txt)")


class Sample(NamedTuple):
    step: int
    name: str
    kind: str  # "png" or "txt"

    @property
    def file_name(self) -> str:
        return f"{_quoted(self.name)}-step-{self.step:06}-{_checksum(self.name)}.{self.kind}"

    def path(self, run: Any) -> Any:
        return run / SAMPLES / self.file_name


def _quoted(name: str) -> str:
    return re.sub(r"[^\w-]", lambda match: "".join(f"%{x:02X}" for x in match[0].encode()), name)


def _checksum(name: str) -> str:
    return f"{zlib.crc32(name.encode(errors='surrogatepass')):08x}"


def _fitting(name: str) -> str:
    """The name itself or, if no file could be named so, its start and its checksum."""
    start = name.encode(errors="replace").decode()[:_LONGEST_NAME]
    while len(_quoted(start).encode()) > _LONGEST_NAME:
        start = start[:-1]
    return name if start == name else f"{start}... ({_checksum(name)})"


def parse(file_name: str) -> Sample | None:
    """None for a file that flowtrain has not written."""
    if not (match := _FILE.fullmatch(file_name)):
        return None
    sample = Sample(int(match[2]), unquote(match[1]), match[3])
    return sample if sample.file_name == file_name else None


def listed(run: Any) -> list[Sample]:
    """The samples in a run's folder, oldest first."""
    return sorted(filter(None, (parse(path.name) for path in (run / SAMPLES).glob("*"))))


def series(samples: Iterable[Sample]) -> dict[tuple[str, str], list[Sample]]:
    """By name and kind. Those whose name was used only once are together, under ("", "")."""
    named: dict[tuple[str, str], list[Sample]] = defaultdict(list)
    found: dict[tuple[str, str], list[Sample]] = defaultdict(list)
    for sample in samples:
        named[sample.name, sample.kind].append(sample)
    for key, members in named.items():
        found[key if len(members) > 1 else ("", "")] += members
    return {key: sorted(members) for key, members in found.items()}


def least_missed(members: Sequence[Sample]) -> Sample:
    """The one of a series that leaves the smallest gap. The newest is the last to go."""
    inner = range(1, len(members) - 1)
    return members[min(inner, key=lambda i: members[i + 1].step - members[i - 1].step, default=0)]


class SampleFolder:
    """Keeps a bounded number of a run's samples, spread over all its steps.

    Args:
        run: The run's folder, which nothing else may be adding samples to.
    """

    def __init__(self, run: Any) -> None:
        self._run, self._kept = run, set(listed(run))
        for path in (run / SAMPLES).glob(durable.partial_name("*")):  # left by a kill
            path.unlink(missing_ok=True)

    def add(self, name: str, step: int, content: Any) -> None:
        """`content` is a text, or an image as `Monitor.process_image` gets it."""
        is_text = isinstance(content, str)
        new = Sample(step, _fitting(name), "txt" if is_text else "png")
        path, data = new.path(self._run), content.encode() if is_text else png.encode(content)
        if isinstance(path, Path):
            path.parent.mkdir(parents=True, exist_ok=True)
            durable.write(path, data, synced=False)
        else:
            path.write_bytes(data)  # a bucket shows a file only once it is whole
        self._kept.add(new)
        alike = sorted(old for old in self._kept if (old.name, old.kind) == (new.name, new.kind))
        if len(alike) > MOST_OF_A_NAME:
            self._remove(least_missed(alike))
        while len(self._kept) > MOST_FILES:
            self._remove(least_missed(max(series(self._kept).values(), key=len)))

    def remove_after(self, step: int) -> None:
        for sample in [sample for sample in self._kept if sample.step > step]:
            self._remove(sample)

    def _remove(self, sample: Sample) -> None:
        sample.path(self._run).unlink(missing_ok=True)
        self._kept.remove(sample)
