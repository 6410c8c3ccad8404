"""The networks of networks.py, in PyTorch. Images come as bytes, with their channels last."""

import itertools

import torch
from torch import nn
from torch.nn import functional


def small(hidden):
    """`step_common.linen`."""
    pairs = [] if hidden else [(1, 32), (32, 64)]
    stack = [x for p in pairs for x in (nn.Conv2d(*p, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2))]
    widths = [784, *hidden] if hidden else [3136, 256]
    dense = [x for pair in itertools.pairwise(widths) for x in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*stack, nn.Flatten(), *dense, nn.Linear(widths[-1], 10))


class FromBytes(nn.Module):
    def forward(self, images):
        return images.permute(0, 3, 1, 2) / 255


class Classifier(nn.Sequential):
    def __init__(self, hidden):
        super().__init__(FromBytes(), small(hidden))


def convolution(inputs, outputs, size, stride=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.first = convolution(inputs, outputs, 3, stride)
        self.second = convolution(outputs, outputs, 3)
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


class ResNet18(nn.Sequential):
    def __init__(self, width):
        widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
        stem = FromBytes(), convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 1000)
        super().__init__(*stem, *itertools.starmap(Residual, itertools.pairwise(widths)), *head)


class Transformer(nn.Module):
    def __init__(self, layers, width, heads, vocabulary):
        super().__init__()
        options = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(1024, width)
        nn.init.normal_(self.tokens.weight, std=width**-0.5)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, **options) for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, ids):
        length = ids.shape[1]
        x = self.tokens(ids) + self.positions.weight[:length]
        mask = torch.ones(length, length, dtype=torch.bool, device=ids.device).triu(1)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return functional.linear(self.norm(x), self.tokens.weight)
