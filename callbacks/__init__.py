"""Callbacks: what happens around the training steps."""

from .base import (
    Callback,
    Event,
    Inferencer,
    Monitor,
    PauseTraining,
    Record,
    Step,
    StepCallback,
    StopTraining,
)
from .checks import DivergenceGuard, NaNCheck
from .confusion import ConfusionMatrix
from .diagnosis import Profiler, Verdict
from .events import TFEventWriter
from .inferencers import ClassificationError, SavePredictions, ScalarStats
from .layers import LayerStats
from .notify.sender import SendStat
from .progress import ProgressBar
from .savers import MaxSaver, MinSaver, ModelSaver
from .score import Score
from .setters import (
    HumanHyperParamSetter,
    HyperParamSetterWithFunc,
    ScheduledHyperParamSetter,
    StatMonitorParamSetter,
)
from .stopping import EarlyStopping, TimeLimit
from .table import ParamTable
from .throughput import Throughput
from .trackers import MLflowMonitor, WandbMonitor
from .triggers import PeriodicTrigger
from .unfreezing import Unfreeze
from .validation import InferenceRunner
from .worst import WorstExamples
from .writers import JSONWriter

__all__ = [
    "Callback",
    "ClassificationError",
    "ConfusionMatrix",
    "DivergenceGuard",
    "EarlyStopping",
    "Event",
    "HumanHyperParamSetter",
    "HyperParamSetterWithFunc",
    "InferenceRunner",
    "Inferencer",
    "JSONWriter",
    "LayerStats",
    "MLflowMonitor",
    "MaxSaver",
    "MinSaver",
    "ModelSaver",
    "Monitor",
    "NaNCheck",
    "ParamTable",
    "PauseTraining",
    "PeriodicTrigger",
    "Profiler",
    "ProgressBar",
    "Record",
    "SavePredictions",
    "ScalarStats",
    "ScheduledHyperParamSetter",
    "Score",
    "SendStat",
    "StatMonitorParamSetter",
    "Step",
    "StepCallback",
    "StopTraining",
    "TFEventWriter",
    "Throughput",
    "TimeLimit",
    "Unfreeze",
    "Verdict",
    "WandbMonitor",
    "WorstExamples",
]
