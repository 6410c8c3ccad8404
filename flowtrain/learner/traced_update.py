"""What a learner's update computes, in a form that a later launch can compare with its own."""

import copy
import dataclasses
from functools import partial
from typing import Any, TypedDict

import jax

from .._util.digests import digest
from .._util.trees import named, with_named
from ..model.axis import as_one_device
from ..model.state import Batch, Params, TrainState, split_constants
from ..parallel import transfer
from ..parallel.creation import abstract
from ..step.signature import Signature
from ..step.train_step import TrainStep
from ..step.update import ModelUpdater
from .learner import Learner

_MOST_INGREDIENTS = 400


class TracedUpdate(TypedDict):
    """What a checkpoint holds of it. These names are part of the format."""

    as_run: str  # a digest of the step that was compiled
    plain: str  # and of that step on one device, with no accumulate, remat or precision
    ingredients: list[str]  # the operations and scalars in that, to tell what has changed
    shapes: dict[str, list[int]]  # of the batch's fields
    only_for: str  # the devices and settings, if the step cannot do without them


def trace_update(learner: Learner, earlier: TracedUpdate | None) -> TracedUpdate:
    """Call it before anything is unfrozen or observed.

    The batch gets the `earlier` shapes, since a loader's first batch may differ in each launch.
    """
    layout, settings, compiled = learner.layout, learner.settings, learner.compiled
    found = as_run = _signature(learner, compiled.traced, compiled.example)
    if earlier and earlier["as_run"] == as_run.digest:
        return earlier
    with layout.tracing():
        batch = jax.eval_shape(partial(transfer.received, layout), compiled.example[2])
    own = {name: list(x.shape) for name, x in named(batch).items()}
    shapes = {name: (earlier["shapes"] if earlier else own).get(name, own[name]) for name in own}
    options = settings.accumulate, bool(settings.remat), settings.precision
    devices, only_for = (len(layout.devices), layout.shows_slices, dict(layout.mesh.shape)), ""
    if (options, devices[:2], shapes) != ((1, False, "fp32"), (1, False), own):
        try:
            found = _plain_signature(learner, batch, shapes)
        except Exception:
            # The step itself has been traced, so it needs a setting, as a 16-bit kernel does.
            shapes, only_for = own, digest(options, devices, own)
    if "shard_map" in found.ingredients:
        only_for = only_for or digest(devices)
    return TracedUpdate(
        as_run=as_run.digest,
        plain=found.digest,
        ingredients=sorted(found.ingredients, reverse=True)[:_MOST_INGREDIENTS],
        shapes=shapes,
        only_for=only_for,
    )


def _plain_signature(learner: Learner, batch: Batch, shapes: dict[str, list[int]]) -> Signature:
    if isinstance(updater := learner.trainable.updater(), ModelUpdater):
        network = copy.copy(updater.gradients.network)
        network.dtype = None
        plain: dict[str, Any] = {"accumulate": 1, "remat": False, "slices": 1, "by_device": None}
        gradients = dataclasses.replace(
            updater.gradients, network=network, replica_axes=(), **plain
        )
        updater = dataclasses.replace(updater, gradients=gradients)

    def step(state: TrainState, constants: Params, batch: Batch) -> Any:
        return TrainStep(updater, as_one_device)(state, constants, batch, {})

    state = jax.tree.map(abstract, learner.state._replace(loss_scale=None))
    fields = {n: jax.ShapeDtypeStruct(tuple(shapes[n]), x.dtype) for n, x in named(batch).items()}
    arguments = *split_constants(state, learner.live.treatment.constant), with_named(batch, fields)
    with learner.layout.tracing():
        return _signature(learner, jax.jit(step).trace(*arguments), arguments)


def _signature(
    learner: Learner, traced: Any, arguments: tuple[TrainState, Params, Batch]
) -> Signature:
    """Of the next state alone, so that logged values do not count."""
    count = len(jax.tree.leaves(traced.out_info[0]))
    found = Signature(traced.jaxpr, list(named(arguments)), count)
    for origin in sorted(learner.trainable.origins):  # two models may differ in their weights alone
        found.digest = digest(found.digest, origin)
        found.ingredients.add(f"weights from {origin}")
    return found
