"""Inferencers that need more than one batch, and that serve several runners."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from flowtrain.callbacks import (
    ClassificationError,
    Inferencer,
    InferenceRunner,
    MaxSaver,
    PeriodicTrigger,
    ScalarStats,
)
from flowtrain.dataflow import BatchData, DataFromArrays, ImageFolder, MapDataComponent
from tests.helpers import arrays, flow, history, linear, trained

DATA = arrays()
BY_CLASS = {name: column[np.argsort(DATA["label"])] for name, column in DATA.items()}


class Labels(Inferencer):
    def __init__(self, stats):
        self.stats = stats

    def reset(self):
        self.labels = []

    def update(self, outputs, values, batch):
        self.labels += batch["label"].tolist()

    def result(self):
        return self.stats(self.labels)


def sorted_runner(inferencer):
    return InferenceRunner(BatchData(DataFromArrays(BY_CLASS), 8), inferencer)


def test_a_stat_that_is_undefined_on_the_first_batch():
    odds = Labels(lambda labels: {"odds": labels.count(0) / labels.count(2)})
    run = trained(sorted_runner(odds), MaxSaver("odds"))
    counts = np.bincount(DATA["label"])
    assert history(run, "odds") == [counts[0] / counts[2]] * 2


def test_a_stat_that_is_never_defined_fails_before_step_1():
    with pytest.raises(ZeroDivisionError) as caught:
        trained(sorted_runner(Labels(lambda labels: {"odds": 1 / labels.count(7)})))
    assert "trial before training" in caught.value.__notes__[0]


def test_a_stat_that_is_absent_on_the_first_batch_can_be_declared():
    counts = Labels(lambda labels: {f"class_{n}": labels.count(n) for n in set(labels)})
    counts.provides = ["class_2"]
    run = trained(sorted_runner(counts), MaxSaver("class_2"))
    assert history(run, "class_2") == [(DATA["label"] == 2).sum()] * 2


@pytest.mark.parametrize("order", [1, -1])
def test_only_the_names_that_collide_take_their_runners_prefix(order):
    shared = Labels(lambda labels: {"size": len(labels)})
    dev = InferenceRunner(flow(20), [shared, ClassificationError("wrong", "mistakes")], "dev")
    test = PeriodicTrigger(InferenceRunner(flow(30), shared, "test"), every_k_epochs=1)
    run = trained(*[dev, test][::order], MaxSaver("dev_size"), max_epoch=1)
    assert run.evaluate().keys() == {"dev_size", "test_size", "mistakes"}
    assert (history(run, "dev_size"), history(run, "test_size")) == ([20], [30])
    assert history(trained(dev, log_dir="alone", max_epoch=1), "size") == [20]


def test_folders_that_disagree_on_their_classes_are_caught():
    for split, labels in (("train", (0, 1, 2, 3)), ("val", (0, 2))):
        for label in labels:
            os.makedirs(f"{split}/class{label}")
            Image.new("L", (2, 2), label).save(f"{split}/class{label}/a.png")

    def run(images):
        def loss(outputs, batch, ctx):
            return {"loss": 0 * outputs.sum() + (batch["image"][:, 0, 0, 0] != batch["label"])}

        runner = InferenceRunner(BatchData(images, 2), ScalarStats())
        model = linear(loss, forward=lambda params, batch, ctx: params["w"])
        return trained(runner, model=model, dataflow=BatchData(ImageFolder("train"), 4))

    with pytest.raises(ValueError, match="disagree on their classes"):
        run(ImageFolder("val"))
    with pytest.raises(ValueError, match="disagree on their classes"):
        run(MapDataComponent(ImageFolder("val"), lambda image: image, "image"))
    mended = run(ImageFolder("val", classes=ImageFolder("train").classes))
    assert history(mended, "validation_loss") == [0, 0]
    Path("val/class2").rename("val/other")
    with pytest.raises(ValueError, match="label 1 is 'class1' in the first and 'other'"):
        run(ImageFolder("val"))
