"""Putting a checkpoint back into a run: at a resume, and at a rollback."""

import contextlib

import numpy as np

from ..._util.log import logger
from ..._util.trees import named
from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.formats.format5 import STATE_PARTS
from ...parallel.live_state import LiveState
from ...step.optimizers import hyperparams
from ..experiment import check_changes, check_settings
from ..hooks.events import Event
from ..run import Run


def load_state(checkpoint: Checkpoint, live: LiveState) -> None:
    """Loads the arrays on the devices. The state must have the checkpoint's form."""
    live.assign("step", {"": np.int32(checkpoint.contents["step"])})
    for part in STATE_PARTS:
        is_loaded = live.load(checkpoint, part, cast=False)
        if part == "average" and not is_loaded:
            live.assign("average", named(live.without_constants("params")))


class Restored:
    """Loads a checkpoint into a run, all but its callbacks' states, its journal and its limits.

    `announce` then tells the callbacks.
    """

    def __init__(self, run: Run, checkpoint: Checkpoint) -> None:
        self.saved = saved = checkpoint.saved_run()
        before, now = saved.experiment, run.experiment
        check_settings(checkpoint, run.learner, run.reader, before, now)
        run.freezing.load(saved.unfreezing)
        check_changes(checkpoint, run.learner, run.reader, before, now)
        run.progress.load(saved.progress)
        run.stats.load(saved.stats, checkpoint.path)
        if before["dense"] != now["dense"]:
            logger.warning("The dataflow's stages have changed. Replaying the current pass.")
            with contextlib.closing(run.reader):
                run.progress.position = run.reader.relocate_position(run.progress.position)
        load_state(checkpoint, run.learner.live)
        run.learner.live.resume_hidden(checkpoint)
        self._replaced = self._take_new_initial_values(run)

    def _take_new_initial_values(self, run: Run) -> dict[str, float]:
        """Applies the hyperparameters that the script has changed. Returns their saved values."""
        replaced = {}
        for name, new in run.experiment["hyperparams"].items():
            if self.saved.experiment["hyperparams"].get(name, new) != new:
                found = hyperparams.lookup(run.learner.state.opt_state, name)
                replaced[name] = float(found.value)
                run.learner.live.assign("opt_state", {found.path: new})
        return replaced

    def announce(self, run: Run, kind: str, text: str = "") -> None:
        replaced, self._replaced = self._replaced, {}
        run.emit(Event(kind, run.progress.step, text, replaced=replaced))
        for name, saved in replaced.items():
            old, new = (
                self.saved.experiment["hyperparams"][name],
                run.experiment["hyperparams"][name],
            )
            news = f"The initial {name} was {old:g} and is now {new:g}"
            if run.hyperparams[name] != new:
                logger.warning("%s, but its schedule has taken over and still decides.", news)
            else:
                instead = f" in place of {saved:g}" if saved != old else ""
                logger.warning("%s, which takes effect%s.", news, instead)
