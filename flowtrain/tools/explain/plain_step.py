"""The training step as a plain function of one program, which can be taken apart."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ...learner.learner import Learner
from ...model.axis import AXIS, as_one_device
from ...model.state import Batch, Params, TrainState, Tree
from ...step.parts import PerDevice, cut_evenly
from ...step.train_step import Observer
from ...step.update import ModelUpdater


class Inputs(NamedTuple):
    state: TrainState
    constants: Params
    batch: Batch


class Outputs(NamedTuple):
    loss: Any
    grads: Params
    state: TrainState


def plain_step(learner: Learner) -> Callable[[Inputs], Outputs]:
    """The learner's step, with `vmap` over its devices. Each keeps its slice and its keys."""
    layout, step = learner.layout, learner.compiled.step
    if layout.shows_slices:
        step = dataclasses.replace(
            step, spread=partial(_mapped, layout.slices // layout.state_count)
        )
    elif isinstance(updater := step.updater, ModelUpdater) and updater.gradients.by_device:
        by_device = partial(_mapped, layout.slices)
        gradients = dataclasses.replace(updater.gradients, by_device=by_device)
        step = dataclasses.replace(step, updater=dataclasses.replace(updater, gradients=gradients))

    def run(state: TrainState, constants: Params, batch: Batch) -> Outputs:
        grads = Observer(1, lambda done: done.grads if done.has_grads else None)
        with layout.tracing():
            update, seen = step.run(state, constants, batch, {"grads": grads})
        return Outputs(update.means["loss"], seen["grads"], update.state)

    in_all = layout.in_each_replica(run, step.updater.per_example)
    return lambda inputs: Outputs(*in_all(*inputs))


def _mapped(devices: int, fn: PerDevice) -> PerDevice:
    def spread(shared: Tree, sliced: Tree) -> tuple[Tree, Tree]:
        each = jax.vmap(partial(fn, shared), axis_name=AXIS)(cut_evenly(sliced, devices))
        return jax.tree.map(lambda x: x[0], each[0]), jax.tree.map(jnp.concatenate, each[1])

    return spread if devices > 1 else as_one_device(fn)
