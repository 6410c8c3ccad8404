"""run.json, which lists a run's launches, and the copies of its code that the list points to."""

import hashlib
import json
from pathlib import PurePath
from typing import Any

from ..._util.log import logger
from ..._util.nesting import parse_json
from ..storage import files
from ..storage.locations import Location
from .secrets import without_passwords

RUN = "run.json"
_SOURCE, _DAMAGED = "source", "run.{}.damaged.json"
_DIGITS = 8  # so few say nothing of a secret in what was hashed
_ANY_DIGEST = "[0-9a-f]" * _DIGITS
_FIELDS: dict[str, Any] = {
    "command": list,
    "cwd": str,
    "script": dict | None,
    "git": dict | None,
    "settings": dict,
    "config": dict,
    "packages": dict,
}


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGITS]


def _is_ours(data: bytes) -> bool:
    """A script may keep a run.json of its own in its log_dir."""
    return not data.strip(b"\0") or b'"flowtrain_launches"' in data


def _parse(data: bytes) -> list[dict[str, Any]]:
    try:
        found: list[dict[str, Any]] = parse_json(data)["flowtrain_launches"]
        is_whole = all(isinstance(one[key], kind) for one in found for key, kind in _FIELDS.items())
    except (ValueError, TypeError, KeyError):
        return []
    return found if is_whole else []


def _read(folder: Location) -> bytes:
    """An earlier release has recorded URLs with their passwords."""
    try:
        text = (folder / RUN).read_bytes().decode(errors="surrogateescape")
    except (FileNotFoundError, NotADirectoryError):
        return b""
    return without_passwords(text).encode(errors="surrogateescape")


def launches(folder: Location) -> list[dict[str, Any]]:
    """Empty for a run with no record that can be used."""
    return _parse(_read(folder))


def last_launch(folder: Location) -> dict[str, Any] | None:
    return next(reversed(launches(folder)), None)


def launch_that_took(folder: Location, step: int) -> dict[str, Any] | None:
    """The last one that began before the step."""
    return next((x for x in reversed(launches(folder)) if x.get("step", 0) < step), None)


def launches_to_extend(folder: Location) -> list[dict[str, Any]]:
    """The launches so far. A damaged file is copied, so that `write` may replace it."""
    data = _read(folder)
    if not _is_ours(data):
        raise FileExistsError(f"{folder / RUN} is not flowtrain's. Give that file another name.")
    launches = _parse(data)
    if data and not launches:
        files.write(kept := folder / _DAMAGED.format(digest(data)), data, sync=False)
        logger.warning("%s was damaged. It is now %s, and a new list begins.", RUN, kept.name)
    return launches


def write(folder: Location, launches: list[dict[str, Any]]) -> None:
    text = json.dumps({"flowtrain_launches": launches}, indent=1, ensure_ascii=False)
    text = without_passwords(text)  # one may be in a key, or in a flag that a later one overrode
    # JSON's escape for half a surrogate pair, as in a name that is not UTF-8, is also Python's.
    files.write(folder / RUN, text.encode(errors="backslashreplace"), sync=len(launches) > 1)


def keep(folder: Location, name: str, data: bytes) -> str:
    """Stores a copy under a name that no other version has. Returns its path within `folder`."""
    given = PurePath(name)
    path = f"{_SOURCE}/{given.stem}.{digest(data)}{given.suffix}"
    (folder / _SOURCE).mkdir(exist_ok=True)
    files.write(folder / path, data, sync=False)
    return path


def own_files(folder: Location) -> list[Location]:
    if not _is_ours(_read(folder)):
        return []
    patterns = f"{_SOURCE}/*.{_ANY_DIGEST}", f"{_SOURCE}/*.{_ANY_DIGEST}.*", _DAMAGED.format("*")
    return [folder / RUN, *{path for pattern in patterns for path in folder.glob(pattern)}]
