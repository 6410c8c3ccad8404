"""Leaving secrets out of what a run records: its command, settings, script and diff.

Callbacks declare the secrets that they hold. Those that nobody declares, such as a token for a
download or a target that is commented out, are found by their names and their forms.
"""

import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

WITHHELD = "<withheld>"

_SECRET_NAME = re.compile(
    r"(secrets?|pass_?(word|wd|phrase)|credentials?|(api|access|secret|private)_?key|token"
    r"|topic|webhook(_url)?|(?<![a-z])(pass|pwd|auth|authorization|login|pin))$"
)
_OF_A_TOKENIZER = re.compile(
    r"(?<![a-z])(pad|[be]os|eo[dt]|unk|sep|cls|mask|start|end|stop|special|next|first|last|per)"
    r"_token$"
)
_FIELD = re.compile(r"[a-z_/]{1,16}\d?|\d{1,4}")  # what key= mostly is: "input_ids", or a seed
_NO_VALUE = re.compile(r"|true|false|none|null|\$\{?\w+\}?|<withheld>", re.I)

_URL = re.compile(r"""(?<![\w+])([A-Za-z][\w+]*://)([^\s"'`<>\\]+(?<![.,;:)]))""")
_STORAGE = re.compile(r"(s3a?|gc?s|hf|az|hdfs|file|sqlite)://[^?@]*|hf://[^?:]*")
_DOWNLOAD = re.compile(r"(https?|ftp)://[^/?@]+(/|/[^?@]*\.\w{1,12})?")
_ISSUED = re.compile(
    r"\b((hf|gh[opsu]|github_pat|glpat|sk|tk|whsec|xox[a-z])[_-](?=[\w-]{0,40}[A-Z\d])[\w+/=-]{20,}"
    r"|A[KS]IA[A-Z\d]{16}|eyJ[\w-]{10,500}\.[\w.-]{20,})"
    r"|(?<=ntfy\.sh/)[\w-]+"
    r"|(?<=PRIVATE KEY-----)(?:[\w\s+/=:,\\]|-(?!--))++(?=---)"
)

_NAME = r"(?<![\w$-])(?P<name>[A-Za-z_-][\w-]{0,60})"
_STRING = r"""[bfr]{0,2}\\?(?P<quote>["']{3}|["'])(?P<value>[^\n]*?)\\?(?P=quote)"""
_IN_CODE = [
    # token = "x", token: str = "x", {"token": "x"} and environ["TOKEN"] = "x"
    re.compile(_NAME + r"""(\\?["']\]?)? *(: *[\w |.\[\]]+=|[:=])\s*\(?\s*""" + _STRING),
    # getenv("TOKEN", "x") and add_argument("--token", default="x")
    re.compile(rf"""\(\s*["']{_NAME}["'],([^()]*?default=|\s*(?!["']-)){_STRING}"""),
    re.compile(_NAME + r"(: int)? *= *(?P<value>\d{4,})\b"),
    re.compile(r"(?<![\w-])--(?P<name>[\w-]+)[ =](?P<value>(?!-)[^\s\"'\\]{6,})"),
]
_IN_SETTINGS_FILE = re.compile(_NAME + r" *[:=] *(?P<value>[^\s\"'#]+)(?!\S)")

_WORD = re.compile(r"[\w.~+-]+")
_PLACEHOLDER = re.compile(r"^[\w+]+://|\{[^{}]*\}|\$\w+")
_SPELLED = re.compile(
    r"""(?:(?<=["'}/])|(?<=%[sd]))[\w.~+-]+|(?<![\w.~+%-])[\w.~+-]+(?=["'{%])"""
    r"|(?:(?<=[:=])|(?<=[:=] ))[\w.~+-]+(?=[ \t]*(?:#|\r?$))",
    re.M,
)
_ORDINARY = re.compile(r".{0,5}|-{0,2}[a-z]{0,11}")


def is_secret(name: str, value: str) -> bool:
    """True if a setting's name says that this value of it is a secret."""
    name = re.sub(r"[\W_]+", "_", name.lower()).strip("_")
    if _NO_VALUE.fullmatch(value) or _OF_A_TOKENIZER.search(name):
        return False
    is_key = re.search(r"(?<![a-z])key$", name) and not _FIELD.fullmatch(value)
    return bool(is_key or _SECRET_NAME.search(name))


def named_in(text: str, is_python: bool = True) -> list[str]:
    """The values that a script or a settings file gives to the names of secrets."""
    patterns = _IN_CODE if is_python else [*_IN_CODE, _IN_SETTINGS_FILE]
    matches = (match for pattern in patterns for match in pattern.finditer(text))
    return [match["value"] for match in matches if is_secret(match["name"], match["value"])]


def _words(secret: str) -> set[str]:
    """Without a URL's scheme, or the names that a shell command fills in."""
    text = _PLACEHOLDER.sub(" ", secret)
    return {*_WORD.findall(text), *_WORD.findall(unquote(text))}


def _url(match: re.Match[str]) -> str:
    """Any address may be a target, unless it plainly leads to stored data."""
    if _STORAGE.fullmatch(match[0]) or _DOWNLOAD.fullmatch(match[0]):
        return match[0]
    return match[1] + WITHHELD


def _without_replaced(hunk: str) -> str:
    if WITHHELD not in hunk or not hunk.startswith("@@"):
        return hunk
    added = set(_WORD.findall(re.sub(r"(?m)^-.*", "", hunk)))

    def line(removed: re.Match[str]) -> str:
        return _WORD.sub(lambda word: word[0] if word[0] in added else WITHHELD, removed[0])

    return re.sub(r"(?m)(?<=^-).*", line, hunk)


class Redactor:
    """Puts `WITHHELD` in the place of secrets.

    A secret that the user spelled nowhere in one piece was put together, as by an f-string. Then
    the strings and settings that may be pieces of it are withheld too.

    Args:
        secrets: The known secrets.
        spelled: All that the user wrote: the script, the arguments and the variables' values.
    """

    def __init__(self, secrets: Iterable[str], spelled: str) -> None:
        self._secrets = {secret.strip() for secret in secrets} - {""}
        words = {secret: _words(secret) for secret in self._secrets}
        self._words = {word for one in words if one not in spelled for word in words[one]}
        self._joined = self._words - set(_WORD.findall(spelled)) if self._words else set()
        found = self._secrets.union(*words.values())
        telling = sorted((one for one in found if not _ORDINARY.fullmatch(one)), key=len)
        self._anywhere = re.compile("|".join(map(re.escape, reversed(telling))) or "(?!)")
        self._words |= {secret for secret in self._secrets if _ORDINARY.fullmatch(secret)}

    def _is_piece(self, word: str) -> bool:
        if word in self._secrets:
            return True
        if len(word) < (5 if word.replace(".", "").isdigit() else 3):
            return False
        return word in self._words or any(word in joined for joined in self._joined)

    def holds_secret(self, text: str) -> bool:
        return any(one in text for one in self._secrets if not _ORDINARY.fullmatch(one))

    def text(self, text: str) -> str:
        text = _ISSUED.sub(WITHHELD, _URL.sub(_url, self._anywhere.sub("\0", text)))
        if self._words:
            text = _SPELLED.sub(lambda one: WITHHELD if self._is_piece(one[0]) else one[0], text)
        return text.replace("\0", WITHHELD)

    def diff(self, diff: str) -> str:
        """Beside a secret, a word that a change removes may be the secret that it replaces."""
        return "".join(map(_without_replaced, re.split(r"(?m)^(?=@@ |diff )", self.text(diff))))

    def value(self, name: str, value: Any) -> Any:
        """A setting's JSON value. A text is kept or withheld as a whole."""
        if isinstance(value, list):
            return [self.value(name, item) for item in value]
        if isinstance(value, dict):
            return {self.text(key): self.value(key, item) for key, item in value.items()}
        text = str(value)
        if not isinstance(value, str):
            is_long = isinstance(value, int) and len(text) >= 5
            is_hidden = is_secret(name, text) or (is_long and self._is_piece(text))
            return WITHHELD if is_hidden else value
        is_hidden = is_secret(name, text) or self._is_piece(text)
        is_hidden = is_hidden or bool(named_in(text, False)) or self.text(text) != text
        return WITHHELD if is_hidden else value
