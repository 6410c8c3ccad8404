"""One update, as each device computes it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ..model import losses
from ..model.desc import AXIS, Context, ModelDesc
from ..model.networks import Network
from . import hyperparams
from .state import TrainState, named, with_named

INIT, TRAINING, EVALUATION = range(3)


def key_for(seed: int, use: int, *counters: Any) -> jax.Array:
    key = jax.random.key(seed)
    for counter in (use, *counters):
        key = jax.random.fold_in(key, counter)
    return key


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A step's metrics in one array, so that they cost one buffer and one transfer."""

    vector: jax.Array
    names: tuple[str, ...] = field(metadata={"static": True})


@dataclass(frozen=True, eq=False)
class Step:
    model: ModelDesc
    network: Network
    optimizer: Any
    seed: int
    frozen: Collection[str]
    ema_decay: float | None

    def train_step(self, state: TrainState, batch: Any) -> tuple[TrainState, Packed]:
        gradient = jax.grad(self._objective, has_aux=True)
        grads, (shares, model_state) = gradient(state.params, state, batch)
        grads, means = jax.lax.psum((grads, shares), AXIS)
        updates, opt_state = self.optimizer.update(
            grads, state.opt_state, state.params, value=means["loss"]
        )
        params = self._keep_frozen(optax.apply_updates(state.params, updates), state.params)
        average = self._averaged(state, params)
        new = TrainState(state.step + 1, params, model_state, opt_state, average)
        metrics = {**hyperparams.logged_each_step(opt_state), **means}
        names = tuple(sorted(metrics, key=lambda name: (name != "loss", name not in means, name)))
        vector = jnp.stack([jnp.float32(metrics[name]) for name in names])
        return jax.tree.map(_typed_like, state, new), Packed(vector, names)

    def _objective(self, params: Any, state: TrainState, batch: Any) -> tuple[Any, Any]:
        key = key_for(self.seed, TRAINING, state.step, jax.lax.axis_index(AXIS))
        ctx = Context(True, state.step, params, key)
        outputs, after = self.network.apply(self.model.forward, state.model_state, batch, ctx)
        values = losses.checked(self.model.loss(outputs, batch, ctx))
        shares = {name: losses.mean_share(value) for name, value in values.items()}
        return shares["loss"], (shares, jax.tree.map(_agreed, state.model_state, after))

    def _keep_frozen(self, new: Any, old: Any) -> Any:
        return with_named(new, {k: v for k, v in named(old).items() if k in self.frozen})

    def _averaged(self, state: TrainState, params: Any) -> Any:
        if self.ema_decay is None:
            return None
        # The rate corrects the bias, so that the first weights have no share in the average.
        rate = (1 - self.ema_decay) / -jnp.expm1((state.step + 1) * jnp.log1p(self.ema_decay - 1))
        return jax.tree.map(lambda old, new: old + rate * (new - old), state.average, params)


def _agreed(before: Any, after: Any) -> Any:
    """One value for all replicas. State that the model left alone keeps its exact bits."""
    if after is before:
        return after
    after = jax.lax.stop_gradient(after)
    if jnp.issubdtype(after.dtype, jnp.inexact):
        return jax.lax.pmean(after, AXIS)
    return jax.lax.all_gather(after, AXIS)[0]


def _typed_like(old: Any, new: Any) -> Any:
    """Keeps the state's types from step to step, so that the step compiles once."""
    if jnp.issubdtype(old.dtype, jax.dtypes.prng_key):
        return new
    return jnp.asarray(new, old.dtype)
