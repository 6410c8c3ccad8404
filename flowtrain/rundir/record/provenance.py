"""What a launch runs with: its git repository, the user's modules and the installed packages."""

import contextlib
import functools
import os
import platform
import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

from .run_file import digest

_GIT_SECONDS, _MOST_FILES = 5, 200
_PACKAGE = re.compile(r"([\w.]+)-([^-]+)(-py[\d.]+)?\.(dist|egg)-info")


class Repository(NamedTuple):
    """Where the code stands.

    Attributes:
        commit: That of HEAD.
        status: The first lines of `git status --short`, or None if git gave no answer in time.
        diff: The changes to tracked files, or None likewise.
    """

    commit: str
    status: list[str] | None
    diff: bytes | None


def _git(folder: Path, *arguments: str) -> bytes | None:
    """Git's output, or None if there is no git, no repository or no answer."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            ["git", "--no-optional-locks", "-c", "core.quotePath=false", *arguments],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_GIT_SECONDS,
        )
    return None


def is_installed(script: Path) -> bool:
    is_command = script.parent == Path(sys.executable).parent
    return is_command or bool({"site-packages", "dist-packages"} & {*script.parts})


def repository(folder: Path) -> Repository | None:
    """The repository that `folder` is in, if any."""
    if not any(os.path.exists(place / ".git") for place in (folder, *folder.parents)):
        return None  # without the cost of starting git
    if (commit := _git(folder, "rev-parse", "--verify", "HEAD")) is None:
        return None
    status = _git(folder, "status", "--porcelain")
    diff = b"" if status == b"" else _git(folder, "diff-index", "-p", "HEAD", "--", ":(top)")
    lines = None if status is None else os.fsdecode(status).splitlines()[:_MOST_FILES]
    return Repository(commit.decode().strip(), lines, diff)


def modules() -> dict[str, str]:
    """A digest of each module that has been imported, and is neither installed nor the script."""
    found, python = {}, os.path.join(sysconfig.get_path("stdlib"), "")
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        is_ours = name.startswith("__") or name.partition(".")[0] == "flowtrain"
        if is_ours or not isinstance(file, str) or not file.endswith(".py"):
            continue
        if not (file.startswith(python) or is_installed(Path(file))):
            with contextlib.suppress(OSError):  # it has been removed, or is in an archive
                found[name] = digest(Path(file).read_bytes())
    return dict(sorted(found.items()))


def versions() -> dict[str, str]:
    return {"python": platform.python_version(), **packages()}


@functools.cache
def packages() -> dict[str, str]:
    """Each installed package's version, from the name of its metadata's folder.

    `importlib.metadata` would open and parse a file for each, which is slow on a shared disk.
    """
    found: dict[str, str] = {}
    for folder in filter(os.path.isdir, sys.path):
        with contextlib.suppress(OSError):
            for match in filter(None, map(_PACKAGE.fullmatch, os.listdir(folder))):
                found.setdefault(re.sub(r"[_.]+", "-", match[1]).lower(), match[2])
    return dict(sorted(found.items()))
