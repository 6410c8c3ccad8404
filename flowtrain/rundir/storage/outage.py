"""Requests to a bucket: waiting out an outage, and errors that hold no credential."""

import contextlib
import contextvars
import errno
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ..._util.log import logger
from ..._util.text import duration

T = TypeVar("T")
R = TypeVar("R")

PATIENCE_SECONDS = 1200
_LONGEST_PAUSE, _AT_ONCE = 5.0, 8
_LOCAL = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EMFILE)

_may_wait = contextvars.ContextVar("may_wait", default=True)
_down_since: dict[str, float | None] = {}  # for each bucket that has ever answered


@contextlib.contextmanager
def impatient() -> Iterator[None]:
    """In here a request fails at once. It is for work that will be done again shortly anyway."""
    token = _may_wait.set(False)
    try:
        yield
    finally:
        _may_wait.reset(token)


def _is_patient() -> bool:
    """False inside `impatient`, and during the cleanup after Ctrl-C or a signal."""
    return _may_wait.get() and isinstance(sys.exception(), Exception | None)


def request(bucket: str, path: object, call: Callable[[], R]) -> R:
    """Calls again until the bucket answers. If it never has, the settings are wrong: no wait."""
    is_patient, pause = _is_patient(), 0.1
    while True:
        try:
            result = call()
        except Exception as error:
            if getattr(error, "errno", None) in _LOCAL:
                raise
            answer, kind = _answer(error, path), _kind(error)
        else:
            _note_answer(bucket)
            return result
        if answer is not None:
            _note_answer(bucket)
            raise answer
        if bucket not in _down_since:
            text = f"Cannot use the bucket ({kind}). Check its endpoint and your credentials"
            raise OSError(errno.EIO, text, str(path))
        if (since := _down_since[bucket]) is None:
            since = _down_since[bucket] = time.monotonic()
            limit = duration(PATIENCE_SECONDS)
            logger.warning("%s does not answer (%s). Trying again for %s.", bucket, kind, limit)
        if not is_patient or time.monotonic() - since > PATIENCE_SECONDS:
            text = f"The bucket has not answered for {duration(time.monotonic() - since)} ({kind})"
            raise OSError(errno.EIO, text, str(path))
        time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))


def _note_answer(bucket: str) -> None:
    since, _down_since[bucket] = _down_since.get(bucket), None
    if since is not None:
        logger.info("%s answers again, after %s.", bucket, duration(time.monotonic() - since))


def _answer(error: Exception, path: object) -> OSError | None:
    """The error to raise if the server has given a clear no, which waiting would not change."""
    is_refusal = str(error).startswith("Forbidden") or getattr(error, "code", None) == 401  # gcsfs
    if isinstance(error, PermissionError) or is_refusal:
        text = f"Access is denied ({_kind(error)}). Check your credentials and their rights"
        return PermissionError(errno.EACCES, text, str(path))
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, "No such bucket or file", str(path))
    # Our only precondition is that a file be new. s3fs knows that only in Amazon's own wording.
    if isinstance(error, FileExistsError) or _kind(error) == "PreconditionFailed":
        return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
    if _kind(error) == "NotImplemented":
        text = "The server lacks a feature of S3. It must support copying and conditional writes"
        return OSError(errno.ENOTSUP, text, str(path))
    return None


def _kind(error: Exception) -> str:
    """The error's code or type. Its message and traceback may quote a key or a signature."""
    response = getattr(error.__cause__, "response", None)
    code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
    return str(code or type(error).__name__)


def each(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Maps `work` over the items on threads, since a request spends most of its time waiting."""
    threads = ThreadPoolExecutor(_AT_ONCE, "flowtrain-files", _may_wait.set, (_is_patient(),))
    try:
        return list(threads.map(work, items))
    finally:
        threads.shutdown(wait=_is_patient(), cancel_futures=True)
