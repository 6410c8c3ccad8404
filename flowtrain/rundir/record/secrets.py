"""Which settings are secrets: those typed or named as one, with a password, or a callback's."""

import os
import re
from collections.abc import Collection
from typing import Any

WITHHELD = "<withheld>"

_NAMES = (
    *("secret", "secrets", "password", "passwd", "passphrase", "credential", "credentials"),
    *("token", "apikey", "accesskey", "secretkey", "privatekey", "topic", "webhook"),
)
_SHORT_NAMES = "key", "pass", "pw", "pwd", "pin", "auth", "authorization", "login", "cookie", "dsn"
_OF_TOKENIZERS = "pad", "bos", "eos", "eod", "eot", "unk", "sep", "cls", "mask", "per"
_SHORTEST_PART = 5  # a shorter value, such as a seed, is in an address by chance
# A Path has made one slash of the two. Digits before a slash are a port.
_PASSWORD = re.compile(r'(://?[^/\s:]*:(?!\d+/))\S+(?=@)|([?&]password=)[^&\s"\\]+')


def is_secret(name: str, value: Any) -> bool:
    """True if its type says so, as `SecretStr` does, the last word of its name, or a URL in it."""
    if hasattr(value, "get_secret_value"):
        return True
    if isinstance(value, str | os.PathLike) and _PASSWORD.search(str(value)):
        return True
    if value is None or str(value) == "" or (isinstance(value, int) and abs(value) < 1000):
        return False
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    *_, before, last = "", "", *(word for word in words if word != "url")
    if last == "token" and before in _OF_TOKENIZERS:
        return False
    return last in _SHORT_NAMES or last.endswith(_NAMES)


def without_passwords(text: str) -> str:
    """With `WITHHELD` in the place of each URL's password."""
    return _PASSWORD.sub(rf"\1\2{WITHHELD}", text)


def is_held(value: Any, held: Collection[str]) -> bool:
    """True if the value has one of the callbacks' secrets in it, or is a part of one."""
    text = str(value)
    return any(one in text or (len(text) >= _SHORTEST_PART and text in one) for one in held)
