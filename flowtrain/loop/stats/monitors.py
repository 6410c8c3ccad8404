"""`trainer.monitors`: where callbacks log and read stats."""

import contextlib
import io
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from .stats import Stats

_BINS = 32


class Monitors:
    """Logs values at the current step, and reads them back. A trainer has it as `monitors`.

    `flush` and the `get_` methods wait for the devices, and the others do not.

    Attributes:
        step_metrics: The stats that the compiled step logs at every step.
    """

    def __init__(self, stats: Stats, step_metrics: Collection[str]) -> None:
        self._stats, self._history, self.step_metrics = stats, stats.history, tuple(step_metrics)
        self._final: set[str] = set()  # the stats whose metrics have declared their direction
        self._samples: dict[tuple[str, str], Any] | None = None

    def put_scalar(self, name: str, value: Any, *, quiet: bool = False) -> None:
        """Logs a number.

        Args:
            name: The stat's name.
            value: A number, or an array with one entry. One on a device is not waited for.
            quiet: Keeps the stat off the console and out of `flowtrain status`.
        """
        number = value.copy() if isinstance(value, jax.Array) else np.array(value)
        if not isinstance(name, str) or number.size != 1 or number.dtype.kind not in "biufV":
            raise TypeError(f"put_scalar takes a name and one number, not {name!r}, {value!r:.80}.")
        if name in ("global_step", "epoch_num"):
            raise ValueError(f"{name!r} is logged with every stat already. Choose another name.")
        self._stats.put_scalar(name, number, quiet)

    def put_image(self, name: str, image: Any) -> None:
        """Logs an image.

        Args:
            name: The image's name.
            image: An (H, W) or (H, W, C) array of integers from 0 to 255, or floats from 0 to 1.
        """
        pixels = np.atleast_3d(np.array(image))
        if np.ndim(image) < 2 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4):
            raise ValueError(
                f"put_image takes one image, (H, W) or (H, W, C) with 1, 3 or 4 channels, but "
                f"{name!r} has shape {np.shape(image)}. Tile a batch into one picture first."
            )
        if pixels.dtype.kind not in "iu":
            pixels = np.rint(np.nan_to_num(pixels.astype(np.float32)) * 255)
        self._put("image", name, pixels.clip(0, 255).astype(np.uint8))

    def put_figure(self, name: str, figure: Any) -> None:
        """Logs a Matplotlib figure as an image. It is drawn at once, so you may then close it.

        Args:
            name: The image's name.
            figure: A `matplotlib.figure.Figure`.
        """
        if not hasattr(figure, "savefig"):
            raise TypeError(
                f"put_figure takes a Matplotlib figure, but {name!r} is a {type(figure).__name__}. "
                "For axes, pass axes.figure; for an array, use put_image."
            )
        from matplotlib.image import imread

        file = io.BytesIO()
        figure.savefig(file, format="png")
        self.put_image(name, imread(io.BytesIO(file.getvalue())))

    def put_histogram(self, name: str, values: Any, *, edges: Any = None) -> None:
        """Logs a histogram.

        Args:
            name: The histogram's name.
            values: Numbers in any shape, which are counted in 32 bins. NaN and infinity are left
                out. With `edges`, the counts that you have made yourself.
            edges: The edges of your own bins, one more than there are counts.
        """
        numbers = np.asarray(values, np.float64).ravel()
        if edges is None:
            finite = numbers[np.isfinite(numbers)]
            numbers, edges = np.histogram(finite, _BINS, _histogram_range(finite))
        edges = np.array(edges, np.float64)
        if edges.shape != (len(numbers) + 1,) or not (np.diff(edges) >= 0).all():
            raise ValueError(
                f"The histogram {name!r} has {len(numbers)} counts, so it needs "
                f"{len(numbers) + 1} rising edges, but they are {edges!r:.80}."
            )
        self._put("histogram", name, numbers.astype(np.float64), edges)

    def put_text(self, name: str, text: str) -> None:
        """Logs a text, such as a sample from a language model.

        Args:
            name: The text's name.
            text: It is shown as it is, and never read as Markdown or HTML.
        """
        if not isinstance(text, str):
            raise TypeError(f"put_text takes a string, but {name!r} is a {type(text).__name__}.")
        self._put("text", name, text.encode(errors="replace").decode())

    def _put(self, kind: str, name: str, *content: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(f"put_{kind} takes a name first, but it got {name!r:.80}.")
        if self._samples is not None and kind != "histogram":
            self._samples[name, kind] = content[0]
        self._stats.put_media(f"process_{kind}", name, *content)

    @contextlib.contextmanager
    def _collecting_samples(self) -> Iterator[dict[tuple[str, str], Any]]:
        """Gives the texts and images by name and kind, for a tool that runs no monitors."""
        self._samples = {}
        try:
            yield self._samples
        finally:
            self._samples = None

    def get_latest(self, name: str) -> float:
        """Returns the newest value of a stat.

        Args:
            name: The stat's name.
        """
        if (value := self._flushed(name)) is None:
            raise KeyError(f"The stat {name!r} has no value yet.")
        return value

    def get_history(self, name: str, after: int = -1) -> list[tuple[int, float]]:
        """Returns a stat's last 100,000 `(global_step, value)` pairs.

        Args:
            name: The stat's name.
            after: Leaves out this step and the ones before it.
        """
        self._flushed(name)
        return self._history.pairs(name, after)

    def _flushed(self, name: str) -> float | None:
        self._stats.flush()
        value, declared = self._history.last(name), self._stats.declared
        if value is None and declared is not None and name not in declared:
            raise KeyError(self._stats.unknown(name))
        return value

    def peek(self) -> dict[str, float]:
        """Returns each stat's newest value that has left the devices. Any thread may call it."""
        return self._history.newest()

    def peek_best(self, name: str) -> float | None:
        """Returns the best value that a callback has put, if the stat's direction is known.

        Args:
            name: The stat's name.
        """
        return self._history.best(name)

    def peek_curve(self, name: str) -> tuple[Sequence[float], Sequence[float]]:
        """Returns the steps and values of a few thousand evenly spaced points, for a plot.

        Args:
            name: One of the stats that `peek` returns.
        """
        return self._history.curve(name)

    def put_at(self, name: str) -> int | None:
        """Returns the step at which a callback last put a stat, or None if none has.

        Args:
            name: The stat's name.
        """
        return self._stats.put_at.get(name)

    def is_quiet(self, name: str) -> bool:
        """Returns whether a stat was put with `quiet=True`.

        Args:
            name: The stat's name.
        """
        return name in self._stats.quiet

    def direction(self, name: str) -> int:
        """Returns 1 if a lower value is better, -1 if a higher one is, and 0 if that is unknown.

        Unless it has been declared, it is read from a name such as "loss" or "accuracy".

        Args:
            name: The stat's name.
        """
        return self._history.direction(name)

    def set_direction(self, name: str, *, maximize: bool, final: bool = False) -> None:
        """Declares which way a stat is better, for "best" in the status and in messages.

        Args:
            name: The stat's name.
            maximize: True if higher is better.
            final: True if the metric itself says so. To declare the opposite is then an error.
        """
        directions, sign = self._history.directions, -1 if maximize else 1
        is_final = name in self._final
        if directions.get(name, sign) != sign and final != is_final:
            higher = maximize == final
            raise ValueError(
                f"{name} is better when it is {'higher' if higher else 'lower'}, as its metric "
                "declares, but a callback aims for the opposite. Use "
                f"{'Max' if higher else 'Min'}Saver and EarlyStopping(maximize={higher}), or "
                "correct the metric."
            )
        directions[name] = sign
        if final:
            self._final.add(name)

    def flush(self) -> None:
        """Waits until every `Monitor` has received all that was logged so far."""
        self._stats.flush()

    def when_delivered(self, fn: Callable[[], None]) -> None:
        """Has a function called once every `Monitor` has received all that was logged so far.

        Args:
            fn: It takes no arguments.
        """
        self._stats.then(fn)


def _histogram_range(values: np.ndarray) -> tuple[float, float]:
    """NumPy's default, widened where rounding would give two bins the same edge."""
    low, high = (values.min(), values.max()) if values.size else (0, 1)
    narrowest = 2 * _BINS * np.spacing(max(abs(low), abs(high)))
    margin = max(0.5, narrowest) if high - low < narrowest else 0
    return low - margin, high + margin
