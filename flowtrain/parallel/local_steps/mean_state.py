"""The replicas' states, seen as one: their mean, of which each part is computed when it is read."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax

from ..._util.trees import combine, named, with_named
from ...model.state import Params, TrainState, Tree
from .exchange import Exchange


@dataclass(frozen=True, eq=False)
class ReplicasAtStep:
    """The replicas at one moment. Arrays are named by their paths in a state, as "params/w".

    Attributes:
        stacked: Their states without the constant parameters, as `LocalStep` takes them.
        anchor: The parameters with which the round began.
        unstacked: The arrays that have no axis for the replicas.
        known: The means that have been computed or assigned so far.
    """

    exchange: Exchange
    stacked: TrainState
    constants: Params
    anchor: Params
    unstacked: Collection[str]
    known: dict[str, Any]

    def own(self) -> dict[str, Any]:
        """The arrays of which each replica has its own."""
        return {name: x for name, x in named(self.stacked).items() if name not in self.unstacked}

    def mean(self, part: str) -> Tree:
        """One field of the mean, without the constants. It may be a collective."""
        tree = {part: getattr(self.stacked, part)}
        arrays = {name: x for name, x in named(tree).items() if name not in self.unstacked}
        if missing := {name: x for name, x in arrays.items() if name not in self.known}:
            near = {n: x for n, x in named({"params": self.anchor}).items() if n in missing}
            self.known.update(self.exchange.means(missing, near))
        return with_named(tree, self.known)[part]

    def field(self, part: str) -> Tree:
        """One field of the mean. A constant parameter is its own moving average."""
        mean = self.mean(part)
        has_constants = part == "params" or (part == "average" and mean is not None)
        return combine(mean, self.constants) if has_constants else mean


class MeanState(TrainState):
    """A `TrainState` whose fields are computed when they are read. `_replace` gives a plain one."""

    replicas: ReplicasAtStep

    @classmethod
    def of(cls, replicas: ReplicasAtStep) -> "MeanState":
        state = tuple.__new__(cls, [None] * len(cls._fields))
        state.replicas = replicas
        return state

    def __getattribute__(self, name: str) -> Any:
        if name in TrainState._fields:
            return self.replicas.field(name)
        if name in ("_replace", "_asdict", "__reduce_ex__"):
            return getattr(TrainState(*self), name)
        return super().__getattribute__(name)

    def __iter__(self) -> Iterator[Any]:
        return map(self.replicas.field, self._fields)

    def __getitem__(self, index: Any) -> Any:
        return TrainState(*self)[index]

    def __repr__(self) -> str:
        return repr(TrainState(*self))


def _with_keys(state: MeanState) -> tuple[list[tuple[Any, Tree]], None]:
    return [*zip(map(jax.tree_util.GetAttrKey, state._fields), state, strict=True)], None


def _rebuilt(_: None, fields: Iterable[Tree]) -> Any:
    return TrainState(*fields)


jax.tree_util.register_pytree_with_keys(MeanState, _with_keys, _rebuilt)
