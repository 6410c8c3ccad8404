"""Keeping frozen parameters out of the state that each step rewrites."""

from collections.abc import Collection

from .._util.trees import combine, partition
from ..model.state import Params, TrainState


def split_frozen(state: TrainState, names: Collection[str]) -> tuple[TrainState, Params]:
    """Returns the state with None in place of the named parameters, and those parameters."""
    params, frozen = partition(state.params, names)
    return state._replace(params=params, average=partition(state.average, names)[0]), frozen


def merge_frozen(state: TrainState, frozen: Params) -> TrainState:
    """Undoes `split_frozen`. A frozen parameter is its own moving average."""
    if frozen is None:
        return state
    average = None if state.average is None else combine(state.average, frozen)
    return state._replace(params=combine(state.params, frozen), average=average)
