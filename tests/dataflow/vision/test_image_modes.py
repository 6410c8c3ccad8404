"""An image of any mode or depth gives the right pixels, or is refused."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from flowtrain.dataflow import (
    AugmentImageComponent,
    BatchData,
    DataFromArrayRecord,
    DataFromArrays,
    ImageFolder,
    ImageFromFile,
    dataset,
    imgaug,
    write_array_record,
)
from flowtrain.model.inputs import numeric_part

COLOURS = np.uint8([[[255, 0, 0], [0, 255, 0], [0, 0, 255]], [[0, 0, 0], [255] * 3, [255, 255, 0]]])
BLACK_AND_WHITE = np.repeat(COLOURS[..., :1], 3, axis=2)
RAMP = np.arange(256).reshape(16, 16)


def first(ds):
    return next(iter(ds))["image"]


def recorded(image):
    write_array_record([{"image": image}], "images.records")
    return first(DataFromArrayRecord("images.records"))


def encoded(image, **options):
    image.save(file := io.BytesIO(), "TIFF", **options)
    return file.getvalue()


def from_file(image, name="scan.tif", **options):
    image.save(name, **options)
    return first(ImageFromFile([name]))


ROUTES = {
    "batch": lambda image: first(BatchData([{"image": image}], 1))[0],
    "tuple": lambda image: next(iter(BatchData([(image, 0)], 1)))[0][0],
    "frames": lambda image: first(BatchData([{"image": [image]}], 1))[0, 0],
    "column": lambda image: first(DataFromArrays({"image": [image]})),
    "model": lambda image: numeric_part({"image": [image]})["image"][0],
    "augmentor": lambda image: first(AugmentImageComponent([{"image": image}], [])),
    "result": lambda image: first(
        AugmentImageComponent([{"image": COLOURS}], [imgaug.MapImage(lambda _: image)])
    ),
    "record": recorded,
    "bytes": lambda image: first(AugmentImageComponent([{"image": encoded(image)}], [])),
    "file": from_file,
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_mode_gives_the_colours(route):
    for mode in ("RGB", "P", "PA", "RGBA", "RGBX", "CMYK", "YCbCr", "HSV", "RGBa", "1", "LA"):
        if route in ("file", "bytes") and mode in ("HSV", "RGBa", "YCbCr"):
            continue
        expected = BLACK_AND_WHITE if mode in ("1", "LA") else COLOURS
        image = Image.fromarray(expected).convert({"PA": "P", "RGBa": "RGBA"}.get(mode, "RGB"))
        Path("images.records").unlink(missing_ok=True)
        found = ROUTES[route](image.convert(mode))
        assert (found.dtype, found.shape) == (np.uint8, expected.shape), mode
        assert np.abs(found.astype(int) - expected).max() <= 3, mode


def test_grey_images_and_palette_masks_keep_their_numbers():
    mask = Image.fromarray(COLOURS).quantize(6)
    for dtype in ("uint8", "uint16", "int32", "float32"):
        point = {"image": Image.fromarray(COLOURS[..., 0].astype(dtype)), "mask": mask}
        for ds in ([point], AugmentImageComponent([point], [], masks=["mask"])):
            (batch,) = BatchData(ds, 1)
            np.testing.assert_array_equal(
                batch["image"][0], COLOURS[..., 0].astype(dtype), strict=True
            )
            assert batch["mask"].ravel().tolist() == list(mask.tobytes())
    with pytest.raises(ValueError, match="palette image in field 'img'"):
        first(BatchData([{"img": mask}], 1))
    with pytest.raises(ValueError, match="grey and colour"):
        first(BatchData([{"image": mask.convert(mode)} for mode in ("L", "RGB")], 2))


def test_bytes_and_images_may_be_mixed():
    image = Image.fromarray(COLOURS).convert("P")
    points = [{"image": x} for x in (image, encoded(image), bytearray(encoded(image)), COLOURS)]
    assert (first(BatchData(AugmentImageComponent(points, []), 4)) == COLOURS).all()


@pytest.mark.parametrize("name", ["scan.tif", "scan.png", "scan.pgm"])
def test_sixteen_bits_become_eight(name):
    found = from_file(Image.fromarray((RAMP * 257).astype(np.uint16)), name)
    assert (found == RAMP[..., None]).all()
    assert found.shape == (16, 16, 3)


def test_white_may_be_zero():
    found = from_file(Image.fromarray((RAMP * 257).astype(np.uint16)), tiffinfo={262: 0})
    assert (found[..., 0] == 255 - RAMP).all()


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_a_tiff_is_turned_upright_once(compression):
    for orientation, expected in {3: np.rot90(COLOURS, 2), 6: np.rot90(COLOURS, -1)}.items():
        options = {"tiffinfo": {274: orientation}, "compression": compression}
        np.testing.assert_array_equal(from_file(Image.fromarray(COLOURS), **options), expected)


@pytest.mark.parametrize("dtype", ["float32", "int32", "int16"])
def test_a_file_with_no_known_white_is_refused(dtype):
    with pytest.raises(ValueError, match=r"scan\.tif.*black and white"):
        from_file(Image.fromarray((RAMP / 2.5).astype(dtype)))


def test_a_file_of_floats_that_were_8_bits_is_read_as_those():
    np.testing.assert_array_equal(from_file(Image.fromarray(RAMP.astype("f4")))[..., 0], RAMP)


def test_resizing_rounds_integers_of_any_width():
    def resized(dtype):
        point = {"image": np.array([[0, 1]], dtype)}
        return first(AugmentImageComponent([point], [imgaug.Resize((1, 4))])).astype(int).tolist()

    assert resized("int32") == resized("bool") == resized("uint8") == [[0, 0, 1, 1]]


def test_paths_labels_and_classes_go_by_position():
    paths = []
    for shade, name in enumerate("abc"):
        Path("root", name).mkdir(parents=True)
        paths.append(f"root/{name}/1.png")
        Image.new("L", (1, 1), shade).save(paths[-1])
    frame = pd.DataFrame({"path": paths, "label": [0, 1, 2]}, index=[2, 0, 1])
    for ds in (
        ImageFromFile(frame["path"], labels=frame["label"]),
        ImageFolder("root", classes={"a": 0, "b": 1, "c": 2}),
    ):
        assert [(p["image"][0, 0, 0], p["label"]) for p in ds] == [(0, 0), (1, 1), (2, 2)]
    assert [p["image"][0, 0, 0] for p in ImageFromFile(set(paths))] == [0, 1, 2]
    for make in (
        lambda: ImageFromFile(set(paths), labels=[0, 1, 2]),
        lambda: ImageFromFile(paths, labels={2: 0, 1: 1, 0: 2}),
        lambda: ImageFolder("root", classes=set("abc")),
        lambda: ImageFolder("root", classes={"a": 2, "b": 1, "c": 0}),
    ):
        with pytest.raises(TypeError, match="by position"):
            make()
    with pytest.raises(ValueError, match="'a' twice"):
        ImageFolder("root", classes=list("abac"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("LOC_val_solution.csv", ""),
        ("LOC_val_solution.csv", "ILSVRC2012_val_00000002,n01440764"),
        ("ILSVRC2012_devkit_t12.tar.gz", ""),
    ],
)
def test_an_empty_or_short_label_file_is_named(tmp_path, name, text):
    (tmp_path / "val").mkdir()
    (tmp_path / "val/ILSVRC2012_val_00000001.JPEG").touch()
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=name):
        dataset.ILSVRC12(tmp_path, "val")
