"""The mean of the replicas' metrics, taken on the host so that no step waits for it."""

import math
from collections import deque
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from .. import processes

_FEWEST_NUMBERS = 256


class PooledMetrics:
    """Stands in for a call's array of metrics. NumPy reads it as the replicas' mean.

    `array` has axes for the steps, the replicas, the metrics and their terms, and a last one for
    numerator and denominator. The call filled its `rows`.
    """

    def __init__(self, array: jax.Array, rows: slice) -> None:
        self._array, self._rows = array, rows
        self._mean: np.ndarray | None = None

    def block_until_ready(self) -> "PooledMetrics":
        self._array.block_until_ready()
        return self

    def local_sum(self) -> np.ndarray:
        """The sum over this process's replicas. In float64 it is exact where they agree."""
        total = np.zeros(self._array.shape[:1] + self._array.shape[2:])[self._rows]
        with np.errstate(invalid="ignore"):
            for shard in self._array.addressable_shards:
                if shard.replica_id == 0:  # the devices of one replica have the same metrics
                    total += np.asarray(shard.data)[self._rows].sum(1, np.float64)
        return total

    def set_sum(self, total: np.ndarray) -> None:
        steps, _, metrics, terms, _ = self._array.shape
        sums, weights = np.moveaxis(total.reshape(-1, metrics, terms, 2), -1, 0)
        self._mean = np.zeros((steps, metrics), np.float32)
        with np.errstate(invalid="ignore", over="ignore"):
            self._mean[self._rows] = (sums / np.where(weights != 0, weights, 1)).sum(-1)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        if self._mean is None and self._array.is_fully_addressable:
            self.set_sum(self.local_sum())
        assert self._mean is not None, "the processes have not pooled these metrics"
        return np.array(self._mean, dtype, copy=copy)


class Pool:
    """The calls whose metrics several processes have yet to share."""

    def __init__(self) -> None:
        self._alone = processes.is_alone()
        self._waiting: deque[tuple[int, PooledMetrics]] = deque()

    @property
    def pooled_step(self) -> float:
        return self._waiting[0][0] if self._waiting else math.inf

    def add(self, array: jax.Array, rows: slice, global_step: int) -> PooledMetrics:
        """Takes the metrics of the steps that follow `global_step`."""
        metrics = PooledMetrics(array, rows)
        if not self._alone:
            self._waiting.append((global_step, metrics))
        return metrics

    def share(self) -> None:
        """Waits for the devices and for the other processes, which must all call it."""
        if not self._waiting:
            return
        sums = [metrics.local_sum().ravel() for _, metrics in self._waiting]
        ends = np.cumsum([len(part) for part in sums])
        # Each length compiles a program, so there are few. Bytes, since JAX would round float64.
        message = np.zeros(max(_FEWEST_NUMBERS, 1 << int(ends[-1] - 1).bit_length()))
        message[: ends[-1]] = np.concatenate(sums)
        gathered = np.array(multihost_utils.process_allgather(message.view(np.uint8)))
        with np.errstate(invalid="ignore"):
            totals = gathered.view(np.float64).sum(0)
        for total in np.split(totals, ends)[:-1]:
            self._waiting.popleft()[1].set_sum(total)
