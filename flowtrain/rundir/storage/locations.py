"""Where a user's path leads: to a disk, or into a bucket."""

import os
import posixpath
import re
from pathlib import Path, PurePosixPath

from .bucket import CLIENTS, Bucket, BucketPath
from .disk import Disk
from .storage import Storage

Location = Path | BucketPath
AnyPath = str | os.PathLike[str] | BucketPath

_URL = re.compile(r"([A-Za-z][\w+.-]+):(//?)(.*)", re.DOTALL)
_IN_BUCKET = re.compile(r"([A-Za-z0-9][\w.-]*)(/[^?#]*)?")


def as_url(path: AnyPath) -> str | None:
    """The URL that `path` stands for, if any.

    `Path` makes one slash of a URL's two, and `absolute` puts the working directory in front.
    """
    if isinstance(path, BucketPath):
        return str(path)
    text = os.fspath(path)
    if ":/" not in text:
        return None
    match = _URL.fullmatch(text.removeprefix(os.path.join(os.getcwd(), "")))
    if match is None:
        return None
    if match[2] == "/" and Path(f"{match[1]}:").is_dir():
        if match[1] not in CLIENTS:
            return None
        raise ValueError(
            f"A path that begins with {match[1]}:/ means a bucket, but the working directory has a "
            f"folder named '{match[1]}:'. If a mkdir made it by mistake, delete it. If it holds a "
            "run, rename it."
        )
    if os.path.isabs(text) and match[1] not in CLIENTS:
        return None
    return f"{match[1]}://{match[3]}"


def locate(path: AnyPath, fix: str = "") -> Location:
    """The absolute path. An error quotes only a URL's scheme, since the rest may be a secret."""
    if (url := as_url(path)) is None:
        return Path(os.path.expanduser(path)).absolute()
    scheme, _, rest = url.partition("://")
    if scheme not in CLIENTS:
        fix = fix or "Use a folder on a disk, or a bucket on s3:// or gs://."
        raise ValueError(f"{scheme}:// is not supported here. {fix}")
    if (match := _IN_BUCKET.fullmatch(rest)) is None:
        raise ValueError(
            f"Write a bucket's path as {scheme}://bucket/folder, with no login, port, ? or #. "
            "Credentials and the server's address come from the environment."
        )
    key = posixpath.normpath("/" + (match[2] or "").lstrip("/"))
    return BucketPath(scheme, match[1], PurePosixPath(key))


def storage_of(path: Location) -> Storage:
    return Bucket() if isinstance(path, BucketPath) else Disk()


def path_text(path: Location, folder: Location | None = None) -> str:
    """For messages and records: relative to `folder` if that is possible, and else in full."""
    storage = storage_of(path)
    whole = os.path.normpath(str(path)) if storage.is_local else str(path)
    return (folder and storage.relative(path, folder)) or whole
