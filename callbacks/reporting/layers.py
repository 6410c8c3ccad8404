"""Watching each layer's gradients, updates and weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flowtrain._util.checks import whole_number
from flowtrain._util.trees import by_layer, named

from ..base import Step, StepCallback

_BINS = 32
_NORMS = ("grad_norm", "update_norm", "weight_norm")
_HISTOGRAMS = ("grads", "weights")


class LayerStats(StepCallback):
    """Logs each layer's norms and histograms, to find one that explodes, dies or does not move.

    For the layer "encoder/Dense_0", the stats are "grad_norm/encoder/Dense_0" and likewise
    "update_norm/..." and "weight_norm/...". The histograms are "grads/..." and "weights/...". They
    go to TensorBoard and the trackers, and stay off the console. Frozen parameters are left out.

    Args:
        every: The period, in steps.
        histograms: Whether to log the histograms too. They count every finite entry.
        depth: Makes one layer of all that shares the first so many parts of its path, such as a
            whole block. By default a layer is a module that has parameters of its own.

    Examples:
        >>> LayerStats(every=500, depth=2).every
        500
    """

    provides: list[str]
    not_saved = "provides", "_layers"

    def __init__(
        self, every: int = 100, *, histograms: bool = True, depth: int | None = None
    ) -> None:
        self.every, self._histograms = whole_number("every", every), histograms
        self._depth = None if depth is None else whole_number("depth", depth)

    def on_setup(self) -> None:
        self._find_layers()

    def _find_layers(self) -> None:
        params, frozen = named(self.trainer.arrays.params), self.trainer.frozen
        trained = [path for path, array in params.items() if path not in frozen and array.size]
        self._layers = by_layer(trained, self._depth)
        self.provides = [f"{kind}/{layer}" for kind in _NORMS for layer in self._layers]

    def inside_step(self, step: Step) -> Any:
        self._find_layers()  # the step is traced again when something is unfrozen
        # A few stacked arrays leave the device far more quickly than one for each figure.
        grads, updates, weights = map(self._by_layer, (step.grads, step.updates, step.params))
        norms = jnp.stack([_norm(layer) for layer in (*grads, *updates, *weights)])
        if not self._histograms:
            return norms, (), ()
        counts, ranges = zip(*map(_histogram, (*grads, *weights)), strict=True)
        return norms, jnp.stack(counts), jnp.stack(ranges)

    def _by_layer(self, tree: Any) -> list[list[jax.Array]]:
        arrays = {
            path: (jnp.abs(x) if jnp.iscomplexobj(x) else x).astype(jnp.float32)
            for path, x in named(tree).items()
        }
        return [[arrays[path] for path in paths] for paths in self._layers.values()]

    def after_step(self, global_step: int, result: Any) -> None:
        norms, counts, ranges = result
        monitors = self.trainer.monitors
        for name, norm in zip(self.provides, norms, strict=True):
            monitors.put_scalar(name, norm, quiet=True)
        names = [f"{kind}/{layer}" for kind in _HISTOGRAMS for layer in self._layers]
        for name, bins, (low, high) in zip(names, counts, ranges, strict=False):
            if low <= high:  # or no entry was finite
                edges = np.linspace(float(low), float(high), _BINS + 1)
                monitors.put_histogram(name, bins, edges=edges)


def _norm(arrays: list[jax.Array]) -> jax.Array:
    return jnp.sqrt(sum(jnp.square(x).sum() for x in arrays))


def _histogram(arrays: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Counts in equal bins, and their range. `jnp.histogram` is several times slower."""
    low = jnp.stack([x.min(initial=jnp.inf, where=jnp.isfinite(x)) for x in arrays]).min()
    high = jnp.stack([x.max(initial=-jnp.inf, where=jnp.isfinite(x)) for x in arrays]).max()
    counts = jnp.zeros(_BINS + 1, jnp.uint32)  # the last bin is for what is not finite
    for x in arrays:
        bins = ((x - low) / jnp.where(high > low, high - low, 1) * _BINS).astype(jnp.int32)
        bins = jnp.where(jnp.isfinite(x), bins.clip(0, _BINS - 1), _BINS)
        counts = counts.at[bins].add(1, mode="promise_in_bounds")
    return counts[:-1], jnp.stack([low, high])
