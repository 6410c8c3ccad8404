"""What a trainer adds to the record of its launch, and how it differs from a recorded one."""

from typing import Any

import jax

from .._util.log import logger
from .._util.text import some
from ..cluster import slurm
from ..rundir.record import record, run_file
from ..rundir.storage.locations import Location
from .hooks.callback import secrets_of
from .run import Run

_COMPARED = "seed", "max_epoch", "max_steps", "precision", "accumulate", "ema_decay"


def record_launch(run: Run) -> None:
    """Call it on the chief, with the callbacks set up. A failure is only a warning."""
    try:
        facts = {
            "step": run.progress.step,
            **_facts(run),
            "callbacks": list(run.hooks.callbacks),
            "processes": jax.process_count(),
            "slurm_job": slurm.job_id(),
            "accumulate": run.config.accumulate,  # as it was given
            "accepted": list(run.beginning.changes),
        }
        secrets = _secrets(run)
        record.write(run.folder.path, secrets, _compared(run), facts, run.config.record_source)
    except Exception as error:
        # The text of any other might quote the script, or a callback's secret.
        cause = error if isinstance(error, OSError) else type(error).__name__
        logger.warning("This launch is not recorded in run.json: %s", cause)


def changes_since(folder: Location, step: int, run: Run) -> list[str]:
    """Sentences on how a trainer differs from the launch that took a step."""
    if (then := run_file.launch_that_took(folder, step)) is None:
        return []
    found = record.changes_since(then, _compared(run), _facts(run))
    return [f"Since the run took that step, {some(found)}."] if found else []


def accumulate_at(folder: Location, step: int) -> int | None:
    """The micro-batches of the launch that took a step, if the run has a record of it."""
    then = run_file.launch_that_took(folder, step)
    return then["config"].get("accumulate") if then else None


def was_accumulate_set(folder: Location, step: int) -> bool:
    """True if the launch that took a step is known to have had a count, and not "auto"."""
    then = run_file.launch_that_took(folder, step)
    return then is not None and then.get("accumulate") != "auto"


def _secrets(run: Run) -> list[str]:
    return [secret for one in run.hooks.callbacks.values() for secret in secrets_of(one)]


def _facts(run: Run) -> dict[str, Any]:
    """What is compared too, but is no column in a table of runs."""
    config = run.config
    options = {"remat": bool(config.remat), "deterministic": bool(config.deterministic)}
    epoch = {"steps_per_epoch": config.steps_per_epoch and int(config.steps_per_epoch)}
    return {"devices": str(run.learner.layout), "options": options | epoch}


def _compared(run: Run) -> dict[str, Any]:
    values = {name: getattr(run.config, name) for name in _COMPARED}
    values["accumulate"] = run.learner.settings.accumulate  # the count that "auto" has taken
    values["batch_size"] = run.learner.batch_size
    # They are float32, in which 0.1 is 0.10000000149.
    initial = {name: float(f"{x:.7g}") for name, x in run.settings["hyperparams"].items()}
    return {name: value for name, value in (values | initial).items() if value is not None}
