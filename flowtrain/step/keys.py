"""Random keys as a pure function of the seed and the position in the run."""

from typing import Any

import jax

INIT, TRAINING, EVALUATION = range(3)


def key_for(seed: int, use: int, *counters: Any) -> jax.Array:
    key = jax.random.key(seed)
    for counter in (use, *counters):
        key = jax.random.fold_in(key, counter)
    return key
