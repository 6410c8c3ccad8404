"""The worker processes of `PrefetchData(processes=True)`, which run functions sent to them.

They are plain subprocesses, because the alternatives do not suit a training run. The workers of
Grain and of `multiprocessing` run the user's script again, import JAX and outlive a killed parent.
Forking is unsafe once JAX has started threads.
"""

import contextlib
import io
import mmap
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

# A scheduler such as Slurm signals every process of a job. Workers ignore those signals, so that
# the parent still gets data while it finishes its step and saves.
_BOOT = f"""
import signal, sys
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)
sys.path[:] = sys.argv[2:]
from {__name__} import serve
serve(int(sys.argv[1]))
"""


class WorkerTraceback(Exception):
    """The traceback from a worker process, shown as the cause of its exception."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a memory-mapped array, or a view of one, as a reference to its file, not a copy."""

    def reducer_override(self, obj: Any) -> Any:
        root = obj
        while isinstance(root, np.ndarray) and isinstance(root.base, np.ndarray):
            root = root.base
        if isinstance(root, np.memmap) and root.mode != "c" and obj.size:
            offset = obj.ctypes.data - root.ctypes.data + root.offset
            if root.filename is not None and os.path.exists(root.filename):
                return _map_again, (root.filename, obj.shape, obj.dtype, offset, obj.strides)
        return super().reducer_override(obj)


def _map_again(path: str, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    with open(path, "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return np.ndarray(shape, dtype, mapped, offset, strides)


def _send(channel: socket.socket, message: Any) -> None:
    """Sends a message: its pickle, then the raw memory of its arrays, which saves copying them."""
    buffers: list[pickle.PickleBuffer] = []
    body = cloudpickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    head = pickle.dumps((body, [buffer.raw().nbytes for buffer in buffers]))
    channel.sendall(len(head).to_bytes(8, "big") + head)
    for buffer in buffers:
        channel.sendall(buffer.raw())


def _receive(channel: socket.socket) -> Any:
    """Reads what `_send` wrote, and returns the pickle and its array buffers."""

    def read(size: int) -> Any:
        block = np.empty(size, np.uint8)
        rest = block.data
        while rest:
            if not (count := channel.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise EOFError
            rest = rest[count:]
        return block.data

    body, sizes = pickle.loads(read(int.from_bytes(read(8), "big")))
    return body, [read(size) for size in sizes]


def serve(descriptor: int) -> None:
    """The main loop of a worker: receives calls on a socket, and sends back results or errors.

    The worker exits when its standard input closes, which happens however the parent ends.
    """

    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    functions: dict[int, Any] = {}
    with socket.socket(fileno=descriptor) as channel, contextlib.suppress(EOFError, OSError):
        while True:
            body, buffers = _receive(channel)
            try:
                key, pickled, args = pickle.loads(body, buffers=buffers)
                if pickled is not None:
                    functions[key] = pickle.loads(pickled)
                _send(channel, (functions[key](*args), None))
            except Exception as error:
                _send(channel, (None, (_portable(error), traceback.format_exc())))


def _portable(error: Exception) -> Exception:
    """Returns the error if it survives pickling, or else a `RuntimeError` with its text."""
    try:
        pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error


class _Worker:
    """The parent's handle on one worker process. `known` has the functions that it was sent."""

    def __init__(self) -> None:
        self.known: set[int] = set()
        self.channel, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"},
                start_new_session=True,
            )

    def call(self, key: int, pickled: bytes, args: tuple[Any, ...]) -> Any:
        try:
            _send(self.channel, (key, None if key in self.known else pickled, args))
            body, buffers = _receive(self.channel)
        except (EOFError, OSError):
            status = self.process.wait()
            how = f"on {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
            raise RuntimeError(
                f"A PrefetchData worker process died {how}. SIGKILL often means that memory ran "
                "out: try fewer workers. To debug a crash, use processes=False."
            ) from None
        result, failure = pickle.loads(body, buffers=buffers)
        if failure is not None:
            raise failure[0] from WorkerTraceback(f"\n{failure[1]}")
        self.known.add(key)
        return result

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()
        self.channel.close()


class Processes:
    """A pool of `count` workers, started at first use. Each is sent a function only once."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._workers: list[_Worker] = []
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._pickled: dict[Callable[..., Any], tuple[int, bytes]] = {}
        self._lock = threading.Lock()

    def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Runs `fn(*args)` on the next idle worker, and waits for the result."""
        with self._lock:
            if not self._count:
                raise RuntimeError("The worker processes were closed.")
            if fn not in self._pickled:
                self._pickled[fn] = (len(self._pickled), _pickle_function(fn))
            while len(self._workers) < self._count:
                self._workers.append(_Worker())
                self._idle.put(self._workers[-1])
        worker = self._idle.get()
        try:
            return worker.call(*self._pickled[fn], args)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        with self._lock:
            workers, self._workers, self._count = self._workers, [], 0
        for worker in workers:
            worker.close()


def _pickle_function(fn: Callable[..., Any]) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file).dump(fn)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(
            f"PrefetchData(processes=True) cannot send the dataflow to its workers: {error}. "
            "Open files and connections inside the function that uses them, or use threads."
        ) from error
    return file.getvalue()
