"""Holding each replica's state, while the rest of flowtrain sees one ordinary state."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._util.log import logger
from ..._util.trees import combine, named, partition, with_named
from ...model.state import Params, TrainState, Treatment, Tree, split_constants
from ...step.optimizers import hyperparams
from ...step.optimizers.optimizers import Optimizers, carried_over
from ...step.train_step import StepResults
from ..creation import Creation, place, placeholders
from ..live_state import LiveState, SavedArrays, with_values
from .exchange import Exchange
from .mean_state import MeanState, ReplicasAtStep
from .pooling import Pool

# The parts that local steps add to a checkpoint, whose others hold the replicas' mean.
_REPLICAS = "replicas"  # each replica's own arrays along a first axis, as "replicas/params/..."
_ANCHOR = "outer/anchor"
_OUTER_STATE = "outer/opt_state"


class ReplicaState(LiveState):
    """Its `donated` has every replica's state, and its `state` is their mean.

    An array that is assigned to `state` goes to all replicas. One that was read from it, and is
    assigned back, stays each replica's own.

    Attributes:
        anchor: The parameters with which this round began, without the constant ones.
        outer_state: The state of the outer optimizer, if there is one.
        end_round: The program that ends a round.
    """

    def __init__(
        self,
        planned: TrainState,
        treatment: Treatment,
        creation: Creation,
        exchange: Exchange,
        sync_every: int,
        outer: Any,
    ) -> None:
        self._exchange, self._sync_every, self._outer = exchange, sync_every, outer
        self._pool, self._has_warned = Pool(), False
        self._known: dict[str, Any] = {}  # the means that have been computed or assigned
        self.donated = TrainState(None, None, None)
        self.anchor: Params = None
        self.outer_state: Tree = None
        super().__init__(planned, treatment, creation)

    def allocate(self) -> None:
        planned = self.state._replace(), self.outer_state
        self.state, self.outer_state = self._creation.allocate(planned)

    def replace(self, state: TrainState, treatment: Treatment) -> None:
        """The outer optimizer keeps its state for all that it trained before."""
        super().replace(state, treatment)
        old, self.outer_state = self.outer_state, self._new_outer_state()
        if old is not None:
            self.outer_state = with_named(self.outer_state, carried_over(old, self.outer_state))
        self.end_round = self._exchange.round_end(self._outer_optimizer())
        # So that a mistake shows before the first round ends.
        self.end_round.trace(*placeholders(self.round_arguments()))

    def _outer_optimizer(self) -> Optimizers | None:
        if self._outer is None:
            return None
        params = combine(self.anchor, self.constants)
        return Optimizers(self._outer, params, self.treatment.untrained)

    def _new_outer_state(self) -> Tree:
        if (outer := self._outer_optimizer()) is None:
            return None
        everywhere = partial(jax.tree.map, lambda _: self._exchange.shared)
        return self._creation.of(outer.init, combine(self.anchor, self.constants), everywhere)

    def round_arguments(self) -> tuple[Tree, Tree]:
        weights = self.donated.params, self.donated.model_state
        return weights, (self.anchor, self.constants, self.outer_state)

    @property
    def state(self) -> TrainState:
        if self._whole is None:
            self._whole = MeanState.of(self._replicas())
        return self._whole

    @state.setter
    def state(self, state: TrainState) -> None:
        state, self.constants = split_constants(state._replace(), self.treatment.constant)
        old, anchors = named(self.donated), named({"params": self.anchor})
        # By identity, since a new optimizer may have the same arrays at other paths.
        sources = {id(mean): name for name, mean in self._known.items()}
        means = {name: x for name, x in named(state).items() if name not in self._unstacked}
        kept = {name: sources.pop(id(x)) for name, x in means.items() if id(x) in sources}
        stacked = self._exchange.stack({n: x for n, x in means.items() if n not in kept})
        stacked |= {name: old[source] for name, source in kept.items()}
        anchors = {name: anchors[source] for name, source in kept.items() if source in anchors}
        self.anchor = with_named({"params": state.params}, anchors)["params"]
        self._take(with_named(state, stacked), means)

    def _replicas(self) -> ReplicasAtStep:
        return ReplicasAtStep(
            self._exchange, self.donated, self.constants, self.anchor, self._unstacked, self._known
        )

    @property
    def _unstacked(self) -> set[str]:
        return {"step", *(f"extra/{name}".rstrip("/") for name in self.treatment.per_example)}

    def _take(self, stacked: TrainState, known: Mapping[str, Any]) -> None:
        """Takes new states for the replicas, and those of their means that are `known`."""
        self.donated, self._known = stacked, dict(known)
        self._changed()

    def stepped(self, new: TrainState, results: StepResults, rows: slice, step: int) -> StepResults:
        """The steps must not go past the round's end. If they reach it, the exchange follows."""
        self._take(new, {})
        if (step + rows.stop - rows.start) % self._sync_every == 0:
            stacked, means, self.outer_state = self.end_round(*self.round_arguments())
            self.donated = new._replace(params=stacked[0], model_state=stacked[1])
            self.anchor, self._known = means[0], named(TrainState(None, *means))
        metrics: Any = self._pool.add(results.metrics, rows, step)
        self.readable_step = self._pool.pooled_step
        return StepResults(metrics, results.observed, results.names)

    def share_metrics(self) -> None:
        self._pool.share()
        self.readable_step = self._pool.pooled_step

    def without_constants(self, part: str) -> Tree:
        return self._replicas().mean(part)

    @property
    def local_opt_state(self) -> Tree:
        """It has the scalars of this process's first replica, and the shapes of the rest."""

        def local(stacked: jax.Array) -> Any:
            if stacked.ndim == 1:
                return stacked.addressable_shards[0].data[0]
            return jax.ShapeDtypeStruct(stacked.shape[1:], stacked.dtype)

        return jax.tree.map(local, self.donated.opt_state)

    def set_hyperparam(self, name: str, value: float) -> None:
        found, exchange = hyperparams.settable(self.local_opt_state, name), self._exchange
        values = place(np.full(exchange.count, value), exchange.stacked, found.value.dtype)
        path = f"opt_state/{found.path}"
        mean = place(value, exchange.shared, values.dtype)
        self._take(with_named(self.donated, {path: values}), {**self._known, path: mean})

    def _set_params(self, values: Mapping[str, Any]) -> None:
        """Only the entries that differ from the mean are set, so the others' round goes on."""
        old, step, exchange = self.without_constants("params"), self.donated.step, self._exchange
        params = with_values(self.state.params, values)
        new, self.constants = partition(params, self.treatment.constant)
        edit = jax.jit(_edited, out_shardings=(exchange.stacked, exchange.shared, exchange.shared))
        stacked, self.anchor, has_changed = edit(self.donated.params, self.anchor, old, new)
        self._take(self.donated._replace(params=stacked), self._known | named({"params": new}))
        may_warn = self._outer is not None and not self._has_warned
        if may_warn and int(step) % self._sync_every and has_changed:
            self._has_warned = True
            logger.warning(
                "trainer.params was changed at step %d, in mid-round. For the changed entries, the "
                "outer optimizer will see only the rest of the round. To avoid that, assign at "
                "multiples of sync_every.",
                step,
            )

    def beside_the_step(self) -> dict[str, Tree]:
        held = {"the parameters at the round's start": self.anchor}
        if self.outer_state:
            held["the outer optimizer's state"] = self.outer_state
        return held

    def hidden_arrays(self, state: TrainState) -> dict[str, Any]:
        """The weights are those behind `state`, and the optimizers' states the present ones."""
        assert isinstance(state, MeanState)
        then = {n: x for n, x in state.replicas.own().items() if n.split("/")[0] != "opt_state"}
        own = then | named({"opt_state": self.donated.opt_state})
        return named(
            {_REPLICAS: own, _ANCHOR: state.replicas.anchor, _OUTER_STATE: self.outer_state}
        )

    def resume_hidden(self, saved: SavedArrays) -> None:
        """Goes on with the checkpoint's round, as far as it fits."""
        counts = {array.shape[0] for array in saved.shapes(_REPLICAS).values()}
        if counts != {self._exchange.count}:
            logger.warning(
                "The checkpoint has %s, so all %d replicas start from %s.",
                f"{max(counts)} replica(s)" if counts else "one set of weights",
                self._exchange.count,
                "their mean" if counts else "it",
            )
        own = saved.load_into(self._replicas().own(), _REPLICAS)[0]
        # A copy, since the anchor may be the very arrays of the mean.
        self.anchor = saved.load_into(jax.tree.map(jnp.copy, self.anchor), _ANCHOR)[0]
        self._take(with_named(self.donated, own), self._known)
        self.outer_state = self._new_outer_state()
        kept, wanted = self._load_outer_state(saved)
        if kept < wanted:
            logger.warning(
                "The checkpoint has %d of the %d arrays of the outer optimizer's state. The others "
                "start afresh.",
                kept,
                wanted,
            )

    def inherit_hidden(self, saved: SavedArrays) -> None:
        if kept := self._load_outer_state(saved)[0]:
            logger.info("Kept %d arrays of the outer optimizer's state.", kept)

    def _load_outer_state(self, saved: SavedArrays) -> tuple[int, int]:
        """Returns how many arrays it has loaded, and of how many.

        Injected hyperparameters are left out: no callback can set those, so the script's are right.
        """
        settings = {h.path for h in hyperparams.find(self.outer_state).values() if not h.scheduled}
        wanted = {name: x for name, x in named(self.outer_state).items() if name not in settings}
        loaded, names = saved.load_into(wanted, _OUTER_STATE)
        self.outer_state = with_named(self.outer_state, loaded)
        return len(names), len(wanted)


def _edited(stacked: Params, anchor: Params, old: Params, new: Params) -> Tree:
    """Puts the entries of `new` that differ from `old` into the replicas and the anchor."""
    changed = jax.tree.map(jnp.not_equal, old, new)
    edited = [jax.tree.map(jnp.where, changed, new, tree) for tree in (stacked, anchor)]
    return *edited, jnp.array([x.any() for x in jax.tree.leaves(changed)]).any()
