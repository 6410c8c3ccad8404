"""The public names that stock callbacks are built from. Only this module imports the engine."""

from flowtrain.loop.callback import Callback, Monitor, PauseTraining, StepCallback, StopTraining
from flowtrain.loop.events import Event, Record
from flowtrain.loop.handle import TrainerHandle
from flowtrain.loop.inferencer import Inferencer
from flowtrain.model.context import Step
from flowtrain.model.losses import Weighted

__all__ = [
    "Callback",
    "Event",
    "Inferencer",
    "Monitor",
    "PauseTraining",
    "Record",
    "Step",
    "StepCallback",
    "StopTraining",
    "TrainerHandle",
    "Weighted",
]
