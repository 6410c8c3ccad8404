"""Batches that are made only when their step is about to run."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flowtrain._util import checks

from .base import Stage, _enclosing
from .core import datapoints
from .core.chunk import Chunk
from .core.keys import Indices, generator, spread
from .core.node import Context, Node
from .core.primitives import Transform

_ONLY_MAPS = (
    "LiveData makes each batch just before its step, so only maps, such as MapData, may follow it. "
    "Any other stage would read it ahead of time, or again at a resume. Have its function batch, "
    "mix and shuffle the data, and leave PrefetchData out."
)


class _Live(Node):
    indexed = batched = endless = True
    finite = False
    salt = 1

    def __init__(self, fn: Callable[[np.random.Generator], Any], example: Any) -> None:
        super().__init__()
        self.fn, self.example, self.work = fn, example, self._work
        self._is_probing = False

    def _work(self, ctx: Context, positions: Indices) -> Chunk:
        if _enclosing.get(None) is not None:  # a user's stream is looping over it
            raise TypeError(_ONLY_MAPS)
        make = self._probe if ctx.for_shapes else self.fn
        batches = [make(generator(key)) for key in spread(ctx.key(self.salt), positions)]
        if any(batch is None for batch in batches):
            raise TypeError("LiveData's function returned None. It must return a batch.")
        # A step may still be reading its batch when a callback next writes to the replay buffer.
        return Chunk(positions, [datapoints.private_copy(batch) for batch in batches])

    def _probe(self, rng: np.random.Generator) -> Any:
        if self.example is not None:
            return self.example
        if self._is_probing:
            raise RuntimeError("LiveData's function uses the trainer, which has no model yet.")
        self._is_probing = True
        try:
            return self.fn(rng)
        except Exception as error:
            error.add_note(
                "LiveData called its function to learn a batch's shapes, before the model was "
                "built or any callback had run. If that is too early, pass example=, a batch of "
                "the same shapes and dtypes."
            )
            raise
        finally:
            self._is_probing = False


class LiveData(Stage):
    """Makes each batch just before its step, from things that change during the run.

    Other dataflows are read ahead on another thread. This one is read on the training thread, after
    the previous step's callbacks, so it sees a replay buffer or the live model as they are. It also
    suits a model with no data set, such as one that is trained on random points.

    It is endless, so set `steps_per_epoch` or `max_steps`. Only maps may follow it, and steps are
    not fused. A resume is exact if a callback's `state_dict` saves whatever `fn` reads.

    Args:
        fn: Called as `fn(rng)`, it returns a whole batch. `rng` is a `np.random.Generator` that
            depends only on the seed and on the batch's number.
        example: A batch with the right shapes and dtypes, from which the model is built. Without
            it, `fn` is called once more for this, before the model exists or any callback has run.

    Examples:
        >>> from flowtrain.dataflow import LiveData
        >>> buffer = [1.0]
        >>> batches = iter(LiveData(lambda rng: {"x": rng.choice(buffer, size=2)}))
        >>> next(batches)["x"].tolist()
        [1.0, 1.0]
        >>> buffer[0] = 5.0
        >>> next(batches)["x"].tolist()
        [5.0, 5.0]
    """

    def __init__(self, fn: Callable[[np.random.Generator], Any], *, example: Any = None) -> None:
        checks.function("LiveData's fn", fn)
        super().__init__(_Live(fn, example))


def is_live(node: Node) -> bool:
    """Whether training data comes from `LiveData`. Refuses stages that would make it stale."""
    has_live_input = any(map(is_live, node.parents))
    if has_live_input and not isinstance(node, Transform):
        raise TypeError(_ONLY_MAPS)
    return has_live_input or isinstance(node, _Live)
