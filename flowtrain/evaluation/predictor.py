"""Using a trained model."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from .._util import log
from .._util.checks import check_seed
from .._util.classes import overrides
from ..dataflow.iterables import reader_for
from ..learner.described import DescribedWeights
from ..learner.own_steps import OwnSteps
from ..learner.trainable import Trainable
from ..model.context import Forward
from ..model.desc import ModelDesc
from ..model.inputs import check_inputs
from ..model.state import Batch, TrainState
from ..model.step_model import Model, StepModel, check_model
from ..parallel import processes
from ..parallel.creation import Creation, place
from ..parallel.layout import Devices
from ..parallel.sharding import Unsplit
from ..rundir.storage import files
from ..rundir.storage.locations import AnyPath, locate
from ..step.draws import Draws
from ..step.evaluation import Job
from ..weights.restore import Branch, ParamRestore, SaverRestore, check_session_init
from . import serving
from .inference import Inference, Programs


class Predictor:
    """Runs a model with restored weights, in evaluation mode and on all devices.

    It does not apply the run's `precision`, so after training in bf16 its outputs differ a little
    from validation's.

    Args:
        model: The model that was trained.
        session_init: Where its weights come from.
        fn: `fn(net, batch, ctx)` replaces the model's `forward`, for example to generate text.
            For a `StepModel`, it has the arguments of `eval_step` and replaces that.
        devices: A count, or a list from `jax.devices()`. By default, all of them.
        seed: With a call's number, it decides the random draws of a call that has no seed.
        example: A batch that `forward` can read, from which a Linen module takes its shapes. By
            default it is the first batch, so pass one if `fn` takes batches of another kind.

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
        example: Batch = None,
    ) -> None:
        check_session_init(session_init)
        if session_init is None:
            raise TypeError("A Predictor needs weights: Predictor(model, ParamRestore(path)).")
        if isinstance(session_init, SaverRestore | Branch):
            session_init = ParamRestore(session_init.path)
        self._weights, self._example = session_init, example
        self._model, self._job = check_model(model), Job(fn)
        self._seed, self._calls = check_seed(seed), itertools.count()
        self._layout = Unsplit(devices)
        self._loaded: _Loaded | None = None
        log.to_console(processes.is_chief())

    def __call__(self, batch: Batch, *, seed: int | None = None) -> Any:
        """Returns the NumPy outputs for one batch.

        Args:
            batch: It may have any size, and needs no labels.
            seed: Decides the random draws alone. Without one, each call draws afresh.
        """
        draws, loaded = self._draws(seed), self._loaded_for(batch)
        return loaded.inference(loaded.state, batch, draws)[0]

    def map(self, ds: Any, *, seed: int | None = None) -> Iterator[Any]:
        """Yields the outputs for each batch of a dataflow, in order.

        Args:
            ds: Batches, of which pass 0 is used.
            seed: With each batch's number, it decides the random draws. A run's own seed gives
                those of its validation. Without one, each call draws afresh.
        """
        draws = self._draws(seed)
        with contextlib.closing(reader_for(ds, self._seed)) as reader:
            loaded = self._loaded_for(reader.first_batch(training=False))
            batches = reader.evaluation_batches()
            for (outputs, _), _ in loaded.inference.map(loaded.state, batches, draws):
                yield outputs

    def _draws(self, seed: int | None) -> Draws:
        return Draws.fresh(self._seed, next(self._calls)) if seed is None else Draws.seeded(seed)

    def module(self) -> Any:
        """A copy of the restored network in its library's own form, as `trainer.module()` gives.

        For a Linen module, pass the predictor an `example`, or call it on a batch first.
        """
        trainable, state, _ = self._loaded_for(self._example)
        return trainable.module(state)

    def export(
        self,
        path: AnyPath,
        batch: Batch,
        *,
        platforms: str | Sequence[str] = ("cpu", "cuda", "tpu"),
        any_batch_size: bool = True,
        takes_seed: bool = False,
    ) -> None:
        """Writes the model and its weights to one file, which runs with JAX alone.

        `jax.export.deserialize(bytearray(path.read_bytes())).call(batch)` gives what this predictor
        gives. It needs the extra `export`.

        Named tuples and dataclasses become dicts, in the batch and in the outputs. The server's JAX
        should be no older than the one that wrote the file.

        Args:
            path: The file to write.
            batch: An example of what the file will be given. It will need all these fields but
                those with text, so leave the labels out.
            platforms: What it can run on, of "cpu", "cuda", "rocm" and "tpu". None of them has to
                be at hand.
            any_batch_size: If False, it takes batches of this one's size only.
            takes_seed: For a model that samples. The file is then called as `call(batch,
                np.uint32(seed))`. Otherwise every call has the draws of this predictor's `seed`.
        """
        target = locate(path, "Export to a local file, and then upload that.")
        if target.suffix.lower() == ".onnx":
            raise ValueError(
                "flowtrain does not write ONNX, since its converter fails on ordinary models. "
                f"Export to {target.with_suffix('.jax').name}, or use export_weights."
            )
        chosen = [platforms] if isinstance(platforms, str) else list(platforms)
        trainable, state, _ = self._loaded_for(batch)
        seed = None if takes_seed else self._seed
        data = serving.serialized(trainable, state, self._job, batch, chosen, any_batch_size, seed)
        if processes.is_chief():
            target.parent.mkdir(parents=True, exist_ok=True)
            files.write(target, data)

    def _loaded_for(self, batch: Batch) -> "_Loaded":
        """The model, built at first use, since a Linen module takes its shapes from a batch."""
        if isinstance(self._model, ModelDesc) and batch is not None:
            check_inputs(self._model, batch, allow_missing=True)
        if self._loaded is None:
            trainable, state = self._create(batch if self._example is None else self._example)
            self._loaded = _Loaded(trainable, state, Programs(trainable)[self._job])
        return self._loaded

    def _create(self, example: Batch) -> tuple[Trainable, TrainState]:
        model, creation, weights = self._model, Creation(), self._weights._select_all
        if isinstance(model, StepModel):
            steps = OwnSteps(model, self._layout, self._seed)
            return steps, creation.allocate(steps.create_weights(creation, weights))
        described = DescribedWeights(model, self._layout, self._seed)
        try:
            planned = described.create_weights(creation, example, weights, training=False)
        except Exception as error:
            if (self._job.fn is not None or example is None) and self._example is None:
                error.add_note(
                    "A Linen module takes its shapes from forward(), which was given the batch "
                    "for fn, or none. If it needs another, pass one: Predictor(..., example=batch)."
                )
            raise
        state: TrainState = creation.allocate(planned)
        if overrides(model, "init_extra", ModelDesc):
            extra = jax.tree.map(
                lambda x: place(x, self._layout.replicated), self._weights._extra()
            )
            state = state._replace(extra=extra)
            described.may_lack_extra = self._weights._ignores_extra
        return described, state


class _Loaded(NamedTuple):
    trainable: Trainable
    state: TrainState
    inference: Inference
