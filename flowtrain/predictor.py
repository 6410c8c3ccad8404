"""Using a trained model."""

import contextlib
from collections.abc import Iterator
from typing import Any

from .dataflow.reader import Reader
from .device import processes
from .device.layout import Devices
from .device.learner import LiveModel
from .device.sharding import Unsplit
from .model.desc import Forward, ModelDesc, check_model
from .model.inputs import check_inputs
from .run import log
from .storage.restore import ParamRestore, SaverRestore, check_session_init


class Predictor:
    """A model with restored weights, in evaluation mode and on all devices. It needs no labels.

    `fn(net, batch, ctx)` replaces the model's `forward`, for example to generate text. Its keys
    come from `seed` and the batch's number in the dataflow.
    """

    def __init__(
        self,
        model: ModelDesc,
        session_init: SaverRestore | ParamRestore,
        fn: Forward | None = None,
        *,
        devices: Devices = None,
        seed: int = 0,
    ) -> None:
        check_session_init(session_init)
        if session_init is None:
            raise TypeError("A Predictor needs weights: Predictor(model, ParamRestore(path)).")
        if isinstance(session_init, SaverRestore):
            session_init = ParamRestore(session_init.path)
        self._weights = session_init
        self._model, self._fn, self._seed = check_model(model), fn, seed
        self._layout = Unsplit(devices)
        self._loaded: LiveModel | None = None
        log.to_console(processes.is_chief())

    def __call__(self, batch: Any) -> Any:
        """The NumPy outputs for one batch, of any size."""
        live = self._live(batch)
        return live.inference(self._fn)(live.state, batch)[0]

    def map(self, ds: Any) -> Iterator[Any]:
        """The outputs for each batch of a dataflow's pass 0, in order."""
        with contextlib.closing(Reader(ds, self._seed)) as reader:
            live = self._live(reader.first_batch(training=False))
            for outputs, _, _ in live.inference(self._fn).each(
                live.state, reader.evaluation_batches()
            ):
                yield outputs

    def _live(self, batch: Any) -> LiveModel:
        """The model, built at first use, since a Linen module takes its shapes from a batch."""
        check_inputs(self._model, batch, allow_missing=True)
        if self._loaded is None:
            live = self._initialised(batch)
            arrays, report = self._weights._select(live.weights())
            if report.missing:
                raise ValueError(
                    f"{self._weights} lacks {report.missing[:10]}, so predictions would come from "
                    "random weights. Map names with rename=, or accept that with ignore=."
                )
            live.load_weights(arrays)
            self._loaded = live
        return self._loaded

    def _initialised(self, batch: Any) -> LiveModel:
        arguments = self._model, self._layout, self._seed, batch
        try:
            return LiveModel(*arguments, self._model.forward, training=False)
        except Exception:
            # A batch of prompts may not suit `forward`. It is tried first because Linen cannot
            # create parameters inside the loops that a generating `fn` tends to have.
            if self._fn is None:
                raise
            return LiveModel(*arguments, self._fn, training=False)
