"""PyTorch's weights in Flax's layers, against the formulas of PyTorch's layers in NumPy."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy.special import softmax

from flowtrain import FunctionalModel, ParamRestore, Predictor
from tests.helpers import assert_close
from tests.weights.pretrained import Net, normal, predict, random

X = normal(2, 5, 4)
both = pytest.mark.parametrize("linen", [True, False], ids=["linen", "nnx"])


def from_torch(build, weights, x=X, **options):
    return predict(build, x, weights, layout="torch", **options)


def dense(rngs):
    return nn.Dense(4, use_bias=False)


class LinenStack(nn.Module):
    def setup(self):
        self.embed = nn.Embed(4, 4)
        self.layers = [nn.Dense(4), nn.LayerNorm(epsilon=1e-5)]
        self.tail = nn.Sequential([nn.BatchNorm(True), nn.RMSNorm()])

    def __call__(self, x):
        return self.tail(self.layers[1](self.layers[0](self.embed(x))))


class NnxStack(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(4, 4, rngs=rngs)
        norm = nnx.LayerNorm(4, epsilon=1e-5, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs), norm])
        self.tail = nnx.Sequential(nnx.BatchNorm(4, rngs=rngs), nnx.RMSNorm(4, rngs=rngs))

    def __call__(self, x):
        return self.tail(self.layers[1](self.layers[0](self.embed(x))))


@both
def test_embeddings_norms_and_lists_of_layers(linen):
    w = random(embed__weight=(4, 4), layers__0__weight=(4, 4), layers__0__bias=(4,))
    vectors = ["layers.1.gamma", "layers.1.beta", "tail.1.weight"]
    vectors += [f"tail.0.{name}" for name in ("weight", "bias", "running_mean", "running_var")]
    w |= {name: abs(normal(4, seed=i)) + 0.5 for i, name in enumerate(vectors)}
    ids = np.array([[0, 3, 1]])
    x = w["embed.weight"][ids] @ w["layers.0.weight"].T + w["layers.0.bias"]
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    x = x * w["layers.1.gamma"] + w["layers.1.beta"]
    x = (x - w["tail.0.running_mean"]) / np.sqrt(w["tail.0.running_var"] + 1e-5)
    x = x * w["tail.0.weight"] + w["tail.0.bias"]
    x = x / np.sqrt((x**2).mean(-1, keepdims=True)) * w["tail.1.weight"]
    w["tail.0.num_batches_tracked"] = np.int64(7)
    source = ParamRestore(w, layout="torch")
    model = Net((lambda rngs: LinenStack()) if linen else NnxStack)
    assert_close(Predictor(model, source, devices=1)({"x": ids}), x, 1e-4)
    assert source.report.unused == []


@both
@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution(linen, groups):
    image, weight = normal(1, 5, 6, 4), normal(4, 4 // groups, 2, 3)
    windows = np.lib.stride_tricks.sliding_window_view(image, (2, 3), (1, 2))
    parts = zip(np.split(windows, groups, 3), np.split(weight, groups), strict=True)
    expected = np.concatenate([np.einsum("nhwikl,oikl->nhwo", *part) for part in parts], -1)
    options = {"padding": "VALID", "use_bias": False, "feature_group_count": groups}

    def build(rngs):
        if linen:
            return nn.Conv(4, (2, 3), **options)
        return nnx.Conv(4, 4, (2, 3), rngs=rngs, **options)

    assert_close(from_torch(build, {"weight": weight}, image), expected)


@both
@pytest.mark.parametrize("transpose_kernel", [True, False])
def test_a_transposed_convolution(linen, transpose_kernel):
    weight, expected = normal(4, 4, 3), np.zeros((2, 11, 4))
    for i in range(5):  # each input adds a copy of the kernel, at a stride of 2
        expected[:, 2 * i : 2 * i + 3] += np.einsum("ni,iok->nko", X[:, i], weight)
    options = {"padding": "VALID", "use_bias": False, "transpose_kernel": transpose_kernel}

    def build(rngs):
        if linen:
            return nn.ConvTranspose(4, (3,), (2,), **options)
        return nnx.ConvTranspose(4, 4, (3,), (2,), rngs=rngs, **options)

    assert_close(from_torch(build, {"weight": weight}), expected)


@both
@pytest.mark.parametrize("fused", ["in_proj_", "qkv."])
def test_attention_with_fused_projections(linen, fused):
    w = random(weight=(12, 4), bias=(12,), out_proj__weight=(4, 4), out_proj__bias=(4,))
    q, k, v = (x.reshape(2, 5, 2, 2) for x in np.split(X @ w["weight"].T + w["bias"], 3, -1))
    mixed = softmax(np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(2), -1)
    expected = np.einsum("bhqk,bkhd->bqhd", mixed, v).reshape(X.shape)
    expected = expected @ w["out_proj.weight"].T + w["out_proj.bias"]

    def build(rngs):
        if linen:
            return nn.MultiHeadDotProductAttention(2)
        return nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)

    def split(array):
        return dict(zip(["query", "key", "value"], np.split(array, 3), strict=True))

    options = {"transform": {"qkv": split}} if fused == "qkv." else {}
    found = from_torch(build, w, rename={"^(?=weight|bias)": fused}, **options)
    assert_close(found, expected, 1e-4)


def test_layers_that_scan_stacks_are_joined_in_order():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return jnp.tanh(nn.Dense(4, use_bias=False, name="fc")(x)), None

    class Scanned(nn.Module):
        @nn.compact
        def __call__(self, x):
            rules = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            return nn.scan(Layer, length=11, **rules)(name="h")(x, None)[0]

    weights, expected = {f"h.{i}.fc.weight": normal(4, 4, seed=i) / 2 for i in range(11)}, X
    for weight in weights.values():
        expected = np.tanh(expected @ weight.T)
    options = {"rename": {r"\.\d+": ""}, "transform": {"^h": lambda *layers: np.stack(layers)}}
    assert_close(from_torch(lambda rngs: Scanned(), weights, **options), expected, 1e-4)


def test_a_kernel_is_turned_however_it_was_named_unless_a_transform_undoes_that():
    weight = normal(4, 4)
    assert_close(from_torch(dense, {"weight": weight}, rename={"weight": "kernel"}), X @ weight.T)
    assert_close(from_torch(dense, {"weight": weight}, transform={"": np.transpose}), X @ weight)


def test_a_model_with_pytorchs_own_names_gets_the_arrays_as_they_are():
    params = {"fc.weight": np.zeros((4, 4)), "norm.weight": np.zeros(4)}

    def forward(params, batch, ctx):
        return batch @ params["fc.weight"].T * params["norm.weight"]

    w = random(fc__weight=(4, 4), norm__gamma=(4,))
    model = FunctionalModel(params, forward, None, optax.sgd(0))
    found = Predictor(model, ParamRestore(w, layout="torch"), devices=1)(X)
    assert_close(found, X @ w["fc.weight"].T * w["norm.gamma"])


def test_a_layer_with_unknown_axes_needs_a_transform():
    def build(rngs):
        return nn.Einsum((4, 4), "bti,oi->bto", use_bias=False)

    weights = {"weight": normal(4, 4)}
    with pytest.raises(ValueError, match=r"axes of 'kernel' of a Einsum.*transform="):
        from_torch(build, weights)
    assert_close(
        from_torch(build, weights, transform={"weight": np.array}), X @ weights["weight"].T
    )


def test_a_square_kernel_that_was_renamed_by_hand_needs_its_axes_declared():
    weights, rename = {"weight": normal(4, 4)}, {"weight": "kernel"}
    with pytest.raises(ValueError, match=r'without a transpose: kernel.*layout="torch"'):
        predict(dense, X, weights, rename=rename)
    for fn in (np.transpose, lambda x: x):
        found = predict(dense, X, weights, rename=rename, transform={"kernel": fn})
        assert_close(found, X @ fn(weights["weight"]))
    assert_close(predict(dense, X, {"kernel": weights["weight"]}), X @ weights["weight"])


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ({"kernel": (3, 4)}, {}, 'would fit if transposed: pass layout="torch"'),
        ({"weight": (3, 4)}, {}, 'none of.*PyTorch\'s names: pass layout="torch"'),
        ({"weight": (3, 4), "bias": (3,)}, {}, 'lacks kernel.*pass layout="torch"'),
        ({"weight": (4, 3)}, {"layout": "torch"}, "had not transposed it.*np.transpose"),
        ({"weight": (5, 4)}, {"layout": "torch"}, r"makes \[4, 5\].*float32\[4, 3\]\. To train"),
        ({"kernel": (4, 3)}, {"layout": "pytorch"}, 'must be "torch" or None'),
        ({"kernel": (4, 3)}, {"transform": {"kernal": abs}}, "matches nothing. Did you mean"),
        ({"kernel": (4, 3)}, {"transform": np.transpose}, "must map regular expressions"),
        ({"kernel": (4, 3)}, {"transform": {"kernel": lambda w: None}}, "must return an array"),
        ({"kernel": (4, 3)}, {"transform": {"k": lambda w: w.fill(0)}}, "read-only\n.*'k' of"),
    ],
)
def test_what_does_not_fit_names_the_fix(weights, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        predict(lambda rngs: nn.Dense(3), X, random(**weights), **options)
