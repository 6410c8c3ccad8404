"""The update of a `ModelDesc`: its `train_step`, then loss scaling, averaging and extra state."""

from dataclasses import dataclass
from typing import Any

import jax

from .._util.classes import overrides
from .._util.trees import check_fits, describe, named, typed_like
from ..model.context import Step
from ..model.desc import ModelDesc
from ..model.state import Batch, TrainState, Tree, merge_rows, split_rows, unwrap_extra
from . import ema, hyperparams, loss_scale
from .context import TrainStepContext
from .frozen import split_frozen
from .gradients import Gradients
from .optimizers import Optimizers
from .parts import Spread
from .train_step import Seen, Update, Updater


@dataclass(eq=False)
class ModelUpdater(Updater):
    model: ModelDesc
    gradients: Gradients
    optimizers: Optimizers
    seed: int
    ema_decay: float | None
    log_grad_norm: bool

    def __post_init__(self) -> None:
        self.per_example = self.gradients.per_example
        self.reads_step = overrides(self.model, "update_extra", ModelDesc)

    def __call__(self, state: TrainState, batch: Batch, observed: bool) -> tuple[Update, Seen]:
        ctx = self._context(state, batch, observed)
        new, means, scratch = ctx.run(self.model.train_step, state, batch)
        new, settings = self._next_state(state, new, scratch.finite)
        return Update(new, means, settings, scratch.grads, ctx.fractions, scratch.finite), ctx.seen

    def finish(self, update: Update, step: Step) -> TrainState:
        state = update.state
        extra = checked_extra(state.extra, self.model.update_extra(state.extra, step))
        if state.loss_scale is not None:
            extra = loss_scale.unless_overflow(update.is_kept, extra, state.extra)
        return state._replace(extra=extra)

    def _context(self, state: TrainState, batch: Batch, observed: bool) -> TrainStepContext:
        return TrainStepContext(
            self.gradients, self.optimizers, self.seed, state, batch, self.log_grad_norm, observed
        )

    def _next_state(
        self, old: TrainState, new: TrainState, finite: jax.Array
    ) -> tuple[TrainState, dict[str, Any]]:
        """Returns the next state, without the frozen parameters, and the settings to log."""
        old, new = (split_frozen(state, self.gradients.frozen)[0] for state in (old, new))
        check_fits("state", old._asdict(), new._asdict())
        new = jax.tree.map(typed_like, old, new)
        settings = hyperparams.logged_each_step(new.opt_state)
        if old.loss_scale is not None:
            settings["loss_scale"] = old.loss_scale["scale"]
            new = loss_scale.unless_overflow(finite, new, old)
            new = new._replace(loss_scale=loss_scale.adjusted(old.loss_scale, finite))
        new = new._replace(step=old.step + 1)
        if self.ema_decay is not None:
            new = new._replace(
                average=ema.update(old.average, new.params, self.ema_decay, new.step)
            )
        return new, settings

    def written_params(self, spread: Spread, state: TrainState, batch: Batch) -> set[str]:
        """The parameters that `train_step` replaces. A custom step may write to frozen ones."""
        written: set[str] = set()

        def note_written(shared: TrainState, sliced: tuple[Batch, Tree]) -> tuple[None, None]:
            batch, old = sliced[0], merge_rows(shared, sliced[1])
            new = self._context(old, batch, False).run(self.model.train_step, old, batch)[0]
            before = named(old.params)
            written.update(name for name, x in named(new.params).items() if x is not before[name])
            return None, None

        shared, rows = split_rows(state, self.per_example)
        jax.eval_shape(spread(note_written), shared, (batch, rows))
        return written


def checked_extra(old: Tree, returned: Tree) -> Tree:
    new = unwrap_extra(returned)[0]
    before, after = named(old), named(new)
    for name in {**before, **after}:
        if name not in before or name not in after or before[name].shape != after[name].shape:
            was, now = (describe(x[name]) if name in x else "absent" for x in (before, after))
            raise ValueError(
                f"update_extra must return the whole extra state, shaped as init_extra made it, "
                f"but {name!r} was {was} and is now {now}."
            )
    check_fits("extra state", old, new)
    leaves = [typed_like(array, after[name]) for name, array in before.items()]
    return jax.tree.unflatten(jax.tree.structure(old), leaves)
