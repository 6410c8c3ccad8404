"""Obeying the commands of `flowtrain ctl`."""

from collections.abc import Callable
from functools import partial

from .._util.log import logger
from .._util.text import parse_setting
from ..rundir.mailbox import VERBS
from .actions import Command
from .run import Run

_REMEMBERED = 200


def obey(run: Run, received: Command) -> Callable[[], None]:
    """Carries out a command. Returns a function that sends its answer."""
    name, command = received
    verb, *arguments = command.split() or [""]
    settings: dict[str, float] = {}
    try:
        if verb not in VERBS or bool(arguments) != (verb == "set"):
            raise ValueError(
                "not understood. The commands are stop, save, eval and set name=value."
            )
        wanted = dict(map(parse_setting, arguments))
        answer, done, settings = _carry_out(run, verb, wanted), True, wanted
    except ValueError as error:
        answer, done = str(error), False
    logger.info("Command %r at step %d: %s", command, run.progress.step, answer)
    # The journal keeps a command from being obeyed twice, and a rollback from undoing it.
    journal = run.progress.journal
    journal["commands"][name] = settings
    for old in list(journal["commands"])[:-_REMEMBERED]:
        if not journal["commands"][old]:
            del journal["commands"][old]
    journal["held"] |= {key: [run.progress.step, run.hyperparams[key]] for key in settings}
    return partial(run.control.mailbox.answer, name, command, answer, done)


def _carry_out(run: Run, verb: str, settings: dict[str, float]) -> str:
    if verb == "eval":
        stats = run.trigger_validation(lambda callback: callback.answers_eval)
        return ", ".join(f"{name} {value:.6g}" for name, value in stats.items())
    for name in settings:
        run.hyperparams.check(name)
    changes = [
        f"{name} went from {run.hyperparams[name]:g} to {x:g}" for name, x in settings.items()
    ]
    for name, value in settings.items():
        run.set_hyperparam(name, value)
    if verb == "stop":
        run.progress.pause_reason = "it was told to stop"
    if verb == "save":
        run.saving.request(keep=True)
    run.saving.request_if_unsaved()
    done = ", ".join(changes) or {"save": "saved", "stop": "stopped"}[verb]
    return f"{done} at step {run.progress.step}"
