"""Writing stats.jsonl, and cutting it back to a checkpoint at a resume."""

import codecs
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

from flowtrain._util import durable
from flowtrain._util.filenames import ABANDONED_STATS, STATS
from flowtrain._util.log import logger
from flowtrain._util.stats_file import parse_row
from flowtrain._util.text import json_safe, some

from ..base import Monitor, Record

_LONGEST_LINE = 1 << 20
_APPEND = os.O_RDWR | os.O_APPEND


class JSONWriter(Monitor):
    """Appends one line to stats.jsonl for each step, with all that was logged at it.

    A resume moves the lines written after its checkpoint to stats.abandoned.jsonl, and so any
    line that is no longer a step's JSON in UTF-8.

    NaN and infinity are written as strings.
    """

    state_per_run = True

    def __init__(self) -> None:
        self._file: BinaryIO | None = None
        self._size: int | None = None  # of the finished lines
        self._row: dict[str, Any] = {}  # the newest step's, to which more may be added

    def on_setup(self) -> None:
        if not self.global_step:
            self._size, self._row = 0, {}

    def _opened(self) -> BinaryIO:
        if self._file is None:
            path = self.trainer.local_path(STATS)
            if self._size is not None and path.exists():
                self._abandon_later_lines(path, self._size)
            self._file = path.open("ab")
            self._folder = os.open(path.parent, os.O_RDONLY)
        elif self._is_replaced(self._file):
            self._file.close()
            self._file = os.fdopen(os.open(STATS, _APPEND, dir_fd=self._folder), "a+b")
            self._file.seek(max(0, self._file.tell() - 1))
            self._file.write(b"" if self._file.read() in b"\n" else b"\n")
        self._size = self._file.seek(0, os.SEEK_END)
        return self._file

    def _is_replaced(self, file: BinaryIO) -> bool:
        """An editor saves a new file under the old name. The folder's path may be another run's."""
        try:
            return not os.path.samestat(os.stat(STATS, dir_fd=self._folder), os.stat(file.fileno()))
        except FileNotFoundError:
            return False

    def _abandon_later_lines(self, path: Path, size: int) -> None:
        """Leaves the lines before the newest step's. Unless edited, they end at `size`."""
        step = self._row.get("global_step", 0)
        with path.open("rb") as file:
            file.seek(max(0, size - _LONGEST_LINE))
            head = file.read(min(size, _LONGEST_LINE))
            is_intact = file.tell() == size and head[-1:] in b"\n"
            later = file.readlines()
        last = head[:-1].rpartition(b"\n")[2]
        is_intact &= not size or _step_of(last) < step
        if is_intact and all(_step_of(line) >= step for line in later):
            self._keep_abandoned(later)
            os.truncate(path, size)
            return
        earlier: list[bytes] = []
        later, damaged = [], []
        lines = path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
        for number, line in enumerate(lines, 1):
            if line.strip():
                (earlier if (own := _step_of(line)) < step else later).append(line + b"\n")
                if own == math.inf:
                    damaged.append(str(number))
        if damaged:
            logger.warning(
                "These lines of %s are not a step's JSON in UTF-8, and go to %s: %s.",
                path,
                ABANDONED_STATS,
                some(damaged),
            )
        self._keep_abandoned(later)
        durable.write(path, b"".join(earlier))

    def _keep_abandoned(self, lines: list[bytes]) -> None:
        if lines and lines != [self._line()]:
            with self.trainer.local_path(ABANDONED_STATS).open("ab") as file:
                file.writelines(line.rstrip(b"\n") + b"\n" for line in lines)

    def before_train(self) -> None:
        if self.trainer.is_chief:
            self._opened()

    def _line(self) -> bytes:
        return json.dumps(self._row).encode() + b"\n" if self._row else b""

    def process_scalars(self, records: Sequence[Record]) -> None:
        file = self._opened()
        for step, epoch, scalars in records:
            if self._row.get("global_step") != step:
                file.write(self._line())
                self._row = {"global_step": step, "epoch_num": epoch}
            self._row.update(json_safe(scalars))
        file.flush()
        self._size = file.tell()

    def state_dict(self) -> Any:
        if self._file is not None:
            os.fsync(self._file.fileno())
        return {"size": self._size, "row": self._row}

    def load_state_dict(self, state: Any) -> None:
        self._close()  # in a rollback, it is open
        self._size, self._row = state["size"], state["row"]

    def on_close(self) -> None:
        self._close()

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(self._folder)
            with file:
                file.write(self._line())
                file.flush()
                os.fsync(file.fileno())  # a finished run is not launched again to mend it


def _step_of(line: bytes) -> float:
    """The step of a line, or infinity if it has none."""
    return row.step if (row := parse_row(line)) else math.inf
