"""A spare copy of the state's memory, so that saving on a CPU does not wait for fresh pages."""

from typing import Any

import jax
import jax.numpy as jnp

_WORTHWHILE_BYTES = 1 << 25


class Spare:
    """Memory that is kept from save to save, for the copy of the state that is being written.

    Orbax reads a CPU array in place, which makes the next step allocate a whole new state, and
    faulting in those pages takes as long as a synchronous save. Accelerators copy to the host, and
    need no spare. docs/performance.md has the measurement.
    """

    def __init__(self, state: Any) -> None:
        self._structure: Any
        arrays, self._structure = jax.tree.flatten(state)
        on_cpu = next(iter(arrays[0].devices())).platform == "cpu"
        self._memory = None
        if on_cpu and sum(array.nbytes for array in arrays) >= _WORTHWHILE_BYTES:
            self._overwrite = jax.jit(
                lambda _, state: jax.tree.map(jnp.copy, state),
                donate_argnums=0,
                keep_unused=True,
                out_shardings=jax.tree.map(lambda array: array.sharding, state),
            )
            self._memory = self._overwrite(jax.tree.map(jnp.copy, state), state)

    def suits(self, state: Any) -> bool:
        return bool(self._structure == jax.tree.structure(state))

    def copies(self, state: Any) -> dict[int, jax.Array]:
        """Maps the `id` of each array of `state` to a copy that lasts until the next call."""
        if self._memory is None:
            return {}
        self._memory = self._overwrite(self._memory, state)
        originals = map(id, jax.tree.leaves(state))
        return dict(zip(originals, jax.tree.leaves(self._memory), strict=True))
