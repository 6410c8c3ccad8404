"""Images as other libraries hold them: as Hugging Face's cells, or with their channels first."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from flowtrain.dataflow import (
    AugmentImageComponent,
    BatchData,
    CutMix,
    DataFromArrayRecord,
    imgaug,
    show_batch,
    write_array_record,
)

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
IDS = PIXELS[..., 0] % 3
FIRST = np.moveaxis(PIXELS, -1, 0)


def cell(name, array, with_bytes):
    Image.fromarray(array).save(name)
    if with_bytes:
        return {"bytes": Path(name).read_bytes(), "path": None}
    return {"bytes": None, "path": name}


@pytest.fixture
def cells():
    return [{"image": cell("a.png", PIXELS, x), "mask": cell("m.png", IDS, x)} for x in (0, 1)]


@pytest.mark.parametrize("batch_first", [False, True])
def test_cells_are_augmented(cells, batch_first):
    def flipped(ds):
        return AugmentImageComponent(ds, [imgaug.Flip(horiz=True, prob=1)], masks=["mask"])

    (batch,) = flipped(BatchData(cells, 2)) if batch_first else BatchData(flipped(cells), 2)
    assert np.array_equal(batch["image"], [PIXELS[:, ::-1]] * 2)
    assert np.array_equal(batch["mask"], [IDS[:, ::-1]] * 2)


def test_cells_are_shown_and_packed(cells):
    expected = show_batch([{"image": PIXELS, "mask": IDS}] * 2)
    assert show_batch(cells) == show_batch(BatchData(cells, 2)) == expected
    with pytest.raises(ValueError, match="misalign field 'mask'"):
        write_array_record(cells, "records", max_side=16)
    assert write_array_record(cells, "records", max_side=16, masks=["mask"]) == 2
    for point in DataFromArrayRecord("records"):
        assert np.array_equal(point["image"], PIXELS)
        assert np.array_equal(point["mask"], IDS)


@pytest.mark.parametrize("data", [None, b"junk"])
def test_a_cell_that_is_no_image_is_named(data):
    with pytest.raises(ValueError, match=r"Cannot read the image gone\.png in field 'image'"):
        list(AugmentImageComponent([{"image": {"bytes": data, "path": "gone.png"}}], []))


def augmented(image, *augmentors, **fields):
    ds = AugmentImageComponent([{"image": image, **fields}], augmentors, masks=[*fields])
    return next(iter(ds))["image"]


def cut_mixed(image):
    return next(iter(CutMix(BatchData([{"image": image, "label": 0}] * 2, 2), 2)))["image"][0]


USES = {
    "CutMix": cut_mixed,
    "show_batch": lambda image: show_batch([{"image": image}]),
    "write_array_record": lambda image: write_array_record([[image]], "records", max_side=8),
    "AugmentImageComponent": lambda image: augmented(image, mask=IDS),
    "Flip": lambda x: augmented(x, imgaug.RandomOrderAug([imgaug.Flip(horiz=True)])),
    "Resize": lambda image: augmented(image, imgaug.Resize(8)),
    "Contrast": lambda image: augmented(image, imgaug.Contrast((0.5, 1))),
    "Normalize": lambda image: augmented(image, imgaug.Normalize([1, 2, 3], 1)),
    "MeanVarianceNormalize": lambda image: augmented(image, imgaug.MeanVarianceNormalize(False)),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("image", [FIRST, FIRST[:1], np.zeros((13, 64, 64), np.uint8)])
def test_channels_first_are_refused_by_name(name, image):
    with pytest.raises(ValueError, match=f"{name} needs .* channels first"):
        USES[name](image)


@pytest.mark.parametrize("shape", [(3, 3, 200), (1, 40, 3), (3, 9, 4), (8, 8, 64), (30, 50, 50)])
def test_tiny_images_and_many_channels_are_taken(shape):
    image = np.random.default_rng(0).random(shape)
    assert np.array_equal(augmented(image, imgaug.Flip(horiz=True, prob=1)), image[:, ::-1])
    assert np.array_equal(cut_mixed(image), image)


def test_what_treats_all_axes_alike_takes_channels_first():
    mean = np.arange(3)
    to_last = imgaug.MapImage(lambda image: np.moveaxis(image, 0, -1))
    recipe = imgaug.Normalize(mean[:, None, None], 2), to_last, imgaug.Flip(vert=True, prob=1)
    assert np.array_equal(augmented(FIRST, *recipe), ((PIXELS - mean) / 2)[::-1])
