"""Putting a checkpoint back into a run: at a resume, and at a rollback."""

import contextlib

import numpy as np

from ..._util.log import logger
from ..._util.trees import named
from ...checkpoint.checkpoint import Checkpoint, DamagedCheckpoint
from ...checkpoint.formats.format6 import FROZEN_SUMS, STATE_PARTS
from ...checkpoint.frozen_sums import FrozenSums
from ...parallel.live_state import LiveState
from ...step.optimizers import hyperparams
from ..hooks.events import Event
from ..run import Run
from .changes import check_settings, check_state


def load_state(checkpoint: Checkpoint, live: LiveState, with_frozen: bool = True) -> None:
    """Loads the arrays on the devices. The state must have the checkpoint's form."""
    trained = {name: name for name in named(live.without_constants("params"))}
    live.assign("step", {"": np.int32(checkpoint.contents["step"])})
    for part in STATE_PARTS:
        sources = trained if part == "params" and not with_frozen else None
        is_loaded = live.load(checkpoint, part, sources, cast=False)
        if part == "average" and not is_loaded:
            live.assign("average", named(live.without_constants("params")))


def _check_scripts_frozen(checkpoint: Checkpoint, live: LiveState, damage: Exception) -> None:
    """The script's frozen weights stand in for damaged files if they have the saved values."""
    if FrozenSums()(named(live.constants)) != checkpoint.contents[FROZEN_SUMS]:
        raise DamagedCheckpoint(f"{damage} The script's frozen weights are not the saved ones.")
    logger.warning(
        "The frozen weights in %s are damaged. The script has the same ones, which are saved anew.",
        checkpoint.path,
    )


class Restored:
    """Loads a checkpoint into a run, all but its callbacks' states, its journal and its limits.

    `announce` then tells the callbacks. `damage` is what is wrong with its frozen weights' files.
    """

    def __init__(self, run: Run, checkpoint: Checkpoint, damage: Exception | None = None) -> None:
        self.saved = saved = checkpoint.saved_run()
        before, now = saved.experiment, run.settings
        check_settings(checkpoint, before, run)
        run.freezing.load(saved.unfreezing)
        check_state(checkpoint, run.learner)
        run.progress.load(saved.progress)
        run.stats.load(saved.stats, checkpoint.path)
        if before["dense"] != now["dense"]:
            logger.info("The dataflow's stages have changed. Replaying the current pass.")
            with contextlib.closing(run.reader):
                run.progress.position = run.reader.relocate_position(run.progress.position)
        if damage is not None:
            _check_scripts_frozen(checkpoint, run.learner.live, damage)
        load_state(checkpoint, run.learner.live, with_frozen=damage is None)
        run.learner.live.resume_hidden(checkpoint)
        self._replaced = self._take_new_initial_values(run)

    def _take_new_initial_values(self, run: Run) -> dict[str, float]:
        """Applies the hyperparameters that the script has changed. Returns their saved values."""
        replaced = {}
        for name, new in run.settings["hyperparams"].items():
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
                run.settings["hyperparams"][name],
            )
            news = f"The initial {name} was {old:g} and is now {new:g}"
            if run.hyperparams[name] != new:
                logger.warning("%s, but its schedule has taken over and still decides.", news)
            else:
                instead = f" in place of {saved:g}" if saved != old else ""
                logger.warning("%s, which takes effect%s.", news, instead)
