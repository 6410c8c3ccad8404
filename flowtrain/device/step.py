"""One update: the model's `train_step`, and the bookkeeping around it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..model import losses
from ..model.desc import AXIS, ModelDesc
from . import hyperparams
from .gradients import Gradients
from .optimizers import Optimizers
from .state import TrainState, named, typed_like

INIT, TRAINING, EVALUATION = range(3)
FIRST_LOSS_SCALE = {"scale": np.float32(2**15), "good_steps": np.int32(0)}
_STEPS_BEFORE_GROWTH = 2000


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
    gradients: Gradients
    optimizers: Optimizers
    seed: int
    frozen: Collection[str]
    ema_decay: float | None
    log_grad_norm: bool

    def train_step(self, state: TrainState, batch: Any) -> tuple[TrainState, Packed]:
        ctx = StepContext(self, state, batch)
        result = self.model.train_step(state, batch, ctx)
        if not (
            isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], TrainState)
        ):
            raise TypeError('train_step must end with: return state, {"loss": value}')
        new = jax.tree.map(typed_like, state, result[0])
        means = {**ctx._global_means(result[1]), **ctx._norms}
        settings = hyperparams.logged_each_step(new.opt_state)
        if state.loss_scale is not None:
            settings["loss_scale"] = state.loss_scale["scale"]
            new = _rescaled(state, new, jnp.array(ctx._finite, bool).all())
        new = new._replace(step=state.step + 1, average=self._averaged(state, new.params))
        metrics = {**settings, **means}
        names = tuple(sorted(metrics, key=lambda name: (name != "loss", name not in means, name)))
        return new, Packed(jnp.stack([jnp.float32(metrics[name]) for name in names]), names)

    def _averaged(self, state: TrainState, params: Any) -> Any:
        if self.ema_decay is None:
            return None
        # The rate corrects the bias, so that the first weights have no share in the average.
        rate = (1 - self.ema_decay) / -jnp.expm1((state.step + 1) * jnp.log1p(self.ema_decay - 1))
        return jax.tree.map(lambda old, new: old + rate * (new - old), state.average, params)


def _rescaled(old: TrainState, new: TrainState, finite: jax.Array) -> TrainState:
    """An overflow undoes the update and halves the loss scale; a long calm doubles it."""
    scale, good = old.loss_scale["scale"], jnp.where(finite, old.loss_scale["good_steps"] + 1, 0)
    grown = jnp.where(good == _STEPS_BEFORE_GROWTH, jnp.minimum(scale * 2, 2.0**24), scale)
    scale = jnp.where(finite, grown, jnp.maximum(scale / 2, 1))
    kept: TrainState = jax.tree.map(lambda a, b: jnp.where(finite, b, a), old, new)
    return kept._replace(loss_scale={"scale": scale, "good_steps": good % _STEPS_BEFORE_GROWTH})


class StepContext:
    """The tools of `ModelDesc.train_step`. All that they return is the same on every device.

    `step` is the number of finished updates, and `batch_size` the global one.
    """

    def __init__(self, step: Step, state: TrainState, batch: Any) -> None:
        self.step = state.step
        self.batch_size: int = len(jax.tree.leaves(batch)[0]) * jax.lax.axis_size(AXIS)
        self._step, self._draws = step, 0
        self._means: list[Any] = []
        self._norms: dict[str, Any] = {}
        self._finite: list[Any] = []

    def rng(self) -> jax.Array:
        """A fresh key at each call."""
        self._draws += 1
        return key_for(self._step.seed, TRAINING, self.step, self._draws)

    def gradient(
        self,
        state: TrainState,
        batch: Any,
        of: str = "loss",
        per_example: Callable[[Any], Any] | None = None,
    ) -> tuple[Any, dict[str, Any], TrainState]:
        """Runs `forward` and `loss`. Returns the gradient of the mean of the value `of`, the mean
        of every value, and `state` with BatchNorm's new statistics.

        `per_example` changes each example's own gradient before they are averaged.
        """
        scale = None if state.loss_scale is None else state.loss_scale["scale"]
        grads, means, after = self._step.gradients(state, batch, self.rng(), of, scale, per_example)
        trained = [g for name, g in named(grads).items() if name not in self._step.frozen]
        self._means += means.values()
        if scale is not None:
            self._finite += [jnp.isfinite(g).all() for g in trained]
        if self._step.log_grad_norm:
            self._norms["grad_norm" if of == "loss" else f"{of}_grad_norm"] = optax.tree.norm(
                trained
            )
        return grads, means, state._replace(model_state=after)

    def apply(
        self, state: TrainState, grads: Any, only: str | None = None, **extra: Any
    ) -> TrainState:
        """Updates with every optimizer, or with the one named `only`. `extra` goes to Optax."""
        params, opt_state = self._step.optimizers.update(
            grads, state.opt_state, state.params, only, **extra
        )
        return state._replace(params=params, opt_state=opt_state)

    def _global_means(self, returned: Mapping[str, Any]) -> dict[str, Any]:
        values = losses.checked(returned, "loss", "train_step")
        known = {n: v for n, v in returned.items() if any(v is mean for mean in self._means)}
        rest = {name: value for name, value in values.items() if name not in known}
        totals = jax.lax.psum(losses.weights(rest), AXIS)
        return {**known, **jax.lax.psum(losses.shares(rest, totals, jax.lax.axis_size(AXIS)), AXIS)}
