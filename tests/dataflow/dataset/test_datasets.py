import gzip
import hashlib
import os
import pickle
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from PIL import Image

from flowtrain.dataflow import BatchData, dataset
from tests.helpers import assert_identical, idx_bytes

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 28, 28), np.uint8)
NAMES = "t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"


def mnist_files(label):
    return dict(
        zip(NAMES, (gzip.compress(idx_bytes(a)) for a in (IMAGES, np.full(6, label))), strict=True)
    )


def put(folder, files):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)


def whole(ds):
    (batch,) = BatchData(ds, 10**6)
    return batch


@pytest.fixture
def no_system_data(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_DIRS", str(tmp_path / "share"))


@pytest.mark.usefixtures("_fashion_mnist")
def test_debians_fashion_mnist():
    train, test = whole(dataset.FashionMnist("train")), whole(dataset.FashionMnist("test"))
    assert (train["image"].shape, train["image"].dtype) == ((60_000, 28, 28, 1), np.uint8)
    assert np.bincount(train["label"]).tolist() == [6000] * 10
    assert test["label"][:5].tolist() == [9, 2, 1, 1, 6]
    assert train["image"].mean() / 255 == pytest.approx(0.2860, abs=1e-4)


def test_the_given_folder_comes_first_then_the_cache_then_the_system(no_system_data):
    for label, folder in enumerate(["share/datasets/fashion-mnist", "cache/fashion-mnist", "mine"]):
        put(folder, mnist_files(label))
        batch = whole(dataset.FashionMnist("test", dir="mine"))
        assert batch["label"].tolist() == [label] * 6
        assert_identical(batch["image"][..., 0], IMAGES)


def test_a_download_is_checked_shown_and_cached(server, monkeypatch, capsys, no_system_data):
    files = mnist_files(3)
    server.respond = lambda request: (200, {}, files[request.path[1:]])
    monkeypatch.setenv("FLOWTRAIN_MIRROR", server.url)
    with pytest.raises(FileNotFoundError, match="checksum"):
        dataset.Mnist("test")
    assert os.listdir("cache/mnist") == []

    checksums = {name[:11]: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    monkeypatch.setattr(dataset.Mnist, "_checksums", checksums)
    for _ in range(2):
        assert whole(dataset.Mnist("test"))["label"].tolist() == [3] * 6
    assert len(server.requests) == 3
    assert re.search(r"t10k-labels.*100%", capsys.readouterr().err)


def test_offline_it_says_which_files_to_put_where(server, monkeypatch, no_system_data):
    server.respond = lambda request: (503, {}, b"")
    monkeypatch.setenv("FLOWTRAIN_MIRROR", server.url)
    with pytest.raises(FileNotFoundError) as caught:
        dataset.FashionMnist("test")
    assert all(text in str(caught.value) for text in (*NAMES, "cache/fashion-mnist", "apt install"))


def test_a_damaged_file_is_named():
    put("mine", {name: content[:-20] for name, content in mnist_files(0).items()})
    with pytest.raises(ValueError, match=f"{NAMES[0]} is damaged"):
        dataset.Mnist("test", dir="mine")


def python2_pickle(pixels, labels):
    """The opcodes that Python 2 wrote for CIFAR's dicts."""

    def text(value):
        return b"T" + len(value).to_bytes(4, "little") + value

    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01"
        + b"K"
        + bytes([len(pixels)])
        + b"M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        + b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89"
        + text(pixels.tobytes())
        + b"tb"
    )
    lists = [
        text(key) + b"](" + b"".join(b"K" + bytes([x]) for x in xs) + b"e"
        for key, xs in labels.items()
    ]
    return b"\x80\x02}(" + text(b"data") + array + b"".join(lists) + b"u."


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("version", ["binary", "python"])
@pytest.mark.parametrize("classes", [10, 100])
def test_cifar_in_each_official_layout(classes, version, packed):
    images = np.random.default_rng(0).integers(0, 256, (10, 32, 32, 3), np.uint8)
    planes, fine = images.transpose(0, 3, 1, 2).reshape(10, -1), np.arange(10, dtype=np.uint8)
    if classes == 10:
        folder = f"cifar-10-batches-{'bin' if version == 'binary' else 'py'}"
        parts, labels = (
            {f"data_batch_{i + 1}": slice(2 * i, 2 * i + 2) for i in range(5)},
            {b"labels": fine},
        )
    else:
        folder = f"cifar-100-{version}"
        parts, labels = {"train": slice(10)}, {b"coarse_labels": fine // 5, b"fine_labels": fine}
    for name, rows in parts.items():
        own = {key: values[rows] for key, values in labels.items()}
        binary = {f"{name}.bin": np.column_stack([*own.values(), planes[rows]]).tobytes()}
        put(
            f"d/{folder}",
            binary if version == "binary" else {name: python2_pickle(planes[rows], own)},
        )
    if packed:
        with tarfile.open(f"d/cifar-{classes}-{version}.tar.gz", "w:gz") as archive:
            archive.add(f"d/{folder}", folder)
        shutil.rmtree(f"d/{folder}")
    batch = whole(getattr(dataset, f"Cifar{classes}")("train", shuffle=False, dir="d"))
    assert_identical(batch["image"], images)
    assert batch["label"].tolist() == list(range(10))
    assert classes == 10 or batch["coarse_label"].tolist() == [0] * 5 + [1] * 5


def test_a_cifar_pickle_runs_no_code():
    class Maker:
        def __reduce__(self):
            return os.mkdir, ("made",)

    put("d", {"test_batch": pickle.dumps(Maker())})
    with pytest.raises(ValueError, match="asks to run"):
        dataset.Cifar10("test", dir="d")
    assert not Path("made").exists()


@pytest.mark.parametrize("layout", ["per class", "devkit", "packed devkit", "kaggle", "no labels"])
def test_ilsvrc12(layout):
    synsets, truth = ["n01440764", "n01443537", "n02119789"], [2, 0, 2]
    images = Path("d/ILSVRC/Data/CLS-LOC" if layout == "kaggle" else "d")

    def save(path, label):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 50 * label).save(path, "JPEG")

    for label, synset in enumerate(synsets):
        save(images / f"train/{synset}/{synset}_1.JPEG", label)
    names = [f"ILSVRC2012_val_{number:08d}" for number in (1, 2, 3)]
    for name, label in zip(names, truth, strict=True):
        save(images / "val" / (synsets[label] * (layout == "per class")) / f"{name}.JPEG", label)
    if "devkit" in layout:  # whose ids are not in the synsets' order
        put(
            "d/ILSVRC2012_devkit_t12/data", {"ILSVRC2012_validation_ground_truth.txt": b"1\n3\n1\n"}
        )
        table = np.array(
            list(enumerate(synsets[::-1], 1)), [("ILSVRC2012_ID", object), ("WNID", object)]
        )
        scipy.io.savemat("d/ILSVRC2012_devkit_t12/data/meta.mat", {"synsets": table})
    if layout == "packed devkit":
        shutil.make_archive("d/ILSVRC2012_devkit_t12", "gztar", "d", "ILSVRC2012_devkit_t12")
        shutil.rmtree("d/ILSVRC2012_devkit_t12")
    if layout == "kaggle":
        rows = [
            f"{name},{synsets[label]} 1 2 3 4" for name, label in zip(names, truth, strict=True)
        ]
        Path("d/LOC_val_solution.csv").write_text(
            "\n".join(["ImageId,PredictionString", *rows[::-1]])
        )
    if layout == "no labels":
        with pytest.raises(FileNotFoundError, match="devkit"):
            dataset.ILSVRC12("d", "val")
        return
    for split, expected in (("train", [0, 1, 2]), ("val", [0, 2, 2])):
        batch = whole(dataset.ILSVRC12("d", split))
        assert sorted(batch["label"]) == expected
        assert batch["image"][:, 0, 0, 0].tolist() == (50 * batch["label"]).tolist()
