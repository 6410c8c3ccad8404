"""Workers that the user's code forks during a run, such as those of a PyTorch DataLoader."""

import contextlib
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Iterator

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


@contextlib.contextmanager
def workers_shielded() -> Iterator[None]:
    """Whatever `multiprocessing` forks meanwhile ends with its parent or at its parent's word.

    Slurm and the terminal signal every process of a job, and a worker that died of it would fail
    the run before it had saved.
    """
    registration = threading.Event()  # any object will do: the hook lasts as long as it does
    if hasattr(signal, "sigtimedwait"):  # macOS has none, and does not fork workers
        multiprocessing.util.register_after_fork(registration, _shield)
    try:
        yield
    finally:
        del registration


def _shield(registration: object) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    threading.Thread(target=_end_at_word_of, args=[os.getppid()], daemon=True).start()


def _end_at_word_of(parent: int) -> None:
    while os.getppid() == parent:
        received = signal.sigtimedwait([signal.SIGTERM], 0.2)
        if received and received.si_pid == parent:
            break
    os._exit(0)  # PyTorch takes any other status for a failure
