"""Callbacks: what happens around the training steps."""

from ..run.callback import Callback, Monitor, StopTraining
from .checks import NaNCheck
from .inferencers import ClassificationError, Inferencer, SavePredictions, ScalarStats
from .notify import SendStat
from .progress import ProgressBar
from .savers import MaxSaver, MinSaver, ModelSaver
from .setters import HyperParamSetterWithFunc, ScheduledHyperParamSetter, StatMonitorParamSetter
from .stopping import EarlyStopping
from .table import ParamTable
from .triggers import PeriodicTrigger
from .validation import InferenceRunner
from .writers import JSONWriter, TFEventWriter

__all__ = [
    "Callback",
    "ClassificationError",
    "EarlyStopping",
    "HyperParamSetterWithFunc",
    "InferenceRunner",
    "Inferencer",
    "JSONWriter",
    "MaxSaver",
    "MinSaver",
    "ModelSaver",
    "Monitor",
    "NaNCheck",
    "ParamTable",
    "PeriodicTrigger",
    "ProgressBar",
    "SavePredictions",
    "ScalarStats",
    "ScheduledHyperParamSetter",
    "SendStat",
    "StatMonitorParamSetter",
    "StopTraining",
    "TFEventWriter",
]
