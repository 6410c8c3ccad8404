"""A callback-driven training framework for JAX.

Exports load at first use, so that importing the package does not import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .config import TrainConfig
    from .model.desc import FunctionalModel, ModelDesc
    from .model.losses import Weighted
    from .predictor import Predictor
    from .run.callback import StopTraining
    from .run.distributed import init_distributed
    from .storage.restore import ParamRestore, SaverRestore, SmartInit
    from .storage.weights import export_weights
    from .trainers import ShardedTrainer, SyncMultiDeviceTrainer

__all__ = [
    "FunctionalModel",
    "ModelDesc",
    "ParamRestore",
    "Predictor",
    "SaverRestore",
    "ShardedTrainer",
    "SmartInit",
    "StopTraining",
    "SyncMultiDeviceTrainer",
    "TrainConfig",
    "Weighted",
    "export_weights",
    "init_distributed",
]

_MODULES = {
    "FunctionalModel": ".model.desc",
    "ModelDesc": ".model.desc",
    "ParamRestore": ".storage.restore",
    "Predictor": ".predictor",
    "SaverRestore": ".storage.restore",
    "ShardedTrainer": ".trainers",
    "SmartInit": ".storage.restore",
    "StopTraining": ".run.callback",
    "SyncMultiDeviceTrainer": ".trainers",
    "TrainConfig": ".config",
    "Weighted": ".model.losses",
    "export_weights": ".storage.weights",
    "init_distributed": ".run.distributed",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # a type checker should still report a misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES[name], __name__), name)
