"""`flowtrain run`: typed settings, from flags and YAML files, for a script's `get_config`."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle
import jsonargparse
import yaml

from .._util.log import logger
from .._util.text import read_text
from ..cluster.distributed import init_distributed
from ..loop.trainer import Trainer
from ..rundir import launch
from ..trainers import SyncMultiDeviceTrainer


def run(script: Path, arguments: Sequence[str]) -> int:
    init_distributed()
    cwd = os.getcwd()
    trainer, settings = trainer_of(script, arguments)
    # Only numbers and flags: a string might be a secret.
    shown = {name: value for name, value in settings.items() if isinstance(value, int | float)}
    logger.info("Settings: %s", shown)
    texts = [value for value in settings.values() if isinstance(value, str)]
    if "None" in texts:
        logger.warning("A setting is the text 'None'. For Python's None, write null.")
    with launch.declared(script, arguments, cwd, texts):
        trainer.train()
    return 0


def trainer_of(
    script: Path, arguments: Sequence[str], yaml_texts: dict[str, str] | None = None
) -> tuple[Trainer, dict[str, Any]]:
    """The script's trainer, and the settings that it was made with."""
    get_config = _load(script)
    settings = _settings(get_config, script, arguments, yaml_texts or {})
    made = get_config(**settings)
    return made if isinstance(made, Trainer) else SyncMultiDeviceTrainer(made), settings


def _fail(message: str) -> NoReturn:
    raise SystemExit(f"flowtrain run: {message}")


def _load(script: Path) -> Any:
    spec = importlib.util.spec_from_file_location("__flowtrain_script__", script.absolute())
    if spec is None or spec.loader is None or not script.is_file():
        _fail(f"There is no Python script {script}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.argv[:] = [str(script)]
    sys.path.insert(0, str(script.resolve().parent))
    cloudpickle.register_pickle_by_value(module)  # data workers cannot import it
    launch.note_script(script.absolute())
    spec.loader.exec_module(module)
    if not callable(get_config := getattr(module, "get_config", None)):
        _fail(f"{script} must define get_config(...), which returns a TrainConfig or a trainer.")
    return get_config


def _settings(
    get_config: Any, script: Path, arguments: Sequence[str], yaml_texts: dict[str, str]
) -> dict[str, Any]:
    """The function's defaults, then each file in turn, then the flags.

    A file is read only if `yaml_texts` lacks it, and is then added there.
    """
    files = argparse.ArgumentParser("flowtrain run", add_help=False, allow_abbrev=False)
    files.add_argument("--config", action="append", type=Path, default=[])
    given, flags = files.parse_known_args(arguments)
    parser = jsonargparse.ArgumentParser(
        prog=f"flowtrain run {script}",
        epilog="--config FILE.yaml gives settings; flags win over it.",
    )
    parser.add_function_arguments(get_config, fail_untyped=False)
    from_files = jsonargparse.Namespace()
    for path in given.config:
        for name, value in _read_yaml(path, yaml_texts).items():
            from_files[name] = value
    parsed = parser.parse_args(flags, namespace=from_files)
    launch.note_settings(parsed.clone().as_dict())
    return dict(vars(parser.instantiate(parsed)))


def _read_yaml(path: Path, texts: dict[str, str]) -> dict[str, Any]:
    try:
        if str(path) not in texts:
            texts[str(path)] = read_text(path)
        text = texts[str(path)].replace("\N{NO-BREAK SPACE}", " ")
        root, settings = yaml.compose(text, yaml.SafeLoader), jsonargparse.get_loader("yaml")(text)
    except (OSError, yaml.YAMLError) as error:
        _fail(f"Cannot read {path}: {error}")
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        _fail(f"{path} must hold lines of the form 'name: value', with a space after the colon.")
    names = [key.value for key, _ in root.value]
    if repeated := [name for name in names if names.count(name) > 1]:
        _fail(f"{path} sets {repeated[0]!r} twice. Remove one of the lines.")
    if empty := [key.value for key, value in root.value if value.value == "" and not value.style]:
        _fail(f"{path} gives {empty[0]!r} no value. Give it one, write null, or remove the line.")
    return {str(name): value for name, value in settings.items()}
