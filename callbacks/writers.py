"""Monitors that write stats to the run's folder."""

import json
import os
import shutil
import struct
import time
import zlib
from collections.abc import Sequence
from typing import Any, BinaryIO

from ..remote.text import json_safe
from ..run.callback import Builtin, Monitor, Record
from ..storage.folder import ABANDONED_STATS, STATS


class JSONWriter(Builtin, Monitor):
    """Appends one line to stats.jsonl for each step, with all that was logged at it.

    A resume moves the lines written after its checkpoint to stats.abandoned.jsonl.
    """

    phase = "report"

    def __init__(self) -> None:
        self._file: BinaryIO | None = None
        self._size: int | None = None  # of the finished lines
        self._row: dict[str, Any] = {}  # the newest step's, to which more may be added

    def _prepare(self) -> None:
        if not self.global_step:
            self._size, self._row = None, {}

    def _opened(self) -> BinaryIO:
        if self._file is None:
            folder = self._run.folder.path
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
        if self._run.is_chief:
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

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with file:
                file.write(self._line())


class TFEventWriter(Builtin, Monitor):
    """Writes scalars and images for TensorBoard, to a new event file at each launch."""

    phase = "report"

    def __init__(self) -> None:
        self._writer: Any = None

    def _write(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        if self._writer is None:
            self._open()
        self._writer.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())

    def _open(self) -> None:
        from tensorboardX.record_writer import RecordWriter

        # TensorBoard reads files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.flowtrain"
        self._writer = RecordWriter(str(self._run.folder.path / name))
        self._write(0, file_version="brain.Event:2")
        # This has TensorBoard forget the steps that are about to be done again.
        self._write(self.global_step + 1, session_log={"status": "START"})

    def before_train(self) -> None:
        if self._writer is None and self._run.is_chief:
            self._open()

    def process_scalars(self, records: Sequence[Record]) -> None:
        for step, _, scalars in records:
            values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
            self._write(step, summary={"value": values})
        self._writer.flush()

    def _rewound(self) -> None:
        self._close()
        self.before_train()

    def process_image(self, name: str, step: int, image: Any) -> None:
        height, width, channels = image.shape
        picture = {"height": height, "width": width, "colorspace": channels}
        value = {"tag": name, "image": {**picture, "encoded_image_string": _png(image)}}
        self._write(step, summary={"value": [value]})
        self._writer.flush()

    def _close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()


def _png(image: Any) -> bytes:
    """A plain PNG, so that logging a picture needs no image library."""
    height, width, channels = image.shape
    header = struct.pack(">IIBBBBB", width, height, 8, {1: 0, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in image))
    chunks = [b"IHDR" + header, b"IDAT" + rows, b"IEND"]
    framed = [struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
