"""The stages for images give the same data with any workers, on any hosts and after a seek."""

import contextlib
import hashlib
import random

import numpy as np
import pytest

from flowtrain.dataflow import (
    AugmentImageComponent,
    BatchData,
    CutMix,
    DataFromArrayRecord,
    DataFromArrays,
    DataFromList,
    MapData,
    Mixup,
    PaddedBatchData,
    PrefetchData,
    RepeatedData,
    SelectComponent,
    write_array_record,
)
from flowtrain.dataflow import imgaug as A
from flowtrain.dataflow.core.datapoints import Part, Share
from flowtrain.dataflow.reader import Reader
from tests.dataflow.pipelines import Spy, random_pipeline, read
from tests.helpers import assert_identical


def labelled(point):
    number = int(point["id"])
    image = np.random.default_rng(number).integers(0, 256, (6 + number % 3, 8, 3), np.uint8)
    return {"image": image, "label": number % 5, "draw": point["draw"]}


def annotated(point):
    point = labelled(point)
    boxes = [[i, i, i + 2, i + 3] for i in range(point["label"])]
    return point | {
        "mask": point["image"][..., 0],
        "boxes": boxes,
        "labels": [x for x, *_ in boxes],
    }


def detection(ds, size, shapes=(8, 8)):
    recipe = [A.RandAugment(1), A.RandomApplyAug(A.RandomCrop(4), 0.5), A.PadToSize(5)]
    ds = MapData(ds, annotated, drops=False)
    ds = AugmentImageComponent(ds, recipe, masks="mask", boxes={"boxes": "labels"})
    groups = {("image", "mask"): shapes, ("boxes", "labels"): 4}
    return PaddedBatchData(ds, size, groups, fill={"labels": -1})


def classification(ds, size):
    ds = AugmentImageComponent(MapData(ds, labelled, drops=False), [A.RandomCrop(5)])
    return CutMix(PrefetchData(Mixup(BatchData(ds, size), 5), 1), 5)


def mixup(ds, size):
    ds = AugmentImageComponent(MapData(ds, labelled, drops=False), [A.RandomCrop(5)])
    return Mixup(BatchData(ds, size), 5, 1)


def few_shapes(ds, size):
    return detection(ds, size, [(5, 5), (7, 8), (8, 8)])


STAGES = [detection, classification, mixup, few_shapes]


def check_workers_and_seeks(serial, parallel, seed):
    expected = read(serial, 14, seed)
    assert [b for b, _ in read(parallel, 14, seed, width=3)] == [b for b, _ in expected]
    cut = seed % 13
    resumed = read(parallel, 13 - cut, seed, expected[cut][1])
    assert [b for b, _ in resumed] == [b for b, _ in expected[cut + 1 :]]


@pytest.mark.parametrize("seed", range(32))
def test_random_pipelines_ignore_workers_and_seek_exactly(seed):
    def build(prefetch):
        rng = random.Random(seed)
        ds = random_pipeline(rng, prefetch, seed % 3)
        ds = STAGES[seed % 4](ds, rng.randint(1, 4))
        return rng.choice([ds, RepeatedData(ds, -1)])

    other = random.Random(-seed)

    def sometimes(ds):
        return PrefetchData(ds, other.randint(1, 3)) if other.random() < 0.5 else ds

    check_workers_and_seeks(build(lambda ds: ds), PrefetchData(build(sometimes), 2), seed)


def test_processes_give_the_same_and_seek_exactly():
    # Rows made beforehand, so that the workers need not import this module, and JAX with it.
    rows = DataFromList([annotated({"id": i, "draw": 0}) for i in range(9)], shuffle=True)
    ds = AugmentImageComponent(rows, [A.RandAugment()], masks="mask", boxes={"boxes": "labels"})
    ds = PaddedBatchData(
        ds, 2, {("image", "mask"): (8, 8), ("boxes", "labels"): 4}, fill={"labels": -1}
    )
    ds = CutMix(Mixup(SelectComponent(ds, ["image", "label", "labels"]), 5), 5)
    check_workers_and_seeks(ds, PrefetchData(ds, 2, processes=True), 5)


@pytest.mark.parametrize("processes", [False, True])
def test_packed_records_ignore_workers_and_seek_exactly(processes):
    write_array_record(MapData(DataFromList(Spy(9)), labelled), "packed", max_side=6)
    crop = [A.GoogleNetRandomCropAndResize(target_shape=4)]
    ds = BatchData(AugmentImageComponent(DataFromArrayRecord("packed", shuffle=True), crop), 2)
    check_workers_and_seeks(ds, PrefetchData(ds, 2, processes), 5)


@pytest.mark.parametrize("stages", STAGES)
@pytest.mark.parametrize("size", [12, 9])
def test_hosts_together_get_the_batch_of_one_host(stages, size):
    def batches(spy, share):
        ds = PrefetchData(stages(DataFromList(spy, shuffle=True), size), 1)
        with contextlib.closing(Reader(ds, 3, share)) as reader:
            return list(reader.evaluation_batches())

    whole = batches(Spy(37), Share())
    loads_all = stages is few_shapes or (size == 9 and stages is not detection)
    for host in range(3):
        spy = Spy(37)
        *parts, last = batches(spy, Share(host, 3, 3))
        assert_identical(last, whole[-1])
        assert len(spy.asked) == (37 if loads_all else 13)
        mine = slice(None) if loads_all else slice(host * size // 3, (host + 1) * size // 3)
        for part, batch in zip(parts, whole[:-1], strict=True):
            got = part.batch if isinstance(part, Part) else part
            assert_identical(got, {key: column[mine] for key, column in batch.items()})


def test_released_augmentors_keep_their_draws_and_pixels():
    images = (np.arange(20 * 9 * 11 * 3) % 251).astype(np.uint8).reshape(20, 9, 11, 3)
    recipe = [
        A.CenterPaste((13, 14), fill=3),
        A.RandomCrop((10, 11)),
        A.Flip(horiz=True),
        A.RandomApplyAug([A.Flip(vert=True), A.RandomCutout(2, 3)], 0.5),
        A.RandomOrderAug([A.Flip(horiz=True), A.RandomCutout(1, 4, fill=9)]),
        A.GoogleNetRandomCropAndResize(target_shape=7, interp="nearest"),
    ]
    ds = BatchData(AugmentImageComponent(DataFromArrays({"image": images}, True), recipe), 8)
    pixels = np.array([batch["image"] for batch, _ in read(ds, 4, seed=7)], np.uint8)
    assert hashlib.sha256(pixels.tobytes()).hexdigest()[:16] == "f21ce6ec273bface"
