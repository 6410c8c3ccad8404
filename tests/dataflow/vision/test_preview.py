import numpy as np
import pytest
from PIL import Image

from flowtrain.dataflow import BatchData, DataFromArrays, PaddedBatchData, show_batch
from tests.helpers import assert_identical

BLACK = np.zeros((1, 56, 56, 3), np.uint8)  # shown four times as large, 6 pixels from the corner


def drawn(**fields):
    """Where the first tile is not black, in the image's own pixels."""
    tile = np.asarray(show_batch({"image": BLACK, **fields}))[6:230, 6:230]
    return tile.reshape(56, 4, 56, 4, 3).any((1, 3, 4))


def test_masks_boxes_and_points_are_drawn_where_they_are():
    mask = np.zeros((1, 56, 56), np.int32)
    mask[0, 5:9, 20:40] = 3
    assert_identical(drawn(mask=mask), mask[0] > 0)
    outline = np.zeros((56, 56), bool)
    outline[10:31, 20:51], outline[11:30, 21:50] = True, False
    assert_identical(drawn(boxes=np.array([[[20.5, 10.5, 50.5, 30.5]]])), outline)
    dot = np.argwhere(drawn(points=np.array([[[40.5, 7.5], [np.nan, np.nan]]])))
    assert abs(dot - [7, 40]).max() <= 1


def test_padding_is_not_drawn():
    point = {"image": BLACK[0], "boxes": [[20, 10, 50, 30]], "labels": [2]}
    padded = PaddedBatchData([point], 1, {("boxes", "labels"): 3}, fill={"boxes": [1, 1, 9, 9]})
    assert show_batch(padded) == show_batch(BatchData([point], 1))


def test_labels_are_written_by_name():
    def picture(label, classes=None):
        return show_batch([BLACK, np.array([label])], classes=classes)

    assert picture(1, ["cat", "dog"]) == picture("dog") != picture("cat")
    assert picture([0.25, 0, 0.75], ["a", "b", "c"]) == picture("c 0.75, a 0.25")


def test_a_dataflow_is_shown_without_using_up_a_pass_and_floats_are_stretched():
    images = np.random.default_rng(0).integers(0, 256, (20, 8, 8), np.uint8)
    images[:, 0, :2] = 0, 255
    ds = BatchData(DataFromArrays({"image": images}, shuffle=True), 6)
    picture = show_batch(ds, "batch.png", count=4)
    first = next(iter(ds))["image"]
    assert picture == show_batch((first[:4] - 120.0) / 64) == show_batch(ds, count=4)
    assert picture == show_batch(DataFromArrays({"image": first}), count=4)
    assert picture == show_batch([{"image": image} for image in first[:4]])
    assert_identical(np.asarray(picture)[236:460:28, 6:230:28, 0], first[2])
    with Image.open("batch.png") as saved:
        assert_identical(np.asarray(saved), np.asarray(picture))


BAD = {
    "Did you mean 'images'": lambda: show_batch({"images": BLACK}),
    "no field 'seg'": lambda: show_batch({"image": BLACK}, mask="seg"),
    r"\(3, 56, 56\)": lambda: show_batch(BLACK.transpose(0, 3, 1, 2)),
    "one id for each pixel": lambda: drawn(mask=np.zeros((1, 8, 8))),
    "1 boxes but 2 labels": lambda: drawn(boxes=np.ones((1, 1, 4)), labels=np.ones((1, 2))),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_the_cause(message):
    with pytest.raises((ValueError, KeyError), match=message):
        BAD[message]()
