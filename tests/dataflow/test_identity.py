import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from flowtrain.dataflow import (
    AugmentImageComponent,
    BatchData,
    CacheData,
    ConcatData,
    DataFlow,
    DataFromArrayRecord,
    DataFromArrays,
    DataFromGenerator,
    DataFromList,
    DataFromPasses,
    FixedSizeData,
    ImageFolder,
    ImageFromFile,
    JoinData,
    LocallyShuffleData,
    MapData,
    PrefetchData,
    RandomChooseData,
    RepeatedData,
    imgaug,
    write_array_record,
)
from flowtrain.dataflow.identity import check_same_classes, differences, fingerprint

OTHER = ["its source holds other examples"]


def changes(before, after):
    return differences(json.loads(json.dumps(fingerprint(before))), fingerprint(after))


def folder(root, classes, shade=0):
    for name in classes:
        (root / name).mkdir(parents=True)
        Image.new("L", (2, 2), shade).save(root / name / "1.png")
    return ImageFolder(root)


class Indexed(DataFlow):
    def __init__(self, labels):
        self.labels, self.data_version = labels, str(labels)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        raise AssertionError("An item was loaded.")


@pytest.mark.parametrize(
    "stage",
    [
        lambda ds: MapData(ds, lambda point: 1 / 0),
        lambda ds: PrefetchData(BatchData(ds, 4), workers=2, processes=True),
        lambda ds: RepeatedData(LocallyShuffleData(ds, 4), -1),
        lambda ds: FixedSizeData(CacheData(ds, shuffle=True), 5),
        lambda ds: RandomChooseData([(ConcatData([JoinData([ds])]), 1)], size=9),
        lambda ds: DataFromPasses(lambda _: ds),
    ],
)
def test_stages_are_seen_through(stage):
    def source(size, start=0):
        return DataFromArrays({"x": np.arange(size) + start})

    assert fingerprint(stage(source(80))) == fingerprint(source(80))
    assert changes(source(80), stage(source(800))) == ["its source has 800 examples, and had 80"]
    assert changes(source(80), stage(source(80, start=1))) == OTHER


def test_one_changed_value_in_memory_is_seen():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5000, 8))
    for row in rng.integers(5000, size=5):
        changed = x.copy()
        changed[row, 3] += 1
        assert changes(DataFromArrays({"x": x}), DataFromArrays({"x": changed})) == OTHER


@pytest.mark.parametrize("source", [DataFromList, Indexed, lambda rows: DataFromArrays([rows])])
def test_folds_differ(source):
    folds = [[row for row in range(100) if row // 20 != fold] for fold in range(5)]
    for a, first in enumerate(folds):
        for b, second in enumerate(folds):
            assert changes(source(first), source(second)) == (OTHER if a != b else [])


def test_the_source_that_changed_is_named():
    assert changes(ConcatData([[1], [2]]), ConcatData([[1], [3]])) == [
        "its source 2 of 2 holds other examples"
    ]
    assert changes([1], ConcatData([[1], [3]])) == ["it has 2 sources, and had 1"]


def test_moved_data_is_the_same(tmp_path):
    def sources(root):
        return ConcatData(
            [
                AugmentImageComponent(ImageFolder(root / "images"), [imgaug.Flip(horiz=True)]),
                DataFromArrayRecord(root / "records"),
                DataFromArrays({"x": np.load(root / "x.npy", "r" if root.name == "b" else None)}),
                [(str(path), path) for path in sorted(root.glob("images/*/*"))],
            ]
        )

    folder(tmp_path / "a/images", "pq")
    write_array_record([1, 2], tmp_path / "a/records")
    np.save(tmp_path / "a/x.npy", np.arange(99))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert changes(sources(tmp_path / "a"), sources(tmp_path / "b")) == []
    assert changes(folder(tmp_path / "c", "pq"), folder(tmp_path / "d", "pq", shade=9)) == OTHER


def test_hash_randomisation_and_addresses_do_not_matter():
    code = (
        "from flowtrain.dataflow.identity import fingerprint\n"
        "print(fingerprint([{k: {*'abcdef', object()} for k in {*'uvwxyz'}}]))"
    )
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": n}
        )
        for n in "12"
    }
    assert len(outputs) == 1


def test_a_users_source_is_known_by_its_length_and_by_what_it_declares():
    undeclared = Indexed([3, 4])
    del undeclared.data_version
    assert changes(Indexed([1, 2]), undeclared) == []
    assert changes(Indexed([1]), undeclared) == ["its source has 2 examples, and had 1"]
    undeclared.data_version = lambda: "new"
    with pytest.raises(TypeError, match=r"Indexed\.data_version must be text or a number"):
        fingerprint(undeclared)


@pytest.mark.parametrize(
    "source",
    [
        list,
        pd.Series,
        np.array,
        lambda texts: [{"words": texts}],
        lambda texts: DataFromArrays({"text": texts}),
        lambda texts: ImageFromFile(texts),
        lambda texts: ImageFromFile(["a.png"] * len(texts), labels=texts),
        lambda texts: ImageFromFile(["a.png"] * len(texts), fields={"caption": texts}),
    ],
)
def test_one_changed_item_of_thousands_is_seen(source):
    texts = [str(number) for number in range(3000)]
    assert changes(source(texts), source(texts.copy())) == []
    assert changes(source(texts), source([texts[0], "other", *texts[2:]])) == OTHER


def test_sliding_windows_are_not_read_in_full():
    def windows(start):
        series = np.arange(start, start + 2_000_000, dtype=np.int32)
        return DataFromArrays({"x": np.lib.stride_tricks.sliding_window_view(series, 500_000)})

    assert changes(windows(0), windows(1)) == OTHER


def test_the_digests_of_arrays_are_those_that_checkpoints_hold():
    arrays = {"x": np.arange(600, dtype="<f4").reshape(100, 6), "y": np.arange(100, dtype="<i4")}
    (source,) = fingerprint(DataFromArrays(arrays))["sources"]
    assert source["digests"] == {
        "rows of (1, ['x'])": "1f5eec472c9f62c3",
        "rows of (1, ['y'])": "bb9ea60abd429fa2",
        "whole 1446d2332f800d8d": "078ce78928b109dd",
    }


def test_a_stream_is_not_read():
    once = iter(range(3))
    ds = DataFromGenerator(lambda: once)
    fingerprint(ds)
    assert list(ds) == [0, 1, 2]


def test_folders_must_give_a_class_one_label(tmp_path):
    train, val = folder(tmp_path / "train", "abc"), folder(tmp_path / "val", "ac")
    deep = PrefetchData(BatchData(ConcatData([train, val]), 2))
    with pytest.raises(ValueError, match=r"train and .*val .*classes: 'c'.*'b'.*train\.classes"):
        check_same_classes(BatchData(train, 2), deep)
    with pytest.raises(ValueError, match=r"Only the second has 'b'.*Give both"):
        check_same_classes(val, train)
    check_same_classes(train, ImageFolder(tmp_path / "val", classes=train.classes))
    check_same_classes(train, folder(tmp_path / "first", "ab"))
    check_same_classes([1], val)
