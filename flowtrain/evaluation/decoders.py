"""The two ways to get the next token's logits from a network: with a cache, and without one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..model.state import Tree
from ..model.tracing import Trace

Layers = list[tuple[jax.Array, jax.Array]]
"""The keys and the values of each attention layer."""


class Decoder(NamedTuple):
    """A network that has been given its prompts.

    Attributes:
        state: What it keeps from one token to the next.
        last: Each prompt's last token, with which the first step begins.
        step: `step(state, tokens, count)` takes a token for each row, when `count` have been
            written. It returns the logits of the next one, and the new state.
    """

    state: Tree
    last: jax.Array
    step: Callable[[Tree, jax.Array, jax.Array], tuple[jax.Array, Tree]]


class Span(NamedTuple):
    """Where the tokens of one call lie in a cache, in which all prompts end at the same slot.

    Attributes:
        start: The slot of the first token.
        positions: Each token's position in its own text, in the shape of the ids.
        real: (batch, slots), and False on the padding in front of the prompts.
    """

    start: jax.Array
    positions: jax.Array
    real: jax.Array


class KVCache:
    """The keys and values of earlier tokens, which `generate` hands to a decoder of your own.

    The decoder is called as `net(ids, cache)`, first with the prompts and then with one token at
    a time. It takes its positions from the cache, and each attention layer calls `update`.

    Attributes:
        positions: The position of each token of `ids` in its own text, in the shape of `ids`.
        layers: What has been stored in this call.
    """

    def __init__(self, span: Span, earlier: Layers | None) -> None:
        slots = jnp.arange(span.real.shape[1])
        queries = span.start + jnp.arange(span.positions.shape[1])[:, None]
        # Padding attends to itself, since a softmax over nothing may be NaN.
        self._mask = (span.real[:, None, None] & (slots <= queries)) | (slots == queries)
        self._span, self._earlier, self._trace = span, earlier, Trace()
        self.positions = span.positions
        self.layers: Layers = []

    def update(self, keys: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Stores one layer's new keys and values. Layers are told apart by the order of the calls.

        Args:
            keys: Those of the tokens in `ids`, as (batch, tokens, ...), after any rotary embedding.
            values: Likewise.

        Returns:
            All of the layer's keys and values, and the boolean mask to attend with, whose shape
            is (batch, 1, tokens, keys). It is causal already, so do not pass `is_causal`.
        """
        if self._trace.may_repeat():
            raise ValueError(
                "cache.update() was called inside a scan, a remat, a jit or the like, from which "
                "the keys cannot be kept. Call the layers in a Python loop when there is a cache, "
                "or generate with cache=False."
            )
        if not keys.shape[:2] == values.shape[:2] == self.positions.shape:
            raise ValueError(
                f"cache.update() got keys of shape {keys.shape} and values of shape "
                f"{values.shape}. Both must begin with (batch, tokens) = {self.positions.shape}."
            )
        if self._earlier is None:
            rows_and_slots = self._span.real.shape
            old = tuple(jnp.zeros(rows_and_slots + x.shape[2:], x.dtype) for x in (keys, values))
        else:
            old = self._earlier[len(self.layers)]
        keys = jax.lax.dynamic_update_slice_in_dim(old[0], keys, self._span.start, axis=1)
        values = jax.lax.dynamic_update_slice_in_dim(old[1], values, self._span.start, axis=1)
        self.layers.append((keys, values))
        return keys, values, self._mask


def run_with_cache(
    net: Callable[[jax.Array, KVCache], Any], ids: jax.Array, span: Span, layers: Layers | None
) -> tuple[jax.Array, Layers]:
    """Calls a user's own decoder."""
    cache = KVCache(span, layers)
    logits = net(ids, cache)
    if not cache.layers:
        raise ValueError(
            "The network never called cache.update(keys, values), so it would forget the earlier "
            "tokens. Call it in each attention layer, or generate with cache=False."
        )
    return logits, cache.layers


def cached(
    run: Callable[[jax.Array, Span, Any], tuple[jax.Array, Any]],
    ids: jax.Array,
    mask: jax.Array,
    new_tokens: int,
) -> Decoder:
    """`run(ids, span, layers)` returns the logits and the new layers, which at first are None."""
    ids, mask = aligned(ids, mask, padding_first=True)
    real = jnp.pad(mask, [(0, 0), (0, new_tokens - 1)], constant_values=True)
    positions = jnp.maximum(real.cumsum(1) - 1, 0)
    width = ids.shape[1]
    # The first step takes the last token again, so the compiler drops all of the prompts' logits.
    _, layers = run(ids, Span(jnp.int32(0), positions[:, :width], real), None)

    def step(layers: Tree, tokens: jax.Array, count: jax.Array) -> tuple[jax.Array, Tree]:
        slot = width - 1 + count
        logits, layers = run(tokens[:, None], Span(slot, positions[:, slot, None], real), layers)
        return _checked(logits, tokens[:, None])[:, 0], layers

    return Decoder(layers, ids[:, -1], step)


def uncached(
    net: Callable[[jax.Array], jax.Array], ids: jax.Array, mask: jax.Array, new_tokens: int
) -> Decoder:
    """Runs `net(ids)` on the whole text at each step. A causal one cannot see the padding after."""
    ids, mask = aligned(ids, mask, padding_first=False)
    rows, ends = jnp.arange(ids.shape[0]), jnp.maximum(mask.sum(1) - 1, 0)

    def step(text: jax.Array, tokens: jax.Array, count: jax.Array) -> tuple[jax.Array, Tree]:
        text = text.at[rows, ends + count].set(tokens)
        return _checked(net(text), text)[rows, ends + count], text

    return Decoder(jnp.pad(ids, [(0, 0), (0, new_tokens - 1)]), ids[rows, ends], step)


def aligned(ids: jax.Array, mask: jax.Array, padding_first: bool) -> tuple[jax.Array, jax.Array]:
    """Moves the padding to one side, and makes it token 0, which every vocabulary has."""
    order = jnp.argsort(mask if padding_first else ~mask, axis=1, stable=True)
    ids = jnp.where(mask, ids, 0)
    return jnp.take_along_axis(ids, order, 1), jnp.take_along_axis(mask, order, 1)


def check_positions(width: int, new_tokens: int, limit: int | None) -> None:
    if limit is not None and width + new_tokens > limit:
        raise ValueError(
            f"Prompts that are padded to {width} tokens and {new_tokens} new ones need "
            f"{width + new_tokens} positions, but the model has {limit}. Shorten the prompts or "
            "their padding, or lower max_new_tokens."
        )


def _checked(logits: Any, ids: jax.Array) -> jax.Array:
    if not isinstance(logits, jax.Array) or logits.shape[:-1] != ids.shape:
        found = logits.shape if isinstance(logits, jax.Array) else f"a {type(logits).__name__}"
        raise TypeError(
            f"For ids of shape {ids.shape}, generate needs logits of shape (batch, tokens, "
            f"vocabulary), but the network returned {found}. Pick them out with call=."
        )
    return logits
