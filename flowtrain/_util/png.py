"""Plain PNG files, so that Pillow is no requirement."""

import struct
import zlib
from typing import Any


def encode(image: Any) -> bytes:
    """`image` is a uint8 array of shape (H, W, C), with 1, 3 or 4 channels."""
    height, width, channels = image.shape
    header = struct.pack(">IIBBBBB", width, height, 8, {1: 0, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in image))
    chunks = [b"IHDR" + header, b"IDAT" + rows, b"IEND"]
    framed = [struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def width(file: bytes) -> int:
    return int.from_bytes(file[16:20])
