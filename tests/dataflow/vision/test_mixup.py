import numpy as np
import pytest

from flowtrain.dataflow import BatchData, CutMix, DataFromArrays, Mixup
from tests.helpers import assert_close, assert_identical


def one_hot_images(count, size, dtype=np.float32, bright=1):
    """Channel c of an image is bright if its label is c, so a mix shows its own true label."""
    labels = np.arange(count) % 3
    images = np.broadcast_to(bright * np.eye(3)[labels][:, None, None], (count, 9, 14, 3))
    return BatchData(DataFromArrays({"image": images.astype(dtype), "label": labels}), size)


STAGES = {
    "Mixup": lambda ds: Mixup(ds, 3, alpha=1),
    "CutMix": lambda ds: CutMix(ds, 3),
    "both": lambda ds: CutMix(Mixup(ds, 3, prob=0.5), 3, prob=0.5),
}


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(("dtype", "bright"), [(np.float32, 1), (np.uint8, 255)])
@pytest.mark.parametrize("size", [1, 5, 64])
def test_a_label_is_the_share_of_each_class_in_the_pixels(stage, dtype, bright, size):
    for batch in STAGES[stage](one_hot_images(65, size, dtype, bright)):
        assert (batch["image"].dtype, batch["label"].dtype) == (dtype, np.float32)
        shares = batch["image"].mean((1, 2), np.float64) / bright
        assert_close(batch["label"], shares, 1e-5 if bright == 1 else 0.51 / 255)


@pytest.mark.parametrize("alpha", [0.2, 2])
def test_mixup_draws_from_the_beta_distribution_with_the_given_probability(alpha):
    (batch,) = Mixup(one_hot_images(4000, 4000), 3, alpha)
    own = batch["label"][np.arange(4000), np.arange(4000) % 3]
    assert_close(batch["label"].sum(0), np.bincount(np.arange(4000) % 3), 0.01)
    assert own.mean() == pytest.approx(0.5, abs=0.02)
    assert own.var() == pytest.approx(1 / (4 * (2 * alpha + 1)), rel=0.06)
    (batch,) = Mixup(one_hot_images(4000, 4000), 3, 2, prob=0.3)
    assert (batch["label"].max(1) < 1).mean() == pytest.approx(0.3, abs=0.025)


def test_cutmix_pastes_one_rectangle_from_the_same_place_of_the_neighbour():
    images = np.arange(200 * 9 * 14).reshape(200, 9, 14)
    ((mixed, _),) = CutMix(BatchData(DataFromArrays([images, np.arange(200)]), 200), 200)
    pasted = mixed != images
    assert_identical(pasted, pasted.any(2)[:, :, None] & pasted.any(1)[:, None])
    assert_identical(mixed[pasted], images[np.arange(200) ^ 1][pasted])
    assert pasted.any(0).all()
    assert 0.25 < pasted.mean() < 0.4  # half of the area, less what the edges clip


@pytest.mark.parametrize("stage", [Mixup, CutMix])
def test_without_mixing_only_the_labels_are_smoothed(stage):
    (plain,), (batch,) = one_hot_images(3, 3), stage(one_hot_images(3, 3), 3, prob=0, smoothing=0.3)
    assert_identical(batch["image"], plain["image"])
    assert_close(batch["label"], 0.1 + 0.7 * np.eye(3))


def mixed(stage=Mixup, size=2, **fields):
    points = [{"image": np.zeros((4, 4)), "label": 1, **fields}] * 2
    return list(stage(BatchData(points, size) if size else points, 3))


BAD = {
    "label 3, but with num_classes=3": lambda: mixed(label=3),
    "label -1": lambda: mixed(label=-1),
    "row of 3 probabilities": lambda: mixed(label=[0.5, 0.5]),
    "float64": lambda: mixed(label=0.5),
    "BatchData": lambda: mixed(size=None),
    "'mask'.*no longer match": lambda: mixed(mask=np.zeros((4, 4))),
    "batch of images": lambda: mixed(CutMix, image=np.zeros(4)),
    "prob=0": lambda: Mixup([], 3, alpha=0),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_the_cause(message):
    with pytest.raises(ValueError, match=message):
        BAD[message]()
