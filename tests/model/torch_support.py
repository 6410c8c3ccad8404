"""Training a PyTorch module in flowtrain and in PyTorch itself, to compare the two."""

import copy

import jax
import numpy as np
import optax
import pytest

from flowtrain import ModelDesc
from tests.helpers import history, trainer

torch = pytest.importorskip("torch")


class Wrapped(ModelDesc):
    """`run(net, batch)` gives the loss, and must suit tensors and JAX arrays alike."""

    def __init__(self, module, run=lambda net, batch: net(batch["x"]) ** 2, optimizer=None):
        self.module, self.run, self._optimizer = module, run, optimizer or optax.sgd(0.1)

    def build(self, rngs):
        return self.module if isinstance(self.module, torch.nn.Module) else self.module()

    def forward(self, net, batch, ctx):
        return self.run(net, batch)

    def loss(self, outputs, batch, ctx):
        return {"loss": outputs}

    def optimizer(self):
        return self._optimizer


def tensors(batch):
    return jax.tree.map(torch.tensor, batch)


def state_of(module):
    return {name: x.float().numpy() for name, x in module.state_dict().items()}


def in_pytorch(model, batches, rate=0.1):
    """A hand-written loop on a copy of the module. Returns that, and the losses."""
    module, losses = copy.deepcopy(model.module).float().train(), []
    optimizer = torch.optim.SGD(module.parameters(), rate)
    for batch in batches:
        optimizer.zero_grad()
        loss = model.run(module, tensors(batch)).mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return module.eval(), losses


def assert_same_state(module, expected, tolerance=1e-5):
    found, wanted = state_of(module), state_of(expected)
    assert found.keys() == wanted.keys()
    for name, array in wanted.items():
        np.testing.assert_allclose(found[name], array, tolerance, tolerance, err_msg=name)


def assert_trains_alike(model, batches, tolerance=1e-5, make=trainer, **options):
    run = make(model=model, dataflow=batches, max_epoch=1, **options)
    run.train()
    expected, losses = in_pytorch(model, batches)
    np.testing.assert_allclose(history(run, "loss"), losses, tolerance, tolerance)
    assert_same_state(run.module(), expected, tolerance)
    return run, expected
