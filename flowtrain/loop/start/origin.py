"""Where a run starts from: afresh, from its own newest checkpoint, or from `session_init`."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from ..._util.log import logger
from ...checkpoint.checkpoint import Checkpoint, DamagedCheckpoint
from ...checkpoint.formats import format6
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
        changes: How `session_init` differs from what the run in the folder began with.
        is_replaceable: True if another experiment takes that run's place, since it had no saver.
        damage: What is wrong with the checkpoint's frozen weights, which the script must supply.
    """

    def __init__(
        self,
        stores: RunCheckpoints,
        init: SaverRestore | Branch | ParamRestore | None,
        resume: bool | Literal["anyway"],
        afresh: bool = False,
    ) -> None:
        folder = stores.folder
        self._folder, self._stores, self._init, self._resume = folder, stores, init, resume
        self.damage: DamagedCheckpoint | None = None
        self._own = None if afresh else self._own_checkpoint()
        saved = self._own.saved_run() if self._own else None
        self.rollback = rollback.interrupted(stores, saved) if saved else None
        if self.rollback is not None:
            self._own = self._newest(up_to=self.rollback["step"])
            saved = self._own.saved_run() if self._own else None
        self.changes, used = self._compare_init(saved)
        self.record = format6.Origin(
            parent=saved.origin["parent"] if saved else None,
            session_inits=used,
            slurm_job=slurm.job_id(),
            has_saver=bool(saved and saved.origin["has_saver"]),
        )
        self.is_replaceable = bool(saved) and not self.record["has_saver"] and resume != "anyway"
        self.checkpoint = None if self.uses_init else self._own
        if self.uses_init and isinstance(init, SaverRestore):
            self.checkpoint = open_checkpoint(init.path, together=True)
        self.parent = self._parent(init) if self.uses_init and isinstance(init, Branch) else None
        if self.parent is not None:
            path, step = path_text(self.parent.path), self.parent.contents["step"]
            self.record["parent"] = format6.Parent(path=path, step=step)
        if self.uses_init:
            self.rollback = self.damage = None
        elif init is not None and not self.changes:
            logger.info("The run has used %s already, so its own checkpoint wins.", init)

    def _compare_init(self, saved: format6.SavedRun | None) -> tuple[list[str], list[str]]:
        """Sets `uses_init`. Returns the changes, and the names of all that the run has used."""
        init, folder = self._init, self._folder.path
        used = saved.origin["session_inits"] if saved else []
        names = path_aliases(init, folder) if init else []
        is_new = init is not None and not set(names) & set(used)
        is_inside = isinstance(init, SaverRestore) and folder.resolve() in (
            init.path.resolve(),
            *init.path.resolve().parents,
        )
        self.uses_init = is_new and (saved is None or is_inside)
        if is_new and not self.uses_init:
            return [f"it did not begin with {init}"], names
        # A `SaverRestore` only brings a run here, so it may be left out afterwards.
        if saved and init is None and used and not used[-1].startswith("SaverRestore"):
            was_compared = saved.experiment["update"] is not None  # as it is since format 6
            return [f"it began with {used[0]}, and now has no session_init"] * was_compared, []
        return [], [*used, *(name for name in names if name not in used)]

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
        if (self.uses_init or self.damage) and isinstance(self._init, ParamRestore):
            return self._init._select(weights)[0]
        if self.damage and isinstance(self._init, SaverRestore | Branch):
            return inherit.weights(open_checkpoint(self._init.path, together=True), weights)
        if self.damage:
            return {}
        # The checkpoint is loaded later, but it decides which integer arrays are parameters.
        return self.checkpoint.read("params", only=weights.optional) if self.checkpoint else {}

    @property
    def continues_own_run(self) -> bool:
        """True if the checkpoint belongs to the run in this folder, and not to another."""
        return self.checkpoint is not None and (
            self.checkpoint is self._own or self._is_here(self.checkpoint)
        )

    def _own_checkpoint(self) -> Checkpoint | None:
        # A requeued job runs the same command, which must not start over each time.
        if not (self._resume or slurm.is_restart_of(slurm.job_id())):
            return None
        if (newest := self._stores.regular.newest_good(scope="contents", quiet=True)) is None:
            return None
        origin = newest.origin
        if not (self._resume or slurm.is_restart_of(origin["slurm_job"])):
            return None
        is_finished = processes.gather(self._folder.is_marked_finished())[0]
        if is_finished and not origin["has_saver"] and self._resume != "anyway":
            return None
        return self._newest()

    def _newest(self, up_to: float = math.inf) -> Checkpoint | None:
        """All of a run's checkpoints share the files of its frozen weights, and so their damage."""
        store = self._stores.regular
        try:
            return store.newest_good(up_to)
        except DamagedCheckpoint as error:
            found = store.newest_good(up_to, scope="trained")
            if found is None or format6.FROZEN_SUMS not in found.contents:
                raise
            self.damage = error
            return found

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
