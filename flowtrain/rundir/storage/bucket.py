"""Paths on s3:// and gs://. This is the only module that uses fsspec's clients."""

import contextlib
import dataclasses
import datetime
import fnmatch
import functools
import io
import os
import posixpath
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, NoReturn

from ..._util.checks import optional_import
from . import outage
from .storage import Stamp

CLIENTS = {"s3": ("s3fs", "S3FileSystem", "s3"), "gs": ("gcsfs", "GCSFileSystem", "gcs")}
_BULK_BYTES = 1 << 20


@functools.cache
def _client(scheme: str, pid: int, is_bulk: bool) -> Any:
    """A client does not survive a fork. It caches no listing, since other hosts write too.

    Large transfers get one of their own, or the lease would wait behind them for a connection.
    """
    module, name, extra = CLIENTS[scheme]
    make = getattr(optional_import(module, extra), name)
    return outage.request(
        scheme, f"{scheme}://", lambda: make(use_listings_cache=False, skip_instance_cache=True)
    )


class Stat(NamedTuple):
    """What `os.stat` would say of an object. The time is the server's."""

    st_size: int
    st_mtime_ns: int

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> "Stat":
        when: datetime.datetime | None = info.get("LastModified") or info.get("mtime")
        return cls(info["size"], int(when.timestamp() * 1e9) if when else 0)


@dataclasses.dataclass(frozen=True, order=True, repr=False)
class BucketPath:
    """A file or folder in a bucket, with the everyday methods of `pathlib.Path`.

    Each write replaces a whole object at once. A folder exists only as long as it holds a file.
    """

    scheme: str
    bucket: str
    key: PurePosixPath

    def __str__(self) -> str:
        return f"{self.scheme}://{self._address}"

    def __repr__(self) -> str:
        return f"BucketPath({str(self)!r})"

    def __fspath__(self) -> NoReturn:
        raise TypeError(
            f"{self} is in a bucket, and this needs a local file. Use the path's own methods, such "
            "as write_text, or ask trainer.local_path(name) for a file that is uploaded for you."
        )

    @property
    def _address(self) -> str:
        return f"{self.bucket}{self.key}".rstrip("/")

    def _at(self, key: str | PurePosixPath) -> "BucketPath":
        return dataclasses.replace(self, key=PurePosixPath(posixpath.normpath(key)))

    def __truediv__(self, name: str | os.PathLike[str]) -> "BucketPath":
        return self._at(self.key / name)

    @property
    def name(self) -> str:
        return self.key.name or self.bucket

    @property
    def stem(self) -> str:
        return self.key.stem

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parent(self) -> "BucketPath":
        return self._at(self.key.parent)

    @property
    def parents(self) -> list["BucketPath"]:
        return list(map(self._at, self.key.parents))

    def with_name(self, name: str) -> "BucketPath":
        return self._at(self.key.with_name(name))

    def with_suffix(self, suffix: str) -> "BucketPath":
        return self._at(self.key.with_suffix(suffix))

    def resolve(self) -> "BucketPath":
        return self

    absolute = resolve

    def _ask(self, call: Callable[[Any, str], Any], is_bulk: bool = False) -> Any:
        client, bucket = (
            _client(self.scheme, os.getpid(), is_bulk),
            f"{self.scheme}://{self.bucket}",
        )
        return outage.request(bucket, self, lambda: call(client, self._address))

    def _type(self) -> str | None:
        """The clients' own `isdir` and `isfile` would take an outage for a no."""
        try:
            return str(self._ask(lambda client, at: client.info(at))["type"])
        except FileNotFoundError:
            return None

    def exists(self) -> bool:
        return self._type() is not None

    def is_dir(self) -> bool:
        return self._type() == "directory"

    def is_file(self) -> bool:
        return self._type() == "file"

    def stat(self) -> Stat:
        return Stat.of(self._ask(lambda client, at: client.info(at)))

    def _below(self, call: Callable[[Any, str], Any]) -> dict[str, Mapping[str, Any]]:
        """The entries of a listing by their relative names. A console's folders end in a slash."""
        prefix, entries = f"{self._address}/", []
        with contextlib.suppress(FileNotFoundError):
            entries = self._ask(call)
        named = {e["name"].removeprefix(prefix): e for e in entries if e["name"].startswith(prefix)}
        return {name: entry for name, entry in named.items() if name}

    def iterdir(self) -> Iterator["BucketPath"]:
        found = self._below(lambda client, at: client.ls(at, detail=True))
        return iter(sorted({self / name for name in found}))

    def glob(self, pattern: str) -> Iterator["BucketPath"]:
        first, _, rest = pattern.partition("/")
        if first == "**":
            raise ValueError("A bucket's glob takes no **. Name each level, as in '*/*.npz'.")
        for path in self.iterdir():
            if fnmatch.fnmatchcase(path.name, first):
                yield from path.glob(rest) if rest else [path]

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A bucket needs no folders made."""

    def read_bytes(self) -> bytes:
        return bytes(self._ask(lambda client, at: client.cat_file(at)))

    def write_bytes(self, data: bytes) -> None:
        self._ask(lambda client, at: client.pipe_file(at, bytes(data)), len(data) > _BULK_BYTES)

    def read_text(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self.read_bytes().decode(encoding, errors)

    def write_text(self, text: str, encoding: str = "utf-8", errors: str = "strict") -> None:
        self.write_bytes(text.encode(encoding, errors))

    def touch(self) -> None:
        if not self.exists():
            self.write_bytes(b"")

    def open(self, mode: str = "r", encoding: str = "utf-8", **options: Any) -> IO[Any]:
        """The file is held in memory. What is written reaches the bucket when it is closed."""
        if mode not in ("r", "rb", "w", "wb"):
            raise ValueError(
                f"{self} is in a bucket, where a file is read or written whole, so it cannot be "
                f"opened with {mode!r}. Open trainer.local_path(name), which is uploaded for you."
            )
        file = io.BytesIO(self.read_bytes()) if "r" in mode else _Upload(self)
        return file if "b" in mode else io.TextIOWrapper(file, encoding, **options)

    def unlink(self, missing_ok: bool = False) -> None:
        """A missing file is never an error, since S3 does not tell."""
        with contextlib.suppress(FileNotFoundError):
            self._ask(lambda client, at: client.rm_file(at))


class Bucket:
    """The `Storage` of s3:// and gs://. It has no links, renames or locks."""

    is_local, pace = False, 20

    def write(self, target: BucketPath, data: bytes, sync: bool = True) -> None:
        target.write_bytes(data)

    def create(self, target: BucketPath, data: bytes) -> None:
        try:
            target._ask(lambda client, at: client.pipe_file(at, data, mode="create"))
        except FileExistsError:
            if target.read_bytes() != data:  # or it was ours, and only the answer got lost
                raise

    def sync(self, path: BucketPath) -> None:
        """What the server has accepted is safe."""

    def copy(self, source: BucketPath, target: BucketPath) -> None:
        target._ask(lambda client, at: client.cp_file(source._address, at), is_bulk=True)

    def link(self, source: BucketPath, target: BucketPath) -> bool:
        return False

    rename = link

    def delete(self, folder: BucketPath) -> None:
        """A hierarchical bucket of Google's has real folders, which outlast their files."""
        outage.each(lambda name: (folder / name).unlink(), self.stamps(folder))
        if folder.scheme != "gs" or not folder.is_dir():
            return
        left = folder._below(
            lambda client, at: client.find(at, withdirs=True, detail=True).values()
        )
        for name in sorted([*left, ""], reverse=True):
            with contextlib.suppress(OSError), outage.impatient():  # a later save tries again
                (folder / name)._ask(lambda client, at: client.rmdir(at))

    def is_taken(self, path: BucketPath) -> bool:
        return path.exists()

    def stamps(self, folder: BucketPath) -> dict[str, Stamp]:
        found = folder._below(lambda client, at: client.find(at, detail=True).values())
        return {name: Stat.of(entry) for name, entry in found.items() if not name.endswith("/")}

    def identity(self, file: BucketPath) -> tuple[int, int]:
        return 0, 0

    def flock(self, file: BucketPath) -> None:
        return None

    def relative(self, path: BucketPath, folder: object) -> str | None:
        if isinstance(folder, BucketPath) and folder / "/" == path / "/":
            return posixpath.relpath(path.key, folder.key)
        return None

    def upload(self, source: Path, target: BucketPath) -> None:
        target._ask(lambda client, at: client.put_file(str(source), at), is_bulk=True)

    def download(self, source: BucketPath, target: Path) -> None:
        source._ask(lambda client, at: client.get_file(at, str(target)), is_bulk=True)


class _Upload(io.BytesIO):
    def __init__(self, path: BucketPath) -> None:
        self._path = path

    def close(self) -> None:
        if not self.closed:
            data = self.getvalue()
            super().close()
            self._path.write_bytes(data)
