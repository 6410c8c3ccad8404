"""`flowtrain check`: a dry run, which allocates no model and writes nothing."""

import ast
import shlex
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from .._util.text import printable
from ..loop import dry_run
from ..loop.trainer import Trainer
from ..rundir import launch
from ..rundir.status import STATUS
from . import replay
from .replay import Refusal


def check(words: Sequence[str], device_memory: int | None) -> NoReturn:
    """Exits with status 1 if the script fails, or its training would not fit on the device."""
    command = _command(list(words))
    sys.dont_write_bytecode = True
    with replay.diverting("check", "1", _is_of_a_run, partial(_report, device_memory)):
        if "get_config" in _announced(command):
            _announced(["flowtrain", "run", *command[1:]])
    raise Refusal("The script neither called train() nor defined get_config().")


def _announced(command: list[str]) -> dict[str, object]:
    print(f"A dry run of: {printable(shlex.join(command))}", flush=True)
    return replay.execute(command)


def _command(words: list[str]) -> list[str]:
    """Settings go to `get_config` if it takes any, as under `flowtrain run`."""
    match words:
        case [] | ["--"]:
            raise Refusal("Name the script that trains: flowtrain check train.py")
        case ["--", *command]:
            return command
    path = replay.existing(words[0])
    takes_settings = any(
        isinstance(node, ast.FunctionDef) and node.name == "get_config" and ast.unparse(node.args)
        for node in ast.parse(path.read_bytes(), path).body
    )
    return ["flowtrain", "run", *words] if takes_settings and words[1:] else ["python", *words]


def _is_of_a_run(path: Path) -> bool:
    if launch.is_aside():  # a range test, in a temporary folder
        return False
    is_inside = any((folder / STATUS).is_file() for folder in path.parents)
    return is_inside or (path.is_dir() and any(path.rglob(STATUS)))


def _report(device_memory: int | None, trainer: Trainer) -> int:
    trainer._check_config()
    fits = dry_run.report(trainer.config, trainer._layout, trainer._folder(), device_memory)
    return int(not fits)
