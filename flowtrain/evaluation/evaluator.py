"""Running a run's model over a dataflow, for inferencers."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from .._util.checks import choices
from .._util.trees import named, typed_like
from ..dataflow.core.batches import has_rows
from ..dataflow.core.node import WHOLE
from ..dataflow.identity import check_same_classes
from ..dataflow.iterables import check_rereadable, reader_for
from ..dataflow.reader import Reader, check_ends
from ..loop.feed import check_same_batches
from ..loop.hooks.callback_api import TrainerHandle
from ..loop.run import Interrupted, Run
from ..model.context import Forward
from ..model.state import Batch, Params, TrainState
from ..parallel import processes
from ..parallel.live_state import with_values
from ..step.draws import Draws
from ..step.evaluation import Job
from ..weights.restore import ParamRestore
from .inference import Programs
from .inferencer import Inferencer, during_pass, reads_outputs, reads_values

_MOST_READERS = 8
_BATCHES_BETWEEN_EXCHANGES = 8
_UNDEFINED = ArithmeticError, LookupError, ValueError  # as a metric raises for too few examples


class PassOptions(NamedTuple):
    """The keyword arguments of `trainer.evaluate`, which documents them."""

    fn: Forward | None = None
    averaged: bool = True
    prefix: str = "validation"
    trial: bool = False
    carry: bool = False


class _Values(Mapping[str, Any]):
    """What `loss` returned, or None if it was not run."""

    def __init__(self, values: dict[str, Any] | None) -> None:
        self._values = values

    def _all(self) -> dict[str, Any]:
        if self._values is None:
            raise TypeError(
                "An inferencer reads the values of loss(), which was not run for it. Set "
                "reads_values = True in the class that defines its update."
            )
        return self._values

    def __getitem__(self, name: str) -> Any:
        if name not in (values := self._all()):
            raise KeyError(f"loss() returns no {name!r}. {choices(name, values)}")
        return values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all())

    def __len__(self) -> int:
        return len(self._all())


class Evaluator:
    """Makes validation passes and predictions with a run's weights.

    Attributes:
        saved_params: If set, the evaluation weights of a checkpoint that is being scored.
    """

    is_brief = False  # True to cut each pass as short as a trial, and still log it

    def __init__(self, run: Run) -> None:
        self._run, self._programs = run, Programs(run.learner.trainable)
        self._readers: dict[tuple[int, bool], tuple[Any, Reader]] = {}
        self._borrowed: TrainState | None = None
        self.saved_params: Params | None = None

    def state(self, averaged: bool) -> TrainState:
        """What inference needs of the state. With `averaged`, it has the evaluation weights."""
        if self._borrowed is not None:
            return self._borrowed
        state, trainable = self._run.learner.state, self._run.learner.trainable
        params = state.params
        if averaged and self.saved_params is not None:
            params = self.saved_params
        elif averaged:
            params = trainable.evaluation_params(state)
        return trainable.for_evaluation(state, jax.tree.map(typed_like, state.params, params))

    @contextlib.contextmanager
    def using(self, weights: ParamRestore) -> Iterator[None]:
        """In this context, inference uses these weights in place of the live ones."""
        if not isinstance(weights, ParamRestore):
            raise TypeError(f"weights must be a ParamRestore(path), but it is {weights!r:.80}.")
        learner, state = self._run.learner, self.state(averaged=False)
        arrays, extra = (
            weights._select_all(learner.trainable.weights(learner.state)),
            weights._extra(),
        )
        # Without it the state has none, which is an error only for a model that reads it.
        has_extra = all(map(weights._ignores_extra, named(state.extra).keys() - extra.keys()))
        borrowed = state._replace(
            params=with_values(state.params, arrays),
            model_state=with_values(state.model_state, arrays),
            extra=with_values(state.extra, extra) if has_extra else None,
        )
        outer, self._borrowed = self._borrowed, borrowed
        try:
            yield
        finally:
            self._borrowed = outer

    def predict(self, batch: Batch, fn: Forward | None, averaged: bool, seed: int | None) -> Any:
        run = self._run
        if seed is None:
            draws = Draws.fresh(run.learner.trainable.seed, *run.hooks.next_prediction())
        else:
            draws = Draws.seeded(seed)
        run.timer.wait_for(run.learner.state.step)
        return self._programs[Job(fn)](self.state(averaged), batch, draws)[0]

    def evaluate(
        self, trainer: TrainerHandle, ds: Any, given: Any, options: PassOptions, name: str
    ) -> dict[str, float]:
        """Makes one pass, which is called `name` in the names of files."""
        run, inferencers, prefix = self._run, _check_inferencers(given), options.prefix
        name += "" if self._borrowed is None else "-restored"
        run.stats.flush()  # a NaN ends the run before a long validation, not after it
        with during_pass(
            trainer=trainer, runner_prefix=prefix, in_trial=options.trial, pass_name=name
        ):
            if options.trial:
                with run.stats.capturing():
                    stats = self._try(ds, inferencers, options)
            elif self.is_brief:
                stats = self._try(ds, inferencers, options)
            else:
                self._feed(ds, inferencers, options, first_batch_only=False)
                stats = _merged_results(inferencers)
            directions = _declared_directions(inferencers)
        # A runner may log each stat under either name.
        for logged in (*stats, *(f"{prefix}_{stat}" for stat in stats)):
            run.stats.averaged[logged] = options.averaged
        for stat, higher in directions.items():
            for logged in (stat, f"{prefix}_{stat}"):
                run.monitors.set_direction(logged, maximize=bool(higher), final=True)
        return stats

    def _try(
        self, ds: Any, inferencers: Sequence[Inferencer], options: PassOptions
    ) -> dict[str, float]:
        """Runs only the first batch, unless some stat needs more to be defined."""
        self._feed(ds, inferencers, options, first_batch_only=True)
        stats = None
        with contextlib.suppress(*_UNDEFINED):
            stats = _merged_results(inferencers)
        if all(processes.gather(stats is not None)):
            return stats or {}
        self._feed(ds, inferencers, options, first_batch_only=False)
        try:
            return _merged_results(inferencers)
        except _UNDEFINED as error:
            error.add_note(
                "This was a trial before training, on all the validation data. Where a stat is "
                "undefined, have result() give NaN."
            )
            raise

    def _feed(
        self,
        ds: Any,
        inferencers: Sequence[Inferencer],
        options: PassOptions,
        first_batch_only: bool,
    ) -> None:
        job = job_for(inferencers, options)
        reader = self._reader(ds, whole_batches=job.keep_outputs)
        first = reader.first_batch(training=False)
        self._run.learner.trainable.check_inputs(first, allow_missing=True)
        # Where the fields differ in length, what is wrong may show only between batches.
        batches = [first] if first_batch_only and has_rows(first) else reader.evaluation_batches()
        for inferencer in inferencers:
            inferencer.reset()
        draws = Draws.seeded(self._run.learner.trainable.seed)
        each = self._programs[job].map(self.state(options.averaged), batches, draws)
        with contextlib.closing(each), self._run.timer.validating():
            for number, ((outputs, values), batch) in enumerate(each):
                self._stop_if_needed(number)
                for inferencer in inferencers:
                    inferencer.update(outputs, _Values(values if job.with_loss else None), batch)

    def _stop_if_needed(self, number: int) -> None:
        """A hook of the phase "evaluate" gives way to a signal or a rollback, and is run again."""
        run = self._run
        run.timer.heartbeats += 1
        exchange = number % _BATCHES_BETWEEN_EXCHANGES == 0
        if run.hooks.may_repeat and run.actions.must_interrupt(run.progress.step, exchange):
            raise Interrupted

    def _reader(self, ds: Any, whole_batches: bool) -> Reader:
        """Readers are kept, so that their worker processes live from pass to pass."""
        if (key := (id(ds), whole_batches)) not in self._readers:
            training_data, learner = self._run.config.dataflow, self._run.learner
            check_ends(ds)
            if ds is training_data:
                check_rereadable(ds, "Validating on the training data")
            check_same_classes(training_data, ds)
            if len(self._readers) == _MOST_READERS:
                self._readers.pop(next(iter(self._readers)))[1].close()
            share = WHOLE if whole_batches else learner.layout.share
            reader = reader_for(ds, learner.trainable.seed, share)
            check_same_batches(reader, training=False)
            self._readers[key] = ds, reader
        return self._readers[key][1]

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1][1].close()


def job_for(given: Any, options: PassOptions) -> Job:
    """What a pass must compute for some inferencers."""
    inferencers = _check_inferencers(given)
    return Job(
        options.fn,
        with_loss=options.carry or any(reads_values(one, options.fn) for one in inferencers),
        keep_outputs=any(map(reads_outputs, inferencers)),
        carry=options.carry,
    )


def _check_inferencers(given: Any) -> list[Inferencer]:
    listed = list(given) if isinstance(given, Sequence) else [given]
    if not listed or not all(isinstance(item, Inferencer) for item in listed):
        raise TypeError(
            "Validation needs instances of Inferencer, such as [ScalarStats('loss')], "
            f"but got {given!r:.80}."
        )
    return listed


def _declared_directions(inferencers: Sequence[Inferencer]) -> dict[str, bool]:
    found: dict[str, bool] = {}
    for inferencer in inferencers:
        if not isinstance(declared := getattr(inferencer, "higher_is_better", {}), Mapping):
            raise TypeError(
                f"{type(inferencer).__name__}.higher_is_better is {declared!r:.80}. It must name "
                "the stats, as in {'accuracy': True}."
            )
        found |= declared
    return found


def _merged_results(inferencers: Sequence[Inferencer]) -> dict[str, float]:
    stats: dict[str, float] = {}
    for inferencer in inferencers:
        result = inferencer.result()
        try:
            numbers = {name: float(value) for name, value in result.items()}
        except (AttributeError, TypeError, ValueError):
            raise TypeError(
                f"{type(inferencer).__name__}.result() must return a dict of numbers, such as "
                f"{{'accuracy': 0.9}}, but it returned {result!r:.80}."
            ) from None
        if repeated := sorted(numbers.keys() & stats.keys()):
            raise ValueError(f"Two inferencers log a stat named {repeated[0]!r}. Rename one.")
        stats |= numbers
    return stats
