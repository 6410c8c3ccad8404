import numpy as np
import pytest

from flowtrain.dataflow import AugmentImageComponent, BatchData, DataFromArrays
from flowtrain.dataflow import imgaug as A
from tests.helpers import assert_close, assert_identical

IMAGES = np.random.default_rng(0).integers(0, 256, (40, 12, 16, 3), np.uint8)


def augmented(*augmentors, images=IMAGES):
    (batch,) = BatchData(
        AugmentImageComponent(DataFromArrays({"image": images}), augmentors), 10**6
    )
    return batch["image"]


class Roll(A.ImageAugmentor):
    def draw(self, image, rng):
        return rng.integers(1, 3)

    def apply(self, image, shift):
        return np.roll(image, shift, axis=1)

    apply_mask = apply

    def apply_points(self, points, shift):
        return points + np.array([shift, 0])


MOVING = [
    A.Flip(horiz=True),
    A.Flip(vert=True),
    A.CenterPaste((50, 61)),
    A.RandomCrop((34, 40)),
    A.CenterCrop(33),
    A.Resize((60, 100)),
    A.ResizeShortestEdge(57),
    A.Rotation(60),
    Roll(),
    A.GoogleNetRandomCropAndResize((0.7, 1), target_shape=(64, 80)),
    A.RandomApplyAug([A.Resize(70), A.Flip(vert=True)], 0.5),
    A.RandomOrderAug([Roll(), A.Flip(horiz=True), A.Rotation(20)]),
]
PAINTING = [
    A.Brightness(30),
    A.BrightnessScale((0.5, 1.5)),
    A.Contrast((0.5, 1.5)),
    A.Saturation(),
    A.Lighting(),
    A.Normalize(100, (1, 2, 3)),
    A.MeanVarianceNormalize(),
    A.RandomCutout((1, 5), 3),
    A.MapImage(np.sqrt),
]


@pytest.mark.parametrize("augmentor", MOVING + PAINTING, ids=lambda a: type(a).__name__)
def test_a_whole_batch_gives_the_same_as_one_by_one(augmentor):
    images = np.random.default_rng(1).integers(0, 256, (9, 40, 48, 3), np.uint8)
    rows, kept = [{"image": image} for image in images], images.copy()
    results = []
    for source, size in ((DataFromArrays({"image": images}), 9), (rows, 4), (rows, 1)):
        batches = BatchData(AugmentImageComponent(source, [augmentor]), size, collate=list)
        results.append([row["image"] for batch in batches for row in batch])
    assert_identical(results[0], results[1])
    assert_identical(results[0], results[2])
    assert_identical(images, kept)


@pytest.mark.parametrize("augmentor", MOVING, ids=lambda a: type(a).__name__)
def test_one_draw_moves_an_image_its_mask_and_its_points(augmentor):
    mask = np.zeros((40, 48), np.int64)
    mask[15:19, 25:29] = 7
    point = {"image": np.dstack([mask * 30] * 3).astype(np.uint8), "mask": mask, "xy": [[27, 17]]}
    for out in AugmentImageComponent([point] * 12, [augmentor], masks=["mask"], points=["xy"]):
        assert set(np.unique(out["mask"])) == {0, 7}
        assert (out["mask"].dtype, out["mask"].shape) == (np.int64, out["image"].shape[:2])
        for plane, tolerance in ((out["image"][..., 0], 0.1), (out["mask"], 0.6)):
            rows, columns = np.indices(plane.shape) + 0.5
            centre = [np.average(axis, weights=plane) for axis in (columns, rows)]
            assert_close(out["xy"][0], np.array(centre), tolerance)


def test_flips_pads_and_crops_equal_numpys():
    flipped = augmented(A.Flip(horiz=True, prob=0.3), images=IMAGES.repeat(50, 0))
    mirrored = (flipped == IMAGES.repeat(50, 0)[:, :, ::-1]).all((1, 2, 3))
    assert abs(mirrored.mean() - 0.3) < 0.04
    assert_identical(flipped[~mirrored], IMAGES.repeat(50, 0)[~mirrored])
    assert_identical(augmented(A.Flip(vert=True, prob=1)), IMAGES[:, ::-1])
    assert_identical(augmented(A.CenterCrop((8, 10))), IMAGES[:, 2:10, 3:13])
    padded = np.pad(IMAGES[0], ((1, 1), (1, 1), (0, 0)), constant_values=9)
    windows = {padded[y : y + 12, x : x + 16].tobytes() for y in range(3) for x in range(3)}
    crops = augmented(
        A.CenterPaste((14, 18), fill=9), A.RandomCrop((12, 16)), images=IMAGES[[0] * 200]
    )
    assert {crop.tobytes() for crop in crops} == windows


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_a_flip_equals_numpys_for_any_channels_and_type(channels, dtype):
    images = np.random.default_rng(2).integers(0, 256, (30, 40, 47, channels)).astype(dtype)
    assert_identical(augmented(A.Flip(horiz=True, prob=1), images=images), images[:, :, ::-1])
    assert_identical(augmented(A.Flip(vert=True, prob=1), images=images), images[:, ::-1])


def test_two_like_augmentors_draw_apart():
    twice = augmented(A.Flip(horiz=True), A.Flip(horiz=True))
    assert 10 < (twice == IMAGES).all((1, 2, 3)).sum() < 30


def test_colours_equal_the_formulas():
    pixels = IMAGES.astype(np.float32)
    grey = (pixels @ [0.299, 0.587, 0.114])[..., None]
    mean = grey.mean((1, 2, 3), keepdims=True)
    assert_close(augmented(A.Contrast((0.5, 0.5)), images=pixels), mean + (pixels - mean) / 2, 1e-3)
    assert_identical(
        augmented(A.BrightnessScale((2, 2))), (2 * pixels).clip(0, 255).astype(np.uint8)
    )
    assert_close(augmented(A.Normalize((1, 2, 3), 4)), (pixels - [1, 2, 3]) / 4)
    standard = (pixels - pixels.mean((1, 2), keepdims=True)) / pixels.std((1, 2), keepdims=True)
    assert_close(augmented(A.MeanVarianceNormalize(all_channel=False)), standard, 1e-4)
    added = augmented(A.Brightness(10), images=pixels) - pixels
    assert added.std((1, 2, 3)).max() < 1e-3 < 7 < abs(added).max() <= 10.001
    saturated = augmented(A.Saturation(0.4), images=pixels) - grey
    factor = (saturated * (pixels - grey)).sum((1, 2, 3)) / ((pixels - grey) ** 2).sum((1, 2, 3))
    assert_close(saturated, factor[:, None, None, None] * (pixels - grey), 1e-3)
    assert 0.6 <= factor.min() < 0.7 < 1.3 < factor.max() <= 1.4


def test_lighting_has_the_covariance_that_it_is_given():
    vectors, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))
    noise = augmented(
        A.Lighting(0.5, (4, 2, 1), vectors), images=np.zeros((20_000, 1, 1, 3), np.float32)
    )
    assert_close(np.cov(noise.reshape(-1, 3).T), vectors @ np.diag([4, 1, 0.25]) @ vectors.T, 0.1)


def test_cutout_paints_one_whole_box():
    holes = augmented(A.RandomCutout((2, 4), 5), images=np.ones((2000, 12, 16), np.uint8)) == 0
    assert set(holes.sum((1, 2))) == {10, 15, 20}
    assert holes.any(0).all()


def test_the_inception_crop_keeps_to_its_ranges():
    corners = {"image": np.zeros((200, 200), np.uint8), "xy": [[0, 0], [200, 200]]}
    crop = A.GoogleNetRandomCropAndResize((0.1, 0.5), target_shape=10)
    spans = np.array(
        [
            np.diff(out["xy"], axis=0)[0]
            for out in AugmentImageComponent([corners] * 300, crop, points="xy")
        ]
    )
    areas, ratios = 100 / spans.prod(1), spans[:, 1] / spans[:, 0]
    assert 0.09 < areas.min() < 0.12 < 0.48 < areas.max() < 0.51
    assert 0.73 < ratios.min() < 0.78 < 1.28 < ratios.max() < 1.36


def test_random_order_uses_every_order():
    steps = [A.MapImage(lambda x, digit=digit: x * 10 + digit) for digit in (1, 2, 3)]
    codes = augmented(A.RandomOrderAug(steps), images=np.zeros((100, 1, 1), np.int32))
    assert set(codes.ravel()) == {123, 132, 213, 231, 312, 321}


def test_ragged_images_lists_and_batches():
    rows = [[np.zeros((n, 2 * n, 1), np.uint8), n] for n in (4, 6)]
    assert [x.shape for x, _ in AugmentImageComponent(rows, [A.ResizeShortestEdge(3)])] == [
        (3, 6, 1)
    ] * 2
    (batch,) = AugmentImageComponent(
        BatchData(DataFromArrays({"image": IMAGES}), 40), [A.Flip(horiz=True)]
    )
    assert 10 < (batch["image"] == IMAGES[:, :, ::-1]).all((1, 2, 3)).sum() < 30


BAD = {
    "horiz=True": lambda: augmented(A.Flip()),
    r"cannot cut \(13, 13\) out of an image of \(12, 16\)": lambda: augmented(A.RandomCrop(13)),
    "cannot fit": lambda: augmented(A.CenterPaste(13)),
    "imgaug.MapImage": lambda: augmented(np.fliplr),
    "needs RGB": lambda: augmented(A.Saturation(), images=IMAGES[..., :1]),
    r"has shape \(3,\)": lambda: augmented(A.Flip(horiz=True), images=IMAGES[:, 0, 0]),
    "Did you mean 'cubic'": lambda: A.Resize(3, "bicubic"),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_the_cause(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD[message]()
