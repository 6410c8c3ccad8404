"""Getting a trainer from a user's script. It is imported, and never run as `__main__`."""

import argparse
import importlib.util
import inspect
import os
import symtable
import sys
import typing
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

import cloudpickle
import jsonargparse

from ._util.checks import Refusal
from ._util.settings import SettingsParser
from .rundir.record import launch
from .trainers import SyncMultiDeviceTrainer, Trainer

_MODULE_NAME = "__flowtrain_script__"
_OUR_FLAGS = {"--restarts": "run --restarts N", "--run": "check --run"}
_HOW_TO_ADD = """Move what builds the config into a function, and train only when the script is run:

    def get_config():
        return TrainConfig(...)  # or a trainer

    if __name__ == "__main__":
        SyncMultiDeviceTrainer(get_config()).train()

Or call trainer.check(), evaluate(), explain() or rerun() in the script itself."""


def trainer_of(
    script: Path | str, arguments: Sequence[str], yaml_files: dict[str, str] | None = None
) -> tuple[Trainer, dict[str, Any]]:
    """The trainer of a file, or of a module by its name, and the settings that it was made with."""
    get_config = import_get_config(script)
    settings = parse_settings(get_config, script, arguments, yaml_files or {})
    made = get_config(**settings)
    return made if isinstance(made, Trainer) else SyncMultiDeviceTrainer(made), settings


def import_get_config(script: Path | str) -> Callable[..., Any]:
    """Runs nothing of a script whose text has no `get_config`."""
    spec = _spec_of_file(script) if isinstance(script, Path) else _spec_of_module(script)
    path, missing = Path(str(spec.origin)), f"{script} does not define get_config. {_HOW_TO_ADD}"
    source = importlib.util.decode_source(path.read_bytes())
    names = symtable.symtable(source, str(path), "exec").get_symbols()
    if not any(
        x.get_name() == "get_config" and (x.is_assigned() or x.is_imported()) for x in names
    ):
        raise Refusal(missing)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.argv[:] = [str(script if isinstance(script, Path) else path)]
    cloudpickle.register_pickle_by_value(module)  # data workers cannot import it
    assert spec.loader is not None
    with launch.importing(path):
        spec.loader.exec_module(module)
    if not callable(getattr(module, "get_config", None)):
        raise Refusal(missing)
    get_config: Callable[..., Any] = module.get_config
    return get_config


def _spec_of_file(script: Path) -> ModuleSpec:
    spec = importlib.util.spec_from_file_location(_MODULE_NAME, script.absolute())
    if spec is None or not script.is_file():
        raise Refusal(f"There is no Python script {script}.")
    sys.path.insert(0, str(script.resolve().parent))
    return spec


def _spec_of_module(name: str) -> ModuleSpec:
    """Finds what `python -m` would run."""
    sys.path.insert(0, os.getcwd())
    if (spec := importlib.util.find_spec(name)) is None:
        raise Refusal(f"There is no module {name}.")
    return _spec_of_module(f"{name}.__main__") if spec.submodule_search_locations else spec


def parse_settings(
    get_config: Any, script: Path | str, arguments: Sequence[str], yaml_files: dict[str, str]
) -> dict[str, Any]:
    """The function's defaults, then each file in turn, then the flags.

    A file is read only if `yaml_files` lacks it, and is then added there.
    """
    files = argparse.ArgumentParser("flowtrain run", add_help=False, allow_abbrev=False)
    files.add_argument("--config", action="append", type=Path, default=[])
    given, flags = files.parse_known_args(arguments)
    reader = SettingsParser(
        get_config,
        yaml_files,
        prog=f"flowtrain run {script}",
        epilog="--config FILE.yaml gives settings; flags win over it.",
    )
    for flag in {flag.partition("=")[0] for flag in flags} & _OUR_FLAGS.keys():
        if flag[2:] not in inspect.signature(get_config).parameters:
            raise Refusal(f"Put {flag} before the script: flowtrain {_OUR_FLAGS[flag]} {script}")
    parsed, parser = reader.parse(given.config, flags), reader.parser
    for name, value in parsed.items():
        if isinstance(value, str) and value == "None" and _may_be_none(get_config, name, parser):
            raise Refusal(f"{name} would be the text 'None'. For Python's None, write null.")
    launch.note_settings(parsed.clone().as_dict())
    return reader.instantiate(parsed)


def _may_be_none(get_config: Any, name: str, parser: jsonargparse.ArgumentParser) -> bool:
    parameter = inspect.signature(get_config).parameters.get(name)
    if parameter is None:  # a field of a dataclass
        return parser.get_defaults().get(name, "") is None
    is_text = parameter.annotation in (str, "str") or parameter.default == "None"
    return not (is_text or "None" in typing.get_args(parameter.annotation))
