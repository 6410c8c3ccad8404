"""Using a trained model."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax

from . import serving
from ._util import log
from ._util.classes import overrides
from .checkpoint.restore import Branch, ParamRestore, SaverRestore, check_session_init
from .dataflow.iterables import reader_for
from .model.context import Forward
from .model.desc import ModelDesc
from .model.inputs import check_inputs
from .model.state import Batch
from .model.step_model import Model, StepModel, check_model
from .parallel import processes
from .parallel.creation import Creation
from .parallel.described import DescribedWeights
from .parallel.inference import pipelined
from .parallel.layout import Devices
from .parallel.live_model import LiveModel
from .parallel.own_steps import OwnSteps
from .parallel.sharding import Unsplit
from .rundir import files
from .rundir.locations import AnyPath, locate
from .step.evaluation import Job


class Predictor:
    """Runs a model with restored weights, in evaluation mode and on all devices.

    Args:
        model: The model that was trained.
        session_init: Where its weights come from.
        fn: `fn(net, batch, ctx)` replaces the model's `forward`, for example to generate text.
            For a `StepModel`, it has the arguments of `eval_step` and replaces that.
        devices: A count, or a list from `jax.devices()`. By default, all of them.
        seed: With a batch's number in the dataflow, it decides the random keys.

    Examples:
        >>> import numpy as np
        >>> from flowtrain import FunctionalModel
        >>> model = FunctionalModel({"w": 0.0}, lambda p, x, ctx: p["w"] * x, None, None)
        >>> Predictor(model, ParamRestore({"w": 2.0}))(np.arange(3.0))  # doctest: +ELLIPSIS
        Loaded 1 of the model's 1 arrays ...
        array([0., 2., 4.], dtype=float32)
    """

    def __init__(
        self,
        model: Model,
        session_init: SaverRestore | Branch | ParamRestore,
        fn: Forward | None = None,
        *,
        devices: Devices = None,
        seed: int = 0,
    ) -> None:
        check_session_init(session_init)
        if session_init is None:
            raise TypeError("A Predictor needs weights: Predictor(model, ParamRestore(path)).")
        if isinstance(session_init, SaverRestore | Branch):
            session_init = ParamRestore(session_init.path)
        self._weights = session_init
        self._model, self._job, self._seed = check_model(model), Job(fn), seed
        self._layout = Unsplit(devices)
        self._loaded: LiveModel | None = None
        log.to_console(processes.is_chief())

    def __call__(self, batch: Batch) -> Any:
        """Returns the NumPy outputs for one batch.

        Args:
            batch: It may have any size, and needs no labels.
        """
        live = self._live(batch)
        return live.inference(self._job)(live.state, batch)[0]

    def map(self, ds: Any) -> Iterator[Any]:
        """Yields the outputs for each batch of a dataflow, in order.

        Args:
            ds: Batches, of which pass 0 is used.
        """
        with contextlib.closing(reader_for(ds, self._seed)) as reader:
            live = self._live(reader.first_batch(training=False))
            start = partial(live.inference(self._job).start, live.state)
            for (fetch, _), _ in pipelined(self._layout, reader.evaluation_batches(), start):
                yield fetch()[0]

    def export(
        self,
        path: AnyPath,
        batch: Batch,
        *,
        platforms: str | Sequence[str] = ("cpu", "cuda", "tpu"),
        any_batch_size: bool = True,
    ) -> None:
        """Writes the model and its weights to one file, which runs with JAX alone.

        `jax.export.deserialize(bytearray(path.read_bytes())).call(batch)` gives what this predictor
        gives. It needs the extra `export`.

        Args:
            path: The file to write.
            batch: An example of what the file will be given. It will need all these fields but
                those with text, so leave the labels out.
            platforms: What it can run on, of "cpu", "cuda", "rocm" and "tpu". None of them has to
                be at hand.
            any_batch_size: If False, it takes batches of this one's size only.
        """
        target = locate(path, "Export to a local file, and then upload that.")
        if target.suffix.lower() == ".onnx":
            raise ValueError(
                "flowtrain does not write ONNX, since its converter fails on ordinary models. "
                f"Export to {target.with_suffix('.jax').name}, or use export_weights."
            )
        chosen = [platforms] if isinstance(platforms, str) else list(platforms)
        data = serving.serialized(self._live(batch), self._job, batch, chosen, any_batch_size)
        if processes.is_chief():
            target.parent.mkdir(parents=True, exist_ok=True)
            files.write(target, data)

    def _live(self, batch: Batch) -> LiveModel:
        """The model, built at first use, since a Linen module takes its shapes from a batch."""
        model = self._model
        if isinstance(model, StepModel):
            self._loaded = self._loaded or self._with_own_steps(model)
            return self._loaded
        check_inputs(model, batch, allow_missing=True)
        if self._loaded is None:
            live = self._initialised(model, batch)
            if overrides(model, "init_extra", ModelDesc):
                place = partial(self._layout.place, sharding=self._layout.replicated)
                live.state = live.state._replace(extra=jax.tree.map(place, self._weights._extra()))
            self._loaded = live
        return self._loaded

    def _with_own_steps(self, model: StepModel) -> LiveModel:
        steps, creation = OwnSteps(model, self._layout, self._seed), Creation(self._layout)
        planned = steps.create_weights(creation, self._weights._select_all)
        return LiveModel(steps, creation.allocate(planned))

    def _initialised(self, model: ModelDesc, batch: Batch) -> LiveModel:
        """Linen creates its parameters by running a function: `forward` or `fn`.

        Each has one way of being unfit. A batch of prompts may lack a field that `forward` reads,
        and a generating `fn` may first use a layer inside a loop, where none can be created.
        """
        weights = self._weights._select_all

        def build(fn: Forward) -> LiveModel:
            described = DescribedWeights(model, self._layout, self._seed)
            creation = Creation(self._layout)
            planned = described.create_weights(creation, batch, fn, weights, training=False)
            return LiveModel(described, creation.allocate(planned))

        forward, fn = model.forward, self._job.fn
        if fn is None:
            return build(forward)
        if isinstance(batch, Mapping):
            with contextlib.suppress(KeyError):
                return build(forward)
            return build(fn)
        with contextlib.suppress(jax.errors.UnexpectedTracerError):
            return build(fn)
        return build(forward)
