"""The values of a function's settings, from YAML files and from flags.

YAML guesses a type from how a value looks, so `010` is 8, `1:30` is 90 and `no` is False. Here the
setting's declared type says what a text means. jsonargparse then checks the values, and builds
the tuples, paths, dataclasses and other objects.
"""

import argparse
import contextlib
import dataclasses
import enum
import math
import re
import types
import typing
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import jsonargparse
import yaml

from .checks import Refusal, choices
from .text import decode
from .yaml_tree import Node, read_tree

_NULL = ("null", "Null", "NULL", "~")
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_WHOLE = re.compile(rf"[-+]?{_DIGITS}")
_IN_A_BASE = re.compile(r"[-+]?0(x(_?[0-9a-fA-F])+|o(_?[0-7])+|b(_?[01])+)")
_REAL = re.compile(rf"[-+]?({_DIGITS}\.?({_DIGITS})?|\.{_DIGITS})([eE][-+]?[0-9]{{1,3}})?")
_NOT_FINITE = re.compile(r"[-+]?(\.?inf|infinity|\.?nan)", re.IGNORECASE)
_LONGEST_NUMBER = 1000  # characters
_WANTED = {bool: "true or false", int: "a whole number (int)", float: "a number (float)"}


class _Quoted(str):
    """jsonargparse reads a plain `str` once more where no type is declared, but not a subclass."""


class SettingsParser:
    """Reads the arguments of a function: its defaults, then each file in turn, then the flags.

    Args:
        function: Its parameters are the settings.
        contents: The bytes of files that were read earlier, by path, as hexadecimal. Those that
            are read now are added.
        **texts: For the parser's help, such as `prog`.
    """

    def __init__(
        self, function: Callable[..., Any], contents: dict[str, str], **texts: Any
    ) -> None:
        jsonargparse.set_loader("flowtrain", _load_untyped, exceptions=(Refusal,))
        self.parser = jsonargparse.ArgumentParser(parser_mode="flowtrain", **texts)
        self.parser.add_function_arguments(function, fail_untyped=False)
        self._contents = contents
        self._hints: dict[str, Any] = {}  # the fields of a dataclass are a dict within it
        for action in self.parser._actions:
            is_help = action.dest.endswith(".help") and action.default is argparse.SUPPRESS
            if hasattr(action, "_typehint") and not is_help:
                *groups, name = action.dest.split(".")
                group = self._hints
                for inner in groups:
                    group = group.setdefault(inner, {})
                group[name] = action._typehint

    def parse(self, files: Sequence[Path], flags: Sequence[str]) -> jsonargparse.Namespace:
        from_files = jsonargparse.Namespace()
        for path in files:
            given: set[str] = set()
            for name, node in self._in_file(path):
                if name in given:
                    raise node.refusal(f"{name!r} is set twice. Remove one of the two.")
                given.add(name)
                from_files[name] = _value(node, self._hint(name), name)
        parsed: jsonargparse.Namespace = self.parser.parse_args(
            list(self._plain_flags(flags)), namespace=from_files
        )
        return parsed

    def instantiate(self, parsed: jsonargparse.Namespace) -> dict[str, Any]:
        return dict(_unquoted(vars(self.parser.instantiate(parsed))))

    def _hint(self, name: str) -> Any:
        hint: Any = self._hints
        for part in name.removesuffix("+").split("."):
            hint = _item_hint(hint, part)
        return hint

    def _in_file(self, path: Path) -> Iterator[tuple[str, Node]]:
        try:
            if str(path) not in self._contents:
                self._contents[str(path)] = path.read_bytes().hex()
            text = decode(bytes.fromhex(self._contents[str(path)]))
        except (OSError, ValueError) as error:
            raise Refusal(f"Cannot read {path}: {error}") from None
        root = read_tree(text.replace("\N{NO-BREAK SPACE}", " "), str(path))  # from a web page
        if root is not None and not isinstance(root.value, dict):
            raise root.refusal(
                "write lines of the form 'name: value', with a space after the colon."
            )
        return iter(()) if root is None else self._by_dotted_name(root, self._hints, "")

    def _by_dotted_name(self, node: Node, hint: Any, name: str) -> Iterator[tuple[str, Node]]:
        """Each field of a dataclass is a setting of its own, so a later file may set just one."""
        if not (isinstance(hint, dict) and isinstance(node.value, dict)):
            yield name, node
            return
        for field, (key, value) in node.value.items():
            first = field.removesuffix("+").partition(".")[0]
            if first not in hint:
                raise key.refusal(f"there is no setting {field!r}. {choices(first, hint)}")
            dotted = f"{name}.{field}" if name else field
            yield from self._by_dotted_name(value, self._hint(dotted), dotted)

    def _plain_flags(self, words: Sequence[str]) -> Iterator[str]:
        """The same flags, with each value in a form that every reader of YAML takes alike."""
        rest = list(reversed(words))
        while rest:
            flag, equals, text = (word := rest.pop()).partition("=")
            name = flag.removeprefix("--")
            is_setting = name != flag and re.split(r"[.+]", name)[0] in self._hints
            if not is_setting or not (equals or (rest and not rest[-1].startswith("--"))):
                yield word
                continue
            text = text if equals else rest.pop()
            hint = self._hint(name)
            if name.endswith("+") and not text.startswith("["):
                hint = _item_hint(hint, 0)
            value = _value(_flag_node(text, hint, flag), hint, name) if text else text
            yield f"{flag}={text if value is None or isinstance(value, str) else _dumped(value)}"


def _flag_node(text: str, hint: Any, flag: str) -> Node:
    """A flag's text is YAML only if it is in brackets, and its setting does not take text."""
    if text[0] + text[-1] in ("[]", "{}") and str not in _kinds(hint):
        return read_tree(text, flag) or Node(text, flag)
    return Node(text, flag)


def _dumped(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_dumped, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_dumped(key)}: {_dumped(x)}" for key, x in value.items()) + "}"
    if isinstance(value, str):
        return yaml.safe_dump(str(value), default_style='"', width=math.inf).strip()
    return yaml.safe_dump(value).splitlines()[0]


def _load_untyped(text: str) -> Any:
    """For jsonargparse, which loads a flag, or a file that one names, before it looks at types."""
    root = read_tree(text, "a setting")
    if root is None or (isinstance(root.value, str) and root.value != text.strip()):
        return text  # what YAML would take for a comment or for quotes is part of it
    return _value(root, Any, "it")


def _unquoted(value: Any) -> Any:
    if type(value) is dict:
        return {_unquoted(key): _unquoted(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(_unquoted, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        for name in (x.name for x in dataclasses.fields(value) if x.init):
            object.__setattr__(value, name, _unquoted(getattr(value, name)))  # it may be frozen
    return str(value) if isinstance(value, _Quoted) else value


def _members(hint: Any) -> list[Any]:
    """The types that a hint allows."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return [member for argument in arguments for member in _members(argument)]
    if origin is typing.Literal:
        return list(map(type, arguments))
    if origin is typing.Annotated:
        return _members(arguments[0])
    if alias := getattr(hint, "__supertype__", None) or getattr(hint, "__value__", None):
        return _members(alias)
    return [hint]


def _kinds(hint: Any) -> list[Any]:
    return [_kind(member) for member in _members(hint)]


def _kind(member: Any) -> Any:
    """How a type is written: as bool, int, float, NoneType, Collection, Any or else str."""
    origin = typing.get_origin(member) or member
    if isinstance(member, dict) or dataclasses.is_dataclass(origin):
        return Collection
    if origin in (Any, object) or not isinstance(origin, type):
        return Any
    if issubclass(origin, enum.Enum | str | bytes):
        return str
    return next((x for x in (*_WANTED, types.NoneType, Collection) if issubclass(origin, x)), str)


def _item_hint(hint: Any, key: str | int | None) -> Any:
    """The type of a list's item number `key`, of a mapping's value, or with None of its names."""
    if isinstance(hint, dict):
        return str if key is None else hint.get(str(key), Any)
    for member in _members(hint):
        origin, arguments = typing.get_origin(member) or member, typing.get_args(member)
        if dataclasses.is_dataclass(origin) or typing.is_typeddict(origin):
            with contextlib.suppress(NameError):  # a type that is imported only for mypy
                return _item_hint(typing.get_type_hints(origin), key)
        if not isinstance(origin, type) or not arguments:
            continue
        if issubclass(origin, Mapping) and not isinstance(key, int):
            return arguments[0 if key is None else -1]
        if isinstance(key, int):
            is_fixed = origin is tuple and arguments[-1] is not ...
            return arguments[min(key, len(arguments) - 1) if is_fixed else 0]
    return Any


def _value(node: Node, hint: Any, name: str) -> Any:
    if isinstance(node.value, list):
        return [_value(x, _item_hint(hint, i), name) for i, x in enumerate(node.value)]
    if isinstance(node.value, str):
        return _scalar(node, node.value, hint, name)
    found, name_hint = {}, _item_hint(hint, None)
    for field, (key_node, value) in node.value.items():
        # A name such as "on" or "null" is no truth and no None.
        is_word = name_hint is str or (name_hint is Any and field.isalpha())
        if (key := field if is_word else _value(key_node, name_hint, f"a name in {name}")) in found:
            raise key_node.refusal(f"{key!r} is set twice. Remove one of the two.")
        found[key] = _value(value, _item_hint(hint, field), f"{name}.{field}")
    return found


def _scalar(node: Node, text: str, hint: Any, name: str) -> Any:
    """A declared number or truth comes first, then declared text, and last a reading by looks."""
    kinds = _kinds(hint)
    if not node.is_quoted and not text:
        raise node.refusal(f"{name} has no value. Give it one, write null, or remove the line.")
    if not node.is_quoted and text in _NULL:
        return None
    if not (node.is_quoted and kinds[0] is str) and (value := _declared(text, kinds)) is not None:
        return value
    # Where a number may be meant, 12,000 is no text. jsonargparse would make 90 of 1:30.
    separators = ":" if str in kinds else ":, '"
    is_mistyped = kinds[0] in (int, float) and re.match(rf"[-+]?\d+[{separators}][\d:., ']+$", text)
    if kinds[0] is Collection and Any in kinds and "," in text and not node.is_quoted:
        raise node.refusal(f"{name} takes a list. Write it in brackets: [{text.strip('()')}].")
    if not is_mistyped and (str in kinds or Any in kinds):
        if node.is_quoted:
            return text if _stays_text(text) else _Quoted(text)
        return text if str in kinds else _by_looks(node, text, name)
    if Collection in kinds:  # such as a dataclass's own file, or a mistake for jsonargparse to name
        return text
    wanted = " or ".join(_WANTED[kind] for kind in _WANTED if kind in kinds) or "null"
    raise node.refusal(f"{name} takes {wanted}, not {text!r}.")


def _declared(text: str, kinds: list[Any]) -> bool | int | float | None:
    """The text as one of `kinds`, or None if it is no truth or number of those."""
    word = text.strip().lower().replace("\N{MINUS SIGN}", "-")
    if bool in kinds and word in _TRUTH:
        return _TRUTH[word]
    if float in kinds and _NOT_FINITE.fullmatch(word):
        return float(word.replace(".", ""))
    if (number := _number(word)) is None or not {int, float} & set(kinds):
        return None
    if float in kinds or isinstance(number, int):
        return number
    # 1.000 is a thousand in many countries, and with no annotation 1.0 may be meant as a float.
    is_count = "e" in word or not (Any in kinds or re.search(r"\.\d{3}$", word))
    return int(exact) if is_count and (exact := Decimal(word)) == int(exact) else None


def _number(text: str) -> int | float | None:
    if len(text) > _LONGEST_NUMBER:
        return None
    if _WHOLE.fullmatch(text):
        return int(text)
    if _IN_A_BASE.fullmatch(text):
        return int(text, 0)
    return float(text) if _REAL.fullmatch(text) else None


def _by_looks(node: Node, text: str, name: str) -> Any:
    """Reads what all versions of YAML agree on, and refuses what they do not."""
    if text.lower() in ("true", "false"):
        return _TRUTH[text.lower()]
    if text.lower() in _TRUTH or re.fullmatch(r"[-+]?0[0-9_]+", text):
        meant = str(_TRUTH.get(text.lower(), _number(text))).lower()
        raise node.refusal(
            f"{name} has no declared type, so {text} may be text or {meant}. Write {meant}, or "
            "for the text, declare the type str or quote it in the file."
        )
    if "." in text and _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return text if (number := _number(text)) is None else number


def _stays_text(text: str) -> bool:
    try:
        return bool(_load_untyped(text) == text)
    except Refusal:
        return False
