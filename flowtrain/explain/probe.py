"""The training step as a plain function of one program, which can be taken apart."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..model.axis import AXIS, REPLICA_AXIS, as_one_device
from ..model.state import Batch, Params, TrainState, Tree, merge_rows, split_rows
from ..parallel.groups import ReplicaGroups
from ..parallel.learner import Learner
from ..step.parts import PerDevice
from ..step.train_step import Observer, TrainStep
from ..step.update import ModelUpdater


class Inputs(NamedTuple):
    state: TrainState
    frozen: Params
    batch: Batch


class Outputs(NamedTuple):
    loss: Any
    grads: Params
    state: TrainState


def plain_step(learner: Learner) -> Callable[[Inputs], Outputs]:
    """The learner's step, with `vmap` over its devices. Each keeps its slice and its keys."""
    layout, step = learner.layout, learner.compiled.step
    replicas = layout.count if isinstance(layout, ReplicaGroups) else None
    if layout.shows_slices:
        step = dataclasses.replace(step, spread=partial(_mapped, layout.slices // (replicas or 1)))
    elif isinstance(updater := step.updater, ModelUpdater) and updater.gradients.by_device:
        by_device = partial(_mapped, layout.slices)
        gradients = dataclasses.replace(updater.gradients, by_device=by_device)
        step = dataclasses.replace(step, updater=dataclasses.replace(updater, gradients=gradients))

    def run(inputs: Inputs) -> Outputs:
        grads = Observer(1, lambda done: done.grads if done.has_grads else None)
        with layout.tracing():
            update, seen = step.run(*inputs, {"grads": grads})
        return Outputs(update.means["loss"], seen["grads"], update.state)

    return partial(_in_each_replica, run, step, replicas) if replicas else run


def _split(tree: Tree, count: int) -> Tree:
    return jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), tree)


def _mapped(devices: int, fn: PerDevice) -> PerDevice:
    def spread(shared: Tree, sliced: Tree) -> tuple[Tree, Tree]:
        each = jax.vmap(partial(fn, shared), axis_name=AXIS)(_split(sliced, devices))
        return jax.tree.map(lambda x: x[0], each[0]), jax.tree.map(jnp.concatenate, each[1])

    return spread if devices > 1 else as_one_device(fn)


def _in_each_replica(
    run: Callable[[Inputs], Outputs], step: TrainStep, replicas: int, inputs: Inputs
) -> Outputs:
    def in_one(state: TrainState, sliced: tuple[Tree, Batch]) -> Outputs:
        state = merge_rows(state, sliced[0])._replace(step=inputs.state.step)
        return run(Inputs(state, inputs.frozen, sliced[1]))

    stacked, rows = split_rows(inputs.state._replace(step=None), step.updater.per_example)
    sliced = _split((rows, inputs.batch), replicas)
    outputs: Outputs = jax.vmap(in_one, axis_name=REPLICA_AXIS)(stacked, sliced)
    return outputs
