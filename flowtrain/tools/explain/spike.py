"""Explaining a step whose loss is finite: its hardest examples and its largest gradients."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..._util.trees import by_layer, named
from ...dataflow.core.batches import has_rows, size_of
from ...loop.hooks.callback import StepCallback
from ...model.context import Step
from ...model.losses import Weighted, terms
from ...model.state import Tree
from .examples import MOST_LISTED, Examples

_WINDOW = 20


def largest(losses: Mapping[int, float]) -> int:
    """The step whose loss rises furthest above the 20 before it, measured by their own spread."""
    steps, values = sorted(losses), np.array([losses[step] for step in sorted(losses)])
    if len(steps) <= _WINDOW:
        return steps[int(np.diff(values, prepend=values[0]).argmax())]
    windows = np.lib.stride_tricks.sliding_window_view(values[:-1], _WINDOW)
    high, low = windows.max(1), windows.min(1)
    rise = (values[_WINDOW:] - high) / (high - low + 0.1 * np.abs(high) + 1e-8)
    return steps[_WINDOW + int(rise.argmax())]


class Look(StepCallback):
    """Keeps each example's loss and each layer's gradient norm, of one step."""

    provides = ()

    def __init__(self, step: int) -> None:
        self.every = step
        self.losses: Any = None
        self.norms: dict[str, float] = {}

    def inside_step(self, step: Step) -> Tree:
        grads = named(step.grads) if step.has_grads else {}
        trained = [path for path in grads if path not in self.trainer.frozen]
        norms = {
            layer: jnp.sqrt(sum((jnp.abs(grads[p]).astype("float32") ** 2).sum() for p in paths))
            for layer, paths in by_layer(trained).items()
        }
        size = size_of(step.batch) if has_rows(step.batch) else None
        return size and _of_each_example(step.values["loss"], size), norms

    def after_step(self, global_step: int, result: Tree) -> None:
        if global_step == self.every:
            self.losses, self.norms = result[0], {name: float(x) for name, x in result[1].items()}


def _of_each_example(loss: Any, size: int) -> Any:
    """The sum of the terms that have a value for each example, or None if none has."""
    found = []
    for term in terms(loss):
        values, weights = term if isinstance(term, Weighted) else (term, jnp.ones_like(term))
        if values.ndim and len(values) == size:
            values, weights = (x.reshape(size, -1).astype("float32") for x in (values, weights))
            total = weights.sum(1)
            sums = (jnp.where(weights != 0, values, 0) * weights).sum(1)
            found.append(sums / jnp.where(total != 0, total, 1))
    return sum(found) if found else None


def explain(now: Look, before: Look | None, examples: Examples) -> Iterator[str]:
    if now.losses is None:
        yield "To have the examples ranked, make loss() return a value for each, not their mean."
    else:
        summary = f"The batch's median is {np.median(now.losses):.4g}"
        if before and before.losses is not None:
            yield f"{summary}, and the previous batch's was {np.median(before.losses):.4g}."
            high = (now.losses > before.losses.max()).sum()
            summary = f"{high} of its {examples.size} examples are above all of that batch's"
        yield f"{summary}. Those with the highest loss:"
        rows = np.argsort(-now.losses, kind="stable").tolist()
        yield from examples.listing({row: f"loss {now.losses[row]:.4g}" for row in rows})
    if now.norms:
        yield "The layers with the largest gradients:"
    layers = sorted(now.norms, key=lambda layer: -now.norms[layer])[:MOST_LISTED]
    for layer in layers:
        was = before.norms.get(layer) if before else None
        comparison = "" if was is None else f", after {was:.4g} in the step before"
        yield f"  {layer:<{max(map(len, layers))}}  norm {now.norms[layer]:.4g}{comparison}"
