"""The lines of a text file, which may be compressed."""

import bz2
import codecs
import gzip
import importlib
import io
import lzma
import os
import sys
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

from .files import is_visible


def _open_zstd(path: str) -> Any:
    """Corpora are often packed with `--long=31`, whose window is over the default limit."""
    zstd = importlib.import_module(
        "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    )
    return zstd.open(path, options={zstd.DecompressionParameter.window_log_max: 31})


def _open_zip(path: str) -> Any:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is cut short, or is no ZIP file. Copy or download it again.")
    with zipfile.ZipFile(path) as archive:
        names = [
            x for x in archive.namelist() if x[-1] != "/" and all(map(is_visible, x.split("/")))
        ]
        if len(names) != 1:
            raise ValueError(f"{path} holds {len(names)} files. Unpack it, and name what to read.")
        return archive.open(names[0])


OPENERS: dict[str, Callable[[str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zip": _open_zip,
}


def codec_of(encoding: str) -> str:
    """UTF-8 is read with the codec that also drops a byte-order mark."""
    name = codecs.lookup(encoding).name
    return "utf-8-sig" if name == "utf-8" else name


def numbered_lines(path: str, codec: str, skip: int = 0) -> Iterator[tuple[int, str]]:
    """Yields the lines after the first `skip`, numbered from 1, with any line ending as \\n."""
    opener, number = OPENERS.get(os.path.splitext(path)[1].lower()), 0
    with io.TextIOWrapper(opener(path) if opener else open(path, "rb"), codec) as file:
        try:
            if opener and not os.path.getsize(path):
                raise EOFError("it has no bytes at all")
            for line in file:
                if not number and "\0" in line[:4]:
                    raise UnicodeError("it begins with zero bytes, as UTF-16 does")
                number += 1
                if number > skip:
                    yield number, line
        except UnicodeError as error:
            cause = str(error)
            if isinstance(error, UnicodeDecodeError):  # it is raised for a block of several lines
                number += error.object.count(b"\n", 0, error.start)
                cause = f"it has the byte {error.object[error.start]:#04x} ({error.reason})"
            raise ValueError(
                f"{path}, line {number + 1}, is not {codec.removesuffix('-sig')} text: {cause}. "
                "Save it as UTF-8, or give its encoding, as in encoding='cp1252' or 'utf-16'."
            ) from None
        except Exception as error:  # each decompressor has errors of its own
            raise ValueError(
                f"{path} is cut short or damaged at line {number + 1}: {error}. Copy or download "
                "it again."
            ) from error


def whole_text(path: str, codec: str) -> str:
    return "".join([line for _, line in numbered_lines(path, codec)])
