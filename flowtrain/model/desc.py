"""How a user describes a model."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax

if TYPE_CHECKING:
    from ..device.state import TrainState
    from ..device.step import StepContext

AXIS = "batch"


class Context:
    """What `forward` and `loss` know besides the batch.

    `training` is a Python bool, `step` the number of finished updates as a traced integer, and
    `params` the parameters, through which gradients flow. `dtype` is the type that the config's
    `precision` computes in.
    """

    def __init__(self, training: bool, step: Any, params: Any, key: jax.Array, dtype: Any) -> None:
        self.dtype = dtype or jax.numpy.float32
        self.training, self.step, self.params = training, step, params
        self._key, self._draws = key, 0

    def rng(self) -> jax.Array:
        """A fresh key at each call, which also differs between steps and devices."""
        self._draws += 1
        return jax.random.fold_in(self._key, self._draws)


Forward = Callable[[Any, Any, Context], Any]


class ModelDesc:
    """A network, how to run it, its loss and its optimizer. Subclasses define four methods."""

    def build(self, rngs: Any) -> Any:
        """Returns a Flax Linen or NNX module. `rngs` is an `nnx.Rngs`, which Linen ignores."""
        raise self._missing("build(self, rngs)")

    def forward(self, net: Any, batch: Any, ctx: Context) -> Any:
        """Runs the bound module `net`. It should need no labels, since prediction uses it too."""
        raise self._missing("forward(self, net, batch, ctx)")

    def loss(self, outputs: Any, batch: Any, ctx: Context) -> Mapping[str, Any]:
        """Returns named values. "loss" is minimised, and all are logged.

        Each is a per-example array, a scalar (read as the batch's mean), a `Weighted`, or a list
        of those, whose means are added.
        """
        raise self._missing("loss(self, outputs, batch, ctx)")

    def optimizer(self) -> Any:
        """Returns an Optax optimizer, or a dict of them by patterns of parameter paths."""
        raise self._missing("optimizer(self)")

    def train_step(
        self, state: "TrainState", batch: Any, ctx: "StepContext"
    ) -> tuple["TrainState", Mapping[str, Any]]:
        """One update, and the values to log. Override it for a GAN, say, or for DP-SGD."""
        grads, values, state = ctx.gradient(state, batch)
        return ctx.apply(state, grads, value=values["loss"]), values

    def inputs(self) -> Any:
        """Optionally, a `jax.ShapeDtypeStruct` for each field of a batch; -1 is any size."""
        return None

    def _missing(self, method: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} must define {method}.")


class FunctionalModel(ModelDesc):
    """A model whose parameters are any pytree: Haiku's, an Equinox module or plain arrays.

    `forward(params, batch, ctx)` and `loss(outputs, batch, ctx)` are as in `ModelDesc`.
    Floating-point arrays are trained, and other leaves stay as they are.
    """

    def __init__(
        self,
        params: Any,
        forward: Forward,
        loss: Callable[[Any, Any, Context], Mapping[str, Any]],
        optimizer: Any,
    ) -> None:
        self._params, self._forward, self._loss, self._optimizer = params, forward, loss, optimizer

    def build(self, rngs: Any) -> Any:
        return self._params

    def forward(self, net: Any, batch: Any, ctx: Context) -> Any:
        return self._forward(net, batch, ctx)

    def loss(self, outputs: Any, batch: Any, ctx: Context) -> Mapping[str, Any]:
        return self._loss(outputs, batch, ctx)

    def optimizer(self) -> Any:
        return self._optimizer() if callable(self._optimizer) else self._optimizer


def check_model(model: Any) -> ModelDesc:
    if not isinstance(model, ModelDesc):
        raise TypeError(
            f"model must be an instance of a ModelDesc, but it is {model!r:.80}. Subclass "
            "ModelDesc, return your network from its build method, and pass model=Model()."
        )
    return model
