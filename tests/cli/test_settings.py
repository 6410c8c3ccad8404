"""A setting's declared type says what its text means, in a YAML file and in a flag."""

import dataclasses
import enum
import json
import math
import sys
from pathlib import Path
from typing import Any, Literal

import pytest

from flowtrain.cli.main import main
from tests.helpers import write_script


@dataclasses.dataclass(frozen=True)
class Optim:
    steps: int = 0
    name: str = ""
    extra: Any = None


class Answer(enum.Enum):
    no, on = 1, 2


class Got(Exception):
    pass


def get_config(
    count: int = 0,
    rate: float = 0,
    text: str = "",
    truth: bool = False,
    note: str | None = "",
    either: int | str = 0,
    choice: Literal["no", "1.10"] = "no",
    answer: Answer = Answer.on,
    path: Path = Path(),
    counts: tuple[int, ...] = (),
    pair: tuple[str, int] = ("", 0),
    texts: list[str] | None = None,
    table: dict[str, int] | None = None,
    mixed: dict[str, Any] | None = None,
    optim: Optim = Optim(),
    other: Optim | None = None,
    epochs=1,
    name="",
    betas=(0.9, 0.99),
    untyped=None,
):
    raise Got(locals())


@pytest.fixture
def settings(monkeypatch):
    """What `get_config` is given, or None if the command fails. Bytes stand for a YAML file."""
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    script = write_script(f"from {__name__} import get_config")

    def run(*given):
        words = []
        for number, one in enumerate(given):
            if isinstance(one, bytes):
                Path(f"{number}.yaml").write_bytes(one)
            words.append(f"--config={number}.yaml" if isinstance(one, bytes) else one)
        try:
            assert main(["run", str(script), *words])
        except Got as got:
            return got.args[0]

    return run


MEANINGS = [
    ("count", "010", 10),
    ("count", "+010", 10),
    ("count", "0o10", 8),
    ("count", "1e4", 10_000),
    ("count", "1e23", 10**23),
    ("count", "2.5e3", 2500),
    ("count", "1_000", 1000),
    ("rate", "010", 10.0),
    ("rate", ".5e3", 500.0),
    ("rate", "-1e-4", -1e-4),
    ("rate", "inf", math.inf),
    ("truth", "On", True),
    *[("text", x, x) for x in ("no", "true", "1.10", "007", "1:30", "2024-03-05", "1e4")],
    ("note", "007", "007"),
    ("note", "null", None),
    ("either", "010", 10),
    ("either", "0,1", "0,1"),
    ("choice", "1.10", "1.10"),
    ("answer", "no", Answer.no),
    ("path", "007", Path("007")),
    ("counts", "[010, 1e2]", (10, 100)),
    ("pair", "[010, 010]", ("010", 10)),
    ("texts", "[no, 1.10, é]", ["no", "1.10", "é"]),
    ("table", "{no: 010, 007: 1e3}", {"no": 10, "007": 1000}),
    ("mixed", "{a: '007', b: 1:30, c: [1e-3]}", {"a": "007", "b": "1:30", "c": [0.001]}),
    ("optim", "{steps: 1e3, name: no, extra: '1'}", Optim(1000, "no", "1")),
    ("other", "{steps: 010, name: 1.10}", Optim(10, "1.10")),
    ("epochs", "1e4", 10_000),
    ("epochs", "1.0", 1.0),
    ("name", "007", "007"),
    ("untyped", "1:30", "1:30"),
    ("untyped", "{0: .inf, on: true}", {0: math.inf, "on": True}),
]


@pytest.mark.parametrize(("name", "text", "meant"), MEANINGS)
def test_a_value_means_the_same_in_a_file_and_in_a_flag(settings, name, text, meant):
    assert repr(settings(f"{name}: {text}".encode())[name]) == repr(meant)
    assert repr(settings(f"--{name}", text)[name]) == repr(meant)


def test_quoted_text_stays_plain_text(settings):
    got = settings(b"untyped: '007'\nnote: 'null'\noptim: {extra: !!str 1.10}\nrate: '1e-3'")
    texts = [got["untyped"], got["note"], got["optim"].extra]
    assert (texts, set(map(type, texts)), got["rate"]) == (["007", "null", "1.10"], {str}, 0.001)
    got = settings("--note=#fff", "--path=[a-z]")
    assert (got["note"], got["path"].name) == ("#fff", "[a-z]")


def test_later_files_and_flags_change_only_what_they_name(settings):
    first = b"optim: &a {steps: 1, name: a}\nother: {<<: *a, steps: 2}\ntexts: [a]"
    got = settings(first, b"---\noptim:\n  steps: 3\n---", "--other.steps", "1e1", "--texts+=no")
    assert (got["optim"], got["other"], got["texts"]) == (
        Optim(3, "a"),
        Optim(10, "a"),
        ["a", "no"],
    )


def test_the_deepest_nesting_that_is_allowed_is_read(settings):
    text = "[" * 99 + "]" * 99
    assert settings(f"untyped: {text}".encode())["untyped"] == json.loads(text)


def aliases(count, item):
    lines = [f"  a{n + 1}: &a{n + 1} [{item.replace('*', f'*a{n}')}]" for n in range(count)]
    return "\n".join(["untyped:", "  a0: &a0 x", *lines])


MISTAKES = {
    "Line 2 of 0.yaml: count takes a whole number (int), not '1:30'": "rate: 1\ncount: 1:30",
    "rate takes a number (float), not '1:30.5'": "rate: 1:30.5",
    "either takes a whole number": "either: 1:30",
    "not '1.000'": "count: 1.000",
    "Write it in brackets: [0.9, 0.95]": "betas: (0.9, 0.95)",
    "not '1e-1'": "count: 1e-1",
    "not '12,000'": "epochs: 12,000",
    "no may be text or false": "untyped: [en, no]",
    "010 may be text or 10": "mixed: {a: 010}",
    "Line 3 of 0.yaml: 'a' is set twice": "table:\n  a: 1\n  a: 2",
    "1 is set twice": "untyped: {1: a, 0x1: b}",
    "Line 2 of 0.yaml: 'optim.steps' is set twice": "optim: {steps: 1}\noptim.steps: 2",
    "Line 2 of 0.yaml: optim.name has no value": "optim:\n  name:",
    "Line 2 of 0.yaml: there is no setting 'step'. Did you mean 'steps'": "optim:\n  step: 1",
    "Line 3 of 0.yaml: a second document": "count: 1\n---\ncount: 2",
    "the tag !include": "text: !include a.yaml",
    "Line 2 of 0.yaml: found character": "optim:\n\tsteps: 1",
    "0.yaml: it is not plain UTF-8 text at position 6. Save it as UTF-8": "text: été",
    "Line 1 of 0.yaml: there is no setting 'k0'": "".join(f"k{n}: 1\n" for n in range(20_000)),
    "Line 2 of 0.yaml: it nests lists and mappings more than 100": "\nuntyped: " + "[" * 100,
    "Line 3 of 0.yaml": "\n\nuntyped: " + "[" * 100_000,
    "Line 101 of 0.yaml: it nests": aliases(200, "*"),
    "Line 8 of 0.yaml: there are over 200,000": aliases(30, ", ".join("*" * 9)),
    "*a names no finished value": "untyped: &a [*a]",
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_in_a_file_is_named_with_its_line(settings, capsys, message):
    assert settings(MISTAKES[message].encode("cp1252")) is None
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--count=1:30", "--count: count takes a whole number"),
        ("--other.steps=1:30", "other.steps takes a whole number"),
        ("--table={a: 1, a: 2}", "'a' is set twice"),
        ("--untyped=" + "[" * 500 + "]" * 500, "more than 100 deep"),
    ],
    ids=range(4),
)
def test_a_mistake_in_a_flag_is_named(settings, capsys, flag, message):
    assert settings(flag) is None
    assert message in capsys.readouterr().err
