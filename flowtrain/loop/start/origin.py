"""Where a run starts from: afresh, from its own newest checkpoint, or from `session_init`."""

from collections.abc import Mapping
from typing import Any

from ..._util.log import logger
from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.formats import format5
from ...checkpoint.store import CHECKPOINTS, RunCheckpoints, open_checkpoint
from ...cluster import slurm
from ...model.networks.network import Wanted
from ...parallel import processes
from ...rundir.storage.locations import path_text
from ...weights.restore import Branch, ParamRestore, SaverRestore, path_aliases
from . import inherit, rollback


class Origin:
    """Chooses the starting point, and writes nothing until `arrange_folder` is called.

    Attributes:
        checkpoint: The checkpoint to restore the whole run from, if any.
        parent: The checkpoint that a new `Branch` begins from.
        uses_init: True if `session_init` is new to this run. One that it has used is ignored.
        record: What checkpoints record, so that a later launch can tell that.
        rollback: A rollback that a kill interrupted before its checkpoint. It must be completed.
    """

    def __init__(
        self,
        stores: RunCheckpoints,
        init: SaverRestore | Branch | ParamRestore | None,
        resume: bool,
    ) -> None:
        folder = stores.folder
        self._folder, self._stores, self._init, self._resume = folder, stores, init, resume
        self._own = self._own_checkpoint()
        saved = self._own.saved_run() if self._own else None
        self.rollback = rollback.interrupted(stores, saved) if saved else None
        if self.rollback is not None:
            self._own = stores.regular.newest_good(up_to=self.rollback["step"])
            saved = self._own.saved_run() if self._own else None
        used = saved.origin["session_inits"] if saved else []
        names = path_aliases(init, folder.path) if init else []
        self.uses_init = init is not None and not set(names) & set(used)
        used += [name for name in names if name not in used]
        self.record = format5.Origin(
            parent=saved.origin["parent"] if saved else None,
            session_inits=used,
            slurm_job=slurm.job_id(),
            has_saver=True,
        )
        self.checkpoint = None if self.uses_init else self._own
        if self.uses_init and isinstance(init, SaverRestore):
            self.checkpoint = open_checkpoint(init.path, together=True)
        self.parent = self._parent(init) if self.uses_init and isinstance(init, Branch) else None
        if self.parent is not None:
            path, step = path_text(self.parent.path), self.parent.contents["step"]
            self.record["parent"] = format5.Parent(path=path, step=step)
        if self.uses_init:
            self.rollback = None
        elif init is not None:
            logger.info("The run has used %s already, so its own checkpoint wins.", init)

    def _parent(self, branch: Branch) -> Checkpoint:
        parent = open_checkpoint(branch.path, together=True)
        if self._is_here(parent):
            raise ValueError(
                f"{branch} begins a new run, but log_dir is its parent's. Give it a log_dir of its "
                "own. To go back to that checkpoint within this run, use SaverRestore."
            )
        return parent

    def _is_here(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.path.resolve().parent.parent == self._folder.path.resolve()

    def pretrained(self, weights: Wanted) -> Mapping[str, Any]:
        """The arrays of `session_init` that replace some of the model's initial `weights`."""
        if self.parent is not None:
            return inherit.weights(self.parent, weights)
        if self.uses_init and isinstance(self._init, ParamRestore):
            return self._init._select(weights)[0]
        # The checkpoint is loaded later, but it decides which integer arrays are parameters.
        return self.checkpoint.read("params", only=weights.optional) if self.checkpoint else {}

    @property
    def continues_own_run(self) -> bool:
        """True if the checkpoint belongs to the run in this folder, and not to another."""
        return self.checkpoint is not None and (
            self.checkpoint is self._own or self._is_here(self.checkpoint)
        )

    def _own_checkpoint(self) -> Checkpoint | None:
        if self._resume:
            return self._stores.regular.newest_good()
        # A requeued job runs the same command, which must not start over each time.
        newest = slurm.is_restart_of(slurm.job_id()) and self._stores.regular.newest_good()
        if newest and slurm.is_restart_of(newest.saved_run().origin["slurm_job"]):
            return newest
        return None

    def arrange_folder(self) -> None:
        """Makes the locked folder agree with the start. It deletes nothing but unfinished saves."""
        processes.barrier()  # every process has read what it needs
        if processes.is_chief():
            self._arrange()
        processes.barrier()

    def release(self) -> None:
        """Frees the local disk of what was downloaded for the start."""
        for checkpoint in filter(None, (self._own, self.checkpoint, self.parent)):
            checkpoint.copy.release()
        if isinstance(self._init, ParamRestore):
            self._init._release()

    def _arrange(self) -> None:
        stores, source = self._stores, self.checkpoint
        if self._own is not None and source is None:
            raise ValueError(
                f"{self._folder.path} holds a run that did not begin with {self._init}. To resume "
                "it, remove session_init; to start anew, use another log_dir or resume=False."
            )
        stores.regular.remove_unfinished()
        if self.rollback is not None and source is not None:
            stores.move_later_aside(source.order, with_best=False)
        for checkpoint in stores.regular.checkpoints():
            if self._own is not None and checkpoint.order > self._own.order:
                stores.regular.set_aside_damaged(checkpoint)
        if source is None or not self.continues_own_run:
            if aside := stores.move_run_aside(with_commands=source is not None or not self._resume):
                logger.warning("Moved the earlier run to %s.", aside)
        elif self.uses_init:
            step, number = source.order
            is_regular = source.path.parent.name == CHECKPOINTS
            rollback.forget(self._folder.path)
            if aside := stores.move_later_aside((step, number if is_regular else 0), True):
                logger.warning("Moved the checkpoints after step %d to %s.", step, aside)
            self._folder.unmark_finished()
