import re
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from flowtrain.dataflow import (
    AugmentImageComponent,
    BatchData,
    ImageFolder,
    ImageFromFile,
    PrefetchData,
    imgaug,
)
from flowtrain.dataflow.identity import differences, fingerprint
from tests.helpers import assert_identical


def picture(height=48, width=64):
    rows, columns = np.indices((height, width))
    return np.dstack([255 * rows / height, 255 * columns / width, 0 * rows + 60]).astype(np.uint8)


def save(path, mode="RGB", format=None, pixels=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(picture() if pixels is None else pixels).convert(mode).save(
        path, format, **options
    )
    return path


def load(path):
    (point,) = ImageFromFile([path])
    assert (point["image"].dtype, point["image"].shape[2:]) == (np.uint8, (3,))
    return point["image"]


def difference(first, second):
    assert first.shape == second.shape
    return abs(first.astype(int) - second).mean()


@pytest.mark.slow
def test_every_real_image_equals_opencvs_reading(real_data):
    paths = sorted(path for path in (real_data / "images").rglob("*") if path.is_file())
    assert len(paths) > 300
    for path in paths:
        assert difference(load(path), cv2.imread(str(path))[..., ::-1]) < 1, path


def test_the_eight_real_orientations_look_alike(real_data):
    first, *others = map(load, sorted((real_data / "images/exif").iterdir()))
    assert len(others) == 7
    assert all(difference(other, first) < 5 for other in others)


@pytest.mark.parametrize("orientation", range(10))
def test_exif_orientation(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    with Image.open(save("a.jpg", exif=exif)) as image:
        assert difference(load("a.jpg"), np.array(ImageOps.exif_transpose(image))) < 1


def exif_of(*entries, count=None):
    """EXIF data of (tag, type, count, value) entries."""
    head = b"II*\0" + struct.pack("<IH", 8, count or len(entries))
    return head + b"".join(struct.pack("<HHII", *entry) for entry in entries) + b"\0" * 4


TURNED = (0x0112, 3, 1, 6)
MALFORMED = {  # with whether the orientation can be read
    "no header": (b"not what was promised", False),
    "cut short": (b"II*\0\x08", False),
    "a directory beyond the end": (b"II*\0\xff\xff\0\0", False),
    "text for an orientation": (exif_of((0x0112, 2, 2, ord("6"))), False),
    "entries missing": (exif_of(TURNED, count=50), True),
    "a make beyond the end": (exif_of((0x010F, 2, 99, 9999), TURNED), True),
    "two orientations": (exif_of((0x0112, 3, 2, 6)), True),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fault", MALFORMED)
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_an_image_with_malformed_exif_is_still_an_image(name, fault):
    exif, is_turned = MALFORMED[fault]
    save(name, exif=b"Exif\0\0" + exif, quality=95)
    assert difference(load(name), np.rot90(picture(), -is_turned)) < 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize("entry", [(271, 2, 99, 10**6), (34665, 4, 1, 10**6)])
def test_a_tiff_with_malformed_exif_is_still_an_image(entry, compression, capfd):
    tags = {0x0112: 6, 271 if entry[0] == 271 else 33432: "ab"}
    data = Path(save("a.tif", tiffinfo=tags, compression=compression)).read_bytes()
    whole = struct.pack("<HHI4s", [*tags][1], 2, 3, b"ab")
    assert whole in data
    Path("a.tif").write_bytes(data.replace(whole, struct.pack("<HHII", *entry)))
    assert difference(load("a.tif"), np.rot90(picture(), -1)) == 0
    assert not capfd.readouterr().err


def labels_by_folder(names, **options):
    for name in names:
        save(f"d/{name}/a.png", pixels=picture(2, 2))
    labels = [point["label"] for point in ImageFolder("d", **options)]
    by_name = dict(zip(sorted(names), labels, strict=True))
    return [by_name[name] for name in names]


@pytest.mark.parametrize(
    "names",
    [
        [str(n) for n in range(12)],
        [f"{n:03}" for n in range(12)],
        [str(n) for n in range(1, 13)],
        ["0", "1", "10", "2", "other"],
    ],
)
def test_numbered_folders_are_counted_up(names, caplog):
    assert labels_by_folder(names) == list(range(len(names)))
    assert ("get the labels 0 to 11" in caplog.text) == (names[0] == "1")


def test_folders_of_ids_are_counted_in_numeric_order(caplog):
    assert labels_by_folder(["98", "204", "1731"]) == [0, 1, 2]
    assert "get the labels 0 to 2" in caplog.text


@pytest.mark.parametrize("names", [["0", "2", "10"], ["00", "02", "10"]])
def test_numbered_folders_with_gaps_need_their_classes(names):
    with pytest.raises(ValueError, match=r"classes=train\.classes") as refusal:
        labels_by_folder(names)
    as_numbers, as_text = map(eval, re.findall(r"classes=(\[.*?\])", str(refusal.value)))
    assert labels_by_folder(names, classes=as_numbers) == [0, 2, 10]
    assert as_text == sorted(names)


def test_a_resume_is_told_the_classes_that_give_its_labels():
    names = [str(n) for n in range(12)]
    labels_by_folder(names)
    saved = fingerprint(ImageFolder("d", classes=sorted(names)))
    (change,) = differences(saved, fingerprint(ImageFolder("d")))
    classes = eval(change.partition("classes=")[2])
    assert differences(saved, fingerprint(ImageFolder("d", classes=classes))) == []
    assert "classes=" in differences(saved, fingerprint(ImageFolder("d", classes=names[::-1])))[0]


def test_a_folder_as_people_have_them():
    save("d/bär/CMYK.JPG", "CMYK", quality=95)
    save("d/bär/deeper/really-png.JPEG", "RGBA", "PNG")
    save("d/猫/progressive.jpeg", progressive=True, quality=95)
    save("d/猫/[x] y.WebP", lossless=True)
    for stray in (
        ".DS_Store",
        "bär/.DS_Store",
        "bär/Thumbs.db",
        "猫/._a.jpg",
        "猫/notes.txt",
        ".git/a.jpg",
        "__MACOSX/a.jpg",
    ):
        Path("d", stray).parent.mkdir(exist_ok=True)
        Path("d", stray).write_bytes(b"junk")
    ds = ImageFolder("d")
    assert ds.classes == ["bär", "猫"]
    assert [point["label"] for point in ds] == [0, 0, 1, 1]
    assert all(difference(point["image"], picture()) < 3 for point in ds)
    assert [point["label"] for point in ImageFolder("d", classes=["a", "猫", "bär"])] == [
        2,
        2,
        1,
        1,
    ]


def damaged_files():
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    jpeg, png = (Path(save(name, pixels=noise)).read_bytes() for name in ("good.jpg", "good.png"))
    contents = {
        "empty.jpg": b"",
        "text.jpg": b"<html>",
        "cut.jpg": jpeg[:2000],
        "cut.png": png[:2000],
        "header.jpg": jpeg[:100],
        "hole.jpg": jpeg[:1000] + jpeg[2000:],
        "flipped.png": png[:500] + bytes([png[500] ^ 1]) + png[501:],
    }
    for name, content in contents.items():
        Path(name).write_bytes(content)
    return list(contents)


@pytest.mark.parametrize("augmentors", [[], [imgaug.GoogleNetRandomCropAndResize()]])
def test_a_damaged_image_is_an_error_that_names_it(augmentors):
    for name in damaged_files():
        with pytest.raises(ValueError, match=f"Cannot read the image .*{name}"):
            next(iter(AugmentImageComponent(ImageFromFile([name]), augmentors)))


@pytest.mark.parametrize("processes", [False, True])
def test_damaged_images_are_skipped_and_counted_on_request(processes):
    bad = damaged_files()
    source = ImageFromFile(
        ["good.jpg", *bad, "good.png"], labels=range(len(bad) + 2), skip_damaged=True
    )
    (batch,) = PrefetchData(BatchData(source, 4), 2, processes)
    assert batch["label"].tolist() == [0, len(bad) + 1]
    assert [Path(path).name for path in source.skipped] == bad
    assert len(source) == 2


@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(side):
    png = bytearray(Path(save("huge.png")).read_bytes())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    Path("huge.png").write_bytes(png)
    with pytest.raises(ValueError, match=r"huge\.png.*limit"):
        load("huge.png")


@pytest.mark.parametrize("orientation", [1, 6])
def test_cropping_from_the_header_picks_the_same_box_with_or_without_prefetch(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    paths = [save("a.jpg", pixels=picture(601, 803), exif=exif, quality=95), save("b.png")] * 6
    recipe = [imgaug.GoogleNetRandomCropAndResize(target_shape=40), imgaug.Flip(horiz=True)]
    sources = [
        ImageFromFile(paths),
        PrefetchData(ImageFromFile(paths), 2, processes=True),
        [{"image": Path(path).read_bytes()} for path in paths],
        [{"image": load(path)} for path in paths],
    ]
    direct, prefetched, packed, decoded = (
        next(iter(BatchData(AugmentImageComponent(source, recipe), 12)))["image"]
        for source in sources
    )
    assert_identical(prefetched, direct)
    assert_identical(packed, direct)
    assert difference(direct, decoded) < 1.5
