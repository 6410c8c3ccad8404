"""Decoding with a transformers model. Nothing here imports that library until it is called."""

import importlib
import inspect
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..dataflow.core.warn import warn_once
from ..model.networks.pytorch.bound import in_torch
from ..model.next_token import padding_mask
from ..model.state import Batch
from . import decoders
from .decoders import Decoder, Layers, Span

# What a generation_config may ask for and `generate` does not do, with the value that asks nothing.
_NOT_DONE = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "do_sample": False,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_decoder_ids": [],
    "forced_eos_token_id": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "repetition_penalty": 1,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
}


class _Source(NamedTuple):
    """What an encoder has made of its input."""

    states: Any
    mask: Any


def hub_decoder(
    net: Any,
    batch: Batch,
    ids: jax.Array,
    mask: jax.Array,
    new_tokens: int,
    cache: bool,
    max_positions: int | None,
) -> Decoder:
    _log_what_is_not_done(net.generation_config)
    limit, source = max_positions or _position_limit(net.config), None
    is_padded = padding_mask(batch) is not None
    if net.config.is_encoder_decoder and net.main_input_name == "input_ids":
        decoders.check_positions(ids.shape[1], 0, limit)
        source = in_torch(net, _encode, *decoders.aligned(ids, mask, padding_first=False))
        ids = jnp.full((ids.shape[0], 1), _start_token(net.generation_config), jnp.int32)
        mask, is_padded = jnp.ones(ids.shape, bool), False
    elif net.config.is_encoder_decoder:
        if net.main_input_name not in batch:
            raise ValueError(
                f"The model's encoder reads {net.main_input_name!r}, but the batch has "
                f"{list(batch)}. Add that field, and keep the decoder's prompt in 'ids'."
            )
        source = in_torch(net, _encode, batch[net.main_input_name], batch.get("attention_mask"))
    decoders.check_positions(ids.shape[1], new_tokens, limit)
    if not cache:
        whole = partial(in_torch, net, _run_whole, source)
        return decoders.uncached(whole, ids, mask, new_tokens)
    run = partial(in_torch, net, partial(_run_with_cache, is_padded=is_padded), source)
    return decoders.cached(run, ids, mask, new_tokens)


def _log_what_is_not_done(config: Any) -> None:
    asked = [x for x, off in _NOT_DONE.items() if getattr(config, x, None) not in (None, off)]
    if asked:
        warn_once(
            f"The model's generation_config sets {', '.join(asked)}. flowtrain's generate goes by "
            "its own arguments alone, so its texts may differ from transformers' defaults."
        )


def _position_limit(config: Any) -> int | None:
    """It is None for a model with only relative positions, such as T5."""
    config = config.get_text_config(decoder=True)
    names = "max_target_positions", "max_position_embeddings"
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def _start_token(config: Any) -> int:
    for token in (config.decoder_start_token_id, config.bos_token_id):
        if token is not None:
            return int(token)
    raise ValueError(
        "The decoder has no token to begin with. In build(), set "
        "model.generation_config.decoder_start_token_id."
    )


# The rest is PyTorch code, which `in_torch` runs on traced tensors.


def _encode(module: Any, inputs: Any, mask: Any) -> _Source:
    given = {module.main_input_name: inputs} | ({} if mask is None else {"attention_mask": mask})
    return _Source(module.get_encoder()(**given).last_hidden_state, mask)


def _logits(module: Any, source: _Source | None, inputs: dict[str, Any], **options: Any) -> Any:
    if source is not None:
        outputs = importlib.import_module("transformers.modeling_outputs")
        inputs = {f"decoder_{name}": x for name, x in inputs.items()}
        inputs["encoder_outputs"] = outputs.BaseModelOutput(last_hidden_state=source.states)
        inputs |= {} if source.mask is None else {"attention_mask": source.mask}
    return module(**inputs, **options).logits


def _run_whole(module: Any, source: _Source | None, ids: Any) -> Any:
    _without_peft(module)
    return _logits(module, source, {"input_ids": ids}, use_cache=False)


def _run_with_cache(
    module: Any,
    source: _Source | None,
    ids: Any,
    span: Span,
    kept: tuple[Layers, Layers] | None,
    is_padded: bool,
) -> tuple[Any, tuple[Layers, Layers]]:
    """`kept` has the keys and values of self-attention, and those of the source."""
    transformers, model = importlib.import_module("transformers"), _without_peft(module)
    inputs = {"input_ids": ids, "attention_mask": span.real}
    if kept is None:
        _check_cache(model)
        # Given no config, it keeps all keys of a sliding window too. The mask hides the old ones.
        own, cross = transformers.DynamicCache(), transformers.DynamicCache()
        inputs["attention_mask"] = span.real[:, : ids.shape[1]]
    else:
        own, cross = _fixed_cache(kept[0], span.start), _fixed_cache(kept[1], None)
    accepted = inspect.signature(model.forward).parameters
    if ("position_ids" if source is None else "decoder_position_ids") in accepted:
        inputs["position_ids"] = span.positions
    elif is_padded:
        raise _refusal(model, "takes no positions, which padded prompts need")
    cache = own if source is None else transformers.EncoderDecoderCache(own, cross)
    logits = _logits(module, source, inputs, cache=cache, use_cache=True)
    slots = span.real.shape[1]
    own_layers = [(_padded(x.keys, slots), _padded(x.values, slots)) for x in own.layers]
    return logits, (own_layers, [(x.keys, x.values) for x in cross.layers])


def _padded(keys: Any, slots: int) -> Any:
    pad = importlib.import_module("torch").nn.functional.pad
    return keys if keys.shape[2] == slots else pad(keys, (0, 0, 0, slots - keys.shape[2]))


def _fixed_cache(layers: Layers, start: Any) -> Any:
    """A cache that writes from slot `start` on. With None, it is full."""
    transformers, filled = importlib.import_module("transformers"), []
    for keys, values in layers:
        layer = transformers.StaticLayer(keys.shape[2])
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
        layer.cumulative_length = keys.shape[2] if start is None else start.clone()
        filled.append(layer)
    return transformers.Cache(layers=filled)


def _check_cache(model: Any) -> None:
    transformers = importlib.import_module("transformers")
    # By this flag a class declares that it is right with a cache of fixed size.
    if not model._can_compile_fullgraph:
        raise _refusal(model, "does not support a key-value cache of fixed size")
    for layer in transformers.StaticCache(model.config, max_cache_len=1).layers:
        if type(layer) not in (transformers.StaticLayer, transformers.StaticSlidingWindowLayer):
            raise _refusal(model, f"needs a {type(layer).__name__}, beside keys and values")


def _without_peft(module: Any) -> Any:
    if not hasattr(module, "active_peft_config"):
        return module
    if module.active_peft_config.is_prompt_learning:
        raise ValueError(
            "generate cannot serve PEFT's prompt or prefix tuning, whose virtual tokens shift the "
            "positions. Use LoRA, or generate in PyTorch with trainer.module()."
        )
    return module.get_base_model()


def _refusal(model: Any, reason: str) -> ValueError:
    return ValueError(
        f"{type(model).__name__} {reason}. Pass cache=False to generate, which runs the model on "
        "the whole text for each token."
    )
