"""A model on its devices: the state, and the compiled programs that use it."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from ..dataflow.core import datapoints
from ..model.desc import Forward, ModelDesc
from ..model.inputs import check_inputs, numeric_part
from ..model.networks import network_of
from . import hyperparams
from .calls import automatic_steps, looped
from .gradients import Gradients
from .inference import Inference
from .layout import Layout
from .optimizers import Optimizers
from .state import TrainState, describe, matching, named, typed_like, with_named
from .step import FIRST_LOSS_SCALE, INIT, Packed, Step, key_for

if TYPE_CHECKING:
    from ..config import TrainConfig

IN_FLIGHT = 4
"""The most calls that the host runs ahead. With 64, JAX 0.10 deadlocks in CPU collectives."""

PRECISIONS = {"fp32": None, "bf16": jnp.bfloat16, "fp16": jnp.float16}


class LiveModel:
    """An initialised model that can predict."""

    def __init__(
        self,
        model: ModelDesc,
        layout: Layout,
        seed: int,
        batch: Any,
        forward: Forward,
        training: bool,
        dtype: Any = None,
    ) -> None:
        self.model, self.layout, self.seed = model, layout, seed
        self.network = network = network_of(model, dtype)

        def init(batch: Any) -> Any:
            with layout.tracing():
                params, rest = network.init(forward, batch, key_for(seed, INIT), training)
            return jax.tree.map(_at_least_float32, params) if dtype else params, rest

        def shardings(shapes: Any) -> Any:
            return layout.for_params(shapes[0], network.annotations), layout.following(
                shapes[1], {}
            )

        inputs = layout.put_batch(batch) if layout.share.parts > 1 else numeric_part(batch)
        params, model_state = self._created(init, inputs, shardings)
        self.state = TrainState(layout.place(np.int32(0), layout.whole), params, model_state)
        self.inference: Callable[..., Inference] = lru_cache(maxsize=16)(self._inference)

    def _created(self, fn: Callable[[Any], Any], arg: Any, shardings: Callable[[Any], Any]) -> Any:
        """`fn(arg)`, made straight in its shards, with `shardings` of its shapes.

        Arrays that exist already, such as pretrained weights, are sent there and not compiled in.
        """
        found: dict[str, Any] = {}

        def computed(arg: Any) -> list[Any]:
            leaves, found["form"] = jax.tree.flatten(fn(arg))
            found["given"] = [None if isinstance(x, jax.core.Tracer) else x for x in leaves]
            return [typed_like(x, x) for x in leaves if isinstance(x, jax.core.Tracer)]

        shapes = iter(jax.eval_shape(computed, arg))
        form, given = found["form"], found["given"]
        places = jax.tree.leaves(
            shardings(form.unflatten([next(shapes) if x is None else x for x in given]))
        )
        pairs = list(zip(given, places, strict=True))
        made = iter(
            jax.jit(computed, out_shardings=[place for x, place in pairs if x is None])(arg)
        )
        return form.unflatten(
            [next(made) if x is None else self.layout.place(x, p) for x, p in pairs]
        )

    def _inference(
        self, fn: Forward | None, with_loss: bool = False, keep_outputs: bool = True
    ) -> Inference:
        forward, loss = fn or self.model.forward, self.model.loss if with_loss else None
        return Inference(self.network, self.layout, self.seed, forward, loss, keep_outputs)

    def weights(self) -> dict[str, Any]:
        """The parameters and the model's state, by name."""
        return {**named(self.state.params), **named(self.state.model_state)}

    def load(self, part: str, values: Mapping[str, Any]) -> None:
        """Copies values into the named arrays of one field, whose types and shardings stay."""
        old = named(getattr(self.state, part))
        self.adopt(
            part,
            {
                name: self.layout.place(_typed(values[name], like), like.sharding)
                for name, like in old.items()
                if name in values
            },
        )

    def adopt(self, part: str, arrays: Mapping[str, Any]) -> None:
        """As `load`, for arrays that are in place already and that nothing else holds."""
        self.state = self.state._replace(**{part: with_named(getattr(self.state, part), arrays)})

    def load_weights(self, arrays: Mapping[str, Any]) -> None:
        for part in ("params", "model_state", "average"):
            self.load(part, arrays)


def _typed(value: Any, like: Any) -> Any:
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    return array if array.dtype == like.dtype else array.astype(like.dtype)


def _at_least_float32(array: Any) -> Any:
    """In 16 bits, a small update or a slow average would round to no change at all."""
    return array.astype(np.float32) if array.dtype.itemsize < 4 else array


@jax.jit
def _is_finite(state: TrainState) -> jax.Array:
    def size(tree: Any) -> jax.Array:
        """A sum carries NaN and infinity, and is several times quicker than testing each entry."""
        floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]
        return jnp.asarray(sum(jnp.abs(x).sum(dtype=jnp.float32) for x in floats))

    return jnp.isfinite(size(state.params)) & ~jnp.isnan(size((state.model_state, state.opt_state)))


class Learner(LiveModel):
    """A model that can also take training steps."""

    def __init__(self, config: "TrainConfig", layout: Layout, batch: Any) -> None:
        model, seed, self.accumulate = config.model, int(config.seed), config.accumulate
        self.batch_size, self.precision = datapoints.batch_size(batch), config.precision
        self.ema_decay = config.ema_decay and float(config.ema_decay)
        layout.check_divides(self.batch_size, self.accumulate)
        check_inputs(model, batch)
        super().__init__(
            model, layout, seed, batch, model.forward, True, PRECISIONS[self.precision]
        )
        self.frozen = matching("freeze", config.freeze, list(named(self.state.params)))
        self.optimizers = Optimizers(model.optimizer(), self.state.params, self.frozen)
        self._complete_state(config.ema_decay is not None)
        on_cpu = layout.devices[0].platform == "cpu"
        gradients = Gradients(model, self.network, self.accumulate, config.remat, on_cpu)
        step = Step(
            model,
            gradients,
            self.optimizers,
            seed,
            self.frozen,
            config.ema_decay,
            config.log_grad_norm,
        )

        def train_step(state: TrainState, batch: Any) -> Any:
            with layout.tracing():
                return layout.spread(step.train_step)(state, batch)

        self._compile(train_step, layout.put_batch(batch), config.steps_per_call)
        settings = {"loss_scale", *hyperparams.find(self.state.opt_state)}
        self.value_names = (
            set(self.metric_names) - settings
        )  # those of which an epoch's mean is useful
        self._in_flight: deque[jax.Array] = deque()

    def _compile(
        self, train_step: Callable[..., Any], batch: Any, steps_per_call: int | None
    ) -> None:
        shardings = jax.tree.map(lambda array: array.sharding, self.state), self.layout.whole
        self._call = jax.jit(train_step, donate_argnums=0, out_shardings=shardings)
        traced = self._call.trace(self.state, batch)
        self.metric_names: tuple[str, ...] = traced.out_info[1].names
        platform = self.layout.devices[0].platform
        self.steps_per_call = steps_per_call or automatic_steps(traced.jaxpr.jaxpr, batch, platform)
        if self.steps_per_call > 1:
            loop = looped(train_step, self.metric_names)
            self._call = jax.jit(loop, donate_argnums=0, out_shardings=shardings)
        self._span = lru_cache(maxsize=1024)(
            lambda *span: self.layout.place(np.array(span, np.int32), self.layout.whole)
        )

    def _complete_state(self, averaged: bool) -> None:
        def rest(params: Any) -> dict[str, Any]:
            return {
                "opt_state": self.optimizers.init(params),
                "average": jax.tree.map(lambda x: jnp.copy(_at_least_float32(x)), params)
                if averaged
                else None,
                "loss_scale": FIRST_LOSS_SCALE if self.precision == "fp16" else None,
            }

        params = self.state.params
        made = self._created(rest, params, lambda shapes: self.layout.following(shapes, params))
        hyperparams.check_precision(made["opt_state"])
        self.state = self.state._replace(**made)

    def put_batches(self, batches: Sequence[Any]) -> Any:
        """Up to `steps_per_call` batches of one shape, in the form that `update` takes."""
        self.layout.check_divides(datapoints.batch_size(batches[0]), self.accumulate)
        if self.steps_per_call == 1:
            return self.layout.put_batch(batches[0])
        return self.layout.put_stack(batches, self.steps_per_call)

    def update(self, batches: Any, start: int, stop: int) -> Packed:
        """Starts the steps on some of the batches. It waits only for the call `IN_FLIGHT` back."""
        metrics: Packed
        span = [self._span(start, stop)] if self.steps_per_call > 1 else []
        self.state, metrics = self._call(self.state, batches, *span)
        self._in_flight.append(metrics.vector)
        if len(self._in_flight) > IN_FLIGHT:
            self._in_flight.popleft().block_until_ready()
        return metrics

    def is_finite(self) -> bool:
        """Whether the state is fit to be saved. An optimizer may hold infinity on purpose."""
        return bool(_is_finite(self.state))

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
