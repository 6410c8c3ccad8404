"""The objects that a model's methods are handed: `ctx` and `step`."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax

from .state import Batch, Params, TrainState, Tree
from .tracing import Trace, uses_argument


def check_fresh_key(trace: Trace) -> None:
    """Refuses to draw a key in code that may run several times for each time that it is traced."""
    if trace.may_repeat():
        raise ValueError(
            "ctx.rng() was called inside a scan, a vmap, a remat or another function that JAX "
            "traces once and may run many times, each time with the same key. Draw the keys "
            "outside, as in keys = jax.random.split(ctx.rng(), count), and pass one in."
        )


class Context:
    """What `forward` and `loss` know besides the batch.

    Attributes:
        training: A Python bool, which is False in validation and prediction.
        step: The number of finished updates, as a traced integer.
        params: The parameters. Gradients flow through them, so a penalty may use them.
        dtype: The type that the config's `precision` computes in.
        state: The state of a `FunctionalModel`, which its `forward` may assign.
        frozen: In a trainer, the paths of the parameters that are frozen at present. It is a Python
            set, so `forward` may choose a layer's mode by it.
    """

    frozen: frozenset[str] = frozenset()

    def __init__(
        self,
        training: bool,
        step: Any,
        params: Params,
        key: jax.Array,
        dtype: Any,
        extra: Callable[[], Tree],
        call: Callable[[Params, Callable[[Any], Any], bool, jax.Array], Any],
    ) -> None:
        self.dtype = dtype or jax.numpy.float32
        self.training, self.step, self.params = training, step, params
        self.state: Tree = None
        self._key, self._draws, self._extra, self._call = key, 0, extra, call
        self._trace = Trace()

    @property
    def extra(self) -> Tree:
        """The model's extra state. `PerExample` arrays have the rows of this `batch`."""
        return self._extra()

    def rng(self) -> jax.Array:
        """Returns a fresh key at each call. Keys also differ between steps.

        Inside a `scan`, `vmap`, `cond`, `jit` or `remat` it is an error, since every run of that
        code would get the same key. Call it outside, split the key and pass the parts in.
        """
        check_fresh_key(self._trace)
        return self._next_key()

    def _next_key(self) -> jax.Array:
        self._draws += 1
        return jax.random.fold_in(self._key, self._draws)

    def call(
        self,
        params: Params,
        fn: Callable[[Any], Any],
        training: bool | None = None,
        *,
        differentiable: bool = False,
        key: jax.Array | None = None,
    ) -> Any:
        """Runs the network with other parameters, such as a teacher's.

        BatchNorm's running statistics do not change.

        Args:
            params: A tree with the structure of `ctx.params`.
            fn: It gets the network with those parameters. Its result is returned.
            training: The mode of an NNX module, by default `ctx.training`. A Linen module takes
                its mode as an argument, inside `fn`.
            differentiable: Lets gradients flow into `params`, as MAML needs.
            key: The key for the network's dropout, by default a fresh one. Inside a `vmap` or a
                `scan`, a network that draws random numbers needs one for each iteration.
        """
        mode = self.training if training is None else training
        params = params if differentiable else jax.lax.stop_gradient(params)

        def run(key: jax.Array) -> Any:
            return self._call(params, fn, mode, key)

        if key is None:
            key = self._next_key()
            # While Linen creates the parameters, the network has keys of its own.
            if self.params is not None and self._trace.may_repeat() and uses_argument(run, key):
                raise ValueError(
                    "The network draws random numbers in ctx.call, inside a scan, a vmap or the "
                    "like, so every iteration would get the same ones. Draw keys outside, as in "
                    "jax.random.split(ctx.rng(), count), and pass one: ctx.call(..., key=key)."
                )
        return run(key)


Forward = Callable[[Any, Batch, Context], Any]


class StepContext(Protocol):
    """The tools of `ModelDesc.train_step`. Whatever they return is the same on every device.

    They also work inside `jax.lax.scan`, provided that the state is part of its carry.

    Attributes:
        step: The number of finished updates, as a traced integer.
        batch_size: The size of the global batch.
    """

    step: Any
    batch_size: int

    def rng(self) -> jax.Array:
        """Returns a fresh key at each call. In a `scan` it is an error: split one outside."""

    def gradient(
        self,
        state: TrainState,
        batch: Batch,
        of: str = "loss",
        per_example: Callable[[Params], Any] | None = None,
    ) -> tuple[Params, dict[str, Any], TrainState]:
        """Runs `forward` and `loss`, and differentiates one of the values.

        With `per_example`, each example runs as a batch of one, and BatchNorm's statistics are not
        updated.

        Args:
            state: The state whose parameters to use.
            batch: The batch that `train_step` was given, or one that you made from it.
            of: The name of the value whose mean is differentiated.
            per_example: Changes each example's own gradient before they are averaged.

        Returns:
            The gradient, the mean of every value, and `state` with BatchNorm's new statistics.
        """

    def apply(
        self, state: TrainState, grads: Params, only: str | None = None, **extra: Any
    ) -> TrainState:
        """Returns the state after an optimizer's update.

        Args:
            state: The state to update.
            grads: The gradient.
            only: The key of one of several optimizers. By default all of them update.
            **extra: Passed on to the Optax optimizer's `update`.
        """


class Step(Protocol):
    """A finished training step, as `update_extra` and `inside_step` see it.

    The arrays are traced, and cover the whole batch in its order. Whatever you do not read is
    neither computed nor kept, and reading what the step does not show is an error.
    """

    @property
    def global_step(self) -> jax.Array:
        """The number of finished updates, this one included."""

    @property
    def batch(self) -> Batch:
        """The batch. Fields of text are None."""

    @property
    def outputs(self) -> Tree:
        """What `forward` returned. After a custom step, in its last `ctx.gradient`."""

    @property
    def values(self) -> Mapping[str, Any]:
        """What `loss` returned, or a `StepModel`'s metrics, before the means were taken."""

    @property
    def has_grads(self) -> bool:
        """False if the step keeps its gradient to itself, as a `StepModel`'s does."""

    @property
    def grads(self) -> Params:
        """The gradient that each parameter's optimizer was given. It is 0 for a frozen one."""

    @property
    def updates(self) -> Params:
        """How the parameters changed: their new values less their old ones."""

    @property
    def params(self) -> Params:
        """The parameters after the update."""
