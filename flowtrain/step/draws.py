"""Which random numbers a batch gets outside training.

They are an argument of the compiled program, so that other draws need no other program.
"""

from typing import Any, NamedTuple, Self

import jax
import numpy as np

from .._util.checks import check_seed
from .._util.digests import digest
from ..model.axis import AXIS
from .train_step import EVALUATION, key_for


class Draws(NamedTuple):
    """Two 32-bit numbers. With a batch's number in its pass, they decide that batch's key."""

    seed: int
    use: int

    @classmethod
    def seeded(cls, seed: int) -> Self:
        """Those of each validation pass of a run with this seed."""
        return cls(check_seed(seed), EVALUATION)

    @classmethod
    def fresh(cls, seed: int, *call: int | str) -> Self:
        """Those of one prediction, which `call` tells from all others."""
        return cls(*divmod(int(digest(seed, *call), 16), 2**32))

    def of_batch(self, index: int) -> Any:
        """The argument of `evaluation_key`."""
        return np.array([*self, index], np.uint32)


def evaluation_key(draws: Any) -> jax.Array:
    seed, use, index = draws
    return key_for(seed, use, index, jax.lax.axis_index(AXIS))
