"""Reading text, JSON Lines and Parquet files, as people save them."""

import bz2
import gzip
import json
import lzma
import random
import re
import unicodedata
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from backports import zstd

from flowtrain.dataflow import (
    BatchData,
    DataFromJsonLines,
    DataFromParquet,
    DataFromText,
    FixedSizeData,
    identity,
)
from tests.dataflow.pipelines import read

TEXT = "Déjà vu\u2028again\nline two\n\nand ünder\n"
ROWS = [{"id": number, "text": f"día {number}"} for number in range(700)]
JSON = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED = {
    "": lambda text: text.encode(),
    "-bom": lambda text: text.encode("utf-8-sig"),
    "-crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "-cr": lambda text: text.replace("\n", "\r").encode(),
    ".gz": lambda text: gzip.compress(text[:9].encode()) + gzip.compress(text[9:].encode()),
    ".bz2": lambda text: bz2.compress(text.encode()),
    ".xz": lambda text: lzma.compress(text.encode("utf-8-sig")),
    ".zst": lambda text: long_zstd(text[:9].encode()) + zstd.compress(text[9:].encode()),
}


def long_zstd(data):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    return packer.compress(data) + packer.flush()


def write(name, data):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return name


def texts(*args, **options):
    return [point["text"] for point in DataFromText(*args, **options)]


@pytest.mark.parametrize("how", SAVED)
def test_a_file_reads_alike_however_it_is_saved(how):
    text = write(f"a.txt{how}", SAVED[how](TEXT))
    assert texts(text) == [TEXT]
    assert texts(text, by="line") == ["Déjà vu\u2028again", "line two", "and ünder"]
    assert texts(text, by="paragraph") == ["Déjà vu\u2028again\nline two", "and ünder"]
    assert list(DataFromJsonLines(write(f"a.jsonl{how}", SAVED[how](JSON)))) == ROWS


def test_blank_lines_and_blank_files_are_skipped(caplog):
    write("corpus/a.txt", "\n \none\n\t\n\n\ntwo")
    write("corpus/b.txt", "")
    write("corpus/c.txt", " \n")
    assert texts("corpus", by="line") == texts("corpus", by="paragraph") == ["one", "two"]
    assert len(DataFromText("corpus")) == 1
    assert re.search(r"files are empty.*b\.txt\.$", caplog.text, re.MULTILINE)
    assert list(DataFromJsonLines(write("a.jsonl", "\n" + JSON.replace("\n", "\n \n")))) == ROWS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32-be"])
def test_another_encoding_is_read_only_when_it_is_named(encoding):
    text = "plain\n" * 5000 + "café\n"
    name = write("a.txt", text.encode(encoding))
    assert texts(name, encoding=encoding) == [text]
    line = 5001 if encoding == "cp1252" else r"\d+"
    with pytest.raises(ValueError, match=rf"a\.txt, line {line}, is not utf-8 text.*encoding="):
        texts(name)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


PACKED = gzip.compress(JSON.encode())
BROKEN = {
    "cut.gz": (PACKED[:-20], r"cut short or damaged at line \d{3}"),
    "checksum.gz": (flipped(PACKED, len(PACKED) - 6), "damaged at line 701: CRC"),
    "empty.gz": (b"", "damaged at line 1"),
    "plain.gz": (JSON, "damaged at line 1: Not a gzipped file"),
    "cut.xz": (lzma.compress(JSON.encode())[:-40], "cut short"),
    "cut.jsonl": (JSON[:-5], "line 700, is not JSON: Unterminated string"),
    "comma.jsonl": ('{"a": 1}\n\n{"a": 2},\n', "line 3, is not JSON: Extra data at column 9"),
    "cut.zst": (zstd.compress(JSON.encode())[:-9], "cut short"),
    "plain.zip": (JSON, "no ZIP file"),
    "cut.json": (json.dumps(ROWS[:2], indent=1)[:-3], "line 9, is not JSON"),
    "indented.json": ('{\n "a": 1\n}\n{\n "a": 1\n "b": 2\n}\n', "line 6, is not JSON"),
    "metadata.json": ('{\n "title": "Trees"\n}\n', "holds one indented object"),
    "numbers.json": ("[{}, 1]", "item 2, holds a int"),
    "chats.jsonl": ('[{"a": 1}]\n[{"a": 2}]\n', "line 2, is not JSON: Extra data"),
    "deep.jsonl": ('{}\n{"a": ' + "[" * 100 + "]" * 100 + "}", "line 2, .*more than 100 deep"),
    "deeper.json": ("[" * 100_000, "line 1, .*more than 100 deep"),
    "null.jsonl": ("{}\nnull\n", "line 2, holds a NoneType"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_the_line_and_the_cause(name):
    data, message = BROKEN[name]
    with pytest.raises(ValueError, match=f"{re.escape(name)}.*{message}"):
        list(DataFromJsonLines(write(name, data)))


def test_values_may_nest_a_hundred_deep():
    line = '{"a": ' + "[" * 99 + "]" * 99 + ', "b": [[], []]}'
    assert list(DataFromJsonLines(write("a.jsonl", line))) == [json.loads(line)]


def test_the_order_depends_only_on_the_names(caplog):
    names = ["B.TXT", "a/z.txt", "a b.txt", "a.txt", "f.txt", "é.txt"]
    for form in ("NFC", "NFD"):
        for name in random.Random(form).sample(names, len(names)):
            write(unicodedata.normalize(form, f"{form}/{name}"), name)
        for ignored in (".hidden.txt", "__MACOSX/a.txt", "_SUCCESS", "notes.md"):
            write(f"{form}/{ignored}", "no")
        assert texts(form) == names
    assert texts({Path("NFC", name) for name in names}) == names
    assert "and not notes.md." in caplog.text


def test_mistakes_in_the_arguments_fail_at_once():
    write("corpus/a.md", "text")
    with pytest.raises(FileNotFoundError, match=r"no file that ends in \.txt\. It has a\.md"):
        DataFromText("corpus")
    with pytest.raises(FileNotFoundError, match=r"glob\.glob"):
        DataFromText("corpus/*.md")
    with pytest.raises(ValueError, match="list of files is empty"):
        DataFromText(Path("corpus").glob("*.py"))
    with pytest.raises(ValueError, match="Did you mean 'line'"):
        DataFromText("corpus/a.md", by="lines")
    write("both/a.txt", "text")
    write("both/a.txt.zst", zstd.compress(b"text"))
    with pytest.raises(ValueError, match=r"a\.txt is there both packed and unpacked"):
        DataFromText("both")
    with pytest.raises(LookupError, match="unknown encoding"):
        DataFromText("corpus/a.md", encoding="utf-9")


def shards(kind, **options):
    Path("corpus").mkdir(exist_ok=True)
    for number, (start, end) in enumerate([(0, 30), (30, 30), (30, 640), (640, 650), (650, 700)]):
        rows, name = ROWS[start:end], f"corpus/{number}.{kind}"
        if kind == "parquet":
            table = pa.Table.from_pylist(ROWS).slice(start, end - start)
            pq.write_table(table, name, row_group_size=290)
        elif kind == "txt":
            write(name, "".join(f"{row['text']}\n\n" for row in rows))
        elif kind == "json":
            write(name, json.dumps(rows, indent=number % 2 or None))
        elif kind == "ndjson":
            write(name, "".join(json.dumps(row, indent=2) + "\n" for row in rows))
        else:
            write(name, gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode()))
    if kind == "txt":
        return DataFromText("corpus", by="paragraph", **options)
    return (DataFromParquet if kind == "parquet" else DataFromJsonLines)("corpus", **options)


@pytest.mark.parametrize("kind", ["txt", "jsonl.gz", "json", "ndjson", "parquet"])
def test_shards_are_read_whole_and_a_resume_opens_no_earlier_one(kind):
    wanted = [row["text"] for row in ROWS]
    assert [point["text"] for point in shards(kind)] == wanted
    shuffled = shards(kind, shuffle_files=True)
    passes = [[point["text"] for point in shuffled] for _ in range(4)]
    assert all(sorted(one) == sorted(wanted) for one in passes)
    assert len(set(map(tuple, passes))) > 2

    ds = BatchData(shuffled, 7)
    expected = read(ds, 220)
    for cut in range(0, 200, 9):
        assert read(ds, 15, start=expected[cut][1]) == expected[cut + 1 : cut + 16]

    ds = BatchData(shards(kind), 7)
    expected = read(ds, 100)
    Path(f"corpus/0.{kind}").unlink()
    assert read(ds, 50, start=expected[49][1]) == expected[50:]


def test_a_fixed_size_goes_on_through_the_files():
    ds = FixedSizeData(shards("jsonl.gz"), 300)
    assert [point for _ in range(3) for point in ds] == ROWS + ROWS[:200]


def test_parquet_keeps_values_and_refuses_a_missing_column():
    rows = [{"n": 2**60 + 1, "ids": [1, 2], "text": None}, {"n": None, "ids": [], "text": "a"}]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    assert list(DataFromParquet("a.parquet")) == rows
    assert list(DataFromParquet("a.parquet", columns=["ids"])) == [{"ids": [1, 2]}, {"ids": []}]
    with pytest.raises(ValueError, match=r"a\.parquet has no column 'txt'\. Did you mean 'text'"):
        DataFromParquet("a.parquet", columns=["txt"])
    with pytest.raises(ValueError, match=r"Cannot read .*cut\.parquet as Parquet"):
        DataFromParquet(write("cut.parquet", Path("a.parquet").read_bytes()[:-9]))


def test_a_parquet_folder_gives_the_frame_that_was_saved():
    frame = pd.DataFrame(
        {
            "x": range(4),
            "kind": ["oak/é", "elm", None, "elm"],
            "code": ["007", "7", "7", "007"],
            "size": [1.5, 2.0, 2.0, 1.5],
            "id": [2**40, 1, 1, -1],
            "old": [True, False, True, False],
        }
    ).iloc[[2, 0, 3, 1]]
    folder = Path("rate=0.1/trees")
    frame.to_parquet(folder, partition_cols=["kind", "code", "size", "id", "old"])
    for scratch in ("_temporary/0", ".spark-staging"):
        (folder / scratch).mkdir(parents=True)
        frame.to_parquet(folder / scratch / "part.parquet")
    rows = pa.table(frame.sort_index().reset_index(drop=True)).to_pylist()
    assert sorted(DataFromParquet(folder), key=lambda row: row["x"]) == rows
    ds = DataFromParquet([folder], columns=["size"])
    assert (len(ds), sorted(row["size"] for row in ds)) == (4, [1.5, 1.5, 2, 2])


def test_a_column_in_both_a_file_and_its_folders_name_is_the_files():
    Path("corpus/_year=1/n=2").mkdir(parents=True)
    pq.write_table(pa.table({"n": [2.0]}), "corpus/_year=1/n=2/a.parquet")
    (row,) = DataFromParquet("corpus")
    assert (row, type(row["n"])) == ({"n": 2, "_year": 1}, float)
    before = identity.fingerprint(DataFromParquet("corpus"))
    Path("corpus/_year=1").rename("corpus/_year=2")
    assert identity.differences(before, identity.fingerprint(DataFromParquet("corpus")))


def test_a_writers_scratch_folder_of_json_is_left_out():
    write("corpus/part-0.json", JSON)
    write("corpus/_temporary/0/part-0.json", JSON)
    assert list(DataFromJsonLines("corpus")) == ROWS


def test_a_run_recognises_its_files_without_parsing_them():
    before = identity.fingerprint(DataFromJsonLines(write("a.jsonl", JSON)))
    after = identity.fingerprint(DataFromJsonLines(write("a.jsonl", JSON + "not JSON")))
    assert identity.differences(before, after) == ["its source holds other examples"]
