"""Checkpoints: requested by callbacks, and taken once all hooks of the step have run."""

import math
import uuid
from collections.abc import Callable
from typing import Any

import jax

from .._util.checks import whole_number
from .._util.trees import named, with_named
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.constant_files import ConstantFiles
from ..checkpoint.formats import format6
from ..checkpoint.frozen_sums import FrozenSums
from ..checkpoint.staging import Spare, Staging, staging_limit
from ..checkpoint.store import RunCheckpoints, Store
from ..checkpoint.writer import PendingSave, Writer, explaining_failure
from ..learner.learner import Learner
from ..model.state import TrainState
from ..parallel import processes
from .actions import Actions, SaveBest
from .progress import Progress
from .stats.stats import Stats

EVERY_MINUTES = 15
Retention = tuple[int | None, float | None]
_Encoded = tuple[dict[str, Any], dict[str, Any]]  # checkpoint.json, and the arrays by their names


class Saving:
    """Collects the requests of one step, and starts their checkpoints together.

    Every run is saved by the clock and after an error, in an interim checkpoint that the next one
    replaces. It is also saved on a signal, at a pause and at its end, which only a saver keeps.

    Attributes:
        retention: How many regular checkpoints to keep, and one for every how many hours.
        has_saver: True once a callback has said that, or has asked for a checkpoint.
        every_seconds: The longest time between two checkpoints.
    """

    def __init__(
        self,
        stores: RunCheckpoints,
        learner: Learner,
        progress: Progress,
        stats: Stats,
        clock: Callable[[], float],
    ) -> None:
        self.stores, self._learner, self._progress, self._stats = stores, learner, progress, stats
        self.retention: Retention | None = None
        self.has_saver, self.every_seconds = False, 60.0 * EVERY_MINUTES
        self.writer, self._clock = Writer(), clock
        self._spare: Spare | None = None
        self._constant_files, self._frozen_sums = ConstantFiles(), FrozenSums()
        self._regular = self._is_kept = False
        self._best: dict[tuple[str, bool], SaveBest] = {}
        self.mark_saved()

    def _revision(self) -> tuple[int, ...]:
        return self._learner.live.revision, self._progress.epoch, len(self._progress.pending_hooks)

    def mark_saved(self) -> None:
        self._saved_revision = self._revision()
        self.restart_clock()

    def restart_clock(self) -> None:
        self._saved_at = self._clock()

    def is_overdue(self) -> bool:
        """The same in every process, since the clock is."""
        return self._clock() - self._saved_at >= self.every_seconds and not self.is_current

    @property
    def is_current(self) -> bool:
        """True if the run has not changed since its last regular checkpoint."""
        return self._revision() == self._saved_revision

    @property
    def has_requests(self) -> bool:
        return self._regular or bool(self._best)

    @property
    def must_be_finite(self) -> bool:
        """A checkpoint that nobody asked for must not end a run that has infinity on purpose."""
        return self.has_saver or bool(self._best)

    def reserve_memory(self) -> None:
        """Allocates the `Spare`, and again if the state's arrays change."""
        state = self._learner.live.donated
        if self._spare is None or not self._spare.suits(state):
            self._spare = None  # or there would be two for a moment
            self._spare = Spare(state)

    def reuse_constants(self, checkpoint: Checkpoint) -> None:
        """Notes that the constants have just been loaded from a checkpoint of this run."""
        self._constant_files.remember(
            named(self._learner.live.constants), checkpoint.specs("params")
        )
        self._constant_files.found_in(checkpoint.path, checkpoint.files)

    def request(self, keep: bool | None = None) -> None:
        """Without `keep` it is an interim checkpoint. By default, a saver keeps it."""
        self._regular = True
        self._is_kept |= self.retention is not None if keep is None else keep

    def request_to_keep(self) -> None:
        self.has_saver = True
        self.request(keep=True)

    def request_if_unsaved(self) -> None:
        if not self.is_current:
            self.request()

    def request_best(self, request: SaveBest) -> None:
        self._best[request.stat, request.maximize] = request

    def cancel_requests(self) -> None:
        self._regular, self._is_kept, self._best = False, False, {}

    def prepare(self) -> None:
        """Waits for the last save and archives the stats. Call it before the run is described."""
        self.writer.wait()
        folder = self.stores.folder
        if processes.is_chief():
            with explaining_failure(self._progress.step, folder.path, folder.lock):
                folder.lock.check()
                self._stats.history.archive(folder)

    def start(self, run: format6.SavedRun, is_last: bool) -> None:
        """Begins every requested checkpoint. Only the copy off the devices holds training up.

        `is_last` is True from the last validation of a run that has ended in mid-epoch.
        """
        live, origins, files = self._learner.live, self._stats.origins, self._constant_files
        self.reserve_memory()
        copies = self._spare.copies(live.donated) if self._spare else {}
        mine = uuid.uuid4().hex, list(origins), files.are_untouched(), staging_limit()
        tags, measured, untouched, limits = zip(*processes.gather(mine), strict=True)
        if not untouched[0]:
            files.remember({}, {})
        staging = Staging(min(limits))  # all processes must group the arrays alike
        folder, constants = self.stores.folder, named(live.constants)
        saves: list[PendingSave] = []

        def add(store: Store, encoded: _Encoded, retention: Retention) -> None:
            contents, arrays = encoded
            arrays = {name: copies.get(id(array), array) for name, array in arrays.items()}
            tag = f"{tags[0]}-{len(saves)}"
            saves.append(
                PendingSave(
                    store, folder, tag, contents, arrays, constants, files, staging, *retention
                )
            )

        # Best ones go first: a regular checkpoint must not get ahead of them.
        for stat, value, maximize, averaged, weights_only in self._best.values():
            # A callback may have changed the weights since the stat was measured.
            state = origins[stat] if all(stat in names for names in measured) else live.state
            best = format6.Best(stat=stat, value=value, averaged=averaged, is_last=is_last)
            encoded = self._encode(state, None if weights_only else run, best)
            add(self.stores.best(stat, maximize), encoded, (1, None))
        if self._regular:
            contents, arrays = self._encode(live.state, run, None)
            contents[format6.INTERIM] = not self._is_kept
            contents[format6.FROZEN_SUMS] = self._frozen_sums(constants)
            add(self.stores.regular, (contents, arrays), self.retention or (None, None))
            self.mark_saved()
        self.cancel_requests()
        self.writer.finish(saves)

    def _encode(
        self, weights_of: TrainState, run: format6.SavedRun | None, best: format6.Best | None
    ) -> _Encoded:
        """The optimizer's state is the present one. With no `run`, it is left out."""
        live, trainable = self._learner.live, self._learner.trainable
        now = live.state
        state = _typed_like(now._replace(), weights_of._replace(opt_state=now.opt_state))
        evaluation = trainable.evaluation_params(state)
        evaluation = with_named(evaluation, live.equal_constants(named(evaluation)))
        if run is None:
            state = state._replace(opt_state=None, loss_scale=None)
        contents, arrays = format6.encode(self._progress.step, state, evaluation, run, best)
        return contents, arrays if run is None else arrays | live.hidden_arrays(weights_of)


def _typed_like(state: TrainState, earlier: TrainState) -> TrainState:
    """Casts `earlier` to the dtypes of `state`: a parameter may have been widened since."""
    typed: TrainState = jax.tree.map(
        lambda now, then: then if then.dtype == now.dtype else then.astype(now.dtype),
        state,
        earlier,
    )
    return typed


class Checkpoints:
    """What a saver needs besides `request_save`. A trainer has it as `checkpoints`."""

    def __init__(self, saving: Saving, actions: Actions, stats: Stats) -> None:
        self._saving, self._actions, self._stats = saving, actions, stats

    def keep(
        self,
        last: int | None,
        every_n_hours: float | None = None,
        *,
        save_every_minutes: float | None = EVERY_MINUTES,
    ) -> None:
        """Sets how many checkpoints are kept. Call it in `on_setup`.

        Args:
            last: How many of the newest to keep, or None for all.
            every_n_hours: Also keeps one older checkpoint for every so many hours.
            save_every_minutes: The longest time without a checkpoint, or None for no limit.
        """
        retention = None if last is None else whole_number("last", last), every_n_hours
        if self._saving.retention not in (None, retention):
            raise ValueError(
                "Two ModelSavers would share one folder but keep different checkpoints. Use one: "
                "PeriodicTrigger(ModelSaver(), every_k_steps=..., every_k_epochs=...)."
            )
        self._saving.retention, self._saving.has_saver = retention, True
        self._saving.every_seconds = 60 * (save_every_minutes or math.inf)

    @property
    def enabled(self) -> bool:
        """True once `keep` has been called, or a requested checkpoint has been taken."""
        return self._saving.has_saver

    @property
    def max_to_keep(self) -> int | None:
        """How many of the newest checkpoints are kept, or None for all."""
        return self._saving.retention[0] if self._saving.retention else None

    @property
    def is_current(self) -> bool:
        """True if the newest checkpoint has the run as it now stands."""
        return self._saving.is_current

    def request_best(
        self, stat: str, value: float, *, maximize: bool = False, weights_only: bool = False
    ) -> None:
        """Asks for a checkpoint that replaces the one in `<log_dir>/min-<stat>`.

        It has the weights as they were when the stat was put at this step.

        Args:
            stat: The stat's name.
            value: Its new best value.
            maximize: Uses `max-<stat>` instead.
            weights_only: Leaves out all but the model, so that it suits `ParamRestore` alone.
        """
        self._saving.stores.best(stat, maximize)  # which refuses a folder that another stat has
        averaged = stat not in self._stats.stats_without_ema
        self._actions.put(SaveBest(stat, float(value), maximize, averaged, weights_only))

    def best_value(self, stat: str, *, maximize: bool = False) -> float | None:
        """Reads the value of the best checkpoint on the disk. Call it in the chief only.

        Args:
            stat: The stat's name.
            maximize: Looks in `max-<stat>` and not in `min-<stat>`.

        Returns:
            The value, or None if there is no such checkpoint yet.
        """
        self._saving.writer.wait()
        return self._saving.stores.best(stat, maximize).best_value(stat, maximize)
