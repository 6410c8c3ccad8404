"""ImageFromTable, on tables as people save them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from flowtrain.dataflow import BatchData, ImageFromTable, k_fold, random_split
from flowtrain.dataflow.identity import check_same_classes

NAMES = ["007", "b, é.png", "3.png", "4.png"]
CLEAN = 'path,label\n007,dog\n"b, é.png",NA\n3.png,cat\n4.png,dog\n'


@pytest.fixture(autouse=True)
def _images():
    Path("data").mkdir()
    for shade, name in enumerate(NAMES):
        Image.new("RGB", (2, 2), (shade,) * 3).save(Path("data", name), "PNG")


def saved(text, name="table.csv", encoding="utf-8"):
    Path("data", name).write_bytes(text.encode(encoding))
    return f"data/{name}"


def with_labels(*labels):
    rows = [f'"{name}","{label}"' for name, label in zip(NAMES, labels, strict=True)]
    return saved("\n".join(["path,label", *rows]))


def contents(ds):
    (batch,) = BatchData(ds, 100)
    return batch["image"][:, 0, 0, 0].tolist(), batch["label"].tolist(), ds.classes


EXPECTED = [0, 1, 2, 3], [2, 0, 1, 2], ["NA", "cat", "dog"]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        "\n" + CLEAN.replace("\n3", "\n\n,\n3") + ",\n,\n",
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace(",dog", ", dog ").replace("path,label", "path , label"),
        "".join(f"{i or ''},{line}" for i, line in enumerate(CLEAN.splitlines(True))),
    ],
)
def test_a_file_as_a_spreadsheet_saves_it_gives_the_clean_result(text):
    assert contents(ImageFromTable(saved(text))) == EXPECTED


def test_other_forms_of_the_table_give_the_same():
    frame = pd.DataFrame({"path": NAMES, "label": ["dog", "NA", "cat", "dog"]}, index=[3, 2, 1, 0])
    frame.to_parquet("data/table.parquet")
    frame.to_csv("data/table.tsv", sep="\t")
    for table in ("data/table.parquet", "data/table.tsv"):
        assert contents(ImageFromTable(table)) == EXPECTED
    assert contents(ImageFromTable(frame, root="data")) == EXPECTED
    frame["label"] = pd.Categorical(frame["label"], ["dog", "cat", "NA", "eel"])
    assert contents(ImageFromTable(frame, root="data"))[1] == [0, 2, 1, 0]


@pytest.mark.parametrize(
    ("labels", "dtype", "expected"),
    [
        (["10", "2", "0", "2.0"], np.int32, [10, 2, 0, 2]),
        (["1.5", "-2", "1e2", ".25"], np.float32, [1.5, -2, 100, 0.25]),
        (["TRUE", "FALSE", "TRUE", "TRUE"], np.int32, [1, 0, 1, 1]),
    ],
)
def test_numbers_stay_numbers(labels, dtype, expected):
    (batch,) = BatchData(ImageFromTable(with_labels(*labels)), 4)
    assert (batch["label"].dtype, batch["label"].tolist()) == (dtype, expected)


def test_several_columns_are_a_vector_and_none_is_no_label():
    frame = pd.DataFrame({"path": NAMES, "a": [True, False] * 2, "b": [0, 1, 2, 3]})
    found = contents(ImageFromTable(frame, root="data", label=["b", "a"]))[1]
    assert found == [[0, 1], [1, 0], [2, 1], [3, 0]]
    assert [list(point) for point in ImageFromTable(frame, root="data", label=None)] == [
        ["image"]
    ] * 4


def test_a_validation_table_takes_the_training_classes_or_is_refused():
    train, few = ImageFromTable(saved(CLEAN)), saved("path,label\n007,dog\n", "few.csv")
    assert contents(ImageFromTable(few, classes=train.classes))[1] == [2]
    with pytest.raises(ValueError, match="'dog' has label 2 in the first and 0 in the second"):
        check_same_classes(train, ImageFromTable(few))
    assert contents(ImageFromTable(with_labels(1, "a", "A", 1), classes=["a", "A", 1]))[1] == [
        2,
        0,
        1,
        2,
    ]


def test_any_column_can_group_a_split():
    frame = pd.DataFrame({"path": NAMES * 3, "label": 0, "patient": list("abcd") * 3})
    rest, test = random_split(ImageFromTable(frame, root="data"), [9, 3], groups="patient")
    parts = [test, *(validation for _, validation in k_fold(rest, 3, groups="patient"))]
    assert sorted(contents(part)[0] for part in parts) == [[shade] * 3 for shade in range(4)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: saved(CLEAN, encoding="cp1252"), "CSV UTF-8"),
        (lambda: saved(CLEAN, encoding="utf-16"), "CSV UTF-8"),
        (lambda: saved("path;label\n007;dog\n"), r"'path;label'.*sep=';'"),
        (lambda: saved("My pets\n" + CLEAN), "first row must name the columns"),
        (lambda: saved("My pets,\n" + CLEAN), "first row must name the columns"),
        (lambda: saved(CLEAN.replace('"', "")), "line 3"),
        (lambda: saved("path,label\n"), "lists no images"),
        (lambda: saved(""), "Cannot read data/table.csv"),
        (lambda: saved(CLEAN, "table.parquet"), "Cannot read data/table.parquet"),
        (lambda: saved("path,label,label\n007,a,b\n"), "several columns named 'label'"),
        (lambda: saved(CLEAN.replace("007", "7")), "no file data/7, .*root="),
        (lambda: saved(CLEAN.replace("cat", "")), "'label' of example 3, '', is empty"),
        (lambda: saved(CLEAN.replace(",cat", "")), "'label' of example 3, .* is empty"),
        (lambda: with_labels(1, 2, "n/a", 3), "example 3, 'n/a', is not a plain number"),
        (lambda: with_labels("1,5", "2,5", "3,5", "4,5"), "'1,5', is not a plain number"),
        (lambda: with_labels("5%", "6%", "7%", "8%"), "'5%', is not a plain number"),
        (lambda: with_labels("cat", "Cat", "dog", "dog"), "'Cat', differs .* how it is typed"),
        (lambda: with_labels("\xe9", "e\u0301.", "A+", "A-"), "differs .* how it is typed"),
    ],
)
def test_any_other_file_gets_a_message_that_names_the_cause(make, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        ImageFromTable(make())


def test_a_label_outside_the_classes_is_refused():
    with pytest.raises(ValueError, match="example 2, 'NA', is not among the classes cat, dog"):
        ImageFromTable(saved(CLEAN), classes=["cat", "dog"])
