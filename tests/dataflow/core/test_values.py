"""Numbers reach the model as they were meant, or a message names the field."""

import dataclasses
import decimal
import logging
import uuid
from pathlib import Path

import grain
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

from flowtrain import FunctionalModel
from flowtrain.dataflow import (
    BatchData,
    BucketByLength,
    ConcatData,
    DataFromArrayRecord,
    DataFromArrays,
    DataFromList,
    DataFromPasses,
    FakeData,
    FixedSizeData,
    JoinData,
    MapData,
    PrefetchData,
    RandomChooseData,
    RepeatedData,
    write_array_record,
)
from flowtrain.dataflow.identity import differences, fingerprint
from flowtrain.dataflow.reader import check_ends
from flowtrain.model.inputs import numeric_part
from tests.helpers import arrays, linear, trained


@dataclasses.dataclass
class Example:
    x: float


@pytest.fixture
def logged():
    messages, logger = [], logging.getLogger("flowtrain")
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)


def batch_of(ds):
    return next(iter(BatchData(ds, 1000)))


def seen(values):
    """What the model gets for a field with these values."""
    return numeric_part(batch_of([{"f": value} for value in values]))["f"]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([1.0, None], "None"),
        ([None, 1.0], "None"),
        ([[1, 2], [3, None]], "None"),
        ([1.0, "n/a"], "text"),
        (["n/a", 1.0], "text"),
        ([[1, "a"], [2, "b"]], "text"),
        ([1, pd.NA], "NAType"),
        ([{1, 2}, {3, 4}], "set"),
        ([Example(1), Example(2)], "Example"),
        ([[{"a": 1}], [{"a": 2}]], "dict"),
        ([scipy.sparse.eye(1, 3, format="csr")] * 2, "toarray"),
        ([2**70, 1], "32 bits"),
        ([2**63, -1], "32 bits"),
        (np.zeros(2, "i4,f4"), "structured"),
    ],
)
def test_numbers_that_form_no_array_are_logged_and_cannot_be_read(values, cause, logged):
    field = seen(values)
    assert jax.eval_shape(lambda batch: batch["x"], {"x": 1.0, "f": field}).shape == ()
    with pytest.raises(ValueError, match=f"'f'.*{cause}"):
        jax.eval_shape(lambda x, f: x * f, 1.0, field)
    seen(values)
    assert len(logged) == 1
    assert "'f'" in logged[0]


@pytest.mark.parametrize(
    "use",
    [
        lambda x, f: f @ x,
        lambda x, f: x == f,
        lambda x, f: f == 0,
        lambda x, f: f != 0,
        lambda x, f: x[f],
        lambda x, f: f[:, None],
        lambda x, f: f.astype(float),
        lambda x, f: jnp.asarray(f),
        lambda x, f: jnp.mean(f),
        lambda x, f: jnp.where(f, x, 0),
        lambda x, f: jnp.stack([x, f]),
        lambda x, f: jax.nn.one_hot(f, 3),
    ],
)
def test_any_use_names_the_field(use):
    with pytest.raises((ValueError, TypeError), match=r"'f'.*None"):
        jax.eval_shape(use, np.ones(2), seen([1, None]))


@pytest.mark.parametrize(
    "values",
    [["a", None], ["a", np.nan], [Path("a")] * 2, [uuid.UUID(int=1)], [np.datetime64("2020")]],
)
def test_a_field_without_numbers_is_named_only_if_it_is_used(values, logged):
    with pytest.raises(ValueError, match="uses field 'f' as numbers, but it holds text"):
        optax.l2_loss(jnp.ones(2), seen(values))
    assert not logged


@pytest.mark.parametrize("values", [[None, None], [pd.NA, pd.NA], [None, np.nan]])
def test_a_batch_of_missing_values_is_logged(values, logged):
    assert seen(values) is None
    assert "'f'" in logged[0]


def test_one_missing_value_stops_only_a_model_that_reads_it():
    def data(fault):
        rows = [{**row, "weight": 1.0} for row in DataFromArrays(arrays())]
        rows[40]["weight"] = fault
        return BatchData(rows, 16)

    with_gap, whole = (trained(dataflow=data(x), log_dir=str(x)) for x in (None, 1.0))
    np.testing.assert_array_equal(with_gap.params["w"], whole.params["w"])
    model = linear(lambda outputs, batch, ctx: {"loss": outputs["logits"][:, 0] * batch["weight"]})
    with pytest.raises(ValueError, match=r"'weight'.*None"):
        trained(model=model, dataflow=data(None))


def test_object_arrays_of_numbers_are_numbers():
    frame = pd.DataFrame({"a": [0.5, 2], "b": [True, False], "c": pd.array([3, 4], "Int64")})
    columns = {
        "frame": frame,
        "vectors": pd.Series([np.array([1, 2]), [3, 4]]),
        "prices": [decimal.Decimal("1.5"), decimal.Decimal(2)],
        "swapped": np.array([1, 2], ">f4"),
    }
    for batch in (batch_of(DataFromArrays(columns)), columns):
        assert jax.tree.map(lambda x: x.tolist(), jax.device_put(numeric_part(batch))) == {
            "frame": [[0.5, 1, 3], [2, 0, 4]],
            "vectors": [[1, 2], [3, 4]],
            "prices": [1.5, 2],
            "swapped": [1, 2],
        }
    with pytest.raises(ValueError, match=r"'f'.*several shapes"):
        numeric_part({"f": pd.Series([[1], [2, 3]])})["f"] + 1


def test_pandas_is_read_by_position():
    rng = np.random.default_rng(0)
    values = rng.integers(100, size=20).tolist()
    frame = pd.DataFrame({"y": values, "name": list(map(str, values))}, rng.permutation(20))
    for ds in (frame, DataFromList(frame), DataFromArrays(frame), DataFromArrays({**frame})):
        batch = batch_of(ds)
        assert batch["y"].tolist() == list(map(int, batch["name"])) == values
    for column in (frame["y"], frame["y"].astype("Int64"), frame["y"].astype("category")):
        assert batch_of(column).tolist() == batch_of(DataFromArrays([column]))[0].tolist() == values
    assert batch_of(DataFromArrays(frame.to_records()))["y"].tolist() == values
    with pytest.raises(ValueError, match="several columns named 'y'"):
        DataFromArrays(frame[["y", "y"]])


def test_missing_values_can_be_mended_by_a_stage(logged):
    ds = DataFromArrays({"a": [1.5, None], "b": pd.array([None, 2], "Int64")})
    assert "'b'" in logged[0]
    assert "NaN" in logged[0]
    batch = batch_of(MapData(ds, lambda p: [p["a"] or 0.0, np.nan_to_num(p["b"])]))
    assert np.array(batch).tolist() == [[1.5, 0], [0, 2]]


@pytest.mark.parametrize(
    "use",
    [
        lambda x: batch_of(DataFromArrays({"f": x}))["f"],
        lambda x: seen(x),
        lambda x: seen([x])[0],
        lambda x: seen([[x]])[0, 0],
        lambda x: numeric_part({"f": x})["f"],
        lambda x: next(iter(BucketByLength([{"f": x}], 1, [2], pad={"f": 0})))["f"][0],
        lambda x: (
            write_array_record([{"f": x}], name := f"{x.count()}.records")
            and batch_of(DataFromArrayRecord(name))["f"][0]
        ),
    ],
)
def test_a_mask_is_never_dropped(use):
    assert use(np.ma.masked_equal([1, 2], -99)).tolist() == [1, 2]
    with pytest.raises(ValueError, match="masked values in field 'f'"):
        use(np.ma.masked_equal([1, -99], -99))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DataFromArrays({"f": {1, 2}}), "'f'.*position.*set"),
        (lambda: DataFromArrays({"f": [[1], [2, 3]]}), "'f'.*shape"),
        (lambda: DataFromList({1: "a", 0: "b"}), "dict.*position"),
        (lambda: DataFromList(scipy.sparse.eye(2)), "sparse.*DataFromArrays"),
        (lambda: seen([np.ones(2), None]), "'f'.*None"),
        (lambda: batch_of([Example(1)]), "type Example.*asdict"),
        (lambda: batch_of([{1, 2}]), "type set"),
        (lambda: trained(dataflow=BatchData([Example(1)] * 4, 2)), "type Example"),
        (lambda: trained(dataflow=[Example(np.ones(4))]), "it is a Example"),
        (lambda: list(BucketByLength([[np.uint8([1])]], 1, [2], pad={0: -100})), "-100.*uint8"),
        (lambda: list(BucketByLength([{"f": None}], 1, [2], pad={"f": 0})), "'f'.*None"),
        (lambda: FakeData([[2], [2]], domain=[0, 1]), r"tuple such as \(0, 1\)"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_stage_may_still_collate_a_batch_of_objects():
    ds = MapData(BatchData([Example(1), Example(2)], 2), lambda batch: [one.x for one in batch])
    assert list(ds) == [[1, 2]]


class Sliced:
    """An array that can only be sliced, and counts the rows that are read."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.read = array, array.shape, array.dtype, 0

    def __getitem__(self, rows):
        self.read += rows.stop - rows.start
        return self.array[rows]


def test_arrays_on_disk_give_the_batches_of_arrays_in_memory(tmp_path):
    x = np.random.default_rng(0).integers(3, size=(200, 3))

    def ds(array):
        return BatchData(FixedSizeData(DataFromArrays({"x": array}, shuffle=True), 300), 30)

    def read(ds):
        return [batch["x"].tolist() for batch in ds]

    expected, sliced = read(ds(x)), Sliced(x)
    next(iter(ds(sliced)))
    assert sliced.read == 30
    with h5py.File(tmp_path / "x.h5", "w") as file:
        stored = file.create_dataset("x", data=x)
        for array in (sliced, stored, scipy.sparse.coo_matrix(x), jnp.asarray(x, int)):
            assert read(ds(array)) == expected
        assert not differences(fingerprint(ds(x)), fingerprint(ds(stored)))
        assert read(PrefetchData(ds(stored), workers=1, processes=True)) == expected
        outlives_the_file = ds(stored)
    assert read(outlives_the_file) == expected


def test_endless_data_is_known_at_any_depth():
    stages = [
        (lambda ds: ConcatData([[], [[1]], ds]), None),
        (lambda ds: JoinData([ds, ds]), None),
        (lambda ds: MapData(ds, list), None),
        (lambda ds: DataFromPasses(lambda _: ds), None),
        (lambda ds: RepeatedData(ds, 2), None),
        (lambda ds: RepeatedData(ds, -1), True),
        (lambda ds: FixedSizeData(ds, 2), False),
        (lambda ds: JoinData([ds, [[1]]]), False),
        (lambda ds: RandomChooseData([(ds, 1)], size=2), False),
    ]
    rng = np.random.default_rng(0)
    for _ in range(60):
        ds, endless = [[0]], False
        for number in rng.integers(len(stages), size=4):
            stage, makes = stages[number]
            ds, endless = stage(ds), endless if makes is None else makes
        assert (len(list(zip(range(99), ds, strict=False))) == 99) == endless
        if endless:
            with pytest.raises(ValueError, match="for ever"):
                check_ends(ds)
        else:
            check_ends(ds)
    with pytest.raises(ValueError, match="for ever"):
        check_ends(BatchData(grain.MapDataset.range(3).repeat(), 2))


def test_a_masked_value_is_seen_anywhere_in_a_nested_list():
    rows = [[1.0, 2.0], np.ma.masked_equal([3.0, -1.0], -1)]
    with pytest.raises(ValueError, match="masked values in field 'x'"):
        list(BatchData([{"x": rows}], 1))


@pytest.mark.parametrize(
    "values", [["a gate", float("nan")], [None, "a"], [b"a\0", b""], ["a", b"a"]]
)
def test_text_and_bytes_stay_as_they_are_and_so_do_their_gaps(values):
    for ds in (DataFromArrays({"f": values}), [{"f": x} for x in values]):
        assert repr(batch_of(ds)["f"].tolist()) == repr(values)


TABLE = {"x": [1.5, 2.5, 3.5], "id": [2**24 + 1, 1, 2], "pair": [[1, 2], [3, 4], [5, 6]]}


@pytest.mark.parametrize("make", [pd.DataFrame, pa.table, pa.record_batch])
def test_a_frame_is_read_by_its_columns_names_and_types(make):
    frame = make(TABLE)
    for batch in (batch_of(DataFromArrays(frame)), batch_of(frame), frame):
        inputs = numeric_part(batch)
        assert {name: x.tolist() for name, x in inputs.items()} == TABLE
        assert [x.dtype.kind for x in inputs.values()] == ["f", "i", "i"]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.chunked_array([pa.array([5, None, 7]).dictionary_encode()]), [5, np.nan, 7]),
        (pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2))[1:], [[3, 4]]),
        (
            pa.FixedShapeTensorArray.from_numpy_ndarray(np.eye(4).reshape(4, 2, 2)),
            np.eye(4).reshape(4, 2, 2),
        ),
    ],
)
def test_an_arrow_column_keeps_its_gaps_and_its_shape(column, expected, logged):
    for found in (batch_of(DataFromArrays({"f": column}))["f"], batch_of(column)):
        assert found.shape == np.shape(expected)
        np.testing.assert_array_equal(found, expected)


def test_an_array_that_numpy_cannot_read_is_named():
    class OnAGpu:
        def __array__(self, dtype=None, copy=None):
            raise TypeError("can't convert")

    with pytest.raises(TypeError, match="NumPy cannot read the OnAGpu in field 'f'"):
        batch_of([{"f": OnAGpu()}])


def test_arrays_whose_named_first_axes_differ_are_refused():
    class Named(np.ndarray):
        pass

    x, y = np.eye(2).view(Named), np.eye(2).view(Named)
    x.dims, y.dims = ("sample", "band"), ("band", "sample")
    with pytest.raises(ValueError, match="'x' with 'sample', field 'y' with 'band'"):
        DataFromArrays({"x": x, "y": y})


def test_a_model_that_takes_text_for_its_labels_is_stopped():
    """`l2_loss` would take None for labels of zero."""
    data = {"x": np.ones((8, 2), np.float32), "y": list("?1234567")}
    model = FunctionalModel(
        {"w": np.zeros(2, np.float32)},
        lambda params, batch, ctx: batch["x"] @ params["w"],
        lambda out, batch, ctx: {"loss": optax.l2_loss(out, batch["y"])},
        optax.sgd(0.1),
    )
    with pytest.raises(ValueError, match="uses field 'y' as numbers"):
        trained(model=model, dataflow=BatchData(DataFromArrays(data), 8))
