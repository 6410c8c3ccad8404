"""Stages for inspecting a dataflow and measuring its speed."""

import itertools
import time
from typing import Any

import numpy as np

from flowtrain._util import checks

from .base import Stage, node_of
from .core import datapoints
from .core.chunk import Chunk
from .core.primitives import Transform


class PrintData(Stage):
    """Prints the fields of the first datapoints that pass through, and changes nothing.

    Arrays are shown by their dtype, shape and range, which helps to catch a wrong layout or scale.

    Args:
        ds: The dataflow to inspect.
        num: How many datapoints to print. Later passes do not start the count again.
        name: A label for the output, to tell several `PrintData` stages apart.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import PrintData
        >>> point = {"image": np.array([[0, 64], [128, 255]], np.uint8), "label": 3}
        >>> points = list(PrintData([point], name="train"))
        train: datapoint 1
          image: uint8[2, 2] in [0, 255]
          label: int 3
    """

    def __init__(self, ds: Any, num: int = 1, name: str = "PrintData") -> None:
        numbers = list(range(checks.whole_number("num", num), 0, -1))

        def show(chunk: Chunk, _: None) -> Chunk:
            for point in chunk.rows() if numbers else ():
                if numbers:
                    print(f"{name}: datapoint {numbers.pop()}\n{_describe(point)}", flush=True)
            return chunk

        super().__init__(Transform(node_of(ds), show))


def _describe(point: Any) -> str:
    lines = []
    for path, value in datapoints.fields(point).items():
        text = f"{type(value).__name__} {value!r:.60}"
        if isinstance(value, np.ndarray):
            text = f"{value.dtype}{list(value.shape)}"
            if value.size and value.dtype.kind in "biuf":
                text += f" in [{value.min()}, {value.max()}]"
        lines.append(f"  {'/'.join(map(str, path)) or 'value'}: {text}")
    return "\n".join(lines)


class TestDataSpeed(Stage):
    """Measures how fast a dataflow is with no model attached. Call `start` to run the test.

    Use it to find out whether training is waiting for data. After `BatchData`, a datapoint is a
    whole batch, so the result is in batches per second.

    Args:
        ds: The dataflow to time.
        size: The largest number of datapoints to time.
        warmup: How many datapoints to read before the clock starts, so that one-off costs such as
            starting workers are left out.

    Examples:
        >>> from flowtrain.dataflow import FakeData, TestDataSpeed
        >>> speed = TestDataSpeed(FakeData({"x": [8]}), size=100).start()  # doctest: +ELLIPSIS
        100 datapoints in ... s: ... a second
    """

    __test__ = False  # for pytest, which would collect it from a user's test module

    def __init__(self, ds: Any, size: int = 5000, warmup: int = 1) -> None:
        super().__init__(node_of(ds))
        self._size = checks.whole_number("size", size)
        self._warmup = checks.whole_number("warmup", warmup, minimum=0)

    def start(self) -> float:
        """Reads at most one pass. Prints and returns the datapoints per second."""
        points = iter(self)
        for _ in itertools.islice(points, self._warmup):
            pass
        began = time.perf_counter()
        count = sum(1 for _ in itertools.islice(points, self._size))
        seconds = time.perf_counter() - began
        print(f"{count} datapoints in {seconds:.3f} s: {count / seconds:,.1f} a second")
        return count / seconds
