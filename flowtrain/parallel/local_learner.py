"""The learner for local steps: replicas that train apart, and meet at the end of each round."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from optax import contrib

from .._util.classes import overrides
from .._util.log import logger
from .._util.trees import combine, named, nodes_of, partition, with_named
from ..model.desc import ModelDesc
from ..model.state import Batch, Params, TrainState, Tree
from ..step import hyperparams
from ..step.frozen import split_frozen
from ..step.optimizers import Optimizers, carried_over
from ..step.train_step import StepResults
from .creation import placeholders
from .described import Described
from .groups import ReplicaGroups
from .layout import Layout
from .learner import Learner
from .mean_state import MeanState, ReplicaStates
from .pooling import Pool


def learner_class(layout: Layout) -> type[Learner]:
    return LocalLearner if isinstance(layout, ReplicaGroups) else Learner


class LocalLearner(Learner):
    """A learner whose `donated` has every replica's state, and whose `state` is their mean.

    An array that is assigned to `state` goes to all replicas. One that was read from it, and is
    assigned back, stays each replica's own.

    Attributes:
        anchor: The parameters with which this round began, without the constant ones.
        outer_state: The state of the outer optimizer, if there is one.
    """

    layout: ReplicaGroups
    trainable: Described
    donated = TrainState(None, None, None)
    anchor: Params = None
    outer_state: Tree = None
    _has_warned = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._pool = Pool()
        self._known: dict[str, Any] = {}
        super().__init__(*arguments, **options)
        self._build_exchange()

    @property
    def state(self) -> TrainState:
        if self._merged is None:
            self._merged = MeanState.of(self.replicas)
        return self._merged

    @state.setter
    def state(self, state: TrainState) -> None:
        state, self._constants = split_frozen(state._replace(), self.trainable.constant)
        old, anchors = named(self.donated), named({"params": self.anchor})
        # By identity, since unfreezing moves the optimizer's arrays to other paths.
        sources = {id(mean): name for name, mean in self._known.items()}
        means = {name: x for name, x in named(state).items() if name not in self._unstacked}
        kept = {name: sources.pop(id(x)) for name, x in means.items() if id(x) in sources}
        stacked = self.layout.stack({name: x for name, x in means.items() if name not in kept})
        stacked |= {name: old[source] for name, source in kept.items()}
        anchors = {name: anchors[source] for name, source in kept.items() if source in anchors}
        self.anchor = with_named({"params": state.params}, anchors)["params"]
        self._change(with_named(state, stacked), means)

    @property
    def replicas(self) -> ReplicaStates:
        return ReplicaStates(
            self.layout, self.donated, self._constants, self.anchor, self._unstacked, self._known
        )

    @property
    def _unstacked(self) -> set[str]:
        return {"step", *(f"extra/{name}".rstrip("/") for name in self.trainable.per_example)}

    def _change(self, stacked: TrainState, known: Mapping[str, Any]) -> None:
        """Takes new states for the replicas, and those of their means that are `known`."""
        self.donated, self._known, self._merged = stacked, dict(known), None
        self.revision += 1

    def restore(self, own: Mapping[str, Any], anchor: Mapping[str, Any]) -> None:
        """Takes the replicas' own arrays and the anchor. `state` must have their mean already."""
        self.anchor = with_named(self.anchor, anchor)
        self._change(with_named(self.donated, own), self._known)

    def without_constants(self, part: str) -> Tree:
        return self.replicas.mean(part)

    @property
    def local_opt_state(self) -> Tree:
        """It has the scalars of this process's first replica, and the shapes of the rest."""

        def local(stacked: jax.Array) -> Any:
            if stacked.ndim == 1:
                return stacked.addressable_shards[0].data[0]
            return jax.ShapeDtypeStruct(stacked.shape[1:], stacked.dtype)

        return jax.tree.map(local, self.donated.opt_state)

    def set_hyperparam(self, name: str, value: float) -> None:
        found, layout = hyperparams.settable(self.local_opt_state, name), self.layout
        values = layout.place(np.full(layout.count, value), layout.stacked, found.value.dtype)
        path = f"opt_state/{found.path}"
        mean = layout.place(value, layout.replicated, values.dtype)
        self._change(with_named(self.donated, {path: values}), {**self._known, path: mean})

    def _set_params(self, values: Mapping[str, Any]) -> None:
        """Only the entries that differ from the mean are set, so the others' round goes on."""
        old, step = self.without_constants("params"), self.donated.step
        params = self.with_values(
            TrainState(step, self.state.params, None), values, "params"
        ).params
        new, self._constants = partition(params, self.trainable.constant)
        edit = jax.jit(_edited, out_shardings=(self.layout.stacked, *[self.layout.replicated] * 2))
        stacked, self.anchor, has_changed = edit(self.donated.params, self.anchor, old, new)
        self._change(self.donated._replace(params=stacked), self._known | named({"params": new}))
        may_warn = self.layout.outer is not None and not self._has_warned
        if may_warn and int(step) % self.layout.sync_every and has_changed:
            self._has_warned = True
            logger.warning(
                "trainer.params was changed at step %d, in mid-round. For the changed entries, the "
                "outer optimizer will see only the rest of the round. To avoid that, assign at "
                "multiples of sync_every.",
                step,
            )

    def evaluation_params(self, state: TrainState) -> Params:
        """Averages the optimizer's state only if the choice may depend on it."""
        is_default = not overrides(self.trainable.model, "evaluation_params", ModelDesc)
        if is_default and not nodes_of(self.donated.opt_state, contrib.ScheduleFreeState):
            state = TrainState(state.step, state.params, None, average=state.average)
        return super().evaluation_params(state)

    def set_frozen(self, frozen: frozenset[str]) -> None:
        """The outer optimizer too keeps its state for all that it trained before."""
        if frozen == self.frozen:
            return
        old = self.outer_state
        super().set_frozen(frozen)
        self._build_exchange()
        self.outer_state = with_named(self.outer_state, carried_over(old, self.outer_state))

    def _build_exchange(self) -> None:
        """Builds and traces the exchange, so that a mistake shows before the first round ends."""
        outer, params = self.layout.outer, combine(self.anchor, self._constants)
        self._outer = None if outer is None else Optimizers(outer, params, self.frozen)
        self.reset_outer_state()
        self.exchange = self.layout.exchange(self._outer)
        self.exchange.trace(*placeholders(self._exchange_arguments()))

    def reset_outer_state(self) -> None:
        if self._outer is not None:
            params = combine(self.anchor, self._constants)
            self.outer_state = self._creation.like_params(self._outer.init, params)

    def _exchange_arguments(self) -> tuple[Tree, Tree]:
        weights = self.donated.params, self.donated.model_state
        return weights, (self.anchor, self._constants, self.outer_state)

    def held_between_steps(self) -> dict[str, Tree]:
        held = {"the parameters at the round's start": self.anchor}
        return held | (
            {"the outer optimizer's state": self.outer_state} if self.outer_state else {}
        )

    @property
    def pooled_step(self) -> float:
        return self._pool.pooled_step

    def pool_metrics(self) -> None:
        self._pool.share()

    def update(self, sent: Batch, start: int, stop: int, global_step: int) -> StepResults:
        """The steps must not go past the round's end. If they reach it, the exchange follows."""
        self._known, self._merged = {}, None
        results = super().update(sent, start, stop, global_step)
        if global_step + stop - start == self.layout.round_end(global_step):
            stacked, means, self.outer_state = self.exchange(*self._exchange_arguments())
            self.donated = self.donated._replace(params=stacked[0], model_state=stacked[1])
            self.anchor, self._known = means[0], named(TrainState(None, *means))
        metrics: Any = self._pool.add(results.metrics, slice(start, stop), global_step)
        return StepResults(metrics, results.observed, results.names)


def _edited(stacked: Params, anchor: Params, old: Params, new: Params) -> Tree:
    """Puts the entries of `new` that differ from `old` into the replicas and the anchor."""
    changed = jax.tree.map(jnp.not_equal, old, new)
    edited = [jax.tree.map(jnp.where, changed, new, tree) for tree in (stacked, anchor)]
    return *edited, jnp.array([x.any() for x in jax.tree.leaves(changed)]).any()
