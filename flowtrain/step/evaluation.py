"""Running the model on a batch in evaluation mode."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._util.trees import named, partition, with_named
from ..model import losses
from ..model.context import Forward
from ..model.networks.network import Network
from ..model.state import Batch, TrainState, Tree, unwrap_extra
from .draws import evaluation_key
from .train_step import FinishedStep
from .update import checked_extra


class Evaluated(NamedTuple):
    outputs: Tree
    values: dict[str, Any]
    carried: Tree = None  # the `PerExample` arrays for the next batch, by their paths


EvalStep = Callable[[TrainState, jax.Array, Batch, Tree], Evaluated]
"""Takes a state, the batch's `Draws.of_batch`, the batch, and what the last batch has carried."""


class Job(NamedTuple):
    """What is asked of an `EvalStep`.

    Attributes:
        fn: Runs in place of the model's `forward` or `eval_step`.
        with_loss: Whether to compute the values.
        keep_outputs: Whether to return the outputs.
        carry: Whether `PerExample` state goes on from batch to batch.
    """

    fn: Callable[..., Any] | None = None
    with_loss: bool = False
    keep_outputs: bool = True
    carry: bool = False


@dataclass(frozen=True, eq=False)
class ModelEvaluation:
    """The `EvalStep` of a `ModelDesc`."""

    network: Network
    extra_for: Callable[[TrainState, Batch], Tree]
    job: Job

    def __call__(
        self, state: TrainState, draws: jax.Array, batch: Batch, carried: Tree
    ) -> Evaluated:
        model, job = self.network.model, self.job

        def extra() -> Tree:
            return _continued(self.extra_for(state, batch), carried or {})

        forward: Forward = job.fn or model.forward
        ctx = self.network.context(state, evaluation_key(draws), False, extra)
        outputs, after = self.network.apply(forward, state.model_state, batch, ctx)
        _refuse_training_mode(state.model_state, after)
        with _noting_why_loss_runs():
            values = losses.checked(model.loss(outputs, batch, ctx) if job.with_loss else {}, None)
        if job.carry:
            carried = self._next_rows(state, extra(), batch, outputs, values)
        return Evaluated(outputs if job.keep_outputs else None, values, carried)

    def _next_rows(
        self, state: TrainState, extra: Tree, batch: Batch, outputs: Tree, values: dict[str, Any]
    ) -> dict[str, Any]:
        """Asks `update_extra`, with a step that changes no weight. The shared state stays."""
        model, params = self.network.model, state.params
        no_grads = jax.tree.map(jnp.zeros_like, params)
        step = FinishedStep(state.step, batch, params, values, params, no_grads, outputs)
        new = checked_extra(extra, model.update_extra(extra, step))
        return named(partition(new, unwrap_extra(model.init_extra(params, batch))[1])[1])


@contextlib.contextmanager
def _noting_why_loss_runs() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(
            "loss() runs in validation for the inferencers that read its values. Where one of "
            "yours reads none, set reads_values = False in its class."
        )
        raise


def _continued(extra: Tree, carried: dict[str, Any]) -> Tree:
    """Row i goes on from row i of the last batch, which may have had more."""
    fresh = named(extra)
    for name, rows in carried.items():
        if len(rows) < len(fresh[name]):
            raise ValueError(
                f"A batch of {len(fresh[name])} examples follows one of {len(rows)}, so the state "
                f"{name!r} cannot be carried on. With carry=True, a batch may only be as large as "
                "the one before it, or smaller."
            )
    return with_named(extra, {name: rows[: len(fresh[name])] for name, rows in carried.items()})


def _refuse_training_mode(before: Tree, after: Tree) -> None:
    old, new = named(before), named(after)
    if any(name.startswith("batch_stats/") and new[name] is not old[name] for name in old):
        raise ValueError(
            "BatchNorm is in training mode during evaluation, so results would depend on the "
            "batch. Pass ctx.training on to your module: use_running_average=not training. If you "
            "mean to use each batch's own statistics, evaluate inside ctx.call(ctx.params, fn)."
        )
