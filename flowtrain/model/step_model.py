"""A model that is the user's own state and step functions."""

from collections.abc import Callable
from typing import Any

from .desc import ModelDesc
from .state import Params, Tree


class StepModel:
    """Trains with the state and the step functions of a loop that you already have.

    Write the steps for one device and the whole batch, jitted or not. Their metrics are a dict of
    scalars, arrays and `Weighted` values, whose means are logged, or the loss alone.

    A validation DataLoader does not draw from PyTorch's global generator here, as it does in a loop
    of your own. To get the very order that you had, give the training loader its own `generator=`.

    Args:
        state: Any pytree, such as a Flax `TrainState`, or a tuple of an NNX or Equinox model and
            its optimizer's state. It is copied. A function that makes it is traced instead, so
            that a large state is created straight in its shards.
        train_step: `train_step(state, batch)` returns the next state and the metrics.
        eval_step: `eval_step(state, batch)` returns the metrics, for validation and prediction. A
            scalar is taken to be its batch's mean.
        keyed: Whether both get a fresh random key as a third argument.
        params: `params(state)` picks the weights, for export and callbacks. By default they are
            the state's `params` or, if it has none, its floating-point arrays outside Optax's.

    Examples:
        >>> import numpy as np
        >>> from flowtrain import SyncMultiDeviceTrainer, TrainConfig
        >>> def train_step(state, batch):
        ...     error = batch.mean() - state["mean"]
        ...     return {"mean": state["mean"] + 0.5 * error}, {"loss": error**2}
        >>> model = StepModel({"mean": 0.0}, train_step)
        >>> data = [np.arange(8.0)]
        >>> config = TrainConfig(model=model, dataflow=data, max_epoch=2, log_dir="train_log/own")
        >>> trainer = SyncMultiDeviceTrainer(config)
        >>> trainer.train()  # doctest: +ELLIPSIS
        Batches of 8 on ...
        >>> float(trainer.state["mean"])
        2.625
    """

    def __init__(
        self,
        state: Tree,
        train_step: Callable[..., tuple[Tree, Any]],
        eval_step: Callable[..., Any] | None = None,
        *,
        keyed: bool = False,
        params: Callable[[Tree], Params] | None = None,
    ) -> None:
        functions = {"train_step": train_step, "eval_step": eval_step, "params": params}
        for name, given in functions.items():
            if not callable(given) and (given is not None or name == "train_step"):
                raise TypeError(
                    f"StepModel's {name} must be a function of the state, but it is {given!r:.80}."
                )
        self._state, self._train_step, self._eval_step = state, train_step, eval_step
        self._keyed, self._params = keyed, params


Model = ModelDesc | StepModel


def check_model(model: Any) -> Model:
    if not isinstance(model, Model):
        raise TypeError(
            f"model must be an instance of a ModelDesc, but it is {model!r:.80}. Subclass "
            "ModelDesc, return your network from its build method, and pass model=Model(). For a "
            "step that you have written yourself, pass model=StepModel(state, train_step)."
        )
    return model
