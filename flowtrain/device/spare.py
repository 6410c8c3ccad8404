"""A spare copy of the state's memory, so that saving on a CPU does not wait for fresh pages."""

from typing import Any

import jax
import jax.numpy as jnp

_WORTHWHILE_BYTES = 1 << 25


class Spare:
    """Orbax reads a CPU array in place, which makes the next step allocate a whole new state.

    Faulting in those pages can take as long as writing them to disk. Copying into memory that is
    kept from save to save is ten times quicker. Accelerators copy to the host, and need none.
    """

    def __init__(self, state: Any) -> None:
        arrays = jax.tree.leaves(state)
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

    def holding(self, state: Any) -> Any:
        """`state`, or a copy of it that lasts until this is called again."""
        if self._memory is None:
            return state
        self._memory = self._overwrite(self._memory, state)
        return self._memory
