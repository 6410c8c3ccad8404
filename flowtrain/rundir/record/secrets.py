"""Which settings are secrets: those that are typed or named as one, or that a callback holds."""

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


def is_secret(name: str, value: Any) -> bool:
    """True if its type says so, as `SecretStr` does, or the last word of its name."""
    if hasattr(value, "get_secret_value"):
        return True
    if value is None or str(value) == "" or (isinstance(value, int) and abs(value) < 1000):
        return False
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    *_, before, last = "", "", *(word for word in words if word != "url")
    if last == "token" and before in _OF_TOKENIZERS:
        return False
    return last in _SHORT_NAMES or last.endswith(_NAMES)


def is_held(value: Any, held: Collection[str]) -> bool:
    """True if the value has one of the callbacks' secrets in it, or is a part of one."""
    text = str(value)
    return any(one in text or (len(text) >= _SHORTEST_PART and text in one) for one in held)
