"""What a launch runs with: the state of its git repository, and the installed packages."""

import contextlib
import functools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

_GIT_SECONDS, _LARGEST_DIFF, _MOST_FILES = 5, 1_000_000, 200
_PACKAGE = re.compile(r"([\w.]+)-([^-]+)(-py[\d.]+)?\.(dist|egg)-info")


class Repository(NamedTuple):
    """Where the code stands.

    Attributes:
        commit: That of HEAD.
        status: The first lines of `git status --short`, or None if git gave no answer in time.
        diff: The changes to tracked files, or None if they are too large to keep.
    """

    commit: str
    status: list[str] | None
    diff: str | None


def _git(folder: Path, *arguments: str) -> str | None:
    """The start of git's output, or None if there is no git, no repository or no answer."""
    with (
        contextlib.suppress(OSError, subprocess.SubprocessError),
        tempfile.TemporaryFile() as output,
    ):
        subprocess.run(
            ["git", "--no-optional-locks", "-c", "core.quotePath=false", *arguments],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.DEVNULL,
            check=True,
            timeout=_GIT_SECONDS,
        )
        output.seek(0)
        return output.read(_LARGEST_DIFF + 1).decode(errors="surrogateescape")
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
    # With no lines of context, which might hold secrets, the diff still applies once redacted.
    paths = ":(top)", ":(top,exclude,glob)**/.env*", ":(top,exclude,glob)**/*.env"
    diff = "" if status == "" else _git(folder, "diff-index", "-p", "-U0", "HEAD", "--", *paths)
    is_whole = diff is not None and len(diff.encode(errors="surrogateescape")) <= _LARGEST_DIFF
    lines = None if status is None else status.splitlines()[:_MOST_FILES]
    return Repository(commit.strip(), lines, diff if is_whole else None)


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
