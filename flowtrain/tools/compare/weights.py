"""The layers in which the weights of two runs differ most."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._util.text import some
from ..._util.trees import by_layer, fitting
from ...checkpoint.checkpoint import Checkpoint, DamagedCheckpoint
from ...checkpoint.store import Store
from ...rundir.record.comparison import Change, not_compared
from ...weights.lazy import LazyDict, lazy_arrays

WEIGHTS = "Weights"
_MOST_LAYERS, _BLOCK = 5, 1 << 20


def compare_weights(first: Store, second: Store) -> Iterator[Change]:
    """At the last step that both have kept, or else at the last of each.

    Only a line that tells of a difference has a name.
    """
    kept = [{one.order[0]: one for one in store.checkpoints()} for store in (first, second)]
    if not all(kept):
        return
    common = kept[0].keys() & kept[1].keys()
    steps = [max(common or own) for own in kept]
    a, b = (own[step] for own, step in zip(kept, steps, strict=True))
    try:
        distances, others = _distances(a.verify(), b.verify())
    except (DamagedCheckpoint, FileNotFoundError) as error:  # a live run removes its old ones
        yield not_compared("the weights", f"they cannot be read: {error}")
        return
    finally:
        a.copy.release()
        b.copy.release()
    when = f"at step {steps[0]}"
    if not common:
        when = f"at steps {steps[0]} and {steps[1]}, since no step has a checkpoint in both"
    ranked = sorted(filter(distances.get, distances), key=lambda layer: -distances[layer])
    reshaped = by_layer(others)
    if ranked or reshaped:
        count = f"{len({*ranked, *reshaped})} of {len({*distances, *reshaped})} layers differ"
        count += f", {len(reshaped)} of them in shape" if reshaped else ""
        count += "; most of all:" if ranked else ""
        yield Change(WEIGHTS, "parted" if common else "length", f"{when}, {count}")
    elif distances:
        yield Change(WEIGHTS, "", f"{when}, they are the same in {len(distances)} layer(s)")
    for layer in ranked[:_MOST_LAYERS]:
        yield Change(WEIGHTS, layer, f"  {layer}, by {100 * distances[layer]:.3g}%")
    if others:
        yield not_compared(some(others, 4), "the runs do not both have them in one shape")


def _distances(a: Checkpoint, b: Checkpoint) -> tuple[dict[str, float], list[str]]:
    """For each layer, the norm of the difference over the larger norm. Also the arrays left out."""
    old, new = lazy_arrays(a, "params"), lazy_arrays(b, "params")
    names = fitting(a.shapes("params"), b.shapes("params"))
    ours, theirs = (LazyDict({name: side[name] for name in names}) for side in (old, new))
    squares = {name: _squares(ours[name], theirs[name]) for name in ours}
    distances = {}
    for layer, own in by_layer(names).items():
        apart, *sizes = np.sqrt(np.sum([squares[name] for name in own], axis=0))
        distances[layer] = float(apart and apart / max(sizes))
    return distances, [name for name in old | new if name not in squares]


def _squares(old: Any, new: Any) -> Any:
    """The squared norms of the difference and of each, with no wide copy of a whole array."""
    old, new, sums = np.ravel(old), np.ravel(new), np.zeros(3)
    wide = complex if np.iscomplexobj(old) or np.iscomplexobj(new) else float
    for start in range(0, old.size, _BLOCK):
        # A frozen mask may hold infinities.
        x, y = (
            np.nan_to_num(side[start : start + _BLOCK].astype(wide), posinf=0, neginf=0)
            for side in (old, new)
        )
        sums += [np.vdot(z, z).real for z in (x - y, x, y)]
    return sums
