"""ImageFromTable, on tables as people save them."""

import csv
import gzip
import random
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from backports import zstd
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


def with_labels(*labels, separator=","):
    rows = [f'"{name}"{separator}"{label}"' for name, label in zip(NAMES, labels, strict=True)]
    return saved("\n".join([f"path{separator}label", *rows]))


def contents(ds):
    (batch,) = BatchData(ds, 100)
    return batch["image"][:, 0, 0, 0].tolist(), batch["label"].tolist(), ds.classes


def separated(separator):
    return CLEAN.replace(",", separator).replace(f"b{separator}", "b,")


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
        *(separated(x) for x in ";\t|"),
        "sep=;\n" + separated(";"),
        '"My pets\n\nTaken on,1 May,by me\n' + CLEAN,
        "My pets,\n" + CLEAN.replace("path,label", '"Path", "LABEL"'),
        CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
        CLEAN.replace("3.png", "path,label\n3.png"),
        CLEAN.replace(".png", ""),
        '"A ""long"",\nlong name"' + "".join(f",{x}" for x in CLEAN.splitlines(True)),
        CLEAN.replace("\n", ",note,note\n"),
        "".join(f"{i}\t" * bool(i) + x for i, x in enumerate(separated("\t").splitlines(True))),
        CLEAN.replace("3.png", "3.PNG").replace("é", "e\u0301"),
    ],
)
def test_a_file_as_a_spreadsheet_saves_it_gives_the_clean_result(text):
    assert contents(ImageFromTable(saved(text))) == EXPECTED


def test_other_forms_of_the_table_give_the_same():
    frame = pd.DataFrame({"path": NAMES, "label": ["dog", "NA", "cat", "dog"]}, index=[3, 2, 1, 0])
    frame.to_parquet("data/table.parquet")
    frame.set_index("path").to_parquet("data/indexed.parquet")
    for name in ("table.tsv", "table.tsv.gz", "table.tsv.bz2", "table.tsv.xz", "table.tsv.zip"):
        frame.to_csv(f"data/{name}", sep="\t")
    Path("data/table.csv.zst").write_bytes(zstd.compress(CLEAN.encode()))
    with pd.ExcelWriter("data/table.xlsx") as book:
        pd.DataFrame({"About": ["My pets"]}).to_excel(book, sheet_name="Notes")
        frame.rename(columns=str.title).to_excel(book, sheet_name="Pets", startrow=2)
    tables = [*Path("data").glob("table.*"), "data/indexed.parquet"]
    assert [contents(ImageFromTable(table)) for table in tables] == [EXPECTED] * 9
    for table in (frame, frame.set_index("path"), pa.table(frame)):
        assert contents(ImageFromTable(table, root="data")) == EXPECTED
    frame["label"] = pd.Categorical(frame["label"], ["dog", "cat", "NA", "eel"])
    assert contents(ImageFromTable(frame, root="data"))[1] == [0, 2, 1, 0]


def test_a_label_in_the_names_of_parquet_folders_is_a_number():
    frame = pd.DataFrame({"path": NAMES, "label": [1, 10, 2, 3]})
    frame.to_parquet("data/parts", partition_cols=["label"])
    assert contents(ImageFromTable("data/parts")) == ([0, 1, 2, 3], [1, 10, 2, 3], None)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_read_only_when_it_is_named(encoding):
    table = saved(CLEAN, encoding=encoding)
    assert contents(ImageFromTable(table, encoding=encoding)) == EXPECTED
    with pytest.raises(ValueError, match=r"table\.csv, line \d, is not utf-8 text.*encoding="):
        ImageFromTable(table)


@pytest.mark.parametrize("above", ["", "C:\\Users\\me\\pets\\", "\\\\server\\share\\"])
def test_paths_from_windows_are_found_under_the_root(above):
    for folder, name in [("train", "3.png"), ("test", "4.png")]:
        Path("data", folder).mkdir()
        shutil.copy(Path("data", name), Path("data", folder, "007.png"))
    table = saved(f"path,label\n{above}Train\\007.PNG,0\n{above}test\\007.png,1\n")
    assert contents(ImageFromTable(table))[0] == [2, 3]
    with pytest.raises(FileNotFoundError, match=r"row 2 .* is no file in .*train\. .*root="):
        ImageFromTable(table, root="data/train")


def test_an_id_stands_for_one_image_and_for_no_other_file():
    Path("data/3.json").touch()
    Path("data/3").mkdir()
    table = pd.DataFrame({"path": [3, 4], "label": 0})
    assert contents(ImageFromTable(table, root="data"))[0] == [2, 3]
    Path("data/4.jpg").touch()
    with pytest.raises(ValueError, match=r"row 2 .*'4', may be .*4\.jpg, .*4\.png"):
        ImageFromTable(table, root="data")


@pytest.mark.parametrize("separator", ",;\t")
def test_any_cells_come_back_as_they_were_written(separator):
    """Written with quotes by Python's own writer, and with none, as many TSV files are."""
    rng = random.Random(separator)

    def cell(pieces):
        return rng.choice('a"') + "".join(rng.choices(pieces, k=rng.randrange(4))) + "z"

    for _ in range(12):
        pieces = ['"', "b", rng.choice([separator, "\n"])]
        rows = [[name, cell(pieces), cell(pieces), n] for n, name in enumerate(NAMES)]
        with open("data/table.csv", "w", newline="") as file:
            csv.writer(file, delimiter=separator).writerows([["path", "x", "y", "label"], *rows])
        ds = ImageFromTable("data/table.csv", label="y", classes=sorted({row[2] for row in rows}))
        assert [ds.classes[label] for label in contents(ds)[1]] == [row[2] for row in rows]

    captions = ['"Open', '"Shut" it', "a gate", '"Both"', '12"', '"']
    for _ in range(12):
        width = 2 if separator == "\t" else 1  # between commas, "a,b" is one cell
        rows = [
            [x, *rng.choices(captions, k=width), str(n)] for n, x in enumerate(["3", "4", "007"])
        ]
        rows.insert(0, ["path", *"xy"[:width], "label"])
        text = "".join(separator.join(row) + "\n" for row in rows)
        assert contents(ImageFromTable(saved(text)))[:2] == ([2, 3, 0], [0, 1, 2])


@pytest.mark.parametrize(
    ("separator", "labels", "expected"),
    [
        (";", ["1,5", "0,25", "-2", "1.250,5"], [1.5, 0.25, -2, 1250.5]),
        (";", ["1.5", "0.25", "\u22122", "1.125"], [1.5, 0.25, -2, 1.125]),
        ("\t", ["1,5", "2,125", "1\xa0250,5", "5e-1"], [1.5, 2.125, 1250.5, 0.5]),
        (",", ["1,250.5", "2.125", "1,000", "\uff13"], [1250.5, 2.125, 1000, 3]),
        (",", ["1.125", "2.250", "3", "4"], [1.125, 2.25, 3, 4]),
    ],
)
def test_a_column_has_one_decimal_mark(separator, labels, expected):
    assert contents(ImageFromTable(with_labels(*labels, separator=separator)))[1] == expected


@pytest.mark.parametrize(
    "labels",
    [
        ["0-4", "20-29", "80+", "<1"],
        ["(0, 2)", "(25, 32)", "1/2", "4x4"],
        ["A+", "A-", "N/A", "None"],
    ],
)
def test_names_with_digits_and_signs_are_classes(labels):
    ds = ImageFromTable(with_labels(*labels))
    assert [ds.classes[label] for label in contents(ds)[1]] == labels


def test_spellings_that_look_alike_are_one_class():
    table = with_labels("\xe9 b", "e\u0301 b", "\xe9\xa0b", "c")
    assert contents(ImageFromTable(table))[1:] == ([1, 1, 1, 0], ["c", "\xe9 b"])
    assert contents(ImageFromTable(table, classes=["e\u0301 b", "c"]))[1] == [0, 0, 0, 1]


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
    for table in (frame, saved(frame.to_csv())):
        found = contents(ImageFromTable(table, root="data", label=["b", "a"]))[1]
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
    frame = pd.DataFrame({"path": NAMES * 3, "label": 0, "Patient": list("abcd") * 3})
    rest, test = random_split(ImageFromTable(frame, root="data"), [9, 3], groups="patient")
    parts = [test, *(validation for _, validation in k_fold(rest, 3, groups="patient"))]
    assert sorted(contents(part)[0] for part in parts) == [[shade] * 3 for shade in range(4)]


def two_sheets():
    with pd.ExcelWriter("data/table.xlsx") as book:
        for name in ("train", "test"):
            pd.DataFrame({"path": NAMES, "label": 0}).to_excel(book, sheet_name=name)
    return "data/table.xlsx"


def cut_short():
    Path("data/table.csv.gz").write_bytes(gzip.compress(CLEAN.encode())[:-4])
    return "data/table.csv.gz"


def two_in_a_zip():
    with zipfile.ZipFile("data/tables.zip", "w") as archive:
        for name in ("train.csv", "test.csv", "__MACOSX/._train.csv"):
            archive.writestr(name, CLEAN)
    return "data/tables.zip"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: saved("file;kind\n007;dog\n"), "'path', 'label'. It begins with 'file;kind'"),
        (lambda: saved("Pets\n" + CLEAN.replace('"', "")), "line 4, saw 3. Put quotes"),
        (lambda: saved("path,label\n"), "no rows of images"),
        (lambda: saved(""), "data/table.csv .* It is empty"),
        (lambda: saved(CLEAN, "table.parquet"), "Cannot read .*table.parquet as Parquet"),
        (lambda: saved(CLEAN, "table.xlsx"), "Cannot read data/table.xlsx as a workbook"),
        (lambda: two_sheets(), "sheets 'train', 'test' .*sheet_name"),
        (lambda: cut_short(), "table.csv.gz is cut short"),
        (lambda: two_in_a_zip(), "holds 2 files"),
        (lambda: saved("path,label,label\n007,a,b\n"), "several columns named 'label'"),
        (lambda: saved(CLEAN.replace("007", "7")), "row 2 .*'7', is no file in .*root="),
        (lambda: saved("Pets\n\n" + CLEAN + "Total,4\n"), "row 8 .*'Total', is no file"),
        (lambda: saved(CLEAN.replace("cat", "")), "row 4 .*'label', '', is empty"),
        (lambda: saved(CLEAN.replace(",cat", "")), "row 4 .*'label', '', is empty"),
        (lambda: pd.DataFrame({"path": ["data/007"], "label": [None]}), "row 1 .* is empty"),
        (
            lambda: pd.DataFrame({"path": ["data/007"], "label": [["a", "b"]]}),
            "holds several values",
        ),
        (lambda: {"path": ["data/007"]}, "takes a path or a DataFrame, but got a dict"),
        (lambda: saved("path,label,note\n007,1,5,\n3.png,2,\n"), "line 2, saw 4"),
        (lambda: saved("path,label\n" + "007,a\n" * 3000 + "8,a\n007,a"), "row 3002 .*no file"),
        (lambda: with_labels("a", "#WERT!", "a", "b"), "'#WERT!', stands for a missing value"),
        (lambda: with_labels("TRUE", "NA", "TRUE", "FALSE"), "'NA', stands for a missing value"),
        (lambda: with_labels("a", "b", "nan", "a"), "row 4 .*'nan', stands for a missing value"),
        (lambda: with_labels(1, 2, "n/a", 3), "row 4 .*'n/a', is not a plain number"),
        (lambda: with_labels(1, 2, "1e39", 3), "'1e39', is not a plain number"),
        (lambda: with_labels("1,5", "2,5", "3", "4"), "'1,5', may be a list or have a decimal"),
        (lambda: with_labels(1, "1,250", 3, 4), "'1,250', may have decimals or thousands"),
        (lambda: with_labels(1, "1.250", 3, 4, separator=";"), "may have decimals or thousands"),
        (lambda: with_labels("1,5", "2.5", "3,5", 4, separator=";"), "'2.5', is not a plain"),
        (lambda: with_labels("5%", "6%", "7%", "8%"), "'5%', is not a plain number"),
        (lambda: with_labels("cat", "Cat", "dog", "dog"), "'Cat', differs from the class 'cat'"),
        (lambda: with_labels("\xe9", "e\u0301.", "A+", "A-"), "differs .* how it is typed"),
    ],
)
def test_any_other_file_gets_a_message_that_names_the_cause(make, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        ImageFromTable(make())


def test_a_label_outside_the_classes_is_refused():
    with pytest.raises(ValueError, match=r"row 3 .*'NA', is not among the classes cat, dog"):
        ImageFromTable(saved(CLEAN), classes=["cat", "dog"])
