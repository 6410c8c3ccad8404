"""A model on its devices: the state, and the compiled programs that use it."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..dataflow.core import datapoints
from ..model.desc import Forward, ModelDesc
from ..model.inputs import check_inputs, numeric_part
from ..model.networks import network_of
from . import hyperparams
from .inference import Inference
from .replicas import Replicas
from .state import TrainState, describe, matching, named, with_named
from .step import INIT, Packed, Step, key_for

IN_FLIGHT = 4
"""The most steps that the host runs ahead. With 64, JAX 0.10 deadlocks in CPU collectives."""


class LiveModel:
    """An initialised model that can predict."""

    def __init__(
        self,
        model: ModelDesc,
        replicas: Replicas,
        seed: int,
        batch: Any,
        forward: Forward,
        training: bool,
    ) -> None:
        self.model, self.replicas, self.seed = model, replicas, seed
        self.network = network_of(model, key_for(seed, INIT))
        params, model_state = self.network.init(forward, numeric_part(batch), training)
        self.state: TrainState = replicas.replicate(TrainState(np.int32(0), params, model_state))
        self.inference: Callable[..., Inference] = lru_cache(maxsize=16)(self._inference)

    def _inference(
        self, fn: Forward | None, with_loss: bool = False, keep_outputs: bool = True
    ) -> Inference:
        forward, loss = fn or self.model.forward, self.model.loss if with_loss else None
        return Inference(self.network, self.replicas, self.seed, forward, loss, keep_outputs)

    def weights(self) -> dict[str, Any]:
        """The parameters and the model's state, by name."""
        return {**named(self.state.params), **named(self.state.model_state)}

    def load(self, part: str, arrays: dict[str, Any]) -> None:
        """Replaces the named arrays in one field of the state. Their types stay as they are."""
        tree = getattr(self.state, part)
        old = named(tree)
        typed = {name: _typed(value, old[name]) for name, value in arrays.items() if name in old}
        self.state = self.state._replace(**{part: with_named(tree, self.replicas.replicate(typed))})

    def load_weights(self, arrays: dict[str, Any]) -> None:
        for part in ("params", "model_state", "average"):
            self.load(part, arrays)


def _typed(value: Any, like: Any) -> Any:
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    return array if array.dtype == like.dtype else array.astype(like.dtype)


class Learner(LiveModel):
    """A model that can also take training steps."""

    def __init__(
        self,
        model: ModelDesc,
        replicas: Replicas,
        seed: int,
        batch: Any,
        freeze: str | Sequence[str],
        ema_decay: float | None,
    ) -> None:
        self.batch_size = datapoints.batch_size(batch)
        replicas.check_divides(self.batch_size)
        check_inputs(model, batch)
        super().__init__(model, replicas, seed, batch, model.forward, training=True)
        params = self.state.params
        self.frozen = matching("freeze", freeze, list(named(params)))
        self.optimizer = _optimizer(model, params, self.frozen)
        opt_state = replicas.replicate(jax.jit(self.optimizer.init)(params))
        hyperparams.check_precision(opt_state)
        average = None if ema_decay is None else jax.tree.map(_float32_copy, params)
        self.state = self.state._replace(opt_state=opt_state, average=average)
        step = Step(model, self.network, self.optimizer, seed, self.frozen, ema_decay)
        self._step = jax.jit(
            replicas.per_device(step.train_step), donate_argnums=0, out_shardings=replicas.whole
        )
        _, metrics = self._step.eval_shape(self.state, replicas.put_training_batch(batch))
        self.metric_names: tuple[str, ...] = metrics.names
        self.value_names = set(metrics.names) - hyperparams.find(opt_state).keys()  # from `loss`
        self._in_flight: deque[jax.Array] = deque()

    def update(self, batch: Any) -> Packed:
        """Starts one step, and waits only for the one `IN_FLIGHT` steps before it."""
        metrics: Packed
        self.state, metrics = self._step(self.state, batch)
        self._in_flight.append(metrics.vector)
        if len(self._in_flight) > IN_FLIGHT:
            self._in_flight.popleft().block_until_ready()
        return metrics

    def averaged_state(self) -> TrainState:
        """The state with the moving average, if there is one, in the parameters' place."""
        if self.state.average is None:
            return self.state
        return self.state._replace(
            params=jax.tree.map(_typed, self.state.average, self.state.params)
        )

    def assign_params(self, params: Any) -> None:
        old, new = named(self.state.params), named(params)
        if old.keys() != new.keys():
            raise ValueError(
                f"The assigned params lack {sorted(old.keys() - new.keys())} and add "
                f"{sorted(new.keys() - old.keys())}. Change trainer.params and assign all of it."
            )
        for name, value in new.items():
            if np.shape(value) != old[name].shape:
                raise ValueError(
                    f"The parameter {name!r} is {describe(old[name])}, but the assigned value "
                    f"has shape {list(np.shape(value))}."
                )
        self.load("params", new)

    def hyperparam(self, name: str) -> float:
        return float(hyperparams.settable(self.state.opt_state, name).value)

    def set_hyperparam(self, name: str, value: float) -> None:
        self.load("opt_state", {hyperparams.settable(self.state.opt_state, name).path: value})


def _float32_copy(array: jax.Array) -> jax.Array:
    """In 16 bits, a slow average would round to no change at all."""
    return jnp.array(array, jnp.promote_types(array.dtype, jnp.float32))


def _optimizer(model: ModelDesc, params: Any, frozen: set[str]) -> Any:
    optimizer = model.optimizer()
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer() must return an Optax optimizer such as optax.adam(1e-3), but it "
            f"returned {optimizer!r:.80}."
        )
    if not named(params).keys() - frozen:
        raise ValueError(
            "There is nothing to train: every parameter is frozen, or forward() calls no layer "
            "that has any."
        )
    if frozen:
        mask = with_named(params, {name: name in frozen for name in named(params)})
        labels = jax.tree.map(lambda is_frozen: "frozen" if is_frozen else "inner_trained", mask)
        parts = {"frozen": optax.set_to_zero(), "inner_trained": optimizer}
        optimizer = optax.partition(parts, lambda _: labels)
    return optax.with_extra_args_support(optimizer)
