"""How a user describes a model."""

from collections.abc import Callable, Mapping
from typing import Any

from optax import contrib

from .._util.trees import named, nodes_of, with_named
from .context import Context, Forward, Step, StepContext
from .state import Batch, Params, TrainState, Tree


class ModelDesc:
    """Describes a model: how to build its network, run it, score it and optimise it.

    A subclass defines `build`, `forward`, `loss` and `optimizer`. The other methods are optional.

    Examples:
        >>> import flax.linen as nn
        >>> import optax
        >>> class Regression(ModelDesc):
        ...     def build(self, rngs):
        ...         return nn.Dense(1)
        ...
        ...     def forward(self, net, batch, ctx):
        ...         return net(batch["x"])[:, 0]
        ...
        ...     def loss(self, outputs, batch, ctx):
        ...         return {"loss": (outputs - batch["y"]) ** 2}
        ...
        ...     def optimizer(self):
        ...         return optax.adam(1e-3)
        >>> Regression().loss(3.0, {"y": 1.0}, None)
        {'loss': 4.0}
    """

    def build(self, rngs: Any) -> Any:
        """Returns the network, a Flax Linen or NNX module.

        Args:
            rngs: An `nnx.Rngs` to initialise an NNX module with. Linen does not need it.
        """
        raise self._missing("build(self, rngs)")

    def forward(self, net: Any, batch: Batch, ctx: Context) -> Tree:
        """Runs the network and returns its outputs. Use no labels: prediction calls this too.

        Args:
            net: The module, bound to the current weights.
            batch: The whole batch, however many devices share the work.
            ctx: The mode, random keys and extra state.
        """
        raise self._missing("forward(self, net, batch, ctx)")

    def loss(self, outputs: Tree, batch: Batch, ctx: Context) -> Mapping[str, Any]:
        """Returns named values. The mean of "loss" is minimised, and every mean is logged.

        A value is an array with an entry for each example, a scalar, a `Weighted`, or a list of
        those, whose means are added.

        Args:
            outputs: What `forward` returned.
            batch: The same batch.
            ctx: The same context.
        """
        raise self._missing("loss(self, outputs, batch, ctx)")

    def optimizer(self) -> Any:
        """Returns an Optax optimizer, or a dict of them whose keys match parameters' paths.

        The gradient of a complex weight is already the conjugate of what `jax.grad` returns, as
        Optax expects. If several optimizers have a hyperparameter of one name, each gets its
        optimizer's label in front, as in "head/learning_rate".
        """
        raise self._missing("optimizer(self)")

    def train_step(
        self, state: TrainState, batch: Batch, ctx: StepContext
    ) -> tuple[TrainState, Mapping[str, Any]]:
        """Makes one update. Override it for a GAN, say, or for DP-SGD.

        Accumulation and `remat` apply only inside `ctx.gradient`, and not to a `jax.grad` of your
        own, which fp16 refuses. `log_grad_norm` and `step.outputs` come only from calls of
        `ctx.gradient` outside a scan.

        Args:
            state: The state before the update.
            batch: The whole batch, however many devices share the work.
            ctx: Computes gradients and applies them.

        Returns:
            The new state, and the values to log, one of them "loss".
        """
        grads, values, state = ctx.gradient(state, batch)
        return ctx.apply(state, grads, value=values["loss"]), values

    def init_extra(self, params: Params, batch: Batch) -> Tree:
        """Returns state of your own, such as a teacher's weights. `forward` has it as `ctx.extra`.

        It is saved, sharded and rolled back with the weights. This method is traced.

        Args:
            params: The initial parameters, after any `ParamRestore`. While Linen is still
                creating them they are None, and `ctx.call(None, fn)` uses the live network.
            batch: A batch, from which `PerExample` state takes its size.
        """
        return None

    def update_extra(self, extra: Tree, step: Step) -> Tree:
        """Returns the extra state for the next step. It is traced, and runs after each update.

        With fp16, a step whose gradient overflows leaves the extra state unchanged. A NaN in it
        counts as divergence.

        Args:
            extra: The state so far. `PerExample` arrays are whole.
            step: The step's batch, outputs, gradients and new parameters.
        """
        return extra

    def evaluation_params(self, state: TrainState) -> Params:
        """Returns the weights to validate and export.

        By default they are the moving average if there is one, and otherwise those at which a
        schedule-free optimizer is evaluated, or else the trained ones.

        Args:
            state: The current state, with `params`, `opt_state`, `average` and `extra`.
        """
        if state.average is not None:
            return state.average
        return schedule_free_params(state.opt_state, state.params)

    def inputs(self) -> Any:
        """Optionally returns a `jax.ShapeDtypeStruct` for each field, to check the data against.

        A size of -1 matches any size.
        """
        return None

    def _missing(self, method: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} must define {method}.")


class FunctionalModel(ModelDesc):
    """A model whose parameters are any pytree: Haiku's, an Equinox module or plain arrays.

    An integer array is a constant of the script, and stays out of checkpoints, unless restored
    weights have it, or it has 8 bits and `freeze` matches it. With a 16-bit `precision`, `forward`
    gets its parameters and inputs already cast.

    Args:
        params: The initial parameters. Floating-point arrays are trained, and other leaves stay.
        forward: `forward(params, batch, ctx)`, as in `ModelDesc`.
        loss: `loss(outputs, batch, ctx)`, as in `ModelDesc`.
        optimizer: An Optax optimizer, a dict of them, or a function that returns either.
        state: Arrays that `forward` reads and assigns as `ctx.state`, such as BatchNorm's
            statistics. New values are kept only in training.

    Examples:
        >>> import numpy as np
        >>> import optax
        >>> from flowtrain import SyncMultiDeviceTrainer, TrainConfig
        >>> model = FunctionalModel(
        ...     params={"slope": 2.0},
        ...     forward=lambda params, batch, ctx: params["slope"] * batch["x"],
        ...     loss=lambda outputs, batch, ctx: {"loss": (outputs - batch["y"]) ** 2},
        ...     optimizer=optax.sgd(0.1),
        ... )
        >>> batch = {"x": np.arange(3.0), "y": np.zeros(3)}
        >>> SyncMultiDeviceTrainer(TrainConfig(model=model, dataflow=[batch]), 1).predict(batch)
        array([0., 2., 4.], dtype=float32)
    """

    def __init__(
        self,
        params: Params,
        forward: Forward,
        loss: Callable[[Tree, Batch, Context], Mapping[str, Any]],
        optimizer: Any,
        state: Tree = None,
    ) -> None:
        self._params, self._forward, self._loss, self._optimizer = params, forward, loss, optimizer
        self._initial_state = state

    def build(self, rngs: Any) -> Params:
        return self._params

    def forward(self, net: Params, batch: Batch, ctx: Context) -> Tree:
        return self._forward(net, batch, ctx)

    def loss(self, outputs: Tree, batch: Batch, ctx: Context) -> Mapping[str, Any]:
        return self._loss(outputs, batch, ctx)

    def optimizer(self) -> Any:
        return self._optimizer() if callable(self._optimizer) else self._optimizer


def schedule_free_params(opt_state: Any, params: Params) -> Params:
    """The weights at which schedule-free optimizers are evaluated. Any others stay as they are."""
    for state in nodes_of(opt_state, contrib.ScheduleFreeState):
        arrays, own = named(params), named(state.z)
        if not all(name in arrays and arrays[name].shape == z.shape for name, z in own.items()):
            raise ValueError(
                "The schedule-free optimizer is wrapped so that its state does not mirror the "
                "parameters, and the weights to evaluate cannot be found. Remove the wrapper, such "
                "as optax.flatten, or return them from the model's evaluation_params(state)."
            )
        mixed = contrib.schedule_free_eval_params(state, with_named(state.z, arrays))
        params = with_named(params, {n: x.astype(arrays[n].dtype) for n, x in named(mixed).items()})
    return params
