"""A model's weights on the devices, and the compiled programs that predict with them."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._util.log import logger
from .._util.trees import matching, named, partition, with_named
from ..model.context import Forward
from ..model.desc import ModelDesc
from ..model.inputs import numeric_part
from ..model.libraries import network_of
from ..model.precision import at_least_float32
from ..model.state import Batch, Params, TrainState, Tree, unwrap_extra
from ..model.wanted import Pretrained, Wanted
from ..step.evaluation import EvaluationStep
from ..step.keys import INIT, key_for
from .creation import Creation, Plan
from .inference import Inference
from .layout import Layout


class LiveModel:
    """An initialised model that can predict. A Linen module is initialised by running `forward`.

    The weights that `pretrained` offers are loaded one at a time, and never drawn at random first.
    With a 16-bit `dtype`, the parameters that are not frozen are widened to float32. Given a
    `creation`, the state has placeholders until the caller runs its `allocate`.

    Attributes:
        frozen: The parameters that are not trained: those that `freeze` matches, and integers.
    """

    whole_values: frozenset[str] = frozenset()  # values of `loss` that need the whole batch

    def __init__(
        self,
        model: ModelDesc,
        layout: Layout,
        seed: int,
        batch: Batch,
        forward: Forward,
        pretrained: Pretrained,
        training: bool,
        dtype: Any = None,
        freeze: str | Sequence[str] = (),
        creation: Creation | None = None,
    ) -> None:
        self._creation = creation or Creation(layout)
        self.model, self.layout, self.seed = model, layout, seed
        self.network = network = network_of(model, dtype)

        def init(batch: Batch) -> Tree:
            with layout.tracing():
                return network.init(forward, batch, key_for(seed, INIT), training)

        inputs = layout.put_batch(batch) if layout.share.parts > 1 else numeric_part(batch)
        plan = Plan(init, inputs)
        params, model_state = plan.shapes
        arrays = named(params)
        matched = matching("freeze", freeze, list(arrays))
        integers = {n for n, x in arrays.items() if not jnp.issubdtype(x.dtype, jnp.inexact)}
        self.frozen = frozenset(matched | integers)
        loaded = pretrained(self._wanted(params, model_state))
        # Any other integer array may be used as a constant, such as a list of sizes.
        quantised = {name for name in matched if arrays[name].dtype.itemsize == 1}
        constants = {name for name in network.optional - quantised if name not in loaded}
        network.leave_out(constants)
        self.frozen -= constants
        trained = arrays.keys() - self.frozen if dtype else ()
        params = with_named(params, {name: _widened(arrays[name]) for name in trained})
        params = partition(params, constants)[0]
        places = (
            layout.for_params(params, network),
            layout.shard_like_params(model_state, {}),
        )
        params, model_state = self._creation.add(plan, places, (params, model_state), loaded)
        self.state = TrainState(layout.place(np.int32(0), layout.replicated), params, model_state)
        if creation is None:
            self.state = self._creation.allocate(self.state)
        self.inference = lru_cache(maxsize=16)(self._inference)

    def _wanted(self, params: Params, model_state: Tree) -> Wanted:
        arrays, network = {**named(params), **named(model_state)}, self.network
        optional = network.optional.intersection(arrays)
        return Wanted(arrays, optional, self.frozen, network.aliases, network.layers)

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

    def weights(self) -> Wanted:
        """The parameters and the model's state, for a source that is to replace them."""
        return self._wanted(self.state.params, self.state.model_state)

    def with_values(self, state: TrainState, values: Mapping[str, Any], *parts: str) -> TrainState:
        """A state with copies of `values` in the named arrays of some of its fields.

        The arrays keep their dtypes and shardings.
        """
        changed = {}
        for part in parts:
            tree = getattr(state, part)
            like = named(tree)
            placed = {
                name: self.layout.place(values[name], like[name].sharding, like[name].dtype)
                for name in values
                if name in like
            }
            changed[part] = with_named(tree, placed)
        return state._replace(**changed)

    def load(self, values: Mapping[str, Any], *parts: str) -> None:
        self.state = self.with_values(self.state, values, *parts)


def _widened(like: Any) -> jax.ShapeDtypeStruct:
    wide: jax.ShapeDtypeStruct = jax.eval_shape(at_least_float32, like)
    return wide
