"""From logits to probabilities that rank the examples as the logits do, however confident."""

from typing import Any

import numpy as np

_LARGEST = 1e300  # stands in for infinity, of which differences are not defined
_UNDERFLOW = -700  # from here down, float64 runs out of digits for a probability


def log_odds(logits: Any, per_class: bool) -> Any:
    """log(p / (1 - p)) in float64. Unlike p, it does not round to a limit."""
    found = logits.astype(np.float64).clip(-_LARGEST, _LARGEST)
    if not per_class:
        return found
    ordered = np.sort(found, -1)
    first, second = ordered[:, -1:], ordered[:, -2:-1]
    # The log of the sum over all classes but the first, which 1 - p would lose.
    rest = second - first + np.log(np.exp(ordered[:, :-1] - second).sum(-1, keepdims=True))
    found -= first
    is_first = (found == 0) & (second < first)
    others = np.where(is_first, 1, 1 - np.exp(found) + np.exp(rest))
    return np.where(is_first, -rest, found - np.log(others))


def probabilities(odds: Any, keep_order: bool) -> Any:
    """The sigmoid of log-odds.

    With `keep_order`, those that would round to one number near 0 or 1 get neighbouring numbers
    instead. That moves none of a million probabilities by more than about 1e-10.
    """
    found = np.exp(-np.logaddexp(0, -odds))
    if keep_order:
        bits = found.view(np.int64)  # neighbouring floats are neighbouring integers
        for inwards, crowded in ((1, odds < _UNDERFLOW), (-1, odds > 1)):
            _, firsts, places = np.unique(
                inwards * odds[crowded], return_index=True, return_inverse=True
            )
            steps = np.arange(len(firsts))
            rising = np.maximum.accumulate(inwards * bits[crowded][firsts] - steps) + steps
            bits[crowded] = inwards * rising[places]
    return found
