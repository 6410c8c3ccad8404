"""Callbacks: what happens around the training steps."""

from .base import (
    Callback,
    Event,
    Inferencer,
    Monitor,
    PauseTraining,
    Record,
    Stalled,
    Step,
    StepCallback,
    StopTraining,
)
from .checks import DivergenceGuard, NaNCheck
from .evaluation.confusion import ConfusionMatrix
from .evaluation.inferencers import ClassificationError, SavePredictions, ScalarStats
from .evaluation.runner import InferenceRunner
from .evaluation.score import Score
from .evaluation.text_score import TextScore
from .evaluation.worst import WorstExamples
from .notify.heartbeat import Heartbeat
from .notify.sender import SendStat
from .reporting.diagnosis import Profiler, Verdict
from .reporting.json_writer import JSONWriter
from .reporting.layers import LayerStats
from .reporting.param_table import ParamTable
from .reporting.progress import ProgressBar
from .reporting.samples import SampleWriter
from .reporting.tensorboard import TFEventWriter
from .reporting.throughput import Throughput
from .reporting.trackers import MLflowMonitor, WandbMonitor
from .savers import MaxSaver, MinSaver, ModelSaver
from .setters import (
    HumanHyperParamSetter,
    HyperParamSetterWithFunc,
    ScheduledHyperParamSetter,
    StatMonitorParamSetter,
)
from .stopping import EarlyStopping, TimeLimit
from .triggers import PeriodicTrigger
from .unfreezing import Unfreeze

__all__ = [
    "Callback",
    "ClassificationError",
    "ConfusionMatrix",
    "DivergenceGuard",
    "EarlyStopping",
    "Event",
    "Heartbeat",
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
    "SampleWriter",
    "SavePredictions",
    "ScalarStats",
    "ScheduledHyperParamSetter",
    "Score",
    "SendStat",
    "Stalled",
    "StatMonitorParamSetter",
    "Step",
    "StepCallback",
    "StopTraining",
    "TFEventWriter",
    "TextScore",
    "Throughput",
    "TimeLimit",
    "Unfreeze",
    "Verdict",
    "WandbMonitor",
    "WorstExamples",
]
