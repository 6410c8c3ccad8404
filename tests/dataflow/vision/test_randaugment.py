import collections

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from flowtrain.dataflow import AugmentImageComponent, BatchData
from flowtrain.dataflow import imgaug as A
from tests.helpers import assert_close, assert_identical


def candidates(image):
    """What each operation gives at magnitude 15, by Pillow and NumPy alone."""
    picture, (height, width) = Image.fromarray(image), image.shape[:2]
    options = {"resample": Image.Resampling.BILINEAR, "fillcolor": (128,) * len(picture.getbands())}

    def affine(*matrix):
        return picture.transform(picture.size, Image.Transform.AFFINE, matrix, **options)

    yield "identity", image
    yield "posterize", image & 0xFC
    yield "solarize", np.where(image >= 128, 255 - image, image)
    yield "autocontrast", ImageOps.autocontrast(picture)
    yield "equalize", ImageOps.equalize(picture)
    for sign in (-1, 1):
        for name in ("Brightness", "Color", "Contrast", "Sharpness"):
            yield (name, sign), getattr(ImageEnhance, name)(picture).enhance(1 + sign * 0.45)
        yield ("rotate", sign), picture.rotate(15 * sign, **options)
        yield ("shear x", sign), affine(1, 0.15 * sign, -0.075 * sign * height, 0, 1, 0)
        yield ("shear y", sign), affine(1, 0, 0, 0.15 * sign, 1, -0.075 * sign * width)
        yield ("shift x", sign), affine(1, 0, sign * round(width * 75 / 331), 0, 1, 0)
        yield ("shift y", sign), affine(1, 0, 0, 0, 1, sign * round(height * 75 / 331))


def test_each_of_the_14_operations_is_as_likely_and_equals_pillows():
    image = np.random.default_rng(0).integers(20, 200, (24, 32, 3), np.uint8)
    names, pictures = zip(*candidates(image), strict=True)
    pictures, counts = np.array(pictures, np.int16), collections.Counter()
    for (out,) in AugmentImageComponent([[image]] * 1400, [A.RandAugment(1, 15)]):
        errors = abs(pictures - out)[:, 5:-5, 5:-5].mean((1, 2, 3))
        assert errors.min() < 1
        counts[names[errors.argmin()]] += 1
    for name in names:
        assert 0.6 < counts[name] / (50 if isinstance(name, tuple) else 100) < 1.4


@pytest.mark.parametrize("channels", [(), (3,)])
def test_masks_and_points_follow_and_grouping_changes_nothing(channels):
    mask = np.zeros((60, 80), np.int32)
    mask[26:34, 38:46] = 7
    image = np.random.default_rng(0).integers(0, 256, (60, 80, *channels), np.uint8)
    points = [{"image": image, "mask": mask, "xy": [[42, 30]]}] * 100
    recipe = [A.RandAugment(2, 10, mask_fill=-1)]
    together, alone = (
        list(BatchData(AugmentImageComponent(points, recipe, masks="mask", points="xy"), size))
        for size in (100, 1)
    )
    assert_identical(together[0], {k: np.concatenate([x[k] for x in alone]) for k in alone[0]})
    assert set(np.unique(together[0]["mask"])) == {-1, 0, 7}
    for out in alone:
        assert_close(out["xy"][0, 0], np.argwhere(out["mask"][0] == 7).mean(0)[::-1] + 0.5, 0.7)


def test_bad_input_names_the_cause():
    with pytest.raises(ValueError, match="before Normalize"):
        list(AugmentImageComponent([[np.zeros((4, 4, 3))]], [A.RandAugment()]))
    with pytest.raises(ValueError, match="from 0 to 30"):
        A.RandAugment(2, 31)
