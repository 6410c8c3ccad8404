"""The evaluation weights of schedule-free optimizers."""

from typing import Any

from optax import contrib

from .._util.log import logger
from .._util.trees import named, nodes_of, with_named
from .state import Params


def schedule_free_params(opt_state: Any, params: Params) -> Params:
    """The weights at which schedule-free optimizers are evaluated. Any others stay as they are."""
    for state in nodes_of(opt_state, contrib.ScheduleFreeState):
        arrays, own = named(params), named(state.z)
        if not all(name in arrays and arrays[name].shape == z.shape for name, z in own.items()):
            logger.warning(
                "The schedule-free optimizer is wrapped so that its state does not mirror the "
                "parameters, and the trained weights are evaluated. Override evaluation_params."
            )
            continue
        mixed = contrib.schedule_free_eval_params(state, with_named(state.z, arrays))
        params = with_named(params, {n: x.astype(arrays[n].dtype) for n, x in named(mixed).items()})
    return params
