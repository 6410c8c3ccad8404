"""The command from start to end: checking it, running trials, and telling the winner."""

import argparse
import contextlib
import hashlib
import signal
import socket
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from .._util.filenames import file_name
from ..cluster import slurm
from ..rundir.storage.locations import storage_of
from ..rundir.trials import Plan, Settings, without_repeats
from ..tools.compare import ranking, tables
from . import processes, search, space
from .folder import SweepFolder
from .worker import Worker, say


def sweep(options: argparse.Namespace, words: list[str]) -> int:
    """Returns the exit status: 1 if a trial has failed or none has won."""
    if not storage_of(options.dir).is_local:
        raise ValueError("--dir must be on a disk. Copy the folder to a bucket afterwards.")
    folder = SweepFolder(options.dir.expanduser().absolute())
    folder.check_usable()
    send = None if options.notify is None else _sender(options.notify)
    if options.trials is not None:
        search.optuna()
    try:
        if (found := processes.probe(options.script, words)) is None:
            return 1
        return _work(options, found, folder, send)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _work(
    options: argparse.Namespace,
    found: Mapping[str, Any],
    folder: SweepFolder,
    send: Callable[[ranking.Table, str], None] | None,
) -> int:
    plan = _plan(options, found)
    slots = processes.slots(found["platform"], found["devices"], plan.devices)

    def command(name: str, settings: Settings) -> dict[str, Any]:
        own = {"log_dir": str(folder.path / name)} if found["takes_log_dir"] else {}
        flags = [*found["flags"], *space.as_flags(settings | own)]
        return {"arguments": flags, "yaml_files": found["yaml_files"]}

    def tell(text: str) -> None:
        if send is not None:
            folder.report_once(text, lambda: send(ranking.rank(folder.path), text))

    name = file_name(slurm.task_name() or socket.gethostname())
    if (claim := folder.claim("workers", name)) is None:
        raise ValueError(
            f"This sweep is already running here. `flowtrain status {options.dir}` shows it."
        )
    with claim:
        folder.join(plan, name)
        worker = Worker(folder, slurm.array_id() or uuid.uuid4().hex, command)
        try:
            worker.run(plan.script, slots)
        except ValueError as error:  # a job that waited for days in a queue must not fail unheard
            with contextlib.suppress(OSError):
                tell(f"It has failed. {error}")
            raise
    if worker.signals:
        say(f"Stopped by {worker.signals[0].name}. Run the same command to resume.")
        slurm.requeue_if_due(worker.signals)
        return 128 + worker.signals[0]
    outcomes = folder.outcomes(folder.plan()).values()
    is_over = all(map(worker.has_ended, outcomes))
    table = ranking.rank(options.dir.expanduser())
    say(f"\n{tables.as_text(table)}")
    if not is_over:
        say("Some trials are paused, or are running elsewhere. The same command resumes them.")
        return 0
    tell(tables.summary(table))
    return int(not table.winner or any(outcome.state == "failed" for outcome in outcomes))


def _plan(options: argparse.Namespace, found: Mapping[str, Any]) -> Plan:
    axes = found["axes"]
    ranges = [name for name, axis in axes.items() if isinstance(axis, dict)]
    if not axes:
        raise ValueError(
            "No setting varies. List values, as in --lr 1e-4,1e-3, or give a range, as in "
            "--lr 1e-5:1e-1:log --trials 20."
        )
    if ranges and options.trials is None:
        raise ValueError(f"--{ranges[0]} is a range, so say how many values to try: --trials 20")
    if options.trials is not None and not without_repeats(axes):
        raise ValueError("Every seed and fold is run, so there is nothing for --trials to search.")
    if options.search_seed is not None and options.trials is None:
        raise ValueError("--search-seed is for a search with --trials. A grid draws nothing.")
    return Plan(
        script=str(options.script),
        script_digest=hashlib.sha256(options.script.read_bytes()).hexdigest(),
        stat=options.minimize if options.maximize is None else options.maximize,
        maximize=options.maximize is not None,
        axes=axes,
        fixed=found["fixed"],
        devices=options.trial_devices,
        budget=options.trials,
        search_seed=options.search_seed or 0,
    )


def _sender(address: str) -> Callable[[ranking.Table, str], None]:
    """Checks the target now, and not after days of trials."""
    from ..callbacks.notify.command import Command
    from ..callbacks.notify.delivery import Courier
    from ..callbacks.notify.message import Message
    from ..callbacks.notify.targets import from_environment, target_for

    courier = Courier(target := target_for(address, [], None))
    if isinstance(target, Command) and "FLOWTRAIN_MESSAGE" not in from_environment(address.strip()):
        raise ValueError('A command for --notify must use "$FLOWTRAIN_MESSAGE", the text.')

    def send(table: ranking.Table, summary: str) -> None:
        name, winner = table.folder.resolve().name, table.winner
        data = {
            "run": name,
            "stat": table.stat,
            "winner": without_repeats(winner.runs[0].settings) if winner else None,
            "value": winner.mean if winner else None,
            "folders": [run.name for run in winner.runs] if winner else [],
        }
        courier.send(Message("sweep", f"{name}: the sweep has ended", {"<": summary}, data))
        courier.flush(60)
        if courier.last_problem:
            raise OSError(f"{courier.last_problem} The same command will send the message again.")

    return send
