"""A callback-driven training framework for JAX.

Exports load at first use, so that importing the package does not import JAX.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":
    raise ImportError(
        "flowtrain needs the signals and file locks of Linux or macOS. On Windows, run it in WSL."
    )

if TYPE_CHECKING:
    from .cluster.distributed import init_distributed
    from .config import TrainConfig
    from .evaluation.generation import generate
    from .evaluation.predictor import Predictor
    from .loop.hooks.callback import PauseTraining, StopTraining
    from .model.desc import FunctionalModel, ModelDesc
    from .model.losses import Weighted
    from .model.next_token import causal_logits, next_token_loss
    from .model.state import PerExample
    from .model.step_model import StepModel
    from .step.optimizers.tracked import tracked
    from .tools.compare.diff import diff_runs
    from .tools.range_test import find_learning_rate
    from .trainers import AsyncMultiDeviceTrainer, ShardedTrainer, SyncMultiDeviceTrainer
    from .weights.export import export_weights
    from .weights.restore import Branch, ParamRestore, SaverRestore, SmartInit

__all__ = [
    "AsyncMultiDeviceTrainer",
    "Branch",
    "FunctionalModel",
    "ModelDesc",
    "ParamRestore",
    "PauseTraining",
    "PerExample",
    "Predictor",
    "SaverRestore",
    "ShardedTrainer",
    "SmartInit",
    "StepModel",
    "StopTraining",
    "SyncMultiDeviceTrainer",
    "TrainConfig",
    "Weighted",
    "causal_logits",
    "diff_runs",
    "export_weights",
    "find_learning_rate",
    "generate",
    "init_distributed",
    "next_token_loss",
    "tracked",
]

_MODULES = {
    "AsyncMultiDeviceTrainer": ".trainers",
    "Branch": ".weights.restore",
    "FunctionalModel": ".model.desc",
    "ModelDesc": ".model.desc",
    "ParamRestore": ".weights.restore",
    "PauseTraining": ".loop.hooks.callback",
    "PerExample": ".model.state",
    "Predictor": ".evaluation.predictor",
    "SaverRestore": ".weights.restore",
    "ShardedTrainer": ".trainers",
    "SmartInit": ".weights.restore",
    "StepModel": ".model.step_model",
    "StopTraining": ".loop.hooks.callback",
    "SyncMultiDeviceTrainer": ".trainers",
    "TrainConfig": ".config",
    "Weighted": ".model.losses",
    "causal_logits": ".model.next_token",
    "diff_runs": ".tools.compare.diff",
    "export_weights": ".weights.export",
    "find_learning_rate": ".tools.range_test",
    "generate": ".evaluation.generation",
    "init_distributed": ".cluster.distributed",
    "next_token_loss": ".model.next_token",
    "tracked": ".step.optimizers.tracked",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # a type checker should still report a misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            module = importlib.import_module(_MODULES[name], __name__)
        except AttributeError as error:  # Python would drop it, and say that there is no such name
            raise ImportError(
                f"flowtrain.{name} could not be imported: {error}. Two libraries probably do not "
                "match, such as Flax and JAX. Install flowtrain again, so that pip picks a pair."
            ) from error
        return getattr(module, name)
