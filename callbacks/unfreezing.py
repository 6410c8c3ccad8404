"""Starting to train frozen parameters in mid-run."""

from collections.abc import Sequence

from flowtrain._util.checks import whole_number
from flowtrain._util.log import logger
from flowtrain._util.text import some

from .base import Callback


class Unfreeze(Callback):
    """Starts to train some of the config's frozen parameters, once an epoch is over.

    The run keeps its step, its curves and the optimizer's state for the other parameters.

    The unfrozen parameters' moments start at zero. Adam and its kin, AMSGrad, AdaBelief, NovoGrad
    and Adafactor correct the bias from their own first step, and any other optimizer goes on with
    its shared count. The correction is only approximate if a global norm is taken after Adam, and
    not before it. With a 16-bit `precision`, they become float32.

    Args:
        patterns: Regular expressions, searched for in the parameters' paths as `freeze`'s are.
        after_epoch: The last epoch in which they stay frozen.

    Examples:
        >>> gradual = [Unfreeze("^backbone/layer4/", after_epoch=2), Unfreeze("^backbone/", 4)]
        >>> gradual[0].state_key
        'Unfreeze(2)'
    """

    phase, provides, runs_in_replay = "decide", (), True

    def __init__(self, patterns: str | Sequence[str], after_epoch: int) -> None:
        self._patterns = [patterns] if isinstance(patterns, str) else list(patterns)
        self._after_epoch = whole_number("after_epoch", after_epoch, minimum=0)
        self.state_key = f"{self.state_key}({after_epoch})"

    def on_setup(self) -> None:
        self.trainer.unfreeze(self._patterns, trial=True)
        self.before_epoch()  # a branch may begin after the epoch

    def before_train(self) -> None:
        progress = self.trainer.progress
        epochs_to_wait = self._after_epoch - self.epoch_num
        steps_to_wait = progress.steps_left_in_epoch + epochs_to_wait * progress.steps_per_epoch
        last = progress.last_step
        if epochs_to_wait >= 0 and last is not None and last <= self.global_step + steps_to_wait:
            logger.warning(
                "%s does nothing: the run ends at step %d, before epoch %d begins. An epoch has "
                "%d steps, which steps_per_epoch can change.",
                self.state_key,
                last,
                self._after_epoch + 1,
                progress.steps_per_epoch,
            )

    def before_epoch(self) -> None:
        is_due = self.epoch_num > self._after_epoch
        if is_due and self.trainer.frozen and (names := self.trainer.unfreeze(self._patterns)):
            logger.info("After step %d, also training %s.", self.global_step, some(sorted(names)))
