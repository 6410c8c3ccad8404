"""PyTorch's layers and functions give PyTorch's values, and its gradients too."""

import numpy as np
import optax
import pytest

from tests.helpers import trained, trainer
from tests.model.torch_support import Wrapped, torch

nn, F = torch.nn, torch.nn.functional
IDS = [[0, 2, 1, 2], [3, 0, 0, 1]]


def ids():
    return torch.tensor(IDS)


# Each takes an array of (2, 4, 6, 6), half of whose numbers are exactly zero.
FUNCTIONS = {
    "activations": lambda x: [
        *(fn(x) for fn in (F.relu, F.gelu, F.silu, F.elu, F.softplus, F.mish, F.leaky_relu)),
        *(fn(x) for fn in (F.hardswish, F.relu6, F.logsigmoid, F.glu, torch.abs, torch.erf)),
        x.clamp(0, 1),
        F.selu(x * 100) / 100,
        F.celu(x, 2),
        (x.half() / 1e5).detach() * 1e4,
        F.gelu(x, approximate="tanh"),
        F.normalize(x * (x[..., :1] > 0), dim=-1),
    ],
    "pooling and resizing": lambda x: [
        F.max_pool2d(x + torch.arange(36).view(6, 6) / 999, 3, 2, 1),
        *F.max_pool2d(x.detach(), 2, return_indices=True),
        F.max_pool1d(x[0] + torch.arange(6) / 999, 4, 3, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, (3, 2), 2, 1, count_include_pad=False),
        F.adaptive_avg_pool2d(x, (3, 4)),
        F.interpolate(x, (4, 9), mode="bilinear"),
        F.interpolate(x, scale_factor=2),
        F.pad(x, (1, -2, 0, 1), value=3),
        F.pad(x, (1, 2, 0, 1), "reflect"),
        F.pixel_shuffle(x, 2),
        F.unfold(x, 2, stride=2),
        x.roll((1, -2), (2, 3)).flip(1).unfold(2, 3, 2),
    ],
    "convolutions": lambda x: [
        F.conv2d(x, x.view(8, 4, 3, 3), x.view(-1)[:8], 2, 1),
        F.conv1d(x[0], x[1].reshape(-1, 3, 2), dilation=2, groups=2, padding="same"),
        F.conv_transpose2d(x, x.view(4, 8, 3, 3), None, 2, 1, 1, groups=2),
    ],
    "indexing": lambda x: [
        F.embedding(ids(), x[0, 0], padding_idx=0),
        x[:, ids(), 1:5:2],
        x[:, torch.tensor([True, False, True, True])],
        x[0, 0].gather(1, ids()),
        x[0, 0].scatter_add(0, ids(), x[1, 1, :2, :4]),
        x[0, 0].scatter(1, ids(), 2.0),
        x[0, 0].scatter_reduce(0, ids(), x[1, 1, :2, :4], "mean", include_self=False),
        x.index_add(1, ids()[0], x),
        x.masked_scatter(x > 0, x * 2),
        F.one_hot(ids(), 6) * x[0, 0, 0],
        *(x + torch.arange(6) / 999).topk(2),
        *x.max(1),
        *x.split([1, 3], 1),
    ],
    "reductions and losses": lambda x: [
        x.var((0, 2), correction=0),
        *torch.std_mean(x.relu(), 0),
        torch.cdist(x[0], x[1], compute_mode="donot_use_mm_for_euclid_dist"),
        F.binary_cross_entropy((x.sign() * 20 + x).sigmoid(), (x >= 0).float()),
        ((x > 0).byte() * 200).cumsum(1).sum(1) << 1,
        x.logsumexp(1),
        x.cumsum(-1).tril(-1),
        (x > 0).sum(1).div(-3, rounding_mode="trunc") + (x > 0).cumsum(1).sum(1) % -3,
        F.cross_entropy(x[..., :4, 0], ids(), ignore_index=1, label_smoothing=0.1),
        F.binary_cross_entropy_with_logits(x + 0.1, x.sigmoid().detach()),
        F.group_norm(x, 2) + F.instance_norm(x) + F.rms_norm(x, [6]) + F.layer_norm(x, [6, 6]),
        torch.view_as_real(torch.view_as_complex(x.view(-1, 2)) * (1 + 2j)),
        torch.view_as_real(torch.polar(x.exp(), x)),
    ],
    "attention": lambda x: [
        F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True),
        F.scaled_dot_product_attention(x, x, x, x[:, :1] > 0.5, scale=0.3),  # with empty rows
        F.scaled_dot_product_attention(x[0], x[1], x[0], x[1]),
    ],
}


class Applying(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.x, self.fn = nn.Parameter(torch.randn(2, 4, 6, 6) * torch.randint(2, (2, 4, 6, 6))), fn

    def forward(self):
        results = [y.float() for y in self.fn(self.x)]
        weighted = [y * torch.arange(y.numel()).view(y.shape).cos() for y in results]
        return sum(y.sum() for y in weighted), results


class Model(Wrapped):
    def __init__(self, module):
        super().__init__(module, lambda net, batch: net(), optax.sgd(1))

    def loss(self, outputs, batch, ctx):
        return {"loss": outputs[0]}


def compare(module):
    run = trainer(model=Model(module), dataflow=[np.ones(1)], max_epoch=1)
    total, expected = module()
    for number, pair in enumerate(zip(run.predict(np.ones(1))[1], expected, strict=True)):
        np.testing.assert_allclose(pair[0], pair[1].detach(), 1e-4, 1e-5, err_msg=f"{number}")
    run.train()
    total.backward()
    for name, x in module.named_parameters():
        np.testing.assert_allclose(x.detach().numpy() - run.params[name], x.grad, 1e-3, 1e-4)


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_functions(kind):
    torch.manual_seed(0)
    compare(Applying(FUNCTIONS[kind]))


@pytest.mark.slow
def test_recurrent_and_transformer_layers():
    class Layers(Applying):
        def __init__(self):
            super().__init__(self.run)
            self.lstm, self.gru = nn.LSTM(6, 3, bidirectional=True), nn.GRU(6, 3)
            self.block = nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=True)

        def run(self, x):
            return self.lstm(x[0, :2])[0], self.gru(x[1, :2])[0], self.block(x[0])

    torch.manual_seed(0)
    compare(Layers())


def test_draws_have_their_distributions():
    def draws(x):
        like = torch.ones(20_000)
        return [
            F.dropout(like, 0.5),
            F.dropout(like, 0.2),
            torch.rand(20_000),
            torch.empty(20_000).uniform_(-1, 3),
            torch.randn_like(like),
            torch.empty(20_000).normal_(2, 3),
            torch.randint(2, 5, (20_000,)),
            torch.bernoulli(like * 0.3),
            torch.randperm(20_000) / 20_000,
        ]

    run = trained(model=Model(Applying(draws)), dataflow=[np.ones(1)], max_epoch=1)
    for found, expected in zip(run.predict(np.ones(1))[1], Applying(draws)()[1], strict=True):
        moments = [(x.mean(), x.std()) for x in (found, expected.numpy())]
        np.testing.assert_allclose(*moments, atol=0.05 * moments[1][1])
