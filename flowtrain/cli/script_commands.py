"""The commands that take a trainer from a script: run, check, eval, explain and rerun."""

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

from .._util.checks import Refusal
from .._util.filenames import EVAL
from .._util.text import printable, some
from ..cluster import gpus, supervised
from ..cluster.distributed import init_distributed
from ..rundir import status, trials
from ..rundir.record import launch, record, run_file
from ..rundir.record.secrets import WITHHELD
from ..rundir.storage.locations import Location
from ..scripts import trainer_of
from ..tools import rerun as rerunning
from ..tools import score
from ..tools.explain import report
from ..tools.timeline import Timeline
from ..tools.trial_run import try_run
from ..trainers import Trainer


def run(script: Path, arguments: Sequence[str], resume_anyway: bool) -> int:
    supervised.connect()
    init_distributed()
    cwd = os.getcwd()
    trainer, _ = trainer_of(script, arguments)
    supervised.choose_run(trainer.log_dir)
    if resume_anyway:
        trainer.config.resume = "anyway"
    elif supervised.is_restart() and not trainer.config.resume:
        trainer.config.resume = True  # the first launch has moved the old run aside
    with launch.declared(script, arguments, cwd):
        trainer.train()
    return 0


def check(words: Sequence[str], gigabytes: float | None, is_trial: bool) -> int:
    if not words or list(words) == ["--"]:
        raise Refusal("Name the script that trains: flowtrain check train.py")
    command = words[1:] if words[0] == "--" else ["python", *words]
    sys.dont_write_bytecode = True
    with _variable(launch.CHECK_VARIABLE, "1"):
        if not is_trial:
            return int(not _trainer_of_command(command).check(gigabytes))
        try_run(lambda: _trainer_of_command(command))
    return 0


def evaluate(folder: Location, output: Location | None, watch: bool, command: Sequence[str]) -> int:
    folder = folder.resolve()
    results = (output or folder / EVAL).resolve()
    if results == folder or (results / status.STATUS).exists():
        raise Refusal(f"{results} is a run's folder. Give --output a folder of its own.")
    score.wait_for_checkpoints(folder, watch)
    with _trainer_of_run("eval", folder, command) as trainer:
        return int(not score.score_all(trainer, folder, results, watch))


def explain(folder: Location, step: int | None, command: Sequence[str]) -> int:
    folder = _folder_to_replay(folder)
    with _trainer_of_run("explain", folder, command) as trainer:
        report.explain(trainer.config, trainer._layout, folder, step)
    return 0


def rerun(
    folder: Location,
    steps: tuple[int, int | None],
    names: Sequence[str] | None,
    command: Sequence[str],
) -> int:
    folder, (start, stop) = _folder_to_replay(folder), steps
    with _trainer_of_run("rerun", folder, command) as trainer:
        config, timeline = trainer.config, Timeline.of(folder)
        start = start or timeline.began_after()
        if names is not None:
            callbacks = rerunning.named(config, names)
        elif not (callbacks := rerunning.gained(config, timeline, start)):
            raise Refusal(
                f"The script has no callback that the run lacked at step {start + 1}. Add one, or "
                "name those to run again, as in --callbacks LayerStats."
            )
        keys = some([one.state_key for one in callbacks]) or "no callback"
        print(printable(f"Rerunning with {keys}."), flush=True)
        rerunning.rerun(config, trainer._layout, timeline, callbacks, start, stop)
    return 0


def _folder_to_replay(folder: Location) -> Location:
    try:
        status.read(folder)
    except (OSError, ValueError) as error:
        raise Refusal(str(error)) from None
    _use_devices_of_trial(folder.resolve())
    sys.dont_write_bytecode = True
    return folder.resolve()


def _trainer_of_command(command: Sequence[str]) -> Trainer:
    """The arguments of a command that trains are taken as settings of its `get_config`."""
    match [Path(command[0]).name.rstrip("0123456789."), *command[1:]]:
        case ["python", "-m", module, *arguments]:
            return trainer_of(module, arguments)[0]
        case ["flowtrain", "run", script, *arguments] | ["python", script, *arguments]:
            return trainer_of(Path(script), arguments)[0]
        case _:
            raise Refusal(
                "After --, give the command that trains: flowtrain run SCRIPT ..., "
                "python SCRIPT ... or python -m MODULE ..."
            )


@contextlib.contextmanager
def _trainer_of_run(verb: str, folder: Location, given: Sequence[str]) -> Iterator[Trainer]:
    """The trainer of the command that was given by hand, or else of the one that was recorded."""
    by_hand = f"flowtrain {verb} {shlex.quote(str(folder))} --"
    command, cwd = (given, os.getcwd()) if given else _recorded_command(folder, by_hand)
    print(printable(f"Calling the get_config of: {shlex.join(command)}\n  in {cwd}"), flush=True)
    with contextlib.chdir(cwd), _variable(launch.EVAL_VARIABLE, str(folder)):
        trainer = _trainer_of_command(command)
        log_dir = trainer.log_dir.resolve()
        # Another fold's validation data would give wrong scores, and no error.
        if log_dir != folder and not given and command[0] == "python":
            raise Refusal(
                f"With these settings, get_config gives the run in {log_dir}. The script may have "
                f"passed it others. Give this run's: {by_hand} flowtrain run SCRIPT --NAME VALUE"
            )
        is_anothers = log_dir != folder and (log_dir / status.STATUS).exists()
        # A replay is checked against the log, and itself names what has changed.
        must_match = is_anothers or (verb == "eval" and not given)
        if must_match and (changed := _changed_settings(folder)):
            raise Refusal(
                f"These are not the settings of the run in {folder}: {some(changed)}. Give its "
                f"own, as flags: {by_hand} {shlex.join(command)} --NAME VALUE"
            )
        yield trainer


def _changed_settings(folder: Location) -> list[str]:
    """A default or a YAML file may have been edited since the run's last launch."""
    last = run_file.last_launch(folder)
    return record.changed_settings(last) if last else []


def _recorded_command(folder: Location, by_hand: str) -> launch.Launch:
    if (found := launch.read(folder)) is None:
        raise Refusal(
            f"{folder} has no record of a script that trained it. Name the script and its "
            f"settings: {by_hand} flowtrain run train.py --width 64"
        )
    again = f"{by_hand} {shlex.join(found.command)}"
    if any(WITHHELD in word for word in found.command):
        raise Refusal(
            "A part of the run's command is not recorded, since it might be a secret. Put it back "
            f"in the place of each {WITHHELD}, and in {found.cwd} run: {again}"
        )
    if not os.path.isdir(found.cwd):
        raise Refusal(f"The run was started in {found.cwd}, which is gone. Adapt this: {again}")
    if launch.script_has_changed(folder):
        print(f"The script has been edited or moved since {folder} last ran it.")
    return found


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    """Sets an environment variable, by which a script can leave out a side effect."""
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]


def _use_devices_of_trial(folder: Location) -> None:
    """A sweep gave its trial only some of the devices, and the script may take all that it sees."""
    plan = trials.read_plan(folder.parent)
    if plan is None or folder.name not in plan.trials:
        return
    with contextlib.suppress(RuntimeError):  # JAX has started, as in a notebook
        jax.config.update("jax_num_cpu_devices", plan.devices)
        if (gpus.installed() if (seen := gpus.listed()) is None else seen) > plan.devices:
            os.environ.update(gpus.only(range(plan.devices)))
