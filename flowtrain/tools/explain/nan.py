"""Explaining a step whose loss or new state is not finite."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._util.classes import overrides
from ..._util.text import some
from ..._util.trees import named
from ...dataflow.core import batches, datapoints
from ...learner.described import Described
from ...learner.learner import Learner
from ...model.desc import ModelDesc
from ...model.inputs import numeric_part
from ...model.state import Batch, TrainState, Tree
from . import operations, sites
from .examples import MOST_LISTED, Examples, to_blame
from .operations import Cause
from .plain_step import Inputs, Outputs, plain_step

_OF_DERIVATIVES = (
    "It may belong to that line's derivative. A square root or a norm has an infinite slope at 0, "
    "and a NaN that jnp.where discards still reaches the gradient."
)
_NOT_FOUND = (
    "No operation of the step gives it when they run one at a time. It may depend on how the "
    "compiler joins them or, in asynchronous training, come from the outer optimizer."
)


def explain(
    learner: Learner, state: TrainState, examples: Examples, before: Batch
) -> Iterator[str]:
    """`state` is the one that the step began with, and `before` the previous step's batch."""
    step, constants = plain_step(learner), learner.live.constants

    def inputs(batch: Batch) -> Inputs:
        return Inputs(
            state, constants, jax.device_put(numeric_part(batch), learner.layout.replicated)
        )

    found = _first_cause(operations.evaluate(step, inputs(examples.batch), sites.is_users))
    if found is None:
        yield _NOT_FOUND
        return
    where, cause = found
    part, _, path = (cause.argument or "").partition("/")
    if part == "batch":
        field = f"the batch's field {path!r}" if path else "the batch"
        yield f"It arose in the data: {field} is not finite."
    elif part:
        yield f"It was there before the step, in {path.replace('params/', '')}."
    else:
        yield f"It arose in {where}"
        model = learner.trainable.model if isinstance(learner.trainable, Described) else None
        if model and overrides(model, "train_step", ModelDesc):
            yield "That is as seen from train_step's last gradient, which may follow other updates."
    if cause.operation:
        yield "The first operation to " + ("use it:" if part else "go wrong:")
        yield from sites.describe(cause.operation)
        yield from [_OF_DERIVATIVES] * (where.startswith("the gradient") and not part)
    if not batches.has_rows(examples.batch):
        yield "No example can be singled out, since the batch's fields differ in length."
    elif part == "batch":
        yield from _bad_rows(examples, path)
    elif not part:
        fails = jax.jit(lambda inputs: _has_failed(step(inputs)))
        rows, verdict = to_blame(examples, before, lambda batch: bool(fails(inputs(batch))))
        yield verdict
        yield from examples.listing(dict.fromkeys(rows, "")) if rows else ()
        yield from ["  and more"] * (len(rows) > MOST_LISTED)


class _Part(NamedTuple):
    """Some results of the step. Outside the loss and the weights, infinity may be meant."""

    tree: Tree
    infinity_counts: bool
    text: str


def _parts(outputs: Outputs) -> list[_Part]:
    loss, grads, state = outputs
    update = "the update. The gradients are finite, but not the new {}."
    if grads is None:
        update = "train_step. The loss is finite, but not the new {}."
    return [
        _Part(loss, True, "the forward pass."),
        _Part(grads, True, "the gradient. The loss is finite, but not the gradient of {}."),
        _Part(state.params, True, update),
        _Part(state.model_state, False, "the forward pass. The loss is finite, but not {}."),
        _Part(state.opt_state, False, "the update. The optimizer's new {} is not finite."),
        _Part(state.extra, False, "the update. The extra state {} is not finite."),
    ]


def _has_failed(outputs: Outputs) -> jax.Array:
    """A bad gradient counts only by what it does: with fp16, its step is simply left out."""
    found = [
        (~jnp.isfinite(x) if part.infinity_counts else jnp.isnan(x)).any()
        for part in _parts(outputs._replace(grads=None))
        for x in jax.tree.leaves(part.tree)
        if jnp.issubdtype(x.dtype, jnp.inexact)
    ]
    return jnp.stack(found).any()


def _first_cause(outputs: Outputs) -> tuple[str, Cause] | None:
    """The earliest part of the step with a bad result, and the cause of that result."""
    for tree, infinity_counts, text in _parts(outputs):
        bad = {
            name: value.cause
            for name, value in named(tree).items()
            if value.cause and (infinity_counts or np.isnan(value.array).any())
        }
        if bad:
            return text.format(some(list(bad), 3)), min(bad.values(), key=lambda c: c.order)
    return None


def _bad_rows(examples: Examples, field: str) -> Iterator[str]:
    array = np.asarray(named(numeric_part(examples.batch))[field])
    # Infinity may be a mask, which every example has.
    bad = np.isnan(array) if np.isnan(array).any() else ~_is_finite_on_device(array)
    rows = np.flatnonzero(bad.reshape(len(bad), -1).any(1)).tolist()
    yield f"It is in {len(rows)} of the {len(bad)} examples:"
    notes = {}
    for row in rows[:MOST_LISTED]:
        at = tuple(np.argwhere(bad[row])[0].tolist())
        notes[row] = f"{array[row][at]}" + (f" at {list(at)}" if at else "")
        points = [source.point for source in examples.sources(row)]
        if any(map(_has_bad_number, points)):
            notes[row] += ", and the source has it already"
        elif points and all(point is not None for point in points):
            notes[row] += ", which a stage made, since the source is finite"
    yield from examples.listing(notes)


def _is_finite_on_device(array: Any) -> Any:
    """A float64 may be too large for the float32 that it becomes."""
    with np.errstate(over="ignore"):
        return np.isfinite(array.astype(jax.dtypes.canonicalize_dtype(array.dtype)))


def _has_bad_number(point: Any) -> bool:
    values = jax.tree.leaves(list(datapoints.fields(point).values()))
    arrays = [x for x in map(np.asarray, values) if jnp.issubdtype(x.dtype, jnp.inexact)]
    return not all(_is_finite_on_device(x).all() for x in arrays)
