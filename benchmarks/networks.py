"""The networks of the benchmarks. Each takes `dtype`, the type that it computes in."""

from functools import partial
from typing import Any

import flax.linen as nn
import numpy as np
from step_common import linen


class Classifier(nn.Module):
    """One of `step_common.MODELS`, which are timed only in float32."""

    hidden: Any
    dtype: Any = None

    @nn.compact
    def __call__(self, images, train=True):
        return linen(self.hidden)(images / 255)


class Transformer(nn.Module):
    """A decoder in GPT-2's form, whose output layer is its embedding."""

    layers: int = 12
    width: int = 256
    heads: int = 4
    vocabulary: int = 2048
    dtype: Any = None

    @nn.compact
    def __call__(self, ids, train=True):
        norm, dense = (partial(layer, dtype=self.dtype) for layer in (nn.LayerNorm, nn.Dense))
        embed = nn.Embed(self.vocabulary, self.width, dtype=self.dtype)
        positions = nn.Embed(ids.shape[1], self.width, dtype=self.dtype)
        x, mask = embed(ids) + positions(np.arange(ids.shape[1])), nn.make_causal_mask(ids)
        for _ in range(self.layers):
            x += nn.MultiHeadAttention(self.heads, dtype=self.dtype)(norm()(x), mask=mask)
            hidden = nn.gelu(dense(4 * self.width)(norm()(x)))
            x += dense(self.width)(hidden)
        return embed.attend(norm()(x))


class Lstm(nn.Module):
    width: int = 256
    vocabulary: int = 256

    @nn.compact
    def __call__(self, ids, train=True):
        hidden = nn.RNN(nn.OptimizedLSTMCell(self.width))(nn.Embed(self.vocabulary, 64)(ids))
        return nn.Dense(self.vocabulary)(hidden)


class ResNet18(nn.Module):
    classes: int = 1000
    width: int = 64
    dtype: Any = None

    @nn.compact
    def __call__(self, images, train=True):
        def layer(x, width, size, stride=1):
            options = {"padding": size // 2, "use_bias": False, "dtype": self.dtype}
            x = nn.Conv(width, (size, size), stride, **options)(x)
            return nn.BatchNorm(use_running_average=not train, momentum=0.9, dtype=self.dtype)(x)

        x = nn.relu(layer(images / 255, self.width, 7, 2))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for width in self.width * np.repeat([1, 2, 4, 8], 2):
            stride = int(width) // x.shape[-1]
            branch = layer(nn.relu(layer(x, int(width), 3, stride)), int(width), 3)
            x = nn.relu(branch + (x if stride == 1 else layer(x, int(width), 1, stride)))
        return nn.Dense(self.classes, dtype=self.dtype)(x.mean((1, 2)))
