"""Progress: a bar in a terminal or notebook, and one line for each epoch everywhere."""

import html
import sys
import time
from collections.abc import Sequence
from typing import Any, Protocol

from rich import progress
from rich.console import Console

from ..remote.text import duration
from ..run.callback import Builtin, Monitor, Record
from ..run.log import logger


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
        self._bar.refresh()

    def close(self) -> None:
        self._bar.stop()


class _Notebook:
    def __init__(self) -> None:
        from IPython.display import display

        self._handle: Any = display({"text/plain": "compiling"}, raw=True, display_id=True)

    def show(self, title: str, fraction: float, details: str) -> None:
        bar = f'<progress value="{fraction:.3f}"></progress>'
        page = f"<code>{html.escape(title)}</code> {bar} <code>{html.escape(details)}</code>"
        self._handle.update({"text/html": page, "text/plain": f"{title}  {details}"}, raw=True)

    def close(self) -> None:
        self._handle.update({"text/plain": ""}, raw=True)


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


def _display() -> _Display:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        return _Notebook()
    return _Terminal() if sys.stdout.isatty() and Console().is_interactive else _Lines()


class ProgressBar(Builtin, Monitor):
    """Shows progress and the time left. Logs each epoch's stats, the model's as epoch means."""

    def __init__(self) -> None:
        self._display: _Display | None = None
        self._sums: dict[str, float] = {}
        self._others: dict[str, float] = {}
        self._steps = 0

    def before_train(self) -> None:
        self._display = _display() if self._run.is_chief else None
        self._epoch_began = self._shown = time.monotonic()

    def process_scalars(self, records: Sequence[Record]) -> None:
        averaged, loss = self._run.learner.value_names, None
        for _, _, scalars in records:
            if "loss" in scalars:
                self._steps, loss = self._steps + 1, scalars["loss"]
            for name, value in scalars.items():
                if name in averaged:
                    self._sums[name] = self._sums.get(name, 0.0) + value
                else:
                    self._others[name] = value
        clock, now = self._run.clock, time.monotonic()
        if loss is not None and self._display is not None and now > self._shown:
            self._shown = now + 0.1
            done = max(0, clock.steps_per_epoch - (clock.epoch_end - clock.step))
            details = f"{done}/{clock.steps_per_epoch}  loss {loss:.4g}{self._pace()}"
            self._display.show(self._title(clock.epoch), done / clock.steps_per_epoch, details)

    def _title(self, epoch: int) -> str:
        last = self._run.clock.max_epoch
        return f"epoch {epoch}/{last}" if last else f"epoch {epoch}"

    def _pace(self) -> str:
        rate, left = self._run.timer.steps_per_second(), self._run.timer.seconds_left()
        speed = f"  {rate:.{1 if rate >= 1 else 3}f} steps/s" if rate else ""
        return speed + (f"  ETA {duration(left)}" if left else "")

    def trigger_epoch(self) -> None:
        step, epoch = self.global_step, self.epoch_num
        self._run.stats.then(lambda: self._summarise(step, epoch))

    def _summarise(self, step: int, epoch: int) -> None:
        stats = {name: total / self._steps for name, total in self._sums.items()} | self._others
        values = "  ".join(f"{name} {value:.4g}" for name, value in stats.items())
        took = duration(time.monotonic() - self._epoch_began)
        logger.info("%s  step %d  %s  (%s%s)", self._title(epoch), step, values, took, self._pace())
        self._sums, self._others, self._steps, self._epoch_began = {}, {}, 0, time.monotonic()

    def state_dict(self) -> Any:
        return {"sums": self._sums, "others": self._others, "steps": self._steps}

    def load_state_dict(self, state: Any) -> None:
        self._sums, self._others, self._steps = state["sums"], state["others"], state["steps"]

    def _close(self) -> None:
        display, self._display = self._display, None
        if display is not None:
            display.close()
