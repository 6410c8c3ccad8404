import json
import os
import random
import shutil
import subprocess
import sys

import numpy as np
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
    def __init__(self, labels, noise=lambda: 0):
        self.labels, self.noise = labels, noise

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return {"x": np.ones(3) + self.noise(), "y": self.labels[index], "handle": object()}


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


@pytest.mark.parametrize("size", [1, 3, 50])
def test_random_fields_are_left_out(size):
    rng = np.random.default_rng(0)

    def flipping(start):
        return Indexed(range(start, start + size), lambda: rng.random() < 0.5)

    assert not any(changes(flipping(0), flipping(0)) for _ in range(20))
    assert changes(flipping(0), flipping(1)) == OTHER


def test_later_reads_are_not_disturbed():
    def read(look):
        random.seed(0)
        np.random.seed(0)
        ds = Indexed(range(3), lambda: ds.rng.random() + random.random() + np.random.rand())
        ds.rng, once = np.random.default_rng(0), iter(range(3))
        both = ConcatData([ds, DataFromGenerator(lambda: ({"x": [n]} for n in once))])
        look(both)
        return [point["x"][0] for point in both]

    assert read(fingerprint) == read(id)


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
