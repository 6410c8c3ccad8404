"""Starting to train frozen parameters in mid-run."""

from collections.abc import Sequence

from flowtrain._util.checks import whole_number
from flowtrain._util.log import logger
from flowtrain._util.text import some

from .base import Callback


class Unfreeze(Callback):
    """Starts to train some of the config's frozen parameters, once an epoch is over.

    The run keeps its step, its curves and the optimizer's state for the other parameters.

    Args:
        patterns: Regular expressions, searched for in the parameters' paths as `freeze`'s are.
        after_epoch: The last epoch in which they stay frozen.

    Examples:
        >>> gradual = [Unfreeze("^backbone/layer4/", after_epoch=2), Unfreeze("^backbone/", 4)]
        >>> gradual[0].state_key
        'Unfreeze(2)'
    """

    phase, provides = "decide", ()

    def __init__(self, patterns: str | Sequence[str], after_epoch: int) -> None:
        self._patterns = [patterns] if isinstance(patterns, str) else list(patterns)
        self._after_epoch = whole_number("after_epoch", after_epoch, minimum=0)
        self.state_key = f"{self.state_key}({after_epoch})"

    def on_setup(self) -> None:
        self.trainer.unfreeze(self._patterns, trial=True)
        self.before_epoch()  # a branch may begin after the epoch

    def before_train(self) -> None:
        last = self.trainer.progress.max_epoch
        if last is not None and last <= self._after_epoch:
            logger.warning("The run ends with epoch %d, so %s does nothing.", last, self.state_key)

    def before_epoch(self) -> None:
        is_due = self.epoch_num > self._after_epoch
        if is_due and self.trainer.frozen and (names := self.trainer.unfreeze(self._patterns)):
            logger.info("After step %d, also training %s.", self.global_step, some(sorted(names)))
