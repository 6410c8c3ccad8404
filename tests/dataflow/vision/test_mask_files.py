import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps

from flowtrain.dataflow import AugmentImageComponent, ImageFromFile, SelectComponent, imgaug
from flowtrain.dataflow.identity import differences, fingerprint
from tests.helpers import assert_identical

IDS = np.random.default_rng(0).integers(0, 4, (6, 8)).astype(np.int32)


def tagged(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def save(path, pixels, dtype=np.uint8, **options):
    Image.fromarray(pixels.astype(dtype)).save(path, **options)
    return path


def load(mask, image=None, **options):
    (point,) = ImageFromFile([image or save("image.png", IDS)], masks=[mask], **options)
    return point["mask"]


@pytest.mark.parametrize("suffix", ["png", "tif", "bmp", "gif"])
def test_a_palette_gives_its_indices_and_grey_its_values(suffix):
    palette = Image.fromarray(IDS.astype(np.uint8))
    palette.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 224, 224, 192])
    palette.save(f"palette.{suffix}")
    assert_identical(load(f"palette.{suffix}"), IDS)
    assert_identical(load(save(f"grey.{suffix}", IDS * 85, optimize=False)), IDS * 85)


@pytest.mark.parametrize(
    ("name", "dtype", "ids"),
    [
        ("a.png", np.uint16, IDS * 20_001),
        ("a.tif", np.uint16, IDS * 20_001),
        ("a.tif", np.int32, IDS * 70_000 - 1),
        ("a.png", bool, IDS % 2),
    ],
)
def test_ids_keep_all_their_bits(name, dtype, ids):
    assert_identical(load(save(name, ids, dtype)), ids)


@pytest.mark.parametrize("bits", [2, 4])
def test_a_grey_png_of_few_bits_is_not_stretched(bits):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    digits = np.unpackbits(IDS.astype(np.uint8)[..., None], axis=2)[..., -bits:]
    lines = b"".join(b"\0" + np.packbits(line).tobytes() for line in digits)
    header = b"IHDR" + struct.pack(">IIB4x", 8, 6, bits)
    chunks = map(chunk, [header, b"IDAT" + zlib.compress(lines), b"IEND"])
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    assert_identical(load("a.png"), IDS)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_mask_lines_up_with_a_turned_photo(orientation):
    photo = save("photo.png", IDS, exif=tagged(orientation))
    with Image.open(photo) as image:
        upright = np.asarray(ImageOps.exif_transpose(image)).astype(np.int32)
    assert_identical(load(photo, photo), upright)  # a mask with a tag of its own
    for view, pixels in {"upright": upright, "stored": IDS}.items():
        assert_identical(load(save("mask.png", pixels), photo, masks_drawn_on=view), upright)
        if orientation > 4:
            assert_identical(load("mask.png", photo), upright)
        else:
            with pytest.raises(ValueError, match=r"photo\.png is turned.*masks_drawn_on"):
                load("mask.png", photo)


def test_a_sources_masks_and_boxes_must_be_augmented_with_its_images():
    source = ImageFromFile([save("a.png", IDS)], masks=["a.png"])
    flip = [imgaug.Flip(horiz=True, prob=1)]
    (point,) = AugmentImageComponent(source, flip, masks=["mask"])
    assert_identical(point["mask"], IDS[:, ::-1])
    with pytest.raises(ValueError, match=r'masks=\["mask"\]'):
        list(AugmentImageComponent(source, flip))
    with pytest.raises(ValueError, match="gives 'boxes'"):
        list(AugmentImageComponent(ImageFromFile(["a.png"], fields={"boxes": [[]]}), flip))
    (point,) = AugmentImageComponent(SelectComponent(source, "image"), flip)
    assert list(point) == ["image"]


def test_a_damaged_mask_is_skipped_on_request_but_a_wrong_one_never():
    Path("cut.png").write_bytes(Path(save("a.png", IDS)).read_bytes()[:50])
    assert len(ImageFromFile(["a.png"] * 2, masks=["cut.png", "a.png"], skip_damaged=True)) == 1
    with pytest.raises(ValueError, match="as ids"):
        load(save("a.jpg", IDS), skip_damaged=True)


def test_fields_are_read_by_position_and_copied():
    boxes = [np.zeros((1, 4)), np.zeros((0, 4))]
    fields = {"boxes": boxes, "age": pd.Series([30, 40], index=[1, 0])}
    first, second = ImageFromFile([save("a.png", IDS)] * 2, fields=fields)
    assert (first["age"], second["age"], second["boxes"].shape) == (30, 40, (0, 4))
    first["boxes"] += 1
    assert not boxes[0].any()


def test_other_masks_or_boxes_are_other_data():
    def described(ids, box):
        options = {"masks": [save("mask.png", ids)], "fields": {"boxes": [[box]]}}
        return fingerprint(ImageFromFile([save("a.png", IDS)], **options))

    before = described(IDS, [0, 0, 2, 2])
    assert not differences(before, described(IDS, [0, 0, 2, 2]))
    assert differences(before, described(3 - IDS, [0, 0, 2, 2]))
    assert differences(before, described(IDS, [0, 0, 2, 3]))


BAD = {
    r"m\.png as ids: its pixels are RGB": lambda: load(save("m.png", np.dstack([IDS] * 3))),
    "it is a JPEG file": lambda: load(save("m.png", IDS, format="JPEG")),
    "it is a TIFF file": lambda: load(save("m.tif", IDS, compression="jpeg")),
    r"m\.png is \(8, 6\).*image\.png is \(6, 8\)": lambda: load(save("m.png", IDS.T)),
    "1 paths but 2 masks": lambda: ImageFromFile(["a"], masks=["a", "b"]),
    "1 paths but 0 values of 'boxes'": lambda: ImageFromFile(["a"], fields={"boxes": []}),
    "cannot be a set": lambda: ImageFromFile({"a", "b"}, masks=["a", "b"]),
    "list of paths": lambda: ImageFromFile(["a"], masks="masks/"),
    "makes itself": lambda: ImageFromFile(["a"], labels=[0], fields={"label": [1]}),
    "'upright' or 'stored'": lambda: ImageFromFile(["a"], masks=["a"], masks_drawn_on="raw"),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_the_cause(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD[message]()
