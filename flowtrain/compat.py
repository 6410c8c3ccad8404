"""Tensorpack's spellings of 2016. The model's own code must still be rewritten for JAX."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax

from . import config, trainers
from .callbacks import Callback
from .dataflow import PrefetchData
from .device.layout import Devices
from .model import desc

__all__ = [
    "Callbacks",
    "InputVar",
    "ModelDesc",
    "PrefetchDataZMQ",
    "SyncMultiGPUTrainer",
    "TrainConfig",
]

_RENAMED = {"dataset": "dataflow", "step_per_epoch": "steps_per_epoch"}
_MOVED = {
    "optimizer": "Return an Optax optimizer from the model's optimizer method.",
    "session_config": "JAX has no session, so remove it.",
    "starting_epoch": "A run with a ModelSaver resumes by itself, so remove it.",
}


def Callbacks(cbs: Iterable[Callback]) -> list[Callback]:
    """The list itself. Phases, not the list, decide the order."""
    return list(cbs)


def InputVar(type: Any, shape: Sequence[int | None], name: str) -> jax.ShapeDtypeStruct:
    """One field of a batch, with None for any size. Fields go by their order, not by `name`."""
    return jax.ShapeDtypeStruct(tuple(-1 if size is None else size for size in shape), type)


def PrefetchDataZMQ(ds: Any, nr_proc: int = 1) -> PrefetchData:
    """`PrefetchData` on `nr_proc` processes, which share one pass and do not each read a copy."""
    return PrefetchData(ds, nr_proc, processes=True)


class ModelDesc(desc.ModelDesc):
    """A `ModelDesc` that may declare its inputs in `_get_input_vars`, as a list of `InputVar`."""

    def inputs(self) -> Any:
        return self._get_input_vars()

    def _get_input_vars(self) -> Any:
        return None


class TrainConfig(config.TrainConfig):
    """A `TrainConfig` that also takes `dataset`, `step_per_epoch` and `nr_tower`."""

    __slots__ = ("nr_tower",)

    def __init__(self, *, nr_tower: int | None = None, **fields: Any) -> None:
        for name in fields.keys() & _MOVED.keys():
            raise TypeError(f"TrainConfig takes no {name}. {_MOVED[name]}")
        for old in fields.keys() & _RENAMED.keys():
            if _RENAMED[old] in fields:
                raise TypeError(f"{old} is the old name of {_RENAMED[old]}. Give only one of them.")
            fields[_RENAMED[old]] = fields.pop(old)
        super().__init__(**fields)
        self.nr_tower = nr_tower

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, _RENAMED.get(name, name))

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, _RENAMED.get(name, name), value)


class SyncMultiGPUTrainer(trainers.SyncMultiDeviceTrainer):
    """`SyncMultiDeviceTrainer` on `config.nr_tower` devices. They split each batch among them."""

    def __init__(self, config: config.TrainConfig, devices: Devices = None) -> None:
        super().__init__(config, getattr(config, "nr_tower", None) if devices is None else devices)
