"""stats.jsonl."""

import json
import os
import shutil
from collections.abc import Sequence
from typing import Any, BinaryIO

from flowtrain._util.filenames import ABANDONED_STATS, STATS
from flowtrain._util.text import json_safe

from .base import Monitor, Record


class JSONWriter(Monitor):
    """Appends one line to stats.jsonl for each step, with all that was logged at it.

    A resume moves the lines written after its checkpoint to stats.abandoned.jsonl.
    """

    state_per_run = True

    def __init__(self) -> None:
        self._file: BinaryIO | None = None
        self._size: int | None = None  # of the finished lines
        self._row: dict[str, Any] = {}  # the newest step's, to which more may be added

    def on_setup(self) -> None:
        if not self.global_step:
            self._size, self._row = None, {}

    def _opened(self) -> BinaryIO:
        if self._file is None:
            folder = self.trainer.log_dir
            file = self._file = (folder / STATS).open("a+b")
            if self._size is not None and file.tell() > self._size:
                last_line = self._line()
                file.seek(self._size)
                if file.read(len(last_line) + 1) != last_line:
                    file.seek(self._size)
                    with (folder / ABANDONED_STATS).open("ab") as abandoned:
                        shutil.copyfileobj(file, abandoned)
                file.truncate(self._size)
            self._size = file.seek(0, os.SEEK_END)
        return self._file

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
            with file:
                file.write(self._line())
