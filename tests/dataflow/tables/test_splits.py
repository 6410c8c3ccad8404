"""random_split and k_fold."""

import collections
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from flowtrain.callbacks import ModelSaver
from flowtrain.dataflow import (
    AugmentImageComponent,
    BatchData,
    ConcatData,
    DataFromArrays,
    DataFromGenerator,
    DataFromList,
    FixedSizeData,
    ImageFolder,
    MapData,
    PrefetchData,
    RandomChooseData,
    RandomMapData,
    RepeatedData,
    TokenizeData,
    imgaug,
    k_fold,
    random_split,
)
from tests.dataflow.pipelines import draw, numbers, read
from tests.helpers import arrays, python, trained


def ids(ds):
    return [int(point["id"]) for point in ds]


def labelled(rng, size, classes):
    weights = rng.dirichlet(np.ones(classes))
    return {"id": np.arange(size), "label": rng.choice(classes, size, p=weights)}


@pytest.mark.parametrize("seed", range(20))
def test_parts_have_each_example_once_and_their_share_of_each_class(seed):
    rng = np.random.default_rng(seed)
    size, count = int(rng.integers(50, 400)), int(rng.integers(2, 5))
    data, fractions = (
        labelled(rng, size, 6),
        (rng.dirichlet(np.ones(count)) + 0.1) / (1 + count / 10),
    )
    ds = DataFromArrays(data, shuffle=bool(seed % 2))
    parts = [ids(part) for part in random_split(ds, list(fractions), seed, "label")]
    assert sorted(np.concatenate(parts)) == list(range(size))
    for part, fraction in zip(parts, fractions, strict=True):
        assert abs(len(part) - fraction * size) <= 1
        found = np.bincount(data["label"][part], minlength=6)
        expected = np.bincount(data["label"], minlength=6) * len(part) / size
        assert np.abs(found - expected).max() <= (1 if count == 2 else 2)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("stratify", [None, "label"])
def test_no_group_is_in_two_folds_and_the_folds_are_alike(seed, stratify):
    rng = np.random.default_rng(seed)
    patients = rng.integers(200, size=1000)
    data = {"id": np.arange(1000), "label": patients % 10 == 0, "patient": patients.astype(str)}
    folds = k_fold(DataFromArrays(data), 4, seed, stratify, groups="patient")
    largest = np.bincount(patients).max()
    assert sorted(i for _, validation in folds for i in ids(validation)) == list(range(1000))
    for train, validation in folds:
        train, validation = ids(train), ids(validation)
        assert sorted(train + validation) == list(range(1000))
        assert not set(patients[train]) & set(patients[validation])
        assert abs(len(validation) - 250) <= largest
        if stratify:
            assert abs(data["label"][validation].sum() - data["label"].sum() / 4) <= largest


def test_as_many_folds_as_groups_leave_one_group_out_each():
    groups = [0] * 9 + [1] * 2 + [2] * 4
    folds = k_fold(range(15), 3, stratify=groups, groups=groups)
    assert sorted(len(validation) for _, validation in folds) == [2, 4, 9]


def test_every_example_is_as_likely_to_be_held_out():
    counts = collections.Counter(
        index
        for seed in range(600)
        for index in random_split(range(8), [6, 2], seed, [0] * 5 + [1, 1, 2])[1]
    )
    assert all(abs(counts[index] - 150) < 35 for index in range(8))


@pytest.mark.slow
def test_another_launch_makes_the_same_split():
    code = """if True:
        from flowtrain.dataflow import random_split
        names = [str(i % 7) for i in range(40)]
        print(list(random_split(range(40), [0.7, 0.3], 3, names, groups=names[::-1])[1]))"""
    assert len({python("-c", code, PYTHONHASHSEED=n).stdout for n in "12"}) == 1


def test_the_splits_are_those_that_published_scores_rely_on():
    assert list(random_split(range(20), [0.8, 0.2])[1]) == [8, 9, 14, 18]
    assert list(k_fold(range(20), 5, 1, np.arange(20) % 2, groups=np.arange(20) // 2)[0][1]) == [
        0,
        1,
        14,
        15,
    ]


def test_a_part_of_a_shuffled_source_keeps_its_examples_and_changes_their_order():
    train, _ = random_split(numbers(50), [40, 10])
    in_order = ids(random_split(numbers(50, shuffle=False), [40, 10])[0])
    passes = [batch["id"] for seed in (0, 1) for batch, _ in read(BatchData(train, 40), 2, seed)]
    assert [sorted(one) for one in passes] == [in_order] * 4
    assert len(set(map(tuple, passes))) == 4


def test_a_part_can_be_split_again_and_other_kinds_of_source_work():
    frame = pd.DataFrame({"id": range(20), "kind": list("ab") * 10}, index=range(20, 0, -1))
    rest, test = random_split(frame, [0.8, 0.2], stratify=frame["kind"])
    train, validation = k_fold(rest, 4, stratify="kind")[1]
    assert sorted(ids(train) + ids(validation) + ids(test)) == list(range(20))
    assert sorted(point["kind"] for point in validation) == list("aabb")
    pairs = ConcatData([[(i, 0) for i in range(8)], [(i, 1) for i in range(8, 12)]])
    assert [label for _, label in random_split(pairs, [9, 3], stratify=1)[1]] == [0, 0, 1]


@pytest.mark.parametrize("seed", range(5))
def test_workers_and_seeks_change_nothing(seed):
    rng = random.Random(seed)
    train, _ = rng.choice(k_fold(numbers(rng.randint(20, 60)), 3, seed))
    ds = BatchData(RandomMapData(train, draw, drops=seed % 2 == 0), 4)
    expected = read(ds, 20, seed)
    assert read(PrefetchData(ds, 2, processes=seed == 0), 20, seed) == expected
    taken = rng.randint(1, 19)
    assert read(ds, 20 - taken, seed, expected[taken - 1][1]) == expected[taken:]


@pytest.mark.parametrize("skip_damaged", [False, True])
def test_image_folders_are_split_without_reading_a_file(skip_damaged):
    for number in range(12):
        Path("pets", name := "cat" if number < 8 else "dog").mkdir(parents=True, exist_ok=True)
        Path("pets", name, f"{number:02}.png").touch()
    ds = ImageFolder("pets", shuffle=True, skip_damaged=skip_damaged)
    train, validation = random_split(ds, [0.75, 0.25], stratify="label")
    for path in Path("pets").glob("*/*"):
        Image.new("RGB", (8, 8), (int(path.stem),) * 3).save(path)
    crop = [imgaug.GoogleNetRandomCropAndResize(target_shape=4)]
    found = [
        sorted((int(p["image"][0, 0, 0]), int(p["label"])) for p in AugmentImageComponent(x, crop))
        for x in (train, validation)
    ]
    assert sorted(found[0] + found[1]) == [(number, number >= 8) for number in range(12)]
    assert [label for _, label in found[1]] == [0, 0, 1]
    assert validation.classes == ["cat", "dog"]


def test_another_fold_in_a_finished_runs_folder_is_refused():
    folds = k_fold(DataFromArrays(arrays()), 4)
    trained(ModelSaver(), dataflow=BatchData(folds[0][0], 16))
    with pytest.raises(ValueError, match="the training data has changed"):
        trained(ModelSaver(), dataflow=BatchData(folds[1][0], 16))


@pytest.mark.parametrize(
    "ds",
    [
        MapData(numbers(10), dict, drops=False),
        ConcatData([numbers(5), numbers(5)]),
        RepeatedData(range(5), 2),
        FixedSizeData(range(20), 10),
        RandomChooseData([(range(5), 1), (range(5), 1)]),
        BatchData(numbers(10), 2),
        DataFromGenerator(lambda: range(10), 10),
        DataFromList([1, None, 2], drops=True),
    ],
)
def test_a_dataflow_whose_parts_could_overlap_is_refused(ds):
    with pytest.raises(TypeError, match="Split the source, and then add the stages"):
        random_split(ds, [0.5, 0.5])


@pytest.mark.parametrize(
    ("fractions", "more", "message"),
    [
        ([0.8, 0.1], {}, "add up to 1"),
        (0.2, {}, r"such as \[0.9, 0.1\]"),
        ([80, 20], {}, "the 4 examples"),
        ([1.5, -0.5], {}, "positive"),
        ([0.99, 0.01], {}, "too few examples"),
        ([0.5, 0.5], {"groups": [1, 1, 1, 1]}, "too few groups"),
        ([0.5, 0.5], {"groups": [1, 2]}, "each of the 4 examples"),
        ([0.5, 0.5], {"groups": [1, 2, np.nan, 3]}, "missing values"),
        ([0.5, 0.5], {"groups": pd.Series(["a", None, "b", "c"])}, "missing values"),
        ([0.5, 0.5], {"stratify": [1, "1", 2, 2]}, "all numbers or all text"),
        ([0.5, 0.5], {"stratify": [0.1, 0.2, 0.3, 0.4]}, "in bins first"),
        ([0.5, 0.5], {"stratify": "lable"}, "no field 'lable'"),
    ],
)
def test_bad_arguments_are_explained(fractions, more, message):
    with pytest.raises((ValueError, KeyError), match=message):
        random_split(numbers(4), fractions, **more)


def test_a_part_of_a_corpus_does_not_claim_the_whole_ones_size():
    corpus = TokenizeData(["a", "bb", "ccc", "dddd"], str.encode, shuffle=True)
    parts = random_split(corpus, [3, 1])
    assert sorted(len(point["ids"]) for part in parts for point in part) == [1, 2, 3, 4]
    assert not hasattr(parts[0], "num_tokens")


def test_columns_of_text_and_of_numbers_stratify_together():
    frame = pd.DataFrame({"site": ["north", "south"] * 20, "ill": [0, 0, 1, 1] * 10})
    _, held = random_split(frame, [0.8, 0.2], stratify=frame[["site", "ill"]])
    assert pd.DataFrame(list(held)).value_counts().tolist() == [2, 2, 2, 2]


@pytest.mark.parametrize("argument", ["groups", "stratify"])
def test_a_missing_text_is_no_group_or_class_of_its_own(argument):
    frame = pd.DataFrame({"room": [None, "A", None, "B"] * 4, "x": range(16)})
    for given in ("room", frame["room"].tolist(), frame[["room", "x"]]):
        with pytest.raises(ValueError, match=f"{argument} has missing values"):
            random_split(frame, [0.5, 0.5], **{argument: given})
