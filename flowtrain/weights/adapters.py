"""LoRA adapters, whose effect is a product: the scale that PEFT gives it, and its average."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._util.log import logger
from .._util.nesting import parse_json
from .._util.text import some
from ..rundir.storage.locations import Location
from .lazy import Lazy, LazyDict, joined
from .weight_files import fetched

ADAPTER, CONFIG = "adapter_model.safetensors", "adapter_config.json"
_PEFT_B = re.compile(r"(?:base_model\.model\.)?(.+?)\.lora_(?:embedding_)?B(?:\..+)?")
# With these, the effect is not a multiple of B @ A on the base's own weights.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "arrow_config"),
    *("kasa_config", "layer_replication", "target_parameters"),
)
_CHANGES_THE_BASE = "pissa", "olora", "corda", "astra", "loftq", "lora_ga"
_AS_THEY_ARE = "To take the arrays as they are, pass scale_adapter=False."


def with_scale(arrays: dict[str, Lazy], path: Location, doubt: str | None) -> dict[str, Lazy]:
    """The arrays of a file or folder, in which each B of PEFT's is multiplied by its scale.

    With a `doubt`, which says what else may apply the scale, any other than 1 is refused.
    """
    layers = {name: match[1] for name in arrays if (match := _PEFT_B.fullmatch(name))}
    folder = path if path.is_dir() else path.parent
    if not layers:
        return arrays
    if not (folder / CONFIG).exists():
        if path.name == ADAPTER or (path / ADAPTER).exists():
            raise FileNotFoundError(
                f"{folder} has an adapter of PEFT's, but not the {CONFIG} that holds its "
                f"lora_alpha. Download or copy that too. {_AS_THEY_ARE}"
            )
        return arrays
    scales = _scales(folder / CONFIG, layers, arrays)
    if not (scales := {name: scale for name, scale in scales.items() if scale != 1}):
        return arrays
    amounts = some([f"{scale:g}" for scale in sorted(set(scales.values()))])
    if doubt:
        raise ValueError(
            f"By its lora_alpha, the adapter in {folder} is to be scaled by {amounts}, but "
            f"{doubt}. To have each B multiplied by that, pass scale_adapter=True. {_AS_THEY_ARE}"
        )
    logger.info("Each B of the adapter in %s is multiplied by its scale, %s.", folder, amounts)
    return arrays | {name: arrays[name].map(partial(_times, x)) for name, x in scales.items()}


def _times(scale: float, array: Any) -> Any:
    return array.astype(np.promote_types(array.dtype, np.float32)) * scale


def _scales(file: Location, layers: dict[str, str], arrays: dict[str, Lazy]) -> dict[str, float]:
    """For the name of each B, what PEFT multiplies it by."""
    copy = fetched(file)
    try:
        config = dict(parse_json((copy.path / file.name).read_bytes()))
        variants = _variants(config)
        ranks = {n: _setting(config, "r", "rank_pattern", layer) for n, layer in layers.items()}
        scales = {
            name: _setting(config, "lora_alpha", "alpha_pattern", layer)
            / (math.sqrt(ranks[name]) if config.get("use_rslora") else ranks[name])
            for name, layer in layers.items()
        }
    except (ValueError, TypeError, ZeroDivisionError, re.error) as error:
        raise ValueError(
            f"Cannot read {file}: it must be JSON with numbers for r and lora_alpha "
            f"({error!s:.100}). Download it again."
        ) from error
    if variants:
        raise ValueError(
            f"{file} has {some(variants)}, so the adapter is not plain LoRA on the base's own "
            "weights. Merge it with PEFT's merge_and_unload(), and load the merged model. Or have "
            f"your model compute it, with lora_alpha too. {_AS_THEY_ARE}"
        )
    for name, rank in ranks.items():
        if arrays[name].shape[1:2] not in ((), (rank,)):  # a bias has no rank
            raise ValueError(
                f"{name!r} has rank {arrays[name].shape[1]}, but {file} says {rank:g}, so its "
                f"lora_alpha belongs to another adapter. Correct it. {_AS_THEY_ARE}"
            )
    return scales


def _variants(config: Mapping[str, Any]) -> list[str]:
    found = [key for key in _VARIANTS if config.get(key)]
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        found.append(f"peft_type={kind}")
    if (start := str(config.get("init_lora_weights"))).lower().startswith(_CHANGES_THE_BASE):
        found.append(f"init_lora_weights={start}")
    return found


def _setting(config: Mapping[str, Any], key: str, patterns: str, layer: str) -> float:
    """As in PEFT, the first pattern that matches the end of the layer's name wins, else 8 does."""
    for pattern, value in dict(config.get(patterns) or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", layer):
            return float(value)
    return float(config.get(key, 8))


class _Factors(NamedTuple):
    """How a library names A and B, and which of their axes is the rank."""

    a: str
    b: str
    a_axis: int
    b_axis: int


_LIBRARIES = (
    _Factors(r"lora_a(?=([./](kernel|value))*$)", "lora_b", -1, -2),  # Flax
    _Factors(r"(lora_|lora_embedding_)A(?=(\.\w+)?\.weight$|$)", r"\1B", 0, 1),  # PEFT
)
# Any library's name for A, such as "lora_down.weight", "lora_kernel_a" or "lora/query/a".
_ANY_A = re.compile(
    r"(?<![a-z])lora(_?a(?![a-z])|.*[_./](a|down)([./](weight|kernel|value))*$)",
    re.IGNORECASE,
)


def rank_hint(name: str) -> str:
    """For a weight whose shape does not fit the model."""
    if not _ANY_A.search(name):
        return ""
    return (
        " If this is an average of adapters, it has the sum of their ranks: build the model with "
        "that rank, and the same scale as before."
    )


def averaged_factors(sources: Sequence[Mapping[str, Lazy]]) -> dict[str, Lazy]:
    """The arrays that the plain mean would get wrong, since mean(A @ B) != mean(A) @ mean(B).

    The As side by side, times the Bs side by side, are the sum of the products.
    """
    shared = [name for name in sources[0] if all(name in source for source in sources)]
    names = [name for name in shared if _ANY_A.search(name)]
    # Small arrays are read much faster together.
    read = [dict(LazyDict({name: source[name] for name in names})) for source in sources]
    found: dict[str, Lazy] = {}
    for name in names:
        first, *others = each = [arrays[name] for arrays in read]
        if all(np.array_equal(first, other) for other in others):
            continue  # the mean of the Bs is then exact
        if (pair := _pair(name, sources)) is None:
            found[name] = Lazy(first.shape, partial(_refuse, name))
            continue
        b_name, factors = pair
        found[name] = Lazy.of(np.concatenate(each, factors.a_axis))
        parts = [source[b_name] for source in sources]
        shape = list(parts[0].shape)
        shape[factors.b_axis] = found[name].shape[factors.a_axis]
        found[b_name] = joined(parts, partial(_shares, parts, factors.b_axis), tuple(shape))
    if found:
        logger.info("An exact average of adapters has the sum of their ranks.")
    return found


def _pair(name: str, sources: Sequence[Mapping[str, Lazy]]) -> tuple[str, _Factors] | None:
    """The name of an A's B, if in each source they are laid out as a known library does."""
    for factors in _LIBRARIES:
        b_name = re.sub(factors.a, factors.b, name)
        if b_name != name and all(b_name in source for source in sources):
            sizes = {_sizes(x[name].shape, x[b_name].shape, factors) for x in sources}
            if len(sizes) == 1 and None not in sizes:
                return b_name, factors
    return None


def _sizes(a: tuple[int, ...], b: tuple[int, ...], factors: _Factors) -> tuple[int, ...] | None:
    """The lengths of the axes other than the rank's, or None if that is not a low rank."""
    if min(len(a), len(b)) < 2 or (rank := a[factors.a_axis]) != b[factors.b_axis]:
        return None
    rest = (*np.delete(a, factors.a_axis), *np.delete(b, factors.b_axis))
    return rest if rank <= max(rest) else None


def _shares(parts: list[Lazy], axis: int) -> Any:
    return _times(1 / len(parts), np.concatenate([part.read() for part in parts], axis))


def _refuse(name: str) -> Any:
    raise ValueError(
        f"Cannot average {name!r}: it is a factor of a LoRA adapter, and the product of two means "
        "is not the mean of the products. Adapters for one model can be averaged if they have "
        "Flax's lora_a (inputs, rank) and lora_b (rank, outputs), or PEFT's names and axes. "
        "Export each with rename= and transform= first."
    )
