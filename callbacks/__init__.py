"""Callbacks: what happens around the training steps."""

from ..run.callback import Callback, Monitor, StopTraining
from .checks import DivergenceGuard, NaNCheck
from .diagnosis import Profiler, Verdict
from .events import TFEventWriter
from .inferencers import ClassificationError, Inferencer, SavePredictions, ScalarStats
from .notify.sender import SendStat
from .progress import ProgressBar
from .savers import MaxSaver, MinSaver, ModelSaver
from .setters import (
    HumanHyperParamSetter,
    HyperParamSetterWithFunc,
    ScheduledHyperParamSetter,
    StatMonitorParamSetter,
)
from .stopping import EarlyStopping
from .table import ParamTable
from .trackers import MLflowMonitor, WandbMonitor
from .triggers import PeriodicTrigger
from .validation import InferenceRunner
from .writers import JSONWriter

__all__ = [
    "Callback",
    "ClassificationError",
    "DivergenceGuard",
    "EarlyStopping",
    "HumanHyperParamSetter",
    "HyperParamSetterWithFunc",
    "InferenceRunner",
    "Inferencer",
    "JSONWriter",
    "MLflowMonitor",
    "MaxSaver",
    "MinSaver",
    "ModelSaver",
    "Monitor",
    "NaNCheck",
    "ParamTable",
    "PeriodicTrigger",
    "Profiler",
    "ProgressBar",
    "SavePredictions",
    "ScalarStats",
    "ScheduledHyperParamSetter",
    "SendStat",
    "StatMonitorParamSetter",
    "StopTraining",
    "TFEventWriter",
    "Verdict",
    "WandbMonitor",
]
