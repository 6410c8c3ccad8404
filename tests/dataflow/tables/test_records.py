import io
import os
import resource
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from flowtrain.dataflow import (
    AugmentImageComponent,
    BatchData,
    DataFromArrayRecord,
    ImageFromFile,
    PrefetchData,
    imgaug,
    write_array_record,
)
from tests.dataflow.vision.test_boxes import BOXES, extent, scene
from tests.dataflow.vision.test_sources import damaged_files, difference, picture, save
from tests.helpers import assert_close, assert_identical


def packed(ds, max_side=64, name="packed", **options):
    write_array_record(ds, name, max_side=max_side, **options)
    return DataFromArrayRecord(name)


def test_real_photos_come_back_upright_bounded_and_close_to_pillows(real_data):
    paths = [
        *sorted((real_data / "images/imagenet").iterdir())[::8],
        *(real_data / "images/exif").iterdir(),
    ]
    source = ImageFromFile(paths, labels=range(len(paths)))
    for number, (path, point) in enumerate(zip(paths, packed(source, 128), strict=True)):
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image).convert("RGB")
        size = [round(side * min(1, 128 / max(upright.size))) for side in upright.size]
        assert (
            difference(point["image"], np.asarray(upright.resize(size, Image.Resampling.BOX))) < 9
        )
        assert point["label"] == number


def test_a_file_that_fits_is_stored_as_it_is():
    paths = [save("a.jpg", quality=60), save("b.png"), save("c.jpg", pixels=picture(48, 65))]
    as_bytes = [{"image": Path(path).read_bytes()} for path in paths]
    sources = [ImageFromFile(paths), PrefetchData(ImageFromFile(paths)), as_bytes]
    for number, source in enumerate(sources):
        packed(source, name=f"{number}")
        records = DataFromArrayRecord(f"{number}", decode=bytes)
        assert [x["image"] in r for x, r in zip(as_bytes, records, strict=True)] == [
            True,
            True,
            False,
        ]
    assert_identical(list(packed(DataFromArrayRecord("0"))), list(DataFromArrayRecord("0")))


@pytest.mark.parametrize("convert", [np.asarray, Image.fromarray, lambda image: image[..., 0]])
def test_arrays_and_pil_images_are_compressed_at_the_given_quality(convert):
    image = convert(picture())
    expected = np.broadcast_to(np.atleast_3d(image), (48, 64, 3))
    ((fine, name),), ((coarse, _),) = (
        packed([(image, "cat")], name=str(quality), quality=quality) for quality in (95, 10)
    )
    assert name == "cat"
    assert difference(fine, expected) < 1.5 < difference(coarse, expected)


def test_masks_points_and_boxes_shrink_with_the_image():
    rng = np.random.default_rng(0)
    points = [scene(rng, *rng.integers(40, 200, 2)) | {"tags": [1, 0]} for _ in range(12)]
    points = [point | {"corner": [point["mask"].shape[::-1]]} for point in points]
    ds = packed(points, masks=["mask"], points=["corner"], boxes=BOXES, unchanged=["tags"])
    for point, out in zip(points, ds, strict=True):
        assert max(out["mask"].shape) == min(64, max(point["mask"].shape))
        assert (out["labels"], out["tags"]) == (point["labels"], [1, 0])
        assert_close(out["corner"][0], np.array(out["image"].shape[1::-1]), 1e-4)
        for box, label in zip(out["boxes"], out["labels"], strict=True):
            assert_close(box, extent(out["mask"] == label), 0.6)
            assert_close(box, extent(out["image"][..., label - 1] > 127), 1.6)


@pytest.mark.parametrize("processes", [False, True])
def test_records_are_cropped_from_the_header_as_files_are(processes):
    paths = [
        save("a.jpg", pixels=np.random.default_rng(0).integers(0, 256, (200, 256, 3), "u1"))
    ] * 6
    crop = [imgaug.GoogleNetRandomCropAndResize(target_shape=16)]
    records = PrefetchData(packed(ImageFromFile(paths), 256), 1, processes)
    (ours,), (files,), (decoded,) = (
        BatchData(AugmentImageComponent(source, crop), 6)
        for source in (records, ImageFromFile(paths), list(ImageFromFile(paths)))
    )
    assert_identical(ours, files)
    assert difference(ours["image"], decoded["image"]) > 5  # noise is smoothed by a scaled decoding


def test_without_max_side_bytes_and_arrays_stay_what_they_were():
    file = io.BytesIO()
    Image.fromarray(picture()).save(file, "JPEG")
    write_array_record([{"image": file.getvalue()}, {"image": picture()}], "plain")
    first, second = DataFromArrayRecord("plain")
    assert first == {"image": file.getvalue()}
    assert_identical(second["image"], picture())


def test_a_damaged_file_is_found_while_packing():
    for name in damaged_files():
        with pytest.raises(ValueError, match=name):
            packed(ImageFromFile(["good.jpg", name]))
    assert not list(Path().glob("*packed*"))


BAD = {
    "misalign field 'mask'": lambda: packed(ImageFromFile([save("a.png", "L")], masks=["a.png"])),
    "misalign field 'box'": lambda: packed([{"image": picture(), "box": (1, 2, 3, 4)}]),
    "misalign field 'objects'": lambda: packed([{"image": picture(), "objects": {"x": [[1, 2]]}}]),
    "misalign field 'file'": lambda: packed([{"image": picture(), "file": b"\x89PNG"}]),
    "misalign field 1": lambda: packed([[picture(), Image.new("P", (4, 4))]]),
    "float64": lambda: packed([{"image": picture() / 255}]),
    r"\(1, 48, 64, 3\)": lambda: packed(BatchData([{"image": picture()}], 1)),
    "only with max_side": lambda: packed([], None, quality=80),
    "from 1 to 100": lambda: packed([], quality=101),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_the_cause(message):
    with pytest.raises(ValueError, match=message):
        BAD[message]()


def test_there_may_be_more_shards_than_a_process_may_open(tmp_path):
    paths = [tmp_path / f"{number}.array_record" for number in range(300)]
    for number, path in enumerate(paths):
        write_array_record([{"n": 2 * number}, {"n": 2 * number + 1}], path)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) * 2 + 100, limits[1]))
    try:
        read = [point["n"] for point in DataFromArrayRecord(paths, shuffle=True)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sorted(read) == list(range(600))
