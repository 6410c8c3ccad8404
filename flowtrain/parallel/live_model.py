"""A model's weights on the devices, and the compiled programs that predict with them."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from .._util.log import logger
from .._util.trees import matching, named, typed_like, with_named
from ..model.context import Forward
from ..model.desc import ModelDesc
from ..model.inputs import numeric_part
from ..model.networks import network_of
from ..model.precision import at_least_float32
from ..model.state import Batch, TrainState, Tree, unwrap_extra
from ..step.evaluation import EvaluationStep
from ..step.keys import INIT, key_for
from .inference import Inference
from .layout import Layout


class LiveModel:
    """An initialised model that can predict. A Linen module is initialised by running `forward`.

    With a 16-bit `dtype`, the parameters that `freeze` does not match are widened to float32.
    """

    whole_values: frozenset[str] = frozenset()  # those of `loss` that no mean of slices gives

    def __init__(
        self,
        model: ModelDesc,
        layout: Layout,
        seed: int,
        batch: Batch,
        forward: Forward,
        training: bool,
        dtype: Any = None,
        freeze: str | Sequence[str] = (),
    ) -> None:
        self.model, self.layout, self.seed = model, layout, seed
        self.network = network = network_of(model, dtype)

        def init(batch: Batch) -> Tree:
            with layout.tracing():
                params, model_state = network.init(forward, batch, key_for(seed, INIT), training)
            arrays = named(params)
            self.frozen = frozenset(matching("freeze", freeze, list(arrays)))
            trained = arrays.keys() - self.frozen if dtype else ()
            return with_named(
                params, {n: at_least_float32(arrays[n]) for n in trained}
            ), model_state

        def shardings(shapes: Tree) -> Tree:
            params = layout.for_params(shapes[0], network.annotations)
            return params, layout.shard_like_params(shapes[1], {})

        inputs = layout.put_batch(batch) if layout.share.parts > 1 else numeric_part(batch)
        params, model_state = self._create(init, inputs, shardings)
        self.state = TrainState(layout.place(np.int32(0), layout.replicated), params, model_state)
        self.inference: Callable[..., Inference] = lru_cache(maxsize=16)(self._inference)

    def _create(
        self, fn: Callable[[Any], Tree], arg: Any, shardings: Callable[[Tree], Tree]
    ) -> Any:
        """Runs `fn` under jit, creating each output already sharded.

        `shardings` maps the outputs' shapes to their shardings. Outputs that exist already, such
        as pretrained weights, are sent to the devices rather than compiled into the program.
        """
        found: dict[str, Any] = {}

        def computed(arg: Any) -> list[Any]:
            leaves, found["structure"] = jax.tree.flatten(fn(arg))
            found["given"] = [None if isinstance(x, jax.core.Tracer) else x for x in leaves]
            return [typed_like(x, x) for x in leaves if isinstance(x, jax.core.Tracer)]

        with jax.disable_jit(False):  # only under jit are the computed outputs tracers
            shapes = iter(jax.eval_shape(computed, arg))
        structure, given = found["structure"], found["given"]
        places = jax.tree.leaves(
            shardings(structure.unflatten([next(shapes) if x is None else x for x in given]))
        )
        pairs = list(zip(given, places, strict=True))
        with jax.disable_jit(False):
            made = iter(
                jax.jit(computed, out_shardings=[place for x, place in pairs if x is None])(arg)
            )
        return structure.unflatten(
            [next(made) if x is None else self.layout.place(x, p) for x, p in pairs]
        )

    def _inference(
        self, fn: Forward | None, with_loss: bool = False, keep_outputs: bool = True
    ) -> Inference:
        forward = fn or self.model.forward
        step = EvaluationStep(
            self.network, self.seed, self._extra_for, forward, with_loss, keep_outputs
        )
        return Inference(step, self.layout, may_split=not (with_loss and self.whole_values))

    def _extra_for(self, state: TrainState, batch: Batch) -> Tree:
        """The extra state for inference. `PerExample` arrays start afresh for each batch."""
        fresh, per_example = unwrap_extra(self.model.init_extra(state.params, batch))
        kept = {name: x for name, x in named(state.extra).items() if name not in per_example}
        if missing := sorted(named(fresh).keys() - per_example - kept.keys()):
            logger.warning(
                "The weights came without the extra state %s, so it is as init_extra makes it. "
                "For its trained values, restore from a checkpoint and not from a weights file.",
                missing[:10],
            )
        return with_named(fresh, kept)

    def weights(self) -> dict[str, Any]:
        """The parameters and the model's state, by name."""
        return {**named(self.state.params), **named(self.state.model_state)}

    def with_values(self, state: TrainState, values: Mapping[str, Any], *parts: str) -> TrainState:
        """A state with copies of `values` in the named arrays of some of its fields.

        The arrays keep their dtypes and shardings.
        """
        changed = {}
        for part in parts:
            tree = getattr(state, part)
            placed = {
                name: self.layout.place(cast_like(values[name], like), like.sharding)
                for name, like in named(tree).items()
                if name in values
            }
            changed[part] = with_named(tree, placed)
        return state._replace(**changed)

    def load(self, values: Mapping[str, Any], *parts: str) -> None:
        self.state = self.with_values(self.state, values, *parts)


def cast_like(value: Any, like: Any) -> Any:
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    return array if array.dtype == like.dtype else array.astype(like.dtype)
