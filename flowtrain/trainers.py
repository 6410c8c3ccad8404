"""The trainers. They differ only in how they lay the state and the batch out on the devices."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from .base_trainer import BaseTrainer
from .callbacks import Callback
from .config import TrainConfig
from .dataflow.iterables import check_rereadable
from .loop.stats.monitors import Monitors
from .parallel.layout import Devices, Replicas
from .parallel.local_steps.layout import ReplicaGroups
from .parallel.sharding import Rules, Sharded
from .rundir.record.launch import CHECK_VARIABLE
from .tools.check import check
from .tools.explain.report import explain
from .tools.rerun import Replay, replay, rerun
from .tools.summary import summary
from .tools.timeline import Timeline


class Trainer(BaseTrainer):
    """A trainer with the tools that look into its config and its run."""

    def __repr__(self) -> str:
        run = self._run if self._opened else None
        return summary(type(self).__name__, self.config, self._layout, self.log_dir, run)

    def rerun(
        self, callbacks: Sequence[Callback], start: int = 0, stop: int | None = None
    ) -> Monitors:
        """Takes the steps after `start` again with these callbacks, and returns their monitors.

        It trains a second copy of the model from the nearest checkpoint, or from the start, with
        the hyperparameters and the skipped batches that the run had. A loss that differs from the
        logged one by more than 0.01% ends it with an error. What the callbacks log goes to a new
        folder in `log_dir/reruns`, which is their `trainer.log_dir`. Nothing is saved or sent.

        The callbacks begin at `start` with no saved state, and can read the stats that the run has
        logged. A hyperparameter changes only after all hooks of its step. At a `stop` in mid-epoch
        they are triggered as at a run's end. Of the config's callbacks, only those with
        `runs_in_replay` run too. With several processes, all must call it.

        Args:
            callbacks: Such as `LayerStats`, an `InferenceRunner` or your own.
            start: The last step that they do not see.
            stop: The last that they do. By default, the run's last.
        """
        with self._looking_back():
            return rerun(self.config, self._layout, self._timeline(), callbacks, start, stop)

    def replay(self, step: int) -> Replay:
        """Returns the `state` that a past step began with, its `batch` and its `loss`.

        It trains a second copy of the model up to that step, from the checkpoint before it or from
        the start. Neither this trainer nor the run's folder changes, and the only callbacks that
        run are those with `runs_in_replay`. If a replayed loss is not the logged one, it warns, and
        the result's `matches_log` is False. With several processes, all must call it.

        Args:
            step: The `global_step` at which the loss was logged, from 1.
        """
        with self._looking_back():
            return replay(self.config, self._layout, self._timeline(), step)

    def _looking_back(self) -> contextlib.AbstractContextManager[None]:
        self._check_config()
        return self._run.reader.rewound() if self._opened else contextlib.nullcontext()

    def _timeline(self) -> Timeline:
        return Timeline.of_run(self._run) if self._opened else Timeline.of(self.log_dir)

    def explain(self, step: int | None = None) -> None:
        """Prints why a step's loss became NaN or jumped, as `flowtrain explain` does.

        It replays the run in `log_dir` up to that step, in one process, and changes nothing.

        It takes the bad step apart in the host's memory, which must hold all of that step's
        activations. Examples are numbered from 0 in their source, before any split or shuffle.

        Args:
            step: By default the first with a NaN, or else the one with the sharpest rise.
        """
        with self._looking_back():
            explain(self.config, self._layout, self.log_dir, step)

    def check(self, device_memory: float | None = None) -> bool:
        """Prints what training would need, as `flowtrain check` does. Returns whether it fits.

        It allocates no model and writes nothing. Callbacks are not set up, so their mistakes are
        found only when training starts.

        The state's bytes are exact, and the step's are the compiler's for the device at hand.
        Prefetched batches and validation are counted too. If it does not fit, this compiles other
        settings until it has found one that does.

        Args:
            device_memory: The gigabytes of one device. By default the config's, or else this one's.
        """
        self._check_config()
        if CHECK_VARIABLE not in os.environ:  # the command trains nothing afterwards
            check_rereadable(self.config.dataflow, "trainer.check()")
        gigabytes = self.config.device_memory if device_memory is None else device_memory
        return check(
            dataclasses.replace(self.config, device_memory=gigabytes), self._layout, self.log_dir
        )


class SyncMultiDeviceTrainer(Trainer):
    """Trains with a replica of the model on each device, and a slice of each batch.

    Write the model as for one device. It sees the whole batch, and the result is that of one
    device, BatchNorm and dropout included. The axis "batch" is bound, with size 1.

    Args:
        config: What to train.
        devices: A count, or a list from `jax.devices()`. By default, all of them.
        per_device: Has each device run the model on its slice alone, as under `jax.pmap`: for
            per-device BatchNorm, or a kernel that the compiler cannot split. Collectives over
            "batch" then reach the other slices, scalars are averaged, and replicas that come to
            differ are an error.

    Examples:
        >>> import numpy as np
        >>> import optax
        >>> from flowtrain import FunctionalModel
        >>> model = FunctionalModel(
        ...     {"mean": 0.0},
        ...     lambda params, batch, ctx: batch - params["mean"],
        ...     lambda error, batch, ctx: {"loss": error**2},
        ...     optax.sgd(0.5),
        ... )
        >>> config = TrainConfig(model=model, dataflow=[np.arange(8.0)], max_epoch=1)
        >>> trainer = SyncMultiDeviceTrainer(config, devices=1)
        >>> trainer.train()  # doctest: +ELLIPSIS
        Batches of 8 on 1 ...
        >>> float(trainer.params["mean"])
        3.5
    """

    def __init__(
        self, config: TrainConfig, devices: Devices = None, *, per_device: bool = False
    ) -> None:
        super().__init__(config, Replicas(devices, per_device))


class AsyncMultiDeviceTrainer(Trainer):
    """Trains replicas that wait for one another only every `sync_every` steps, for slow links.

    In each round, a replica takes that many steps on its slice of the batches, with its own weights
    and optimizer state. Then the weights are averaged. Callbacks, validation and export see the
    replicas' mean. Collectives over the axis "batch" reach only the replica's own devices.

    The model's state, such as BatchNorm's statistics, is averaged too. Each replica keeps its own
    moving average, loss scale and extra state. A callback that runs at every step makes the
    replicas wait for one another at every step. A checkpoint of N replicas is a little over N + 1
    times as large as a synchronous one.

    Args:
        config: What to train.
        devices: A count, or a list from `jax.devices()`. By default, all of them.
        sync_every: The steps in a round.
        outer: An Optax optimizer that takes the place of averaging. Its gradient is the weights at
            the round's start less the replicas' mean. DiLoCo uses
            `optax.sgd(0.7, momentum=0.9, nesterov=True)`.
        devices_per_replica: How many devices make one replica. They average their gradients at
            every step. For a replica on each host, pass `jax.local_device_count()`.

    Examples:
        >>> import numpy as np
        >>> import optax
        >>> from flowtrain import FunctionalModel
        >>> model = FunctionalModel(
        ...     {"mean": 0.0},
        ...     lambda params, batch, ctx: batch - params["mean"],
        ...     lambda error, batch, ctx: {"loss": error**2},
        ...     optax.sgd(0.5),
        ... )
        >>> data = [np.arange(8.0)] * 4
        >>> config = TrainConfig(model=model, dataflow=data, max_epoch=1, log_dir="train_log/async")
        >>> trainer = AsyncMultiDeviceTrainer(config, 1, sync_every=4, outer=optax.sgd(0.5))
        >>> trainer.train()  # doctest: +ELLIPSIS
        Batches of 8 on 1 ...
        >>> float(trainer.params["mean"])
        1.75
    """

    def __init__(
        self,
        config: TrainConfig,
        devices: Devices = None,
        *,
        sync_every: int,
        outer: Any = None,
        devices_per_replica: int = 1,
    ) -> None:
        super().__init__(config, ReplicaGroups(devices, devices_per_replica, sync_every, outer))


class ShardedTrainer(Trainer):
    """Trains a model that is too large for one device, by splitting it over a mesh.

    Write the model as for one device. The mesh has the axes "data", "fsdp" and "tensor", and
    "data" takes the devices that the other two leave over. A parameter is split by the first rule
    that matches its path, else by its Flax annotation, else by its layer and its shape.

    Under `tensor`, give rules for a `FunctionalModel`, whose layers cannot be seen, and for a fused
    query-key-value layer. A poor split costs traffic and does not change the result.
    `trainer.params` passes through the host's memory.

    Args:
        config: What to train.
        devices: A count, or a list from `jax.devices()`. By default, all of them.
        fsdp: Into how many shards the state is split. The batch is split over these too.
        tensor: Over how many devices each layer's arithmetic is split.
        rules: Pairs of a regular expression and a `PartitionSpec`.
        axis_names: Maps the names in your annotations to the mesh's axes, or to None.
    """

    def __init__(
        self,
        config: TrainConfig,
        devices: Devices = None,
        *,
        fsdp: int = 1,
        tensor: int = 1,
        rules: Rules = (),
        axis_names: Mapping[str, str | None] | None = None,
    ) -> None:
        super().__init__(config, Sharded(devices, fsdp, tensor, rules, axis_names or {}))
