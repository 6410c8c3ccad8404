"""PyTorch's basic operations in JAX, by their names in ATen and with their arguments there.

PyTorch breaks most of its other operations down into these.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...precision import at_least_float32

Operation = Callable[..., Any]
Sizes = Sequence[int]


def _axes(x: Any, dim: int | Sizes | None) -> Any:
    """No axes mean all of them, and a scalar counts as having the axis 0."""
    return None if dim == [] or x.ndim == 0 else dim


def _reduction(fn: Operation) -> Operation:
    def reduce(x: Any, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
        return fn(x, axis=_axes(x, dim), keepdims=keepdim, **options)

    return reduce


def _extreme(of_all: Operation, locate: Operation) -> Operation:
    """`max` and `min`. Along an axis, the gradient goes to the first of equal values."""

    def extreme(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is None:
            return of_all(x)
        places = locate(x, dim, keepdims=True)
        found = jnp.take_along_axis(x, places, dim), places
        return found if keepdim else [array.squeeze(dim) for array in found]

    return extreme


def _variance(x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    return jnp.var(x, _axes(x, dim), ddof=1 if correction is None else correction, keepdims=keepdim)


def _deviation(x: Any, *args: Any, **options: Any) -> Any:
    """Its gradient at zero is zero."""
    variance = _variance(x, *args, **options)
    return jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))


def _with_mean(spread: Operation) -> Operation:
    def both(x: Any, dim: Any = None, **options: Any) -> Any:
        return spread(x, dim, **options), x.mean(
            _axes(x, dim), keepdims=options.get("keepdim", False)
        )

    return both


def _gelu(x: Any, approximate: str = "none") -> Any:
    """JAX's exact form uses erfc, which is slower."""
    return jax.nn.gelu(x) if approximate == "tanh" else x * (1 + lax.erf(x * 0.5**0.5)) / 2


def _elu(x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale))


def _binary_cross_entropy(chance: Any, target: Any, weight: Any = None, reduction: int = 1) -> Any:
    """With PyTorch's bounds, which keep it and its gradient finite at chances of 0 and 1."""
    p, y = lax.stop_gradient((chance, target))
    logs = jnp.maximum(jnp.log(p), -100), jnp.maximum(jnp.log1p(-p), -100)
    slope = (p - y) / jnp.maximum(p * (1 - p), 1e-12)
    losses = (chance - p) * slope - target * logs[0] - (1 - target) * logs[1]
    losses = losses if weight is None else losses * weight
    return [losses, losses.mean(), losses.sum()][reduction]


def _norm(x: Any, order: float = 2, dim: Any = None, keepdim: bool = False) -> Any:
    """Its gradient at zero is zero."""
    norm = partial(jnp.linalg.vector_norm, axis=tuple(dim or range(x.ndim)), ord=order)
    is_zero = norm(lax.stop_gradient(x), keepdims=True) == 0
    found = jnp.where(is_zero, 0, norm(jnp.where(is_zero, 1, x), keepdims=True))
    return found if keepdim else found.squeeze(_axes(x, dim))


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc":
        is_whole = jnp.issubdtype(jnp.result_type(x, y), jnp.integer)
        return (x - jnp.fmod(x, y)) // y if is_whole else jnp.trunc(jnp.true_divide(x, y))
    return jnp.floor_divide(x, y) if rounding_mode else jnp.true_divide(x, y)


def _clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    """At a bound the whole gradient passes, where `jnp.clip` lets half of it."""
    x = x if low is None else jnp.where(x < low, low, x)
    return x if high is None else jnp.where(x > high, high, x)


def _safe_softmax(x: Any, dim: int, dtype: Any = None) -> Any:
    """A row that is all masked gives zeros."""
    return jax.nn.softmax(at_least_float32(x), dim, where=x != -np.inf)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    dropout: float = 0,  # with any, PyTorch breaks attention down by itself
    is_causal: bool = False,
    *,
    attn_mask: Any = None,
    scale: float | None = None,
) -> Any:
    """Of arrays of (batch, heads, time, features). Several heads may share their keys."""
    batch, heads, length, width = query.shape
    grouped = query.reshape(batch, key.shape[1], -1, width)
    wide = jnp.promote_types(query.dtype, jnp.float32)
    scores = jnp.einsum("bhqd,bhkd->bhqk", grouped, key, preferred_element_type=wide)
    scores = scores.reshape(batch, heads, length, -1) * (width**-0.5 if scale is None else scale)
    if attn_mask is not None:
        scores += attn_mask
    if is_causal:
        scores = jnp.where(jnp.tri(length, key.shape[2], dtype=bool), scores, -np.inf)
    weights = _safe_softmax(scores, -1).astype(value.dtype).reshape(*grouped.shape[:3], -1)
    mixed = jnp.einsum("bhqk,bhkd->bhqd", weights, value).reshape(batch, heads, length, -1)
    return mixed, jax.nn.logsumexp(scores, -1)


def _layer_norm(x: Any, shape: Sizes, weight: Any, bias: Any, epsilon: float) -> Any:
    x, axes = at_least_float32(x), range(x.ndim - len(shape), x.ndim)
    mean = x.mean(axes, keepdims=True)
    scale = lax.rsqrt(jnp.square(x - mean).mean(axes, keepdims=True) + epsilon)
    x = (x - mean) * scale
    x = x if weight is None else x * weight
    return x if bias is None else x + bias, mean, scale


def _within(index: Any, size: int) -> Any:
    """PyTorch refuses an index that is negative or too large. A traced one can only give NaN."""
    if isinstance(index, np.ndarray) and not ((index >= 0) & (index < size)).all():
        raise IndexError(
            f"The indices from {index.min()} to {index.max()} do not fit an axis of {size}. If "
            "they are positions, the text is too long for the model."
        )
    return jnp.where(index < 0, size, index)


def _embedding(
    table: Any, ids: Any, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Any:
    """The row for padding gets no gradient."""
    if by_frequency:
        raise NotImplementedError("An embedding cannot have scale_grad_by_freq in JAX.")
    rows = jnp.take(table, _within(ids, len(table)), axis=0)
    if padding < 0:
        return rows
    return jnp.where((ids == padding)[..., None], lax.stop_gradient(rows), rows)


def _each(sizes: Sizes, count: int) -> list[int]:
    return [*sizes] * (count // len(sizes))


def _convolution(
    x: Any,
    kernel: Any,
    bias: Any,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
) -> Any:
    """With the channels last, which is how XLA computes on every platform."""
    count = x.ndim - 2
    stride, padding, dilation, extra = (_each(s, count) for s in (stride, padding, dilation, extra))
    pads, spread = [(p, p) for p in padding], None
    if transposed:
        kernel = kernel.reshape(groups, -1, *kernel.shape[1:]).swapaxes(1, 2)
        kernel = jnp.flip(kernel.reshape(-1, *kernel.shape[2:]), range(2, x.ndim))
        reach = np.multiply(dilation, np.subtract(kernel.shape[2:], 1)) - padding
        pads, spread, stride = list(zip(reach, reach + extra, strict=True)), stride, [1] * count
    space = "DHW"[-count:]
    layouts = f"N{space}C", f"{space}IO", f"N{space}C"
    x, kernel = jnp.moveaxis(x, 1, -1), jnp.moveaxis(kernel, (1, 0), (-2, -1))
    y = lax.conv_general_dilated(x, kernel, stride, pads, spread, dilation, layouts, groups)
    return jnp.moveaxis(y if bias is None else y + bias, -1, 1)


def _pool(
    count: int, shape: Sizes, arrays: Any, start: Any, combine: Operation, *settings: Sizes
) -> Any:
    """Pools the last `count` axes of one array or several, padded at their ends to give `shape`."""
    size, stride, padding, dilation = (np.array(_each(s or settings[0], count)) for s in settings)
    channels, *lengths = jax.tree.leaves(arrays)[0].shape[-count - 1 :]
    ends = (np.array(shape[-count:]) - 1) * stride + dilation * (size - 1) + 1 - lengths
    pads: Any = [(0, 0), *zip(padding, np.maximum(ends - padding, 0), strict=True), (0, 0)]
    sizes, strides, dilations = ((1, *map(int, s), 1) for s in (size, stride, dilation))
    images = jax.tree.map(lambda x: jnp.moveaxis(x.reshape(-1, channels, *lengths), 1, -1), arrays)
    pooled = lax.reduce_window(images, start, combine, sizes, strides, pads, None, dilations)
    return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 1).reshape(shape), pooled)


def _max_pool(
    count: int,
    like: Any,
    x: Any,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Any:
    """The largest numbers, and the place of the first of each."""

    def larger(a: Any, b: Any) -> Any:
        is_first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return jnp.where(is_first, a[0], b[0]), jnp.where(is_first, a[1], b[1])

    shape, settings = like[0].shape, (size, stride, padding, dilation)
    places = jnp.arange(math.prod(x.shape[-count:]), dtype="i4").reshape(x.shape[-count:])
    pairs = lax.stop_gradient(x), jnp.broadcast_to(places, x.shape)
    least = np.array(-np.inf, x.dtype), np.int32(places.size)
    return (
        _pool(count, shape, x, -np.inf, lax.max, *settings),
        _pool(count, shape, pairs, least, larger, *settings)[1],
    )


def _average_pool(
    count: int,
    like: Any,
    x: Any,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Any:
    def summed(x: Any, shape: Sizes) -> Any:
        return _pool(count, shape, x, 0.0, lax.add, size, stride, (0,), (1,))

    pads = [(p, p) for p in _each(padding, count)]
    counted = np.pad(np.ones(x.shape[-count:], "f4"), pads, constant_values=counts_padding)
    sums = summed(jnp.pad(at_least_float32(x), [(0, 0)] * (x.ndim - count) + pads), like.shape)
    return sums / (divisor or summed(counted[None], like.shape[-count:]))


def _pad(x: Any, pads: Sizes, value: Any = 0) -> Any:
    """The pairs begin with the last axis, and a negative one crops."""
    pairs = [(low, high, 0) for low, high in zip(pads[::2], pads[1::2], strict=True)]
    return lax.pad(x, jnp.array(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(pairs)) + pairs[::-1])


def _along(x: Any, dim: int, index: Any) -> tuple[Any, ...]:
    return *[slice(None)] * (dim % x.ndim), index


def _slice(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return x[_along(x, dim, slice(*slice(start, end, step).indices(x.shape[dim])))]


def _split(like: Any, x: Any, sizes: Any, dim: int = 0) -> Any:
    return lax.split(x, [part.shape[dim] for part in like], dim % x.ndim)


def _strided(x: Any, shape: Sizes, strides: Sizes, offset: int | None = None) -> Any:
    """Of an array that fills its memory in order, which the caller checks."""
    axes = np.ix_(*(np.arange(n) * step for n, step in zip(shape, strides, strict=True)))
    return jnp.ravel(x)[sum(axes, start=np.array(offset or 0))]


def _indices(indices: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    *whole, mask = indices
    if mask is not None and mask.dtype in (bool, np.uint8):  # then there is only one value
        mask = mask.reshape(*mask.shape, *[1] * (x.ndim - len(whole) - mask.ndim))
        return jnp.where(mask, values.reshape(()) + (x if accumulate else 0), x)
    places, values = jnp.asarray(x).at[_indices(indices)], values.astype(x.dtype)
    return places.add(values) if accumulate else places.set(values)


def _gather(x: Any, dim: int, index: Any, sparse_grad: bool = False) -> Any:
    used = (slice(None if axis == dim % x.ndim else n) for axis, n in enumerate(index.shape))
    return jnp.take_along_axis(x[*used], _within(index, x.shape[dim]), dim)


def _scatter(
    x: Any, dim: int, index: Any, values: Any, reduce: str = "set", include_self: bool = True
) -> Any:
    places = [*jnp.indices(index.shape, sparse=True)]
    values = values[*map(slice, index.shape)] if np.ndim(values) else values
    places[dim], x = index, jnp.asarray(x)
    if reduce == "mean":
        ones = jnp.ones_like(x)
        counts = _scatter(ones, dim, index, 1, "sum", include_self)
        return _scatter(x, dim, index, values, "sum", include_self) / counts
    if not include_self:
        x = x.at[*places].set({"sum": 0, "prod": 1}.get(reduce, lax.stop_gradient(values)))
    method = {"sum": "add", "prod": "multiply", "amax": "max", "amin": "min"}.get(reduce, reduce)
    return getattr(x.at[*places], method)(jnp.asarray(values, x.dtype))


def _masked_scatter(x: Any, mask: Any, values: Any) -> Any:
    x, mask = jnp.broadcast_arrays(x, mask)
    turns = jnp.maximum(jnp.cumsum(mask) - 1, 0).reshape(x.shape)
    return jnp.where(mask, jnp.take(values.ravel(), turns), x)


def _sort(
    x: Any, dim: int = -1, descending: bool = False, *, stable: bool = True
) -> tuple[Any, Any]:
    order = jnp.argsort(x, dim, descending=descending)
    return jnp.take_along_axis(x, order, dim), order


def _top_k(x: Any, k: int, dim: int = -1, largest: bool = True, ordered: bool = True) -> Any:
    return [_slice(array, dim, 0, k) for array in _sort(x, dim, largest)]


def _concatenate(arrays: Sequence[Any], dim: int = 0) -> Any:
    """An empty vector may stand beside arrays of any shape."""
    kept = [x for x in arrays if x.shape != (0,)]
    return jnp.concatenate(kept, dim) if kept else arrays[0]


def _arange(like: Any, *bounds: Any) -> Any:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    return start + step * jnp.arange(like.size)


def _same(x: Any) -> Any:
    return x


def _wide(x: Any) -> Any:
    return (
        at_least_float32(x)
        if jnp.issubdtype(jnp.result_type(x), jnp.floating) and np.ndim(x)
        else x
    )


def _widened(fn: Operation) -> Operation:
    """PyTorch rounds a 16-bit result once, and not after each part of it."""
    return lambda x, *args, **options: fn(_wide(x), *args, **options)


_AS_IN_NUMPY = """
    acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor ceil cos cosh exp exp2 expm1 flip floor floor_divide fmod hypot
    isinf isnan log log10 log1p log2 logical_and logical_not logical_or logical_xor maximum
    minimum pow reciprocal remainder round sign signbit sin sinh sqrt tan tanh tril triu trunc
    where
"""

# Each takes the operation's own arguments.
_PLAIN: dict[str, Operation] = {
    **{name: getattr(jnp, name) for name in _AS_IN_NUMPY.split()},
    **dict.fromkeys(["_to_copy", "alias", "clone", "detach", "view_of"], _same),
    "convert_element_type": lambda x, dtype: x,
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
    "add": lambda x, y, alpha=1: jnp.add(x, y if alpha == 1 else alpha * y),
    "sub": lambda x, y, alpha=1: jnp.subtract(x, y if alpha == 1 else alpha * y),
    "mul": _widened(jnp.multiply),
    "div": _widened(_divide),
    "neg": jnp.negative,
    "abs": lambda x: jnp.abs(x) if jnp.iscomplexobj(x) else x * jnp.sign(x),  # flat at zero
    "rsqrt": lambda x: lax.rsqrt(x * 1.0),
    "erf": jax.scipy.special.erf,
    "erfc": jax.scipy.special.erfc,
    "erfinv": jax.scipy.special.erfinv,
    "lgamma": jax.scipy.special.gammaln,
    "clamp": _clamp,
    "masked_fill": lambda x, mask, value: jnp.where(mask, jnp.asarray(value, x.dtype), x),
    "__lshift__": jnp.left_shift,
    "__rshift__": jnp.right_shift,
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "binary_cross_entropy": _binary_cross_entropy,
    "_cdist_forward": lambda x, y, order, _: _norm(
        x[..., None, :] - y[..., None, :, :], order, [-1]
    ),
    "relu": jax.nn.relu,
    "sigmoid": lambda x: jax.nn.sigmoid(x * 1.0),
    "softplus": lambda x, beta=1, threshold=20: jnp.where(
        beta * x > threshold, x, jax.nn.softplus(beta * x) / beta
    ),
    "hardtanh": lambda x, low=-1, high=1: jnp.where(x <= low, low, jnp.where(x >= high, high, x)),
    "gelu": _widened(_gelu),
    "_softmax": _widened(lambda x, dim, to_float: jax.nn.softmax(x, _axes(x, dim))),
    "_log_softmax": _widened(lambda x, dim, to_float: jax.nn.log_softmax(x, _axes(x, dim))),
    "_safe_softmax": _safe_softmax,
    "sum": _reduction(jnp.sum),
    "prod": _reduction(jnp.prod),
    "mean": _reduction(jnp.mean),
    "amax": _reduction(jnp.max),
    "amin": _reduction(jnp.min),
    "any": _reduction(jnp.any),
    "all": _reduction(jnp.all),
    "argmax": _reduction(jnp.argmax),
    "argmin": _reduction(jnp.argmin),
    "max": _extreme(jnp.max, jnp.argmax),
    "min": _extreme(jnp.min, jnp.argmin),
    "var": _variance,
    "var_mean": _with_mean(_variance),
    "std": _deviation,
    "std_mean": _with_mean(_deviation),
    "linalg_vector_norm": _widened(_norm),
    "cumsum": lambda x, dim: jnp.cumsum(x, _axes(x, dim)).reshape(x.shape),
    "cumprod": lambda x, dim: jnp.cumprod(x, _axes(x, dim)).reshape(x.shape),
    "sort": _sort,
    "topk": _top_k,
    "mm": jnp.matmul,
    "bmm": jnp.matmul,
    "addmm": lambda bias, x, y, beta=1, alpha=1: alpha * jnp.matmul(x, y) + (beta and beta * bias),
    "_grouped_mm": lambda x, y, ends: lax.ragged_dot(x, y, jnp.diff(ends, prepend=0)),
    "histc": lambda x, bins=100, low=0, high=0: jnp.histogram(
        x, bins, (low, high) if low < high else None
    )[0],
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "native_layer_norm": _layer_norm,
    "embedding": _embedding,
    "convolution": _convolution,
    "constant_pad_nd": _pad,
    "cat": _concatenate,
    "repeat": jnp.tile,
    "permute": jnp.transpose,
    "t": jnp.transpose,
    "transpose": lambda x, a, b: jnp.swapaxes(x, a, b) if x.ndim else x,
    "slice": _slice,
    "select": lambda x, dim, index: x[_along(x, dim, index)],
    "diagonal": jnp.diagonal,
    "as_strided": _strided,
    "unfold": lambda x, dim, size, step: jnp.moveaxis(
        jnp.take(x, np.arange(0, x.shape[dim] - size + 1, step)[:, None] + np.arange(size), dim),
        dim % x.ndim + 1,
        -1,
    ),
    "view_as_real": lambda x: jnp.stack([x.real, x.imag], -1),
    "view_as_complex": lambda x: lax.complex(x[..., 0], x[..., 1]),
    "index": lambda x, indices: jnp.asarray(x).at[_indices(indices)].get(mode="fill"),
    "index_select": lambda x, dim, index: jnp.take(x, _within(index.ravel(), x.shape[dim]), dim),
    "index_put": _index_put,
    "gather": _gather,
    "scatter": _scatter,
    "scatter_add": partial(_scatter, reduce="sum"),
    "scatter_reduce": _scatter,
    "masked_scatter": _masked_scatter,
}

# Each first takes its result's shape and type.
_SHAPED: dict[str, Operation] = {
    **dict.fromkeys(
        ["view", "_unsafe_view", "squeeze", "unsqueeze"], lambda like, x, *_: x.reshape(like.shape)
    ),
    **dict.fromkeys(
        ["empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "zero", "zeros"],
        lambda like, *_: jnp.zeros(like.shape, like.dtype),
    ),
    **dict.fromkeys(
        ["fill", "full", "full_like", "new_full", "scalar_tensor"],
        lambda like, *args: jnp.full(like.shape, args[:3][-1], like.dtype),
    ),
    **dict.fromkeys(["split", "split_with_sizes", "unsafe_split"], _split),
    "copy": lambda like, x, source, *_: jnp.broadcast_to(source, like.shape),
    "expand": lambda like, x, *_, **__: jnp.broadcast_to(x, like.shape),
    "broadcast_in_dim": lambda like, x, shape, axes: lax.broadcast_in_dim(x, shape, axes),
    "unbind": lambda like, x, dim=0: jnp.unstack(x, axis=dim),
    "arange": _arange,
    "max_pool2d_with_indices": partial(_max_pool, 2),
    "max_pool3d_with_indices": partial(_max_pool, 3),
    "avg_pool2d": partial(_average_pool, 2),
    "avg_pool3d": partial(_average_pool, 3),
}

# Each first takes a fresh key, and its result's shape.
_RANDOM: dict[str, Operation] = {
    "bernoulli": lambda key, shape, x, p=None: jax.random.bernoulli(
        key, x if p is None else p, shape
    ),
    "uniform": lambda key, shape, x, low=0, high=1: jax.random.uniform(
        key, shape, minval=low, maxval=high
    ),
    "normal": lambda key, shape, mean, std=1, *_: lax.stop_gradient(
        mean + std * jax.random.normal(key, shape)
    ),
    "randint": lambda key, shape, *args: jax.random.randint(key, shape, (0, *args)[-3], args[-2]),
    "randperm": lambda key, shape, count: jax.random.permutation(key, count),
    **dict.fromkeys(["rand", "rand_like"], lambda key, shape, _: jax.random.uniform(key, shape)),
    **dict.fromkeys(["randn", "randn_like"], lambda key, shape, _: jax.random.normal(key, shape)),
    "normal_functional": lambda key, shape, x, mean=0, std=1: (
        mean + std * jax.random.normal(key, shape)
    ),
}

NAMES = {*_PLAIN, *_SHAPED, *_RANDOM}
PRIMITIVES = {"broadcast_in_dim", "convert_element_type", "view_of"}  # of PyTorch's `prims`
_PLACEMENT = {"dtype", "device", "layout", "memory_format", "non_blocking", "pin_memory"}


def in_jax(
    name: str, like: Any, next_key: Callable[[], jax.Array], options: dict[str, Any], *args: Any
) -> list[Any]:
    """An operation's results. `like` has the shape and type of the one, or of each."""
    given = {key: x for key, x in options.items() if key not in _PLACEMENT and x is not None}
    if name in _RANDOM:
        found = _RANDOM[name](next_key(), like.shape, *args, **given)
    elif name in _SHAPED:
        found = _SHAPED[name](like, *args, **given)
    elif options.get("dtype") or name in ("cumsum", "cumprod"):  # in the result's type
        found = _PLAIN[name](args[0].astype(like.dtype), *args[1:], **given)
    else:
        found = _PLAIN[name](*args, **given)
    return list(map(jnp.asarray, found if isinstance(like, tuple | list) else [found]))
