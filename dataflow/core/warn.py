"""Warnings about the data, which would otherwise repeat for every batch."""

import logging
import threading
import weakref

logger = logging.getLogger("flowtrain.dataflow")
_written: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def warn_once(message: str) -> None:
    """Logs a warning unless every log has it already. Each run has its own log, and so gets it."""
    logs = [logger, *logging.getLogger("flowtrain").handlers]
    with _lock:
        if all(message in _written.get(log, ()) for log in logs):
            return
        for log in logs:
            _written.setdefault(log, set()).add(message)
    logger.warning("%s", message)
