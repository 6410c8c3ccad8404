import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flowtrain import FunctionalModel
from flowtrain.callbacks import InferenceRunner, ScalarStats
from flowtrain.dataflow import AugmentImageComponent, PaddedBatchData, imgaug
from tests.dataflow.vision.test_boxes import scene
from tests.helpers import assert_identical, trained

SHAPES = {("image", "mask"): (30, 32), ("boxes", "labels"): 3}
FILL = {"mask": 255, "labels": -1, "boxes": [0] * 4}


def scenes(count, seed=0):
    rng = np.random.default_rng(seed)
    return [{**scene(rng, *rng.integers(15, 31, 2)), "id": i} for i in range(count)]


@pytest.mark.parametrize("size", [1, 4])
def test_batches_equal_numpys_padding(size):
    points = scenes(22)
    batches = list(PaddedBatchData(points, size, SHAPES, fill=FILL))
    assert len({tuple((x.dtype, x.shape[1:]) for x in batch.values()) for batch in batches}) == 1
    rows = [{key: x[i] for key, x in b.items()} for b in batches for i in range(len(b["id"]))]
    for point, row in zip(points, rows, strict=True):
        (height, width), count = point["mask"].shape, len(point["labels"])
        widths = (0, 30 - height), (0, 32 - width)
        assert_identical(row["image"], np.pad(point["image"], (*widths, (0, 0))))
        assert_identical(row["mask"], np.pad(point["mask"], widths, constant_values=255))
        assert_identical(row["image_valid"], row["mask"] != 255)
        assert row["boxes"].tolist() == point["boxes"] + [[0] * 4] * (3 - count)
        assert row["labels"].tolist() == point["labels"] + [-1] * (3 - count)
        assert_identical(row["boxes_valid"], row["labels"] != -1)
    assert len(PaddedBatchData(points, 4, SHAPES, remainder=False, fill=FILL)) == 5


def test_each_batch_takes_the_smallest_shape_that_fits():
    sizes = [(2, 5), (1, 3), (5, 2), (1, 1), (2, 5), (5, 2)]
    ds = PaddedBatchData([{"x": np.ones(s)} for s in sizes], 2, {"x": [(6, 6), (3, 6), (6, 3)]})
    assert [batch["x"].shape[1:] for batch in ds] == [(3, 6), (6, 3), (6, 6)]


def test_text_is_padded_whole():
    (batch,) = PaddedBatchData([{"x": ["a"]}, {"x": ["long", "b"]}], 2, {"x": 2})
    assert batch["x"].tolist() == [["a", ""], ["long", "b"]]


def test_the_step_compiles_once_and_validation_sees_every_box():
    traces = []

    def forward(params, batch, ctx):
        traces.append(ctx.training)
        return {"count": batch["boxes_valid"].sum(1) + 0 * params["w"]}

    def loss(outputs, batch, ctx):
        return {"loss": outputs["count"]}

    def train(count):
        traces.clear()
        ds = PaddedBatchData(scenes(count), 8, SHAPES, fill=FILL)
        model = FunctionalModel({"w": jnp.zeros(())}, forward, loss, optax.sgd(0.1))
        callbacks = [InferenceRunner(ds, [ScalarStats("loss")])]
        trainer = trained(*callbacks, model=model, dataflow=ds, max_epoch=1, log_dir=str(count))
        return trainer, traces.count(True)

    (_, few), (trainer, many) = train(8), train(43)
    assert (trainer.global_step, many) == (5, few)
    expected = np.mean([len(point["labels"]) for point in scenes(43)])
    assert trainer.monitors.get_latest("validation_loss") == pytest.approx(expected)


def test_pad_to_size_pads_only_the_short_sides():
    points = scenes(12)
    pad = imgaug.PadToSize((20, 24), fill=9, mask_fill=-1)
    for point, out in zip(points, AugmentImageComponent(points, [pad], masks="mask"), strict=True):
        widths = [(0, max(0, x)) for x in np.subtract((20, 24), point["mask"].shape)]
        assert_identical(out["mask"], np.pad(point["mask"], widths, constant_values=-1))
        assert_identical(out["image"], np.pad(point["image"], [*widths, (0, 0)], constant_values=9))


def test_max_size_bounds_the_longer_side_of_a_resize():
    points = [[np.zeros(shape, np.uint8)] for shape in ((10, 12), (10, 40), (400, 1))]
    ds = AugmentImageComponent(points, [imgaug.ResizeShortestEdge(20, max_size=32)])
    assert [image.shape for (image,) in ds] == [(20, 24), (8, 32), (32, 1)]


def padded(points, shapes, **options):
    return list(PaddedBatchData(points, 2, shapes, **options))


BYTES = np.zeros((2, 2), np.uint8)
BAD = {
    r"needs a size of \(3,\)": lambda: padded([{"x": [1, 2, 3]}], {"x": 2}),
    "padded together": lambda: padded([{"x": [1], "y": [1, 2]}], {("x", "y"): 2}),
    "is an empty list": lambda: padded([{"x": []}], {"x": 2}),
    "whole row": lambda: padded([{"x": []}, {"x": [[1, 2]]}], {"x": 2}, fill={"x": 0}),
    "'x' with -1, which does not fit": lambda: padded([{"x": BYTES}], {"x": 3}, fill={"x": -1}),
    "leading axes": lambda: padded([{"x": [1]}], {"x": (2, 2)}),
    r"Add \(3, 3\)": lambda: padded([], {"x": [(2, 3), (3, 2)]}),
    "same axes": lambda: padded([], {"x": [(2,), (2, 2)]}),
    "Did you mean 'mask'": lambda: padded([], {"mask": 2}, fill={"masks": 1}),
    "twice": lambda: padded([], {"x": 2, ("x", "y"): 2}),
    "that are dicts": lambda: padded([[[1]]], {0: 2}),
    "needs dicts that name": lambda: padded([], (512, 512)),
    "'x_valid' already": lambda: padded([{"x": [1], "x_valid": 1}], {"x": 2}),
    "Cannot batch field 'y'": lambda: padded([{"x": [1], "y": [0] * n} for n in (1, 2)], {"x": 2}),
    "a mask with -1": lambda: list(
        AugmentImageComponent([[BYTES, BYTES]], [imgaug.PadToSize(3, mask_fill=-1)], masks=[1])
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_the_cause(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD[message]()
