"""Where a run starts from: afresh, from its own newest checkpoint, or from `session_init`."""

from typing import TYPE_CHECKING

from ..device import processes
from ..storage.checkpoint import Checkpoint
from ..storage.restore import ParamRestore, SaverRestore, spellings
from ..storage.store import open_checkpoint
from . import slurm, snapshot
from .callback import Builtin
from .log import logger

if TYPE_CHECKING:
    from .loop import Run


class Start:
    """Loads the state, writing nothing. `arrange_folder` later makes the folder agree with it."""

    def __init__(self, run: "Run", init: SaverRestore | ParamRestore | None, resume: bool) -> None:
        self._run, self._init, self._resume = run, init, resume
        run.folder.note_newest()
        self._own = self._own_checkpoint(resume)
        used = snapshot.saved(self._own, "origin")["session_inits"] if self._own else []
        names = spellings(init, run.folder.path) if init else []
        self._obeys = init is not None and not set(names) & set(used)
        used += [name for name in names if name not in used]
        run.origin = {"session_inits": used, "slurm_job": slurm.job_id()}
        self._source = None if self._obeys else self._own
        if self._obeys and isinstance(init, SaverRestore):
            self._source = open_checkpoint(init.path)
        elif self._obeys and isinstance(init, ParamRestore):
            run.learner.load_weights(init._select(run.learner.weights())[0])
        self.restored = snapshot.Restored(run, self._source) if self._source else None
        if self._source is not None:
            logger.info("Restored step %d from %s.", run.clock.step, self._source.path)
            if not self._belongs_to_run(self._source):
                for callback in run.hooks.of_type(Builtin):
                    callback._forked()
        if init is not None and not self._obeys:
            logger.info("The run has used %s already, so its own checkpoint wins.", init)

    def _own_checkpoint(self, resume: bool) -> Checkpoint | None:
        store = self._run.folder.checkpoints
        if resume:
            return store.newest_good()
        # A requeued job runs the same command, which must not start over each time.
        if slurm.is_restart_of(slurm.job_id()) and (newest := store.newest_good()):
            return (
                newest
                if slurm.is_restart_of(snapshot.saved(newest, "origin")["slurm_job"])
                else None
            )
        return None

    def arrange_folder(self) -> None:
        """Called with the folder locked. It deletes nothing but unfinished saves."""
        processes.barrier()  # every process has read what it needs
        if self._run.is_chief:
            self._arrange()
        # Saved at once, with the note that it was obeyed, so that no restart obeys it again.
        self._run.saving.unsaved = self._obeys and self._source is not None
        processes.barrier()

    def _arrange(self) -> None:
        folder, source = self._run.folder, self._source
        if self._own is not None and source is None:
            raise ValueError(
                f"{folder.path} holds a run that did not begin with {self._init}. To resume it, "
                "remove session_init; to start anew, use another log_dir or resume=False."
            )
        folder.checkpoints.remove_unfinished()
        for checkpoint in folder.checkpoints.checkpoints():
            if self._own is not None and checkpoint.order > self._own.order:
                folder.checkpoints.set_aside_damaged(checkpoint)
        if source is None or not self._belongs_to_run(source):
            if aside := folder.move_run_aside(keep_commands=self._resume and source is None):
                logger.warning("Moved the earlier run to %s.", aside)
        elif self._obeys:
            order = (
                source.order if source.path.parent.name == "checkpoints" else (source.order[0], 0)
            )
            if aside := folder.move_later_aside(order):
                logger.warning("Moved the checkpoints after step %d to %s.", order[0], aside)
        if self._obeys and source is not None:
            folder.unmark_finished()

    def _belongs_to_run(self, source: Checkpoint) -> bool:
        return (
            source.path.resolve().parent.parent == self._run.folder.path.resolve()
            or source is self._own
        )
