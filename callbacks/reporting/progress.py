"""Progress: a bar in a terminal, a bar and curves in a notebook, and a line for each epoch."""

import base64
import contextlib
import html
import importlib
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from rich import progress
from rich.console import Console

from flowtrain._util import curves, png
from flowtrain._util.log import logger
from flowtrain._util.text import duration

from ..base import Monitor, Record

_DRAWING_SHARE = 0.02  # of a launch's time, at most


class _Display(Protocol):
    def show(self, title: str, fraction: float, details: str) -> None: ...

    def close(self) -> None: ...


class _Terminal:
    def __init__(self) -> None:
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.fields[details]}", markup=False),
            console=Console(file=sys.stdout),
            auto_refresh=False,
            transient=True,
        )
        self._task = self._bar.add_task("compiling", total=1, details="")
        self._bar.start()

    def show(self, title: str, fraction: float, details: str) -> None:
        self._bar.update(self._task, description=title, completed=fraction, details=details)
        with contextlib.suppress(OSError):  # a closed terminal must not end the run
            self._bar.refresh()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._bar.stop()


class _Notebook:
    """`draw` gives a PNG of the curves, or None."""

    def __init__(self, draw: Callable[[], bytes | None]) -> None:
        from IPython.display import display

        self._handle: Any = display({"text/plain": "compiling"}, raw=True, display_id=True)
        self._curves: Any = display({"text/plain": ""}, raw=True, display_id=True)
        self._draw, self._due = draw, 0.0
        with contextlib.suppress(ImportError):  # now, or it would count as drawing
            importlib.import_module("matplotlib.figure")

    def show(self, title: str, fraction: float, details: str) -> None:
        bar = f'<progress value="{fraction:.3f}"></progress>'
        page = f"<code>{html.escape(title)}</code> {bar} <code>{html.escape(details)}</code>"
        self._handle.update({"text/html": page, "text/plain": f"{title}  {details}"}, raw=True)
        self._due = self._due or time.monotonic() + 1  # by when there is something to see
        if (began := time.monotonic()) >= self._due:
            self._show_curves()
            self._due = began + (time.monotonic() - began) / _DRAWING_SHARE

    def _show_curves(self) -> None:
        if picture := self._draw():
            data = {"image/png": base64.b64encode(picture).decode(), "text/plain": "<curves>"}
            size = {"image/png": {"width": png.width(picture) * 2 // 3}}
            self._curves.update(data, metadata=size, raw=True)

    def close(self) -> None:
        self._handle.update({"text/plain": ""}, raw=True)
        self._show_curves()


class _Lines:
    """For a pipe or a job's log: a line only when an epoch has gone a minute without one."""

    def __init__(self) -> None:
        self._title, self._due = "", 0.0

    def show(self, title: str, fraction: float, details: str) -> None:
        if title == self._title and time.monotonic() < self._due:
            return
        if title == self._title:
            logger.info("%s  %s", title, details)
        self._title, self._due = title, time.monotonic() + 60

    def close(self) -> None:
        pass


def _display(draw: Callable[[], bytes | None]) -> _Display:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        return _Notebook(draw)
    return _Terminal() if sys.stdout.isatty() and Console().is_interactive else _Lines()


class ProgressBar(Monitor):
    """Shows progress and the time left, and logs a line with each epoch's stats.

    In that line, the model's values are their means over the epoch. In a notebook, and with
    Matplotlib, it also draws the stats that are not quiet, as often as 2% of the time allows and
    once at the end. Of each it has at least the last 100,000 values.
    """

    state_per_run = True

    def __init__(self) -> None:
        self._display: _Display | None = None
        self._sums: dict[str, float] = {}
        self._others: dict[str, float] = {}
        self._steps = 0

    def on_setup(self) -> None:
        settings = {"loss_scale", *self.trainer.hyperparams}
        self._first = self.trainer.monitors.step_metrics[0]  # the loss, if there is one
        self._averaged = set(self.trainer.monitors.step_metrics) - settings
        self._epoch_began = self._shown = time.monotonic()

    def before_train(self) -> None:
        self._display = _display(self._curves) if self.trainer.is_chief else None
        self._epoch_began = time.monotonic()

    def _curves(self) -> bytes | None:
        monitors = self.trainer.monitors
        stats = [name for name in monitors.peek() if not monitors.is_quiet(name)]
        scores = [name for name in stats if monitors.peek_best(name) is not None]
        return curves.overview(stats, monitors.peek_curve, scores)

    def process_scalars(self, records: Sequence[Record]) -> None:
        is_quiet, loss = self.trainer.monitors.is_quiet, None
        for _, _, scalars in records:
            if self._first in scalars:
                self._steps, loss = self._steps + 1, scalars[self._first]
            for name, value in scalars.items():
                if name in self._averaged:
                    self._sums[name] = self._sums.get(name, 0.0) + value
                elif not is_quiet(name):
                    self._others[name] = value
        if loss is not None and self._display is not None and time.monotonic() > self._shown:
            self._shown, run = time.monotonic() + 0.1, self.trainer.progress
            done = max(0, run.steps_per_epoch - run.steps_left_in_epoch)
            details = f"{done}/{run.steps_per_epoch}  {self._first} {loss:.4g}{self._pace()}"
            self._display.show(self._title(self.epoch_num), done / run.steps_per_epoch, details)

    def _title(self, epoch: int) -> str:
        last = self.trainer.progress.max_epoch
        return f"epoch {epoch}/{last}" if last else f"epoch {epoch}"

    def _pace(self) -> str:
        run = self.trainer.progress
        rate, left = run.steps_per_second, run.seconds_left
        speed = f"  {rate:.{1 if rate >= 1 else 3}f} steps/s" if rate else ""
        return speed + (f"  ETA {duration(left)}" if left else "")

    def trigger_epoch(self) -> None:
        step, epoch = self.global_step, self.epoch_num

        def end_epoch() -> None:
            self._log_line(step, epoch)
            self._sums, self._others, self._steps = {}, {}, 0
            self._epoch_began = time.monotonic()

        self.trainer.monitors.when_delivered(end_epoch)

    def after_train(self) -> None:
        if self._steps:  # the run has ended in mid-epoch
            self._log_line(self.global_step, self.epoch_num)

    def _log_line(self, step: int, epoch: int) -> None:
        stats = {name: total / self._steps for name, total in self._sums.items()} | self._others
        values = "  ".join(f"{name} {value:.4g}" for name, value in stats.items())
        took = duration(time.monotonic() - self._epoch_began)
        logger.info("%s  step %d  %s  (%s%s)", self._title(epoch), step, values, took, self._pace())

    def state_dict(self) -> Any:
        return {"sums": self._sums, "others": self._others, "steps": self._steps}

    def load_state_dict(self, state: Any) -> None:
        self._sums, self._others, self._steps = state["sums"], state["others"], state["steps"]

    def on_close(self) -> None:
        display, self._display = self._display, None
        if display is not None:
            display.close()
