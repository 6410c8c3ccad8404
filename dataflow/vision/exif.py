"""Reading the orientation from EXIF data, and keeping the rest of that data from Pillow.

Cameras and editors often write it wrongly. Pillow then raises or warns, and gives up on the tags
that follow. A warning cannot be silenced on one thread alone.
"""

import struct
from collections.abc import Iterator

ORIENTATION = 0x0112
_PREFIX = b"Exif\0\0"
_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
_INTEGERS = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i"}  # by a TIFF entry's type
_CAPTIONS = (269, 270, 271, 272, 305, 306, 315, 316)  # such as the camera's make, and the date
_FIRST_PRIVATE_TAG = 33000


def orientation_in(exif: bytes) -> int | None:
    """None if that tag is missing or unreadable. No other tag is looked at."""
    while exif.startswith(_PREFIX):
        exif = exif.removeprefix(_PREFIX)
    for at, tag, kind in _entries(exif):
        if tag == ORIENTATION and kind in _INTEGERS:
            form = _BYTE_ORDERS[exif[:4]] + _INTEGERS[kind]
            return int(struct.unpack_from(form, exif, at + 8)[0])
    return None


def split_exif(file: bytes) -> tuple[bytes, bytes]:
    """Returns a JPEG or TIFF file with its EXIF data hidden, and a JPEG's EXIF data.

    Pillow reads that of other formats only on demand.
    """
    hidden, exif = [], b""
    for at, end in metadata_segments(file):
        if file.startswith(_PREFIX, at):
            hidden.append(at)
            exif += file[at + len(_PREFIX) : end]
    for at, tag, _ in _entries(file):
        if tag in _CAPTIONS or tag >= _FIRST_PRIVATE_TAG:
            hidden.append(at + 2)  # an entry whose type is 0 is skipped
    if not hidden:
        return file, exif
    changed = bytearray(file)
    for at in hidden:
        changed[at : at + 2] = b"\0\0"
    return bytes(changed), exif


def metadata_segments(file: bytes) -> Iterator[tuple[int, int]]:
    """Where each APP1 segment of a JPEG file begins and ends. Those hold EXIF or XMP data."""
    at = 2 if file.startswith(b"\xff\xd8") else len(file)
    while 0 <= (at := file.find(b"\xff", at)) < len(file) - 1 and file[at + 1] != 0xDA:
        if not 0xC0 <= file[at + 1] <= 0xFE:  # padding
            at += 1
            continue
        end = at + 2 + int.from_bytes(file[at + 2 : at + 4], "big")
        if file[at + 1] == 0xE1:
            yield at + 4, end
        at = end


def _entries(tiff: bytes) -> Iterator[tuple[int, int, int]]:
    """The place, tag and type of each whole entry in the first directory of TIFF or EXIF data."""
    if (order := _BYTE_ORDERS.get(tiff[:4])) is None or len(tiff) < 8:
        return
    (start,) = struct.unpack_from(f"{order}I", tiff, 4)
    if start + 2 <= len(tiff):
        (count,) = struct.unpack_from(f"{order}H", tiff, start)
        for at in range(start + 2, min(start + 2 + 12 * count, len(tiff) - 11), 12):
            tag, kind = struct.unpack_from(f"{order}HH", tiff, at)
            yield at, tag, kind
