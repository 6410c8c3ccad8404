"""`SendStat`: stats and alerts on their way to a phone or a server."""

import math
import signal
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from flowtrain._util.log import logger
from flowtrain._util.text import duration, json_safe

from ..base import Event, Monitor, Stalled
from ..watching import StatWatcher
from .command import placeholders
from .delivery import Courier, Target
from .message import Message, stat_lines
from .ntfy import Ntfy
from .scores import ScoreSender
from .silence import SilenceAlarm, call_off
from .targets import from_environment, target_for

_FLUSH_SECONDS = 10.0
_DELAYS = 10, 3 * 86_400  # the least and the most seconds that ntfy takes
_EVENT_ALERTS = {"rollback": "diverged", "alert": "alert"}
_NO_DIRECTION = "only_improved cannot tell whether higher or lower is better for"
_ADD_DIRECTION = "Add a MinSaver, MaxSaver or EarlyStopping for the stat."


class SendStat(StatWatcher, Monitor):
    """After each epoch, sends the named stats and samples that are new. It never holds training up.

    A message gets up to four tries, and no redirect is followed. At the end of a run, unsent
    messages get ten seconds. A shell command is run for alerts only if it uses $FLOWTRAIN_MESSAGE.
    Buttons need a server that lets them post without signing in. A webhook gets NaN as the string
    "NaN". Pictures that are named take the place of the curves, one above the other.

    Args:
        target: A URL (ntfy, a JSON webhook, Slack, Discord, Pushbullet or any of Apprise's), a
            shell command with `{stat}` placeholders, or "$NAME" to read one from the environment.
        names: The stats, and any texts or pictures.
        only_improved: Send only when one of them reaches a new best.
        min_seconds: Send stats at most this often.
        alerts: Also report the end, a crash, divergence, a signal, a stall, a restart and
            `trainer.alert`.
        stall_seconds: If given, it replaces the config's.
        silent_seconds: An ntfy server reports a run that it has not heard from for so long, as when
            the machine has died. That takes 1.5 messages in each such time. None turns it off.
        buttons: Put "Save" and "Stop" on ntfy messages.
        secret: Signs a webhook's messages, as Standard Webhooks describes. It may be "$NAME".
    """

    phase, state_per_run, shares_state_key = "report", True, True

    def __init__(
        self,
        target: str,
        names: str | Sequence[str],
        *,
        only_improved: bool = False,
        min_seconds: float = 0,
        alerts: bool = True,
        stall_seconds: float | None = None,
        silent_seconds: float | None = 5400,
        buttons: bool = False,
        secret: str | None = None,
    ) -> None:
        super().__init__(names)
        self._target = target_for(target, self.requires, secret)
        if buttons and not isinstance(self._target, Ntfy):
            raise ValueError(
                "Only ntfy messages can have buttons, and only if the URL has one topic and no "
                "options but a login and a priority. Change the URL, or remove buttons=True."
            )
        if not (min_seconds >= 0 and (stall_seconds is None or stall_seconds > 0)):
            raise ValueError("min_seconds must be at least 0, and stall_seconds above 0.")
        if not (silent_seconds is None or _DELAYS[0] <= silent_seconds <= _DELAYS[1]):
            raise ValueError(
                "silent_seconds must be None, or from 10 seconds to 3 days as ntfy asks, "
                f"but it is {silent_seconds}."
            )
        self._silent_seconds = silent_seconds if alerts else None
        self._alarm: SilenceAlarm | None = None
        self._only_improved, self._min_seconds = only_improved, min_seconds
        self._alerts, self._stall_seconds, self._buttons = alerts, stall_seconds, buttons
        self._courier, self._over = Courier(self._target), threading.Event()
        self._held: list[str] = []  # the stats with news that has not been sent
        self._bests: dict[str, float] = {}  # among the values that it has seen
        self._sent_at = -math.inf
        self._names = list(self.requires)
        self._sample_names: set[str] = set()  # those of the names that are not stats
        self._unjudged: set[str] = set()  # the stats that it has warned of
        self._texts: dict[str, str] = {}  # the newest, until they are sent
        self._images: dict[str, Any] = {}

    def secrets_to_withhold(self) -> Sequence[str]:
        return self._target.secrets

    def before_train(self) -> None:
        self._over = over = threading.Event()
        if self._only_improved and not any(map(self.trainer.monitors.direction, self._names)):
            raise ValueError(
                f"{_NO_DIRECTION} {', '.join(self._names)}. Name a stat, since a text or a picture "
                f"cannot improve. {_ADD_DIRECTION}"
            )
        if self._stall_seconds is not None:
            self.trainer.set_stall_seconds(self._stall_seconds)
        if not (self.trainer.may_send and isinstance(self._target, Ntfy)):
            return
        if self._buttons:
            self._target.listen(self.trainer.send_command, over)
        if self._silent_seconds:
            self._alarm = SilenceAlarm(
                self._target, self.trainer.log_dir, self._silent_seconds, lambda: self.global_step
            )
            self._alarm.start()

    def _check_directions(self, stats: Sequence[str]) -> None:
        """Call it with names that have had a number, since a sample needs no direction."""
        if unknown := [name for name in stats if not self.trainer.monitors.direction(name)]:
            self._unjudged.update(unknown)
            logger.warning(
                "%s %s, so only the other stats can cause a message. %s",
                *(_NO_DIRECTION, ", ".join(unknown), _ADD_DIRECTION),
            )

    def process_image(self, name: str, step: int, image: Any) -> None:
        if name in self._names:
            self._images[name] = image

    def process_text(self, name: str, step: int, text: str) -> None:
        if name in self._names:
            self._texts[name] = text

    def _tell_samples_from_stats(self) -> None:
        """A name that has had a text or an image, and no number, is not asked for as a stat."""
        known = self.trainer.monitors.peek()
        self._sample_names = {*self._sample_names, *self._texts, *self._images} - known.keys()
        self.requires = [name for name in self._names if name not in self._sample_names]

    def trigger(self) -> None:
        if not self.trainer.is_chief:
            return
        self.trainer.monitors.flush()
        self._tell_samples_from_stats()
        fresh = self._new_values(self.trainer.monitors.direction)
        if self._only_improved:
            self._check_directions([name for name in fresh if name not in self._unjudged])
        improved = [name for name, value in fresh.items() if self._improves(name, value)]
        self._bests |= {name: fresh[name] for name in improved}
        if improved or not self._only_improved:
            self._held = [name for name in self.requires if name in fresh or name in self._held]
        has_samples = (self._texts or self._images) and not self._only_improved
        if (self._held or has_samples) and time.time() >= self._sent_at + self._min_seconds:
            left = self.trainer.progress.seconds_left
            self._send("stats", self._held, after=f"ETA {duration(left)}" if left else "")
            self._held, self._sent_at = [], time.time()

    def _improves(self, name: str, value: float) -> bool:
        sign = self.trainer.monitors.direction(name)
        return (
            bool(sign)
            and math.isfinite(value)
            and sign * value < sign * self._bests.get(name, sign * math.inf)
        )

    def _send(self, kind: str, names: Sequence[str], before: str = "", after: str = "") -> None:
        if not self.trainer.may_send:
            return
        monitors, max_epoch = self.trainer.monitors, self.trainer.progress.max_epoch
        known = monitors.peek()
        stats = {name: known[name] for name in names if name in known}
        bests = {name: best for name in stats if (best := monitors.peek_best(name)) is not None}
        lines = {"<": before, **stat_lines(stats, bests), ">": after}
        lines = {key: line for key, line in lines.items() if line}
        data = {
            "run": self.trainer.log_dir.name,
            "epoch_num": self.epoch_num,
            "global_step": self.global_step,
            "stats": json_safe(stats),
            "latest": json_safe({name: known.get(name, math.nan) for name in self.requires}),
            "best": bests,
        }
        epoch = f"epoch {self.epoch_num}" + (f"/{max_epoch}" if max_epoch else "")
        title = f"{data['run']}: {epoch if kind == 'stats' else f'{kind} in {epoch}'}"
        history = {name: monitors.peek_curve(name) for name in stats}
        self._courier.send(Message(kind, title, lines, data, history, self._texts, self._images))
        self._texts, self._images = {}, {}

    def _alert(self, kind: str, text: str) -> None:
        if self._alerts:
            self._tell_samples_from_stats()
            self._send(kind, self.requires, before=text)

    def after_train(self) -> None:
        self.trainer.monitors.flush()
        run = self.trainer.progress
        kind = "finished" if run.finished else "stopped"
        self._alert(kind, f"At step {self.global_step}: {run.end_reason}.")

    def on_error(self, error: BaseException) -> None:
        if isinstance(error, Stalled):
            return  # the reporter has told of it
        if isinstance(error, Exception):
            self._alert(
                "diverged" if isinstance(error, FloatingPointError) else "crashed",
                _described(error),
            )
            return
        saved = "It is saved." if self.trainer.checkpoints.is_current else "It is not saved."
        number = (
            signal.SIGINT if isinstance(error, KeyboardInterrupt) else getattr(error, "signal", 0)
        )
        cause = signal.Signals(number).name if number else type(error).__name__
        self._alert("stopped", f"Got {cause} at step {self.global_step}. {saved}")

    def on_event(self, event: Event) -> None:
        if event.kind in _EVENT_ALERTS:
            self._alert(_EVENT_ALERTS[event.kind], event.text)
        elif event.kind == "failed_start" and self._alerts and self.trainer.may_send:
            if event.error is None or isinstance(event.error, Stalled):
                return
            name, lines = self.trainer.log_dir.name, {"<": _described(event.error)}
            title = f"{name}: crashed at the start"
            self._courier.send(Message("crashed", title, lines, {"run": name}))
            self._courier.flush(_FLUSH_SECONDS)
            if self._silent_seconds and not self._courier.last_problem:
                call_off(self._target, self.trainer.log_dir)  # an earlier launch's

    def make_reporter(self, log_dir: Path) -> Callable[[Event], None] | None:
        if not self._alerts:
            return None
        return partial(_report, self._target, log_dir, self.requires, bool(self._silent_seconds))

    def _score_sender(self) -> ScoreSender:
        """For `flowtrain eval --watch`, which runs none of the hooks."""
        return ScoreSender(self._target, self._names, self._only_improved, self._min_seconds)

    def state_dict(self) -> Any:
        own = {"held": self._held, "bests": self._bests, "sent_at": self._sent_at}
        return {**super().state_dict(), **own, "samples": sorted(self._sample_names)}

    def load_state_dict(self, state: Any) -> None:
        super().load_state_dict(state)
        self._held, self._bests, self._sent_at = state["held"], state["bests"], state["sent_at"]
        self._texts, self._images, self.requires = {}, {}, list(self._names)
        self._sample_names = set(state.get("samples", ()))  # older releases saved none

    def on_close(self) -> None:
        self._over.set()
        alarm, self._alarm = self._alarm, None
        if alarm:
            alarm.stop()
        self._courier.flush(_FLUSH_SECONDS)
        if alarm:
            alarm.wait()


def _report(
    target: Target, log_dir: Path, names: Sequence[str], has_alarm: bool, event: Event
) -> None:
    run, latest = log_dir.name, json_safe(dict.fromkeys(names, math.nan))
    data = {"run": run, "global_step": event.step, "latest": latest}
    courier = Courier(target)
    courier.send(Message(event.kind, f"{run}: {event.kind}", {"<": event.text}, data))
    courier.flush(_FLUSH_SECONDS)
    if has_alarm and not courier.last_problem:
        call_off(target, log_dir)


def _place(frames: traceback.StackSummary) -> str:
    """The innermost frame, without its source line, which might hold a secret."""
    return (
        f"in {frames[-1].name} ({Path(frames[-1].filename).name}:{frames[-1].lineno})"
        if frames
        else ""
    )


def _described(error: BaseException) -> str:
    where = _place(traceback.extract_tb(error.__traceback__))
    notes = "".join(f"\n{note!s:.1000}" for note in getattr(error, "__notes__", ()))
    return f"{type(error).__name__}: {error!s:.1500}\n{where}{notes}"


def send_test(target: str, secret: str | None) -> None:
    stats = dict.fromkeys(placeholders(from_environment(target.strip())), 0.0)
    courier = Courier(target_for(target, [*stats], secret))
    lines = {"<": "Notifications reach you here."}
    courier.send(Message("test", "flowtrain: test", lines, {"latest": stats}))
    courier.flush(60)
    if courier.last_problem:
        raise OSError(courier.last_problem)
