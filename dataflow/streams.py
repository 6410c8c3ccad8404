"""The streams of Grain and of Hugging Face as sources."""

from typing import Any

from flowtrain._util import checks

from .base import Stage
from .core.foreign import ForeignStream, is_foreign


class DataFromStream(Stage):
    """Yields the elements of a Grain `IterDataset` or of a Hugging Face `IterableDataset`.

    A checkpoint holds the stream's own state, so a resume does not read the pass again. If that
    state turns out not to give the same datapoints, the pass is replayed, with a warning.

    A Hugging Face stream gets `set_epoch` for each pass, which reorders its shards. A stream that
    is passed straight to a stage is read as `DataFromStream(stream)` is.

    Args:
        stream: The stream, or a function `fn(seed)` that builds it. The seed is new for each pass,
            so a Grain pipeline that shuffles with it gets a new order each time.
        shuffle: Whether to shuffle each run of `buffer_size` datapoints, and a Hugging Face
            stream's shards, by the trainer's seed and anew for each pass.
        size: The number of datapoints in a pass. Without it the dataflow has no length, and
            training needs `steps_per_epoch` or `max_steps`.
        buffer_size: How many datapoints are shuffled together. Twice as many are held in memory.

    Examples:
        >>> import grain
        >>> from flowtrain.dataflow import DataFromStream
        >>> numbers = grain.MapDataset.range(1000)
        >>> ds = DataFromStream(lambda seed: numbers.shuffle(seed).to_iter_dataset())
        >>> first_pass, second_pass = list(ds), list(ds)
        >>> first_pass == second_pass, sorted(first_pass) == sorted(second_pass)
        (False, True)
    """

    def __init__(
        self,
        stream: Any,
        shuffle: bool = False,
        *,
        size: int | None = None,
        buffer_size: int = 4096,
    ) -> None:
        if not (is_foreign(stream) or callable(stream)):
            raise TypeError(
                "DataFromStream takes a Grain IterDataset, a Hugging Face IterableDataset or a "
                f"function that returns one, but got a {type(stream).__name__}. From a dict of "
                "splits, pick one. Use DataFromList for what can be indexed."
            )
        super().__init__(
            ForeignStream(
                (lambda seed: stream) if is_foreign(stream) else stream,
                None if size is None else checks.whole_number("size", size),
                checks.whole_number("buffer_size", buffer_size) if shuffle else None,
            )
        )
