"""TensorBoard's event files."""

import html
import struct
import time
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from flowtrain._util import png
from flowtrain._util.filenames import EVENTS

from ..base import Event, Monitor, Record

_START, _DT_STRING = 1, 7
# What we write of TensorBoard's protocol buffers: each field's number and type.
_MESSAGES: dict[str, dict[str, Any]] = {
    "Event": {
        "wall_time": (1, "double"),
        "step": (2, "int64"),
        "file_version": (3, "string"),
        "summary": (5, "Summary"),
        "session_log": (7, "SessionLog"),
    },
    "SessionLog": {"status": (1, "int32")},
    "Summary": {"value": (1, "Value", list)},
    "Value": {
        "tag": (1, "string"),
        "simple_value": (2, "float"),
        "image": (4, "Image"),
        "histo": (5, "Histogram"),
        "tensor": (8, "Tensor"),
        "metadata": (9, "Metadata"),
    },
    "Image": {
        **{name: (n, "int32") for n, name in enumerate(["height", "width", "colorspace"], 1)},
        "encoded_image_string": (4, "bytes"),
    },
    "Histogram": {
        **{x: (n, "double") for n, x in enumerate(["min", "max", "num", "sum", "sum_squares"], 1)},
        "bucket_limit": (6, "double", list),
        "bucket": (7, "double", list),
    },
    "Tensor": {
        "dtype": (1, "int32"),
        "tensor_shape": (2, "Shape"),
        "string_val": (8, "bytes", list),
    },
    "Shape": {"dim": (2, "Dimension", list)},
    "Dimension": {"size": (1, "int64")},
    "Metadata": {"plugin_data": (1, "Plugin")},
    "Plugin": {"plugin_name": (1, "string")},
}


class TFEventWriter(Monitor):
    """Writes scalars, images, histograms and texts for TensorBoard, in a file for each launch."""

    def __init__(self) -> None:
        self._file: Any = None

    def before_train(self) -> None:
        self._open()

    def _open(self) -> None:
        if self._file is None and self.trainer.is_chief:
            # TensorBoard reads files in the order of their names.
            self._file = self.trainer.local_path(EVENTS.format(f"{time.time():.6f}")).open("wb")
            # The second has TensorBoard forget the steps that are about to be done again.
            self._write(
                [
                    _event(0, file_version="brain.Event:2"),
                    _event(self.global_step + 1, session_log={"status": _START}),
                ]
            )

    def _write(self, events: Sequence[bytes]) -> None:
        self._open()  # another callback may have logged before our before_train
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
        self._write_value(name, step, image={**picture, "encoded_image_string": png.encode(image)})

    def process_histogram(self, name: str, step: int, counts: Any, edges: Any) -> None:
        centres = (edges[:-1] + edges[1:]) / 2
        sums = {"num": counts.sum(), "sum": counts @ centres, "sum_squares": counts @ centres**2}
        bins = {"min": edges[0], "max": edges[-1], "bucket_limit": edges[1:], "bucket": counts}
        self._write_value(name, step, histo={**sums, **bins})

    def process_text(self, name: str, step: int, text: str) -> None:
        # TensorBoard reads Markdown, in which nothing inside a <pre> block has a meaning.
        page = f"<pre>{html.escape(text)}</pre>".encode()
        tensor = {
            "dtype": _DT_STRING,
            "string_val": [page],
            "tensor_shape": {"dim": [{"size": 1}]},
        }
        metadata = {"plugin_data": {"plugin_name": "text"}}
        self._write_value(name, step, tensor=tensor, metadata=metadata)

    def _write_value(self, name: str, step: int, **content: Any) -> None:
        self._write([_event(step, summary={"value": [{"tag": name, **content}]})])

    def on_event(self, event: Event) -> None:
        if event.kind == "rollback":
            self._close()
            self._open()

    def on_close(self) -> None:
        self._close()

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


@cache
def _event_class() -> Any:
    """tensorboardX has these messages too, but it imports PyTorch wherever that is installed."""
    file = descriptor_pb2.FileDescriptorProto(name="event.proto")
    for message, fields in _MESSAGES.items():
        described = file.message_type.add(name=message)
        for name, (number, kind, *is_list) in fields.items():
            field = described.field.add(name=name, number=number)
            field.label = field.LABEL_REPEATED if is_list else field.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())["Event"]


def _event(step: int, **content: Any) -> bytes:
    return bytes(_event_class()(wall_time=time.time(), step=step, **content).SerializeToString())


@lru_cache(maxsize=64)
def _header(length: int) -> bytes:
    return (size := struct.pack("<Q", length)) + _checksum(size)


def _checksum(data: bytes) -> bytes:
    """A record's masked CRC."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
