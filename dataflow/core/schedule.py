"""How many datapoints each input of a mixture has given, at any point of its output."""

import bisect
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

Weight = float | Callable[[int], float]
Counts = tuple[int, ...]

_SHORTEST, _PER_DOUBLING = 64, 1024


class FixedShares:
    """A schedule whose spans are all alike: each input gives its share of each."""

    def __init__(self, shares: Sequence[int]) -> None:
        self._shares = shares

    def span(self, drawn: int) -> tuple[Counts, Counts]:
        done = drawn // sum(self._shares)
        return tuple(done * x for x in self._shares), tuple((done + 1) * x for x in self._shares)


class Schedule:
    """Cuts the endless output into spans, over each of which the weights are held still.

    A span is 64 datapoints long, or a thousandth of those before it if that is more. Finding the
    span of the billionth datapoint thus takes some 22,000 calls of each function, not a billion. A
    span ends early at the very datapoint where a weight becomes 0 or stops being 0.

    Each span is divided in whole numbers. The error of rounding is carried into the next, so
    even a tiny weight gets its share in the end. The spans are cached, and depend on nothing but
    the weights.
    """

    def __init__(self, weights: Sequence[Weight]) -> None:
        self._weights = weights
        self._starts, self._counts = [0], [(0,) * len(weights)]
        self._carried = [0.0] * len(weights)
        self._lock = threading.Lock()
        self.span(0)  # so that a wrong weight fails at once

    def __reduce__(self) -> tuple[Any, ...]:
        return Schedule, (self._weights,)

    def span(self, drawn: int) -> tuple[Counts, Counts]:
        """The inputs' counts at the start and at the end of the span that holds `drawn`."""
        with self._lock:
            while self._starts[-1] <= drawn:
                self._extend()
            number = bisect.bisect_right(self._starts, drawn)
            return self._counts[number - 1], self._counts[number]

    def _at(self, drawn: int) -> list[float]:
        values = [weight(drawn) if callable(weight) else weight for weight in self._weights]
        try:
            return [float(value) for value in values]
        except (TypeError, ValueError):
            raise TypeError(
                f"Each weight must be one number, but after {drawn:,} datapoints they are {values}."
            ) from None

    def _extend(self) -> None:
        start = self._starts[-1]
        weights = self._at(start)
        if not all(math.isfinite(weight) and weight >= 0 for weight in weights) or not any(weights):
            raise ValueError(
                f"Weights must be finite, at least 0 and not all 0, but after {start:,} datapoints "
                f"they are {weights}. np.interp holds a ramp still beyond its ends."
            )
        used = [weight > 0 for weight in weights]

        def has_switched(offset: int) -> bool:
            return [weight > 0 for weight in self._at(start + offset)] != used

        size = max(_SHORTEST, start // _PER_DOUBLING)
        if has_switched(size - 1):
            size = bisect.bisect_left(range(size - 1), True, 1, key=has_switched)

        total = sum(weights)
        due = [
            carried + size * w / total for carried, w in zip(self._carried, weights, strict=True)
        ]
        active = [i for i, is_used in enumerate(used) if is_used]
        shares = [max(0, math.floor(x)) * is_used for x, is_used in zip(due, used, strict=True)]
        for _ in range(size - sum(shares)):
            shares[max(active, key=lambda i: due[i] - shares[i])] += 1
        for _ in range(sum(shares) - size):
            shares[min((i for i in active if shares[i]), key=lambda i: due[i] - shares[i])] -= 1
        self._carried = [x - share for x, share in zip(due, shares, strict=True)]
        self._counts.append(tuple(map(sum, zip(self._counts[-1], shares, strict=True))))
        self._starts.append(start + size)
