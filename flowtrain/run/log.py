"""flowtrain's own logger: to standard output, and during a run to log.log as well."""

import contextlib
import logging
import logging.handlers
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

logger = logging.getLogger("flowtrain")
FILE_ONLY = {"file_only": True}


class _Console(logging.Handler):
    """Looks up `sys.stdout` each time: a progress bar or a notebook may have replaced it."""

    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "file_only"):
            level = f"{record.levelname}: " if record.levelno > logging.INFO else ""
            encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
            text = (level + self.format(record)).encode(encoding, "replace").decode(encoding)
            with contextlib.suppress(OSError):  # a closed pipe or terminal must not end the run
                print(text, flush=True)


def to_console(is_chief: bool) -> None:
    """Gives the logger its handler, unless the user has. Only the chief shows more than errors."""
    if not logger.handlers:
        logger.addHandler(_Console(logging.NOTSET if is_chief else logging.ERROR))
        logger.propagate = False
        logger.setLevel(logger.level or logging.INFO)


@contextlib.contextmanager
def to_file() -> Iterator[Callable[[Path], None]]:
    """Collects messages at once, and writes them when the function yielded is given the path."""
    buffer = logging.handlers.MemoryHandler(capacity=1)
    with contextlib.ExitStack() as stack:

        def open_file(path: Path) -> None:
            handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
            stack.callback(handler.close)
            handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
            buffer.setTarget(handler)
            buffer.flush()

        logger.addHandler(buffer)
        try:
            yield open_file
        finally:
            logger.removeHandler(buffer)
            buffer.close()
