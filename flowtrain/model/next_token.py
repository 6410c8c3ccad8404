"""The logits and the loss of a causal language model, on rows that are packed or padded."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import optax

from .losses import Weighted
from .precision import at_least_float32

# The architectures that mix tokens only by attention, and whose masks transformers makes from the
# positions. It declares neither, so the tests run each of these packed and alone.
PACKABLE = (
    *("cohere", "cohere2", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_bigcode", "gpt_neox"),
    *("granite", "llama", "ministral", "mistral", "mixtral", "olmo", "olmo2", "olmo3", "phi"),
    *("phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "stablelm", "starcoder2"),
)
_MASKS = "mask", "ids_valid"  # as BucketByLength and PaddedBatchData mark what is not padding


def padding_mask(batch: Mapping[str, Any]) -> Any:
    """The field that is False on the padding of the batch's "ids", or None if there is none."""
    return next((batch[name] for name in _MASKS if name in batch), None)


def next_token_loss(logits: Any, batch: Mapping[str, Any]) -> Weighted:
    """The cross-entropy of each token given those before it, as a mean over the label tokens.

    Padding is never a label, and nor is the first token of a row or of a segment.

    Args:
        logits: The model's outputs for all of `batch["ids"]`, of shape (rows, length, vocabulary).
        batch: It has "ids", which are not shifted. Padding is known by "segment_ids", "mask" or
            "ids_valid". If there is a "loss_mask", only the tokens that it marks are labels.

    Examples:
        >>> import numpy as np
        >>> batch = {"ids": np.array([[5, 6, 7, 8, 0]]), "segment_ids": np.array([[1, 1, 2, 2, 0]])}
        >>> next_token_loss(np.zeros((1, 5, 9)), batch).weights.tolist()  # for 6, 7, 8 and 0
        [[True, False, True, False]]
    """
    ids = batch["ids"]
    if jnp.shape(logits)[:-1] != ids.shape:
        raise ValueError(
            f"next_token_loss needs logits for each of the {ids.shape} ids, but they have the "
            f"shape {jnp.shape(logits)}. Give the model all of batch['ids'], and shift nothing."
        )
    weights = jnp.ones_like(ids[..., 1:], bool)
    for name in ("segment_ids", *_MASKS):
        if name in batch:
            before, own = batch[name][..., :-1], batch[name][..., 1:]
            weights &= (own == before) & (own != 0)
    if "loss_mask" in batch:
        weights *= batch["loss_mask"][..., 1:]
    labels = jnp.where(weights != 0, ids[..., 1:], 0)  # padding need not be a token's id
    logits = at_least_float32(jnp.asarray(logits)[..., :-1, :])
    return Weighted(optax.softmax_cross_entropy_with_integer_labels(logits, labels), weights)


def causal_logits(net: Any, batch: Mapping[str, Any]) -> Any:
    """Runs a causal model of transformers, so that each document sees only itself.

    A packed batch is refused unless the architecture is known to keep its segments apart. Llama,
    Mistral, Qwen, Gemma, Phi and GPT-2 are among those. A padded batch suits any.

    Args:
        net: The network that `forward` is given. PEFT may have wrapped it.
        batch: Rows of "ids" from `PackSequences`, or from a stage that pads them.
    """
    inputs = {"input_ids": batch["ids"], "use_cache": False}
    if "segment_ids" in batch:
        _check_packable(net)
        # With a cache or a mask of any kind, transformers would not look at the positions.
        inputs["position_ids"] = batch["positions"]
    else:
        inputs["attention_mask"] = padding_mask(batch)
    return net(**inputs).logits


def _check_packable(net: Any) -> None:
    kind = net.config.model_type
    if kind not in PACKABLE:
        what = f"a {kind!r} model, which is none of {', '.join(PACKABLE)}"
    elif not type(net.config).__module__.startswith("transformers."):
        what = "a model whose code is not that of transformers"
    elif any(config.is_prompt_learning for config in getattr(net, "peft_config", {}).values()):
        what = "a model with a learned prompt"
    else:
        return
    raise ValueError(
        f"Packed documents might see each other in {what}. Pad them instead of packing them: "
        'BucketByLength(ds, 8, [256, 1024], pad={"ids": 0, "loss_mask": False}, mask="mask").'
    )
