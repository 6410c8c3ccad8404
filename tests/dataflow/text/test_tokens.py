"""The cache of tokens: written once, whatever happens meanwhile, and never stale."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from flowtrain.dataflow import (
    CacheData,
    ConcatData,
    DataFromArrays,
    DataFromGenerator,
    DataFromList,
    DataFromText,
    FixedSizeData,
    JoinData,
    LocallyShuffleData,
    MapData,
    PrefetchData,
    RandomChooseData,
    RepeatedData,
    TokenizeData,
    identity,
    random_split,
)
from flowtrain.dataflow.text import cache_names, token_cache
from tests.helpers import environment

LINES = [f"line {number}" for number in range(3000)]


def ids(ds):
    return [document["ids"].tolist() for document in ds]


def as_bytes(texts):
    return [list(text.encode()) for text in texts]


def write(name, lines):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("\n".join(lines))


def from_files(folder="corpus", tokenizer=str.encode, **options):
    return TokenizeData(DataFromText(folder, by="line"), tokenizer, **options)


def word_tokenizer(*words):
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(["?", *words])}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


def test_documents_come_back_whole_and_shuffled():
    texts = ["", *LINES[:200], "é" * 100_000]
    ds = TokenizeData(texts, str.encode, eos=70_000, shuffle=True)
    first, second = ids(ds), ids(ds)
    assert first != second
    assert sorted(first) == sorted(second) == sorted([*x, 70_000] for x in as_bytes(texts))
    assert (len(ds), ds.num_tokens) == (202, sum(map(len, first)))
    next(iter(ds))["ids"][:] = 0  # a later stage may do this
    assert sorted(ids(ds)) == sorted(first)


def test_a_function_may_give_several_fields():
    def encode(point):
        prompt, reply = list(point["prompt"].encode()), list(point["reply"].encode())
        mask = [False] * len(prompt) + [True] * len(reply)
        return {"ids": prompt + reply, "mask": mask, "weight": [0.5] * len(mask)}

    points = [{"prompt": "", "reply": ""}, {"prompt": "a", "reply": "bc"}]
    empty, document = TokenizeData(points, encode, None)
    assert {name: (x.dtype.name, x.tolist()) for name, x in document.items()} == {
        "ids": ("int32", [97, 98, 99]),
        "mask": ("bool", [False, True, True]),
        "weight": ("float32", [0.5] * 3),
    }
    assert [len(array) for array in empty.values()] == [0, 0, 0]


def test_a_second_launch_reads_the_cache_even_from_a_copy_of_the_files(monkeypatch):
    monkeypatch.setattr(cache_names, "_SETTLED_SECONDS", 0)
    write("corpus/a.txt", LINES)
    first, calls = from_files(), []
    written = (first.folder / "tokens.bin").stat().st_mtime_ns
    shutil.copytree("corpus", "copy")
    second = from_files("copy")
    assert second.folder == first.folder
    assert ids(second) == as_bytes(LINES)
    assert (first.folder / "tokens.bin").stat().st_mtime_ns == written
    for _ in range(2):
        named = from_files(tokenizer=lambda text: calls.append(text) or text.encode(), version=0)
        assert (ids(named), calls) == (as_bytes(LINES), LINES)
    prefetched = PrefetchData(DataFromText("corpus", by="line"))
    assert TokenizeData(prefetched, str.encode).folder == first.folder


@pytest.mark.parametrize("settled", [0, 60])
def test_any_change_of_the_files_is_seen(settled, monkeypatch):
    monkeypatch.setattr(cache_names, "_SETTLED_SECONDS", settled)
    write("corpus/a.txt", LINES)
    before, stat = from_files(), os.stat("corpus/a.txt")
    edited = [*LINES[:2000], "LINE 2000", *LINES[2001:]]
    write("corpus/a.txt", edited)
    os.utime("corpus/a.txt", ns=(stat.st_atime_ns, stat.st_mtime_ns))  # as `cp -p` does
    assert ids(after := from_files()) == as_bytes(edited)
    assert identity.differences(identity.fingerprint(before), identity.fingerprint(after))
    write("corpus/b.txt", ["added"])
    assert ids(from_files()) == as_bytes([*edited, "added"])
    Path("corpus/b.txt").unlink()
    assert from_files().folder == after.folder


def test_a_change_of_the_tokenizer_or_of_the_arguments_is_seen():
    write("corpus/a.txt", LINES)
    assert ids(from_files(tokenizer=word_tokenizer("line")))[-1] == [1, 0]
    assert ids(from_files(tokenizer=word_tokenizer("line", "2999")))[-1] == [1, 2]
    assert ids(from_files())[0] == [*b"line 0"]
    assert ids(from_files(tokenizer=lambda text: text.upper().encode()))[0] == [*b"LINE 0"]
    assert ids(from_files(eos=1))[0] == [*b"line 0", 1]
    for version, mark in (("", "!"), ("", "?"), (1, "!"), (2, "?")):
        late = from_files(
            tokenizer=lambda x, m=mark: x.replace("2999", m).encode(), version=version
        )
        assert ids(late)[-1] == [*b"line ", ord(mark)]


def test_a_special_token_that_is_taken_as_text_is_seen():
    tokenizer = word_tokenizer()
    tokenizer.add_special_tokens(["<end>"])
    assert ids(TokenizeData(["<end>"], tokenizer)) == [[1]]
    tokenizer.encode_special_tokens = True
    assert ids(TokenizeData(["<end>"], tokenizer)) == [tokenizer.encode("<end>").ids] != [[1]]


def test_what_depends_on_unseen_code_is_temporary_or_refused(monkeypatch):
    corpus = TokenizeData(MapData(LINES, str), str.encode)
    assert corpus.folder is None
    assert not Path("cache").exists()
    monkeypatch.setattr(token_cache, "_MOST_IN_MEMORY", 1000)
    with pytest.raises(ValueError, match="version="):
        TokenizeData(MapData(LINES, str), str.encode)
    named = TokenizeData(MapData(LINES, str), str.encode, version="lines")
    assert ids(corpus) == ids(named) == as_bytes(LINES)
    assert not identity.differences(identity.fingerprint(corpus), identity.fingerprint(named))


def test_two_splits_may_have_one_version():
    for split in (LINES[:9], LINES[9:18]):
        texts = DataFromGenerator(lambda split=split: split)
        assert ids(TokenizeData(texts, str.encode, version=1)) == as_bytes(split)


def read_file(path):
    return path.read_text()


def listed_files(texts):
    for number, text in enumerate(texts[1500:1503]):
        write(f"{number}.txt", [text])
    paths = [Path("0.txt")] * 1500 + [Path("1.txt")] + [Path("2.txt")] * 1500
    return MapData(paths, read_file)


EDITED = [*LINES[:1501], "other", *LINES[1502:]]
CHANGES = {
    "a list": (list, LINES, EDITED),
    "an array": (lambda texts: DataFromArrays({"text": np.array(texts)}), LINES, EDITED),
    "a list of paths": (listed_files, LINES, EDITED),
    "a size": (lambda size: FixedSizeData(LINES, size), 2000, 2001),
    "a repeat": (lambda times: RepeatedData(LINES, times), 1, 2),
    "a split": (lambda seed: random_split(LINES, [0.9, 0.1], seed=seed)[0], 1, 2),
    "a filter": (
        lambda x: MapData(LINES, lambda text: None if x in text else text),
        "2998",
        "2999",
    ),
    "a generator": (lambda size: DataFromGenerator(lambda: LINES[:size]), 2000, 3000),
    "a late map": (lambda x: MapData(LINES, lambda t: t.replace("2999", x), drops=False), "a", "b"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_an_earlier_stage_is_seen(change):
    build, *settings = CHANGES[change]
    for setting in settings:
        texts = [x if isinstance(x, str) else x["text"] for x in build(setting)]
        assert ids(TokenizeData(build(setting), str.encode)) == as_bytes(texts)


SCRIPT = """
import os, signal, sys, time
from flowtrain.dataflow import DataFromText, TokenizeData
from flowtrain.dataflow.text import token_cache

token_cache._SAVE_SECONDS = float(sys.argv[2])

def encode(text):
    if text in ("line 1500", "line 2900"):
        print(text)
        time.sleep(0.2)
    if text == sys.argv[1]:
        os.kill(os.getpid(), signal.SIGKILL)
    return text.encode()

ds = TokenizeData(DataFromText("corpus", by="line"), encode, version=1)
assert [bytes(x["ids"].tolist()).decode() for x in ds] == [f"line {n}" for n in range(3000)]
"""


def launch(kill_at="", save_seconds=0, prelude=""):
    command = [sys.executable, "-u", "-c", prelude + SCRIPT, kill_at, str(save_seconds)]
    return subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True)


def ended(process):
    return process.communicate(timeout=100)[0].splitlines(), process.returncode


@pytest.mark.slow
def test_after_a_kill_tokenising_goes_on_where_it_was_saved():
    write("corpus/a.txt", LINES)
    assert ended(launch("line 2000", save_seconds=99)) == (["line 1500"], -signal.SIGKILL)
    assert ended(launch("line 2000")) == (["line 1500"], -signal.SIGKILL)
    assert ended(launch("line 2950", save_seconds=99)) == (["line 2900"], -signal.SIGKILL)
    assert ended(launch()) == (["line 2900"], 0)


def test_of_several_processes_only_one_tokenises():
    write("corpus/a.txt", LINES)
    results = [ended(process) for process in [launch() for _ in range(3)]]
    assert sorted(results) == [([], 0), ([], 0), (["line 1500", "line 2900"], 0)]


def test_processes_that_cannot_see_each_others_locks_do_no_harm():
    write("corpus/a.txt", LINES)
    blind = "import fcntl; fcntl.flock = lambda *args: None"  # as on Lustre with localflock
    processes = [launch(prelude=blind) for _ in range(3)]
    assert [ended(process)[1] for process in processes] == [0, 0, 0]


def test_a_file_system_without_locks_serves_too(monkeypatch):
    def flock(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert ids(TokenizeData(["ab"], str.encode)) == [[97, 98]]


def test_worker_processes_write_the_same_cache():
    write("corpus/a.txt", LINES)
    assert ids(from_files(workers=2)) == as_bytes(LINES)
    in_memory = from_files(tokenizer=lambda text: text.encode(), workers=1)
    assert ids(in_memory) == as_bytes(LINES)


def test_a_damaged_cache_is_refused():
    folder = TokenizeData(LINES[:9], str.encode, cache_dir="mine").folder
    os.truncate(folder / "tokens.bin", 40)
    with pytest.raises(ValueError, match=f"cut short.*Remove the folder .*mine/{folder.name}"):
        TokenizeData(LINES[:9], str.encode, cache_dir="mine")


def test_a_failure_names_the_document_and_leaves_no_cache():
    with pytest.raises(ZeroDivisionError, match="at document 2500: 'line 2500'"):
        TokenizeData(MapData(LINES, str), lambda text: [1 // (text != "line 2500")], version=1)
    assert not list(Path("cache").rglob("*.bin"))


def test_files_that_change_meanwhile_leave_no_cache():
    def encode(text):
        if text == "line 2500":
            write("corpus/b.txt", ["late"])
        return text.encode()

    write("corpus/a.txt", LINES)
    write("corpus/b.txt", ["early"])
    with pytest.raises(ValueError, match="files changed meanwhile"):
        from_files(tokenizer=encode, version=1)
    assert not list(Path("cache").rglob("*.bin"))


def once():
    lines = iter(LINES)
    return lambda: lines


def truncating():
    tokenizer = word_tokenizer()
    tokenizer.enable_truncation(512)
    return tokenizer


REFUSED = {
    "no_truncation": lambda: TokenizeData(["a"], truncating()),
    "not its encode method": lambda: TokenizeData(["a"], word_tokenizer().encode),
    "flat list of numbers": lambda: TokenizeData(["a b"], str.split),
    "whole for token ids": lambda: TokenizeData(["a"], lambda text: [0.5]),
    "do not fit in int32": lambda: TokenizeData(["a"], lambda text: [2**31]),
    "but got a str": lambda: TokenizeData(["a"], "gpt2"),
    "document 1 is None": lambda: TokenizeData([{"text": "a"}, {"text": None}], str.encode),
    "at document 1": lambda: TokenizeData(["a", "\ud800"], word_tokenizer()),
    "no field 'text'": lambda: TokenizeData([{"content": "a"}], str.encode),
    "one entry for each token": lambda: TokenizeData(["a"], lambda _: {"ids": [1], "mask": []}),
    "same fields": lambda: TokenizeData(["a", "b"], lambda text: {text: [1]}),
    "eos= cannot": lambda: TokenizeData(["a"], lambda text: {"ids": [1]}, eos=2),
    "no token": lambda: TokenizeData([], str.encode),
    "endless": lambda: TokenizeData(RepeatedData(["a"], -1), str.encode),
    "is random": lambda: TokenizeData(
        MapData(["a", "b"], lambda _: os.urandom(9).hex()), str.encode, version=1
    ),
    "start anew": lambda: TokenizeData(DataFromGenerator(once()), str.encode, version=1),
    "folder on a disk": lambda: TokenizeData(["a"], str.encode, cache_dir="s3://bucket/tokens"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_mistakes_are_refused_with_the_fix(message):
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        REFUSED[message]()


def test_a_cache_keeps_the_name_that_it_was_stored_under():
    """The name depends on the class names of the nodes."""
    texts = DataFromList([{"text": text} for text in ("a", "bc", "def")], shuffle=True)
    mixed = RandomChooseData([(RepeatedData(texts, 2), 1), (ConcatData([texts, texts]), 1)])
    ds = CacheData(LocallyShuffleData(MapData(JoinData([mixed]), dict), 2))
    assert TokenizeData(ds, str.encode, version=1).folder.name == "f4b1b06c0e58de6a1821313144605e8d"


def test_a_document_that_has_its_end_token_gets_no_second():
    assert ids(TokenizeData(["a.", "b", ".c", ""], str.encode, eos=ord("."))) == [
        list(text) for text in (b"a.", b"b.", b".c.", b".")
    ]
