"""The values that `loss` returns, and their exact means."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .axis import AXIS


class Weighted(NamedTuple):
    """A value whose mean is `sum(values * weights) / sum(weights)` over the global batch.

    Use it for a loss over padded sequences, so that every token counts equally however the batch
    is split. Where a weight is 0 the value is ignored, and if all are 0 the mean is 0.

    Args:
        values: An array, such as each token's loss.
        weights: An array that broadcasts with it, such as a mask. It must not depend on the
            parameters.

    Examples:
        >>> def loss(nats, batch, ctx):
        ...     return {"loss": Weighted(nats, batch["next"] != -1)}
        >>> loss(np.array([0.5, 9.0]), {"next": np.array([7, -1])}, None)["loss"].weights
        array([ True, False])
    """

    values: Any
    weights: Any


def terms(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def checked(values: Any, required: str | None, source: str = "loss") -> dict[str, Any]:
    """The result of `loss`, with every term an array or a `Weighted` of like-shaped arrays."""
    if not isinstance(values, Mapping) or (required and required not in values):
        got = f"the keys {list(values)}" if isinstance(values, Mapping) else "no dict"
        key = required or "loss"
        raise ValueError(
            f'{source}() must return a dict with the key "{key}", but it returned {got}. '
            f'Name the value to minimise: return {{"{key}": value}}.'
        )
    return {name: _checked_value(source, name, value) for name, value in values.items()}


def _checked_value(source: str, name: str, value: Any) -> Any:
    if isinstance(value, list) and value:
        return [term for item in value for term in terms(_checked_value(source, name, item))]
    if isinstance(value, Weighted):
        try:
            arrays = list(jnp.broadcast_arrays(*map(jnp.atleast_1d, value)))
        except (ValueError, TypeError):
            arrays = []
        if not arrays or arrays[0].size > max(map(np.size, value)):
            raise ValueError(
                f"The Weighted value {name!r} has values of shape {np.shape(value.values)} and "
                f"weights of shape {np.shape(value.weights)}. One must broadcast to the other."
            )
        return Weighted(*arrays)
    if not isinstance(name, str) or not isinstance(
        value, jax.Array | np.ndarray | np.generic | int | float
    ):
        raise TypeError(
            f"{source}() returned {name!r} as a {type(value).__name__}. Each name must be a "
            "string, and each value an array, a scalar, a Weighted or a list of those."
        )
    if jnp.iscomplexobj(value):
        raise TypeError(f"{source}() returned {name!r} as complex. Take its abs or its real part.")
    return jnp.asarray(value)


def summaries(values: Mapping[str, Any], size: int) -> dict[str, list[Any]]:
    """The terms that are not `Weighted`, and cannot have entries for each of `size` examples."""
    found = {
        name: [t for t in terms(value) if not isinstance(t, Weighted) and _is_summary(t, size)]
        for name, value in values.items()
    }
    return {name: found[name] for name in found if found[name]}


def _is_summary(term: jax.Array, size: int) -> bool:
    return term.ndim == 0 or term.size % size != 0


def means_over_devices(values: Mapping[str, Any]) -> dict[str, Any]:
    """The means of the whole batch's values, from those of each slice along the axis "batch"."""
    totals = jax.lax.psum(weights(values), AXIS)
    means: dict[str, Any] = jax.lax.psum(shares(values, totals, jax.lax.axis_size(AXIS)), AXIS)
    return means


def weights(values: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The sum of each term's weights, or None for a term that is not `Weighted`."""
    return {
        name: [_widened(t.weights).sum() if isinstance(t, Weighted) else None for t in terms(value)]
        for name, value in values.items()
    }


def shares(values: Mapping[str, Any], totals: Mapping[str, Any], parts: float) -> dict[str, Any]:
    """One slice's contribution to each mean. Summed over the slices, they give the batch's means.

    The batch is `parts` times as large as the slice, and `totals` are the sums of its weights.
    """
    return {
        name: sum(_share(*pair, parts) for pair in zip(terms(value), totals[name], strict=True))
        for name, value in values.items()
    }


def fractions(values: Mapping[str, Any]) -> dict[str, Any]:
    """For each value with a `Weighted` term, a row of every term's numerator and denominator.

    Summed over equal slices, the rows give each term's mean over all of them.
    """

    def fraction(term: Any) -> jax.Array:
        total = _widened(term.weights).sum() if isinstance(term, Weighted) else 1
        return jnp.array([_share(term, 1, 1), total], jnp.float32)

    return {
        name: jnp.stack([fraction(term) for term in terms(value)])
        for name, value in values.items()
        if any(isinstance(term, Weighted) for term in terms(value))
    }


def _share(term: Any, total: Any, parts: float) -> Any:
    if not isinstance(term, Weighted):
        return _widened(term).mean() / parts
    weights, total = jax.lax.stop_gradient((_widened(term.weights), total))
    products = jnp.where(weights != 0, _widened(term.values), 0) * weights
    return products.sum() / jnp.where(total != 0, total, 1)


def _widened(array: jax.Array) -> jax.Array:
    return array if array.dtype == jnp.float64 else array.astype(jnp.float32)
