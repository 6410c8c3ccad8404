"""Boxes through augmentors. The independent answer is usually a mask that was moved with them."""

import numpy as np
import pytest
from PIL import Image

from flowtrain.dataflow import AugmentImageComponent, BatchData, DataFromArrays, ImageFromFile
from flowtrain.dataflow import imgaug as A
from tests.dataflow.vision.test_augmentors import MOVING, Roll
from tests.helpers import assert_close, assert_identical

BOXES = {"boxes": ["labels"]}


def scene(rng, height=40, width=48):
    """Up to three rectangles that do not overlap. Each is drawn in the mask with its label."""
    mask, boxes, labels = np.zeros((height, width), np.int32), [], []
    for label in range(1, rng.integers(1, 5)):
        x1, y1 = (label - 1) * width // 3 + rng.integers(3), rng.integers(height // 2)
        x2, y2 = x1 + width // 5, y1 + rng.integers(height // 5, height // 2)
        mask[y1:y2, x1:x2] = label
        boxes.append([int(x) for x in (x1, y1, x2, y2)])
        labels.append(label)
    image = np.dstack([255 * (mask == label) for label in (1, 2, 3)]).astype(np.uint8)
    return {"image": image, "mask": mask, "boxes": boxes, "labels": labels}


def extent(pixels):
    rows, columns = np.nonzero(pixels)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


def one(augmentors, boxes, names=BOXES, options=None, **fields):
    point = {
        "image": np.zeros((10, 20), np.uint8),
        "boxes": boxes,
        "labels": list("abc")[: len(boxes)],
    }
    (out,) = AugmentImageComponent([point | fields], augmentors, boxes=names, **options or {})
    return out


UPRIGHT = [
    A.Flip(horiz=True),
    A.Flip(vert=True),
    A.PadToSize((45, 60)),
    A.CenterPaste(200),
    A.RandomCrop(22),
    A.CenterCrop(24),
    A.RandomApplyAug([A.RandomCrop(22), A.Flip(vert=True)], 0.5),
    A.RandomOrderAug([A.RandomCrop(22), A.PadToSize(30), A.Flip(horiz=True)]),
    A.Brightness(5),
]


@pytest.mark.parametrize("seed", range(40))
def test_flips_pads_and_crops_leave_exactly_the_boxes_of_the_mask(seed):
    rng = np.random.default_rng(seed)
    recipe = [*rng.choice(UPRIGHT, 1), A.PadToSize(24), *rng.choice(UPRIGHT[:3] + UPRIGHT[4:], 1)]
    scenes = [scene(rng) for _ in range(10)]
    for out in AugmentImageComponent(scenes, recipe, masks=["mask"], boxes=BOXES):
        assert out["labels"] == [label for label in (1, 2, 3) if label in out["mask"]]
        expected = [extent(out["mask"] == label) for label in out["labels"]]
        assert_identical(out["boxes"], np.array(expected, np.float32).reshape(-1, 4))


@pytest.mark.parametrize(
    "augmentor", [*MOVING, A.RandAugment(1, 12)], ids=lambda a: type(a).__name__
)
def test_every_augmentor_keeps_a_box_around_its_object(augmentor):
    mask = np.zeros((40, 48), np.int32)
    mask[14:22, 19:29] = 1
    point = {"image": mask.astype(np.uint8), "mask": mask, "boxes": [[19, 14, 29, 22]]}
    ds = AugmentImageComponent([point] * 60, [augmentor], masks="mask", boxes={"boxes": []})
    for out in ds:
        assert_close(out["boxes"][0], extent(out["mask"]), 1.3)


@pytest.mark.parametrize("orientation", [1, 6])
def test_the_crop_from_a_files_header_moves_boxes_and_gives_the_same_pixels(orientation):
    point = scene(np.random.default_rng(4), 403, 601)
    assert len(point["labels"]) == 2
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = np.rot90(point["image"], orientation == 6)
    Image.fromarray(stored).save("a.jpg", exif=exif, quality=95, subsampling=0)
    fields = {"boxes": [point["boxes"]] * 60, "labels": [point["labels"]] * 60}
    recipe = [A.GoogleNetRandomCropAndResize(target_shape=48), A.Flip(horiz=True)]
    ds = AugmentImageComponent(ImageFromFile(["a.jpg"] * 60, fields=fields), recipe, boxes=BOXES)
    counts = set()
    for out, plain in zip(
        ds, AugmentImageComponent(ImageFromFile(["a.jpg"] * 60), recipe), strict=True
    ):
        assert_identical(out["image"], plain["image"])
        counts.add(len(out["labels"]))
        for label in (1, 2):
            bright = out["image"][..., label - 1] > 127
            if label not in out["labels"]:
                assert min(bright.any(0).sum(), bright.any(1).sum()) <= 1
            elif bright.any():
                assert_close(out["boxes"][out["labels"].index(label)], extent(bright), 1.2)
    assert {1, 2} <= counts


def test_entries_of_any_kind_are_dropped_with_their_box():
    out = one(
        [A.CenterCrop(10)],
        [[0, 0, 4, 4], [4, 2, 8, 6], [16, 0, 20, 4]],
        {"boxes": ["labels", "crowd", "joints"]},
        {"points": ["joints"]},
        crowd=np.array([True, False, True]),
        joints=np.arange(12).reshape(3, 2, 2),
    )
    assert (out["boxes"].tolist(), out["labels"]) == ([[0, 2, 3, 6]], ["b"])
    assert (out["crowd"].tolist(), out["joints"].tolist()) == ([False], [[[-1, 5], [1, 7]]])


@pytest.mark.parametrize(("least", "kept"), [(0, "abc"), (0.5, "bc"), (0.6, "c"), (1, "c")])
def test_min_visible_counts_what_all_the_crops_cut(least, kept):
    recipe = [A.CenterCrop((10, 14)), A.Resize((33, 28)), A.CenterCrop((33, 20))]
    boxes = [[0, 0, 6, 4], [2, 0, 8, 4], [7, -3, 9, 11]]
    assert one(recipe, boxes, options={"min_visible": least})["labels"] == list(kept)


def test_stacked_arrays_lose_their_empty_rows_and_are_not_changed():
    boxes = np.array([[[1, 1, 3, 2], [0, 0, 0, 0]], [[0, 0, 0, 0], [0, 0, 0, 0]]], float)
    arrays = {"image": np.zeros((2, 4, 8)), "boxes": boxes.copy(), "labels": [[5, 0], [0, 0]]}
    flip = A.Flip(horiz=True, prob=1)
    first, second = AugmentImageComponent(DataFromArrays(arrays), [flip], boxes=BOXES)
    assert (first["boxes"].tolist(), first["labels"].tolist()) == ([[5, 1, 7, 2]], [5])
    assert (second["boxes"].shape, second["labels"].shape) == ((0, 4), (0,))
    assert_identical(arrays["boxes"], boxes)


class Mirror(A.ImageAugmentor):
    def apply(self, image, drawn):
        return image[:, ::-1]

    apply_mask = apply


class MirrorWithBoxes(Mirror):
    def apply_boxes(self, boxes, drawn):
        return boxes * [-1, 1, -1, 1] + [20, 0, 20, 0]


class Filtering(Roll):
    def apply_boxes(self, boxes, drawn):
        return boxes[:0]


def test_a_users_own_boxes_are_put_in_order():
    assert one([MirrorWithBoxes()], [[1, 2, 5, 6]])["boxes"].tolist() == [[15, 2, 19, 6]]


GOOD = [[1, 2, 5, 6]]
BAD = {
    "as in COCO": lambda: one([], [[8, 2, 4, 4]]),
    "fractions of the image": lambda: one([], [[0.5, 0.5, 0.2, 0.1]]),
    "20 wide and 10 high": lambda: one([], [[2, 12, 6, 18]]),
    "not finite": lambda: one([], [[1, 2, np.nan, 6]]),
    r"shape \(1, 5\)": lambda: one([], [[1, 2, 5, 6, 0]]),
    r"shape \(4,\)": lambda: one([], GOOD[0]),
    "1 boxes and 2 entries": lambda: one([], GOOD, labels=[1, 2]),
    "no list of entries": lambda: one([], GOOD, labels=1),
    "must be a dict": lambda: one([], GOOD, ["boxes"]),
    "Did you mean 'labels'": lambda: one([], GOOD, {"boxes": "label"}),
    "instance ids": lambda: one([], GOOD, options={"masks": ["labels"]}),
    "min_visible": lambda: one([], GOOD, options={"min_visible": 30}),
    "before batching": lambda: AugmentImageComponent(BatchData([0], 1), [], boxes=BOXES),
    "Mirror moves pixels": lambda: one([Mirror()], GOOD),
    "MapImage moves pixels": lambda: one([A.MapImage(lambda image: image[2:])], GOOD),
    "Return every row": lambda: one([Filtering()], GOOD),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_the_cause(message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        BAD[message]()
