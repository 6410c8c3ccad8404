"""Choosing tokens one after another, until every text has ended."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from .._util import checks
from ..model.context import Context
from ..model.next_token import padding_mask
from ..model.state import Batch, Tree
from . import decoders
from .decoders import Decoder
from .hub_decoder import hub_decoder


def generate(
    net: Any,
    batch: Batch,
    ctx: Context,
    *,
    max_new_tokens: int,
    eos: int | Sequence[int] | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    cache: bool = True,
    call: Callable[..., Any] | None = None,
    max_positions: int | None = None,
) -> dict[str, jax.Array]:
    """Continues each prompt of a batch, in a compiled loop that stops when all rows have ended.

    Use it as the `fn` of an `InferenceRunner`, of `trainer.predict` or of a `Predictor`:
    `fn=functools.partial(generate, max_new_tokens=32)`.

    Of a transformers model's `generation_config`, it reads only the end tokens and the decoder's
    start token. It has no beams, penalties or forced or suppressed tokens, and the log says so if
    that config asks for some. For an encoder-decoder, `ids` is the source text. Where the encoder
    reads another field of the batch, such as Whisper's `input_features`, `ids` is the decoder's
    prompt.

    Args:
        net: A transformers model, with or without PEFT, or a causal network of your own.
        batch: `ids` has the prompts, padded on either side, and `mask` or `ids_valid` is True on
            their real tokens. Without either, all are real. An empty prompt gets an empty reply.
        ctx: It gives the random keys.
        max_new_tokens: The most tokens to write in a row, counting the end token.
        eos: The token that ends a text, or several. By default a transformers model's own, and for
            another network none. `eos=()` never ends early.
        temperature: 0 takes the likeliest token. Above 0, tokens are drawn from the softmax of
            the logits divided by it.
        top_p: Draws only among the fewest likeliest tokens whose probabilities add up to this.
        cache: Keeps the keys and values of earlier tokens. A network of your own is then called as
            `net(ids, cache)`. It reads `cache.positions`, and each attention layer calls
            `keys, values, mask = cache.update(keys, values)`. If False, the call is `net(ids)` on
            the whole text for each token, which is slow but serves any causal network.
        call: Replaces that call, as `call(net, ids, cache)` or `call(net, ids)`. Either way the
            result is the logits, of shape (batch, tokens, vocabulary).
        max_positions: The longest text that the network can read. The padded prompts and the new
            tokens must fit. A transformers model's config has it; for your own it is required.

    Returns:
        `ids`, the new tokens, of shape (batch, max_new_tokens), and `mask`, which is True on those
        before the end token. After its end, a row is filled with the first of `eos`.

    Examples:
        >>> import functools
        >>> from flowtrain import FunctionalModel, ParamRestore, Predictor
        >>> weights = {"next": np.roll(np.eye(5, dtype=np.float32), 1, axis=1)}  # it counts
        >>> write = functools.partial(
        ...     generate, max_new_tokens=3, eos=4, cache=False, max_positions=8,
        ...     call=lambda params, ids: params["next"][ids],
        ... )
        >>> model = FunctionalModel(weights, None, None, None)
        >>> written = Predictor(model, ParamRestore(weights), write)({"ids": np.array([[0], [2]])})
        ... # doctest: +ELLIPSIS
        Loaded 1 of the model's 1 arrays ...
        >>> [ids[mask].tolist() for ids, mask in zip(written["ids"], written["mask"])]
        [[1, 2, 3], [3]]
    """
    new_tokens = checks.whole_number("max_new_tokens", max_new_tokens)
    _check_sampling(temperature, top_p)
    if max_positions is not None:
        checks.whole_number("max_positions", max_positions)
    ids, mask = _prompts(batch)
    if call is None and getattr(net, "generation_config", None) is not None:
        eos = net.generation_config.eos_token_id if eos is None else eos
        decoder = hub_decoder(net, batch, ids, mask, new_tokens, cache, max_positions)
    else:
        decoder = _own_decoder(_callable(net, call), ids, mask, new_tokens, cache, max_positions)
    key = ctx.rng() if temperature else None

    def choose(logits: jax.Array, count: jax.Array) -> jax.Array:
        if key is None:
            return logits.argmax(-1)
        logits = _nucleus(logits.astype(jnp.float32) / temperature, top_p)
        return jax.random.categorical(jax.random.fold_in(key, count), logits)

    return _write(decoder, choose, _end_tokens(eos), mask.any(1), new_tokens)


def _write(
    decoder: Decoder,
    choose: Callable[[jax.Array, jax.Array], jax.Array],
    ends: list[int],
    going: jax.Array,
    new_tokens: int,
) -> dict[str, jax.Array]:
    shape, filler = (going.shape[0], new_tokens), ends[0] if ends else 0

    def goes_on(carry: Tree) -> Any:
        count, going, *_ = carry
        return (count < new_tokens) & going.any()

    def write_one(carry: Tree) -> Tree:
        count, going, tokens, state, ids, mask = carry
        logits, state = decoder.step(state, tokens, count)
        if ends and max(ends) >= logits.shape[-1]:
            raise ValueError(f"eos has {max(ends)}, but there are only {logits.shape[-1]} tokens.")
        tokens = jnp.where(going, choose(logits, count), filler).astype(jnp.int32)
        going &= (tokens[:, None] != np.array(ends, np.int32)).all(1)
        ids, mask = ids.at[:, count].set(tokens), mask.at[:, count].set(going)
        return count + 1, going, tokens, state, ids, mask

    blank = jnp.full(shape, filler, jnp.int32), jnp.zeros(shape, bool)
    first = jnp.int32(0), going, decoder.last, decoder.state, *blank
    *_, ids, mask = jax.lax.while_loop(goes_on, write_one, first)
    return {"ids": ids, "mask": mask}


def _nucleus(logits: jax.Array, top_p: float) -> jax.Array:
    if top_p == 1:
        return logits
    ranked = jnp.sort(logits, descending=True)
    chances = jax.nn.softmax(ranked)
    is_needed = chances.cumsum(-1) - chances < top_p
    lowest = jnp.where(is_needed, ranked, jnp.inf).min(-1, keepdims=True)
    return jnp.where(logits < lowest, -jnp.inf, logits)


def _own_decoder(
    net: Callable[..., Any],
    ids: jax.Array,
    mask: jax.Array,
    new_tokens: int,
    cache: bool,
    max_positions: int | None,
) -> Decoder:
    if max_positions is None:
        raise TypeError(
            "The network is not a transformers model that can generate, so generate needs to know "
            "the longest text that it can read, as in max_positions=1024. JAX does not complain of "
            "an index past a table of positions. From the hub, load an AutoModelForCausalLM."
        )
    decoders.check_positions(ids.shape[1], new_tokens, max_positions)
    if cache:
        return decoders.cached(partial(decoders.run_with_cache, net), ids, mask, new_tokens)
    return decoders.uncached(net, ids, mask, new_tokens)


def _callable(net: Any, call: Callable[..., Any] | None) -> Callable[..., Any]:
    if call is not None:
        checks.function("call", call)
    elif not callable(net):
        raise TypeError(
            f"The network is a {type(net).__name__}, which cannot be called. Say how to get its "
            "logits: call=lambda net, ids, cache: ..."
        )
    call = call or (lambda net, *args: net(*args))
    if isinstance(net, nn.Module):  # a bound Linen module refuses to run inside a JAX loop
        module, variables = net.unbind()
        return partial(nn.apply(call, module), variables)
    return partial(call, net)


def _prompts(batch: Batch) -> tuple[jax.Array, jax.Array]:
    if not isinstance(batch, Mapping) or "ids" not in batch:
        found = f"has {list(batch)}" if isinstance(batch, Mapping) else "is not a dict"
        raise ValueError(
            f"generate reads the prompts from the batch's 'ids' and 'mask', but the batch {found}."
        )
    ids = jnp.asarray(batch["ids"])
    if ids.ndim != 2 or ids.shape[1] == 0 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(
            "The prompts must be integers of shape (batch, tokens), with at least one token, but "
            f"'ids' is {ids.dtype}{list(ids.shape)}."
        )
    given = padding_mask(batch)
    mask = jnp.ones(ids.shape, bool) if given is None else jnp.asarray(given, bool)
    if mask.shape != ids.shape:
        raise ValueError(f"'mask' must have the shape of 'ids', {ids.shape}, but has {mask.shape}.")
    return ids.astype(jnp.int32), mask


def _end_tokens(eos: Any) -> list[int]:
    listed = [] if eos is None else np.ravel(np.array(eos, object)).tolist()
    return [checks.whole_number("eos, a token's id,", token, minimum=0) for token in listed]


def _check_sampling(temperature: Any, top_p: Any) -> None:
    if not isinstance(temperature, numbers.Real) or not 0 <= float(temperature) < math.inf:
        raise ValueError(f"temperature must be a number, 0 or more, but it is {temperature!r}.")
    if not isinstance(top_p, numbers.Real) or not 0 < float(top_p) <= 1:
        raise ValueError(f"top_p must be a number above 0 and at most 1, but it is {top_p!r}.")
    if top_p != 1 and not temperature:
        raise ValueError(
            f"top_p={top_p} does nothing at temperature 0, which takes the likeliest token. To "
            "sample, pass a temperature too, such as temperature=1.0."
        )
