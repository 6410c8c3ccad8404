"""The training loop."""

import signal
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from .._util.log import logger
from ..cluster import supervised
from ..dataflow.iterables import RanOut
from ..parallel import processes
from ..rundir.lock import FolderLost
from . import commands
from .actions import (
    Action,
    Command,
    FolderGone,
    Pause,
    RollBack,
    Save,
    SaveBest,
    SetHyperparam,
    Signal,
    Stop,
)
from .feed import Feed, Stack
from .progress import RAN_OUT
from .run import Interrupted, Run, Stage
from .start import rollback
from .timer import COMPILING, DATA, DEVICE, LIVE_DATA, SAVING


class Loop:
    """Drives a run for one launch: takes steps, runs hooks, and applies the queued actions."""

    def __init__(self, run: Run) -> None:
        self._run, self._progress = run, run.progress
        self._feed: Feed | None = None
        # For each batch shape and treatment of the state so far, the operations in a step.
        self._programs: dict[Any, Callable[[], float]] = {}
        self._answers: list[Callable[[], None]] = []
        self._is_sound = False  # True if an exception has left the run between two whole steps
        self._hook_has_failed = False  # and if it came from a hook, which is still pending

    def run_until_ended(self) -> None:
        """Returns once the run has finished, paused or had a signal, and is on the disk."""
        try:
            self._apply_actions(exchange=True)
            while not self._progress.ended or not self._finish():
                self._go_on()
                if self._run.saving.is_overdue():
                    self._save_interim()
        except Exception:
            if self._is_sound and not self._run.stats.is_incomplete and processes.is_alone():
                self._settle_after_failure()
            raise
        finally:
            self.close_feed()

    def _save_interim(self) -> None:
        self._run.saving.request(keep=False)
        self._apply_actions(exchange=True)

    def save_if_unsaved(self) -> None:
        """Returns once the run as it stands is on the disk."""
        if not self._run.saving.is_current:
            self._save_interim()
        self._run.saving.writer.wait()

    def _settle_after_failure(self) -> None:
        """Saves the run. After a failed hook, it may also go on from memory.

        Several processes can do neither, since the others may be waiting for this one in a step.
        """
        run = self._run
        try:
            if self._hook_has_failed:
                run.stats.take_back_failed_hook()
            if run.progress.step:
                self.save_if_unsaved()
        except Exception as error:
            logger.error("Step %d could not be saved: %s", run.progress.step, error)
        else:
            run.stage = Stage.IDLE if self._hook_has_failed else run.stage

    def _go_on(self) -> None:
        run, progress = self._run, self._progress
        if progress.pending_hooks:  # a checkpoint was taken in the middle of them
            names = run.learner.metric_names
            self._run_hooks({name: run.monitors.get_latest(name) for name in names})
        elif progress.epoch_over:
            progress.begin_epoch()
            run.hooks.schedule_before_epoch()
            self._run_pending({})
            rollback.hold_settings(run, progress.step + 1)
            self._apply_actions(exchange=True)
        else:
            try:
                metrics = self._take_steps()
            except Interrupted:
                self.close_feed()
                self._apply_actions(exchange=True)
            except RanOut:
                logger.warning("The training data has ended, after step %d.", progress.step)
                progress.stop_reason = RAN_OUT
            except Exception:
                self._is_sound = True  # or its arrays are gone, and the save fails
                raise
            else:
                self._run_hooks(metrics)

    def _take_steps(self) -> Mapping[str, float]:
        """Makes one call to the devices, with as many steps as it may. It does not wait for it."""
        run, progress, timer = self._run, self._progress, self._run.timer
        round_end = run.learner.layout.round_end(progress.step)
        most = progress.steps_until(min(run.hooks.next_step(), round_end))
        stack, start, stop = self._take_batches(most)
        program = stack.shape, run.learner.live.treatment
        is_new = program not in self._programs
        timer.switch(COMPILING if is_new else DEVICE)
        results = run.learner.update(stack.batches, start, stop, progress.step)
        progress.advance(stop - start, stack.positions[stop - 1])
        supervised.tell(run.folder.path, step=progress.step)
        if is_new:
            self._programs[program] = run.learner.flop_counter(stack.batches)
        timer.count(stop - start, self._programs[program])
        timer.switch(DEVICE)
        if is_new and len(self._programs) == 1:
            timer.wait_for(results.metrics)  # its steps are not counted, so its time must not be
            timer.start()
        if is_new or progress.epoch_over:
            run.learner.check_replicas()
        run.hooks.schedule()
        return run.stats.put_steps(results, start, stop)

    def _take_batches(self, most: int) -> tuple[Stack, int, int]:
        run = self._run
        run.timer.switch(LIVE_DATA if run.reader.is_live else DATA)
        try:
            self._feed = self._feed or Feed(run.reader, run.learner, self._progress.position)
            for _ in range(self._progress.batches_to_skip):
                self._feed.take(1)
            return self._feed.take(most)
        finally:
            run.timer.switch(DEVICE)  # the watchdog may interrupt only the wait itself

    def _run_hooks(self, metrics: Mapping[str, float]) -> None:
        run = self._run
        # A live batch may depend on what `after_step` made of the step before.
        has_hooks = bool(
            self._progress.pending_hooks or (run.reader.is_live and run.learner.compiled.every)
        )
        if run.actions.is_exchange_due(run.progress.step, has_hooks):
            run.learner.live.share_metrics()
        if has_hooks:
            run.stats.flush_observed()
            self._run_pending(metrics)
            rollback.hold_settings(run, run.progress.step)
        run.stats.deliver_finished()
        self._apply_actions(exchange=has_hooks)

    def _run_pending(self, metrics: Mapping[str, float]) -> None:
        """A hook that raises stays pending. A resume can repeat it if it has changed nothing."""
        run, revision = self._run, self._run.learner.live.revision
        try:
            run.hooks.run_pending(metrics)
        except Interrupted:
            pass
        except Exception:
            has_acted = revision != run.learner.live.revision or run.actions.waiting(SetHyperparam)
            is_good = run.control.diverged_step is None and not run.actions.waiting(RollBack)
            self._is_sound = is_good and not has_acted and run.hooks.undo_failed_hook()
            self._hook_has_failed = True
            raise

    def _finish(self) -> bool:
        """Saves the ended run. Returns False if its last stats have led to a rollback instead."""
        run = self._run
        run.learner.live.share_metrics()
        run.stats.flush()
        run.learner.check_replicas()
        run.saving.request_if_unsaved()
        self._apply_actions(exchange=True)
        run.saving.writer.wait()
        processes.barrier()
        return self._progress.ended

    def _apply_actions(self, exchange: bool) -> None:
        saving = self._run.saving
        saving.writer.raise_if_failed()
        for action in self._run.actions.agreed(self._progress.step, exchange):
            self._apply(action)
        if saving.has_requests:
            self._save()
        while self._answers:  # each waits for its checkpoint, so that it survives a kill
            saving.writer.then(self._answers.pop(0))

    def _apply(self, action: Action) -> None:
        run, progress = self._run, self._progress
        match action:
            case FolderGone():
                raise FolderLost(run.folder.path)
            case RollBack():
                self.close_feed()
                rollback.roll_back(run, action)
            case SetHyperparam(name, value):
                run.set_hyperparam(name, value)
            case Command():
                answer = commands.obey(run, action)
                self._answers += [answer] if processes.is_chief() else []
            case Stop(reason):
                progress.stop_reason = progress.stop_reason or reason
            case Pause(reason):
                progress.pause_reason = reason
                run.saving.request()
            case Signal(number):
                progress.signals.append(signal.Signals(number))
            case SaveBest():
                run.saving.request_best(action)
            case Save():
                run.saving.request_to_keep()

    def _save(self) -> None:
        """A diverged state must never be saved, so it looks first, and acts on what turns up."""
        run, step = self._run, self._progress.step
        run.stats.flush()
        run.timer.switch(SAVING)
        run.learner.check_replicas()
        if run.saving.must_be_finite and not run.learner.is_finite():
            run.report_divergence(step, f"The state is not finite after step {step}.")
        if run.folder.lock.is_lost():
            run.actions.put(FolderGone())
        for action in run.actions.agreed(step, exchange=True):
            self._apply(action)
        run.stats.flush()
        run.saving.prepare()
        run.saving.start(run.describe(), is_last=run.before_last_validation is not None)
        run.saving.writer.then(
            partial(supervised.tell, run.folder.path, saved_step=self._progress.step)
        )
        run.timer.switch(DEVICE)

    def close_feed(self) -> None:
        feed, self._feed = self._feed, None
        if feed is not None:
            feed.close()
