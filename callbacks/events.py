"""TensorBoard's event files."""

import struct
import time
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import google_crc32c

from ..run.callback import Builtin, Monitor, Record


class TFEventWriter(Builtin, Monitor):
    """Writes scalars and images for TensorBoard, to a new event file at each launch."""

    def __init__(self) -> None:
        self._file: Any = None

    def before_train(self) -> None:
        if self._file is None and self._run.is_chief:
            # TensorBoard reads files in the order of their names.
            name = f"events.out.tfevents.{time.time():.6f}.flowtrain"
            self._file = (self._run.folder.path / name).open("wb")
            # The second has TensorBoard forget the steps that are about to be done again.
            self._write(
                [
                    _event(time.time(), 0, file_version="brain.Event:2"),
                    _event(time.time(), self.global_step + 1, session_log={"status": "START"}),
                ]
            )

    def _write(self, events: Sequence[bytes]) -> None:
        self.before_train()  # another callback's may have logged before ours was called
        self._file.write(b"".join([_header(len(e)) + e + _checksum(e) for e in events]))
        self._file.flush()

    def process_scalars(self, records: Sequence[Record]) -> None:
        now, events, names = time.time(), [], None
        for step, _, scalars in records:
            if scalars.keys() != names:  # one message is filled again and again, which is quickest
                names, event = scalars.keys(), _event_class()(wall_time=now)
                slots = [(name, event.summary.value.add(tag=name)) for name in scalars]
            event.step = step
            for name, slot in slots:
                slot.simple_value = scalars[name]
            events.append(event.SerializeToString())
        self._write(events)

    def process_image(self, name: str, step: int, image: Any) -> None:
        height, width, channels = image.shape
        picture = {"height": height, "width": width, "colorspace": channels}
        value = {"tag": name, "image": {**picture, "encoded_image_string": _png(image)}}
        self._write([_event(time.time(), step, summary={"value": [value]})])

    def _rewound(self) -> None:
        self._close()
        self.before_train()

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


def _event_class() -> Any:
    from tensorboardX.proto.event_pb2 import Event

    return Event


def _event(wall_time: float, step: int, **content: Any) -> bytes:
    return bytes(_event_class()(wall_time=wall_time, step=step, **content).SerializeToString())


@lru_cache(maxsize=64)
def _header(length: int) -> bytes:
    return (size := struct.pack("<Q", length)) + _checksum(size)


def _checksum(data: bytes) -> bytes:
    """A record's masked CRC. tensorboardX's writer computes it in Python, which is slow."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _png(image: Any) -> bytes:
    """A plain PNG, so that logging a picture needs no image library."""
    height, width, channels = image.shape
    header = struct.pack(">IIBBBBB", width, height, 8, {1: 0, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in image))
    chunks = [b"IHDR" + header, b"IDAT" + rows, b"IEND"]
    framed = [struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
