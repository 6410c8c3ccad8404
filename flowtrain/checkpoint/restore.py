"""What `session_init` may be: where a run's state or a model's weights come from."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._util.log import logger
from .._util.text import some
from .._util.trees import compile_patterns, describe, matching
from ..model.wanted import Wanted
from .format4 import RUN
from .store import open_checkpoint
from .weights import StrPath, is_checkpoint_path, read_weights


class _FromCheckpoint:
    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).expanduser().absolute()

    def __repr__(self) -> str:
        return f"{self._kind}({os.path.normpath(self.path)!r})"

    _kind: str  # not the class's own name, since checkpoints record the repr of a subclass too


class SaverRestore(_FromCheckpoint):
    """Continues a whole run: weights, optimizer, step, data position and callbacks.

    A run resumes from its own `log_dir` without this. Pass it as `session_init` to go on from
    another folder, or to go back to an earlier checkpoint.

    Args:
        path: A run's folder, for its newest checkpoint; one checkpoint; or `<run>/min-<stat>`.
    """

    _kind = "SaverRestore"


class Branch(_FromCheckpoint):
    """Starts a new run from a checkpoint's weights, optimizer state and step.

    Unlike `SaverRestore`, it accepts another batch size, seed, dataflow or optimizer, and carries
    over the state that still fits. `report` then has the lists `kept` and `afresh`.

    Args:
        path: A run's folder, for its newest checkpoint, or one checkpoint.

    Examples:
        >>> Branch("/runs/main/checkpoints/step-9000")
        Branch('/runs/main/checkpoints/step-9000')
    """

    _kind = "Branch"
    report: Any = None


class LoadReport(NamedTuple):
    """The model's weights that were `loaded`, `missing` or `ignored`, and the source's `unused`."""

    loaded: list[str]
    missing: list[str]
    ignored: list[str]
    unused: list[str]


class ParamRestore:
    """Takes the weights and BatchNorm statistics alone; `report` then says which.

    Args:
        source: A path as for `SaverRestore`, a .safetensors or .npz file, or a dict of arrays.
        rename: Maps regular expressions to replacements, applied in turn to the source's names.
        ignore: Regular expressions. A name in which one is found, after renaming, is left out.
        averaged: From a checkpoint, take the evaluation weights: the moving average if the run
            kept one, or what the model's `evaluation_params` chose. If False, the trained ones.

    Examples:
        >>> ParamRestore({"bert.pooler.bias": np.zeros(4)}, rename={"^bert": "encoder"})
        ParamRestore(<arrays>)
    """

    def __init__(
        self,
        source: Any,
        *,
        rename: Mapping[str, str] | None = None,
        ignore: str | Iterable[str] = (),
        averaged: bool = True,
    ) -> None:
        is_path = isinstance(source, str | os.PathLike)
        self._source = Path(source).expanduser().absolute() if is_path else source
        self._origin = repr(os.path.normpath(self._source)) if is_path else "<arrays>"
        patterns = compile_patterns("rename", rename or {})
        self._rename = list(zip(patterns, (rename or {}).values(), strict=True))
        self._ignore = [pattern.pattern for pattern in compile_patterns("ignore", ignore)]
        self._averaged = averaged
        self.report: LoadReport | None = None

    def __repr__(self) -> str:
        return f"ParamRestore({self._origin})"

    def _offered(self, wanted: Mapping[str, Any]) -> dict[str, Any]:
        """The source's arrays under the model's names, where they have one."""
        plain = {name.replace(".", "/"): name for name in wanted}
        offered: dict[str, Any] = {}
        for name, array in read_weights(self._source, self._averaged).items():
            for pattern, replacement in self._rename:
                name = pattern.sub(replacement, name)
            slashed = name.replace(".", "/")
            name = plain.get(slashed) or plain.get(slashed.removeprefix("params/"), name)
            if name in offered:
                raise ValueError(
                    f"{self} has two arrays for {name!r}. Correct its rename patterns."
                )
            offered[name] = array
        return offered

    def _extra(self) -> dict[str, Any]:
        """The model's extra state, which only a checkpoint has."""
        is_checkpoint = isinstance(self._source, Path) and is_checkpoint_path(self._source)
        return open_checkpoint(self._source).read("extra") if is_checkpoint else {}

    def _select_all(self, wanted: Wanted) -> dict[str, Any]:
        """As `_select`, for inference, where a missing weight is an error."""
        arrays, report = self._select(wanted)
        if report.missing:
            raise ValueError(
                f"{self} lacks {report.missing[:10]}, so predictions would come from "
                "other or random weights. Map names with rename=, or accept that with ignore=."
            )
        return arrays

    def _select(self, model: Wanted) -> tuple[dict[str, Any], LoadReport]:
        offered = self._offered(model.arrays)
        wanted = {n: x for n, x in model.arrays.items() if n in offered or n not in model.optional}
        ignored = matching("ignore", self._ignore, [*{**wanted, **offered}])
        chosen = {name: offered[name] for name in wanted if name in offered and name not in ignored}
        if not chosen:
            raise ValueError(
                f"{self} has none of the model's weights. It has {some(list(offered))}; the model "
                f"has {some(list(wanted))}. Map one to the other with rename={{pattern: new}}."
            )
        for name, array in chosen.items():
            if np.shape(array) != wanted[name].shape:
                raise ValueError(
                    f"{name!r} has shape {list(np.shape(array))} in {self}, but the model needs "
                    f"{describe(wanted[name])}. To train it afresh, pass ignore=[{name!r}]."
                )
        self.report = report = LoadReport(
            loaded=list(chosen),
            missing=[name for name in wanted if name not in offered and name not in ignored],
            ignored=[name for name in wanted if name in ignored],
            unused=[name for name in offered if name not in wanted and name not in ignored],
        )
        logger.info("Loaded %d of the model's %d arrays from %s.", len(chosen), len(wanted), self)
        if report.ignored:
            logger.info("Ignored, so left as initialised: %s.", some(report.ignored))
        if report.missing:
            logger.warning("Not in the source, so left as initialised: %s.", some(report.missing))
        if report.unused:
            logger.warning("In the source but not in the model: %s.", some(report.unused))
        return chosen, report


def SmartInit(source: Any, **options: Any) -> SaverRestore | ParamRestore | None:
    """The restorer that suits `source`, such as the value of a `--load` flag.

    Args:
        source: None or "" gives None, and a whole checkpoint gives a `SaverRestore`. Anything
            else gives a `ParamRestore`.
        **options: Those of `ParamRestore`. With any of them, the result is a `ParamRestore`.

    Examples:
        >>> SmartInit(None) is None
        True
        >>> type(SmartInit("weights.safetensors")).__name__
        'ParamRestore'
    """
    if source is None or (isinstance(source, str) and not source):
        return None
    if isinstance(source, str | os.PathLike) and not options:
        path = Path(source).expanduser()
        if is_checkpoint_path(path) and RUN in open_checkpoint(path).contents:
            return SaverRestore(path)
    return ParamRestore(source, **options)


def spellings(init: SaverRestore | Branch | ParamRestore, folder: Path) -> list[str]:
    """Two names for `init`: by its absolute path, and by its path relative to a run's `folder`."""
    source = init.path if isinstance(init, _FromCheckpoint) else init._source
    relative = os.path.relpath(source, folder) if isinstance(source, Path) else "<arrays>"
    return [repr(init), f"{type(init).__name__}({relative!r})"]


def check_session_init(value: Any) -> None:
    if not isinstance(value, SaverRestore | Branch | ParamRestore | None):
        raise TypeError(
            "session_init must be a SaverRestore, a ParamRestore or a Branch, but it is "
            f"{value!r:.80}. Wrap it: SmartInit(source)."
        )
