"""What `session_init` may be: where a run's state or a model's weights come from."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from flax import nnx

from .._util.log import logger
from .._util.text import some
from .._util.trees import compile_patterns
from ..model.networks.network import Wanted
from ..rundir.storage.locations import AnyPath, Location, locate, path_text
from .conversion import Conversion, Transforms
from .lazy import Lazy, LazyDict
from .matching import Match, Matcher, layout_hint
from .sources import EXTRA, Source, split_extra


class _FromCheckpoint:
    _kind: str  # not the class's own name, since checkpoints record the repr of a subclass too

    def __init__(self, path: AnyPath) -> None:
        self.path = locate(path, "Pass a run's folder, or use ParamRestore for weights alone.")

    def __repr__(self) -> str:
        return f"{self._kind}({path_text(self.path)!r})"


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

    With another batch size, the data goes on at the batch that holds the next example. An injected
    hyperparameter keeps the value that it had reached, unless the script gives another initial
    value than the parent's did. Adam, Adamax, AdaBelief and Yogi have the same fields, so a branch
    from one to another keeps the moments although their meaning differs; for a fresh optimizer, use
    `ParamRestore`. A live parent removes its old checkpoints, so give a branch that must wait a
    copy, made with `cp -al`.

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

    A `StepModel` also takes the rest of its state, such as Adam's moments, from a source that has
    that under the same paths.

    Linen's statistics are named "batch_stats/...". A transform is called more than once, so it
    should have no side effects. Arrays that `rename` gives one name reach it together, in their
    numbers' order. Orbax's and Flax's files have no checksums, so a flipped bit in one can go
    unnoticed. Prediction takes the model's extra state too, under the names "extra_state/...". As a
    `session_init`, it leaves that to `init_extra`, so a teacher starts as the loaded model.

    Args:
        source: A path as for `SaverRestore`; a .safetensors or .npz file; a folder of shards, or
            their index; `hf://owner/model`; a plain Orbax checkpoint, or a `CheckpointManager`'s
            folder for its newest finished step; a .msgpack or `checkpoint_<step>` file of Flax's,
            or a folder of the latter; a list of such, for their average; or a dict.
        rename: Maps regular expressions to replacements, applied in turn to the source's names.
        ignore: Regular expressions. A name in which one is found, after renaming, is left out.
        averaged: From a checkpoint, take the evaluation weights: the moving average if the run
            kept one, or what the model's `evaluation_params` chose. If False, the trained ones.
        layout: "torch" for weights from PyTorch. Kernels get Flax's order of axes, and `weight`,
            `running_mean` and the like get Flax's names.
        transform: Maps regular expressions to functions, applied in turn, after `rename` and before
            `layout`. Each array in whose name a pattern is found is replaced by the function of
            it. To split an array, return a dict, whose keys replace what the pattern found.
        strict: Whether to refuse a source that lacks any weight that is not ignored. One that
            lacks a frozen weight is refused either way.
        base: Another `ParamRestore`, for the weights that this source lacks, as an adapter does.
        scale_adapter: Whether to multiply each B of a PEFT adapter by the scale that its
            adapter_config.json gives. Pass False if your model scales the adapter itself. By
            default it is done for a model with `nnx.LoRALinear`, and any other must say.

    Examples:
        >>> ParamRestore("hf://timm/resnet18.a1_in1k", layout="torch", ignore="^fc/")
        ParamRestore('hf://timm/resnet18.a1_in1k')
        >>> ParamRestore({"bert.pooler.bias": 0.0}, rename={"^bert": "encoder"})
        ParamRestore(<arrays>)
    """

    def __init__(
        self,
        source: Any,
        *,
        rename: Mapping[str, str] | None = None,
        ignore: str | Iterable[str] = (),
        averaged: bool = True,
        layout: Literal["torch"] | None = None,
        transform: Transforms | None = None,
        strict: bool = False,
        base: "ParamRestore | None" = None,
        scale_adapter: bool | None = None,
    ) -> None:
        if layout not in ("torch", None):
            raise ValueError(f'layout must be "torch" or None, but it is {layout!r}.')
        if not isinstance(base, ParamRestore | None):
            raise TypeError(f"base must be a ParamRestore(source), but it is {base!r:.80}.")
        self._source = Source(source, scale_adapter)
        self._conversion = Conversion(rename, transform)
        self._ignore = [pattern.pattern for pattern in compile_patterns("ignore", ignore)]
        self._averaged, self._strict, self._base = averaged, strict, base
        self._from_torch = layout == "torch"
        self._offered_extra: dict[str, Lazy] = {}
        self.report: LoadReport | None = None

    def __repr__(self) -> str:
        return f"ParamRestore({self._source.as_text()})"

    def _extra(self) -> dict[str, Any]:
        """The model's extra state, by its paths. Select the weights first."""
        base = self._base._extra() if self._base else {}
        return base | dict(LazyDict(self._offered_extra))

    def _ignores_extra(self, name: str) -> bool:
        return any(re.search(pattern, EXTRA + name) for pattern in self._ignore)

    def _release(self) -> None:
        self._source.release()
        if self._base is not None:
            self._base._release()

    def _select_all(self, model: Wanted) -> Mapping[str, Any]:
        """The arrays for inference, where a missing weight is an error."""
        return self._chosen(model, "so predictions would come from other or random weights")[0]

    def _select(self, model: Wanted) -> tuple[Mapping[str, Any], LoadReport]:
        """The arrays to start training from. Each is read when it is looked up."""
        arrays, report = self._chosen(model, "which strict=True refuses" if self._strict else None)
        if frozen := [name for name in report.missing if name in model.frozen]:
            unused = f" Its unused arrays are {some(report.unused)}." if report.unused else ""
            raise ValueError(
                f"{self} lacks {some(frozen)}, which would stay frozen at the initial, perhaps "
                "random, values. Map names with rename=, leave them out of freeze, or accept that "
                f"with ignore=.{unused}{layout_hint(report.unused, self._from_torch)}"
            )
        return arrays, report

    def _chosen(self, model: Wanted, refusal: str | None) -> tuple[LazyDict, LoadReport]:
        """With a `refusal`, which says why, a missing weight is an error."""
        arrays, ignored, unused = self._match(model)
        left = [name for name in model.arrays if name not in arrays]
        self.report = report = LoadReport(
            loaded=list(arrays),
            missing=[name for name in left if name not in ignored and name not in model.optional],
            ignored=[name for name in left if name in ignored],
            unused=unused,
        )
        hint = layout_hint(unused, self._from_torch)
        if refusal and report.missing:
            others = f" Its unused arrays are {some(unused)}.{hint}" if unused else ""
            raise ValueError(
                f"{self} lacks {some(report.missing)}, {refusal}. Map names with rename=, or "
                f"accept that with ignore=.{others}"
            )
        count = len(arrays) + len(report.missing) + len(report.ignored)
        logger.info("Loaded %d of the model's %d arrays from %s.", len(arrays), count, self)
        if report.ignored:
            logger.info("Ignored, so left as initialised: %s.", some(report.ignored))
        if report.missing:
            logger.warning("Not in the source, so left as initialised: %s.", some(report.missing))
        if unused:
            logger.warning("In the source but not in the model: %s.%s", some(unused), hint)
        return LazyDict(arrays), report

    def _match(self, model: Wanted) -> Match:
        is_unscaled = any(type(layer) is nnx.LoRALinear for layer in model.layers.values())
        doubt = None if is_unscaled else "the model's own layers may do that already"
        offered = self._source.weights(self._averaged, together=True, doubt=doubt)
        is_taken = any(name.startswith(EXTRA) for name in model.arrays)  # by a StepModel's field
        weights, extra = (offered, {}) if is_taken else split_extra(offered)
        self._offered_extra = {n: x for n, x in extra.items() if not self._ignores_extra(n)}
        ignore = [x for x in self._ignore if is_taken or not x.lstrip("^").startswith(EXTRA[:-1])]
        entries = self._conversion.apply(weights, self)
        own = Matcher(self, model, self._from_torch).match(entries, ignore)
        if self._base is None:
            return own
        base = self._base._match(model)
        arrays = base.arrays | own.arrays
        in_order = {name: arrays[name] for name in model.arrays if name in arrays}
        return Match(in_order, own.ignored | base.ignored, own.unused + base.unused)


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
    if isinstance(source, str | os.PathLike) and not options and Source(source).is_whole_run():
        return SaverRestore(source)
    return ParamRestore(source, **options)


def path_aliases(init: SaverRestore | Branch | ParamRestore, folder: Location) -> list[str]:
    """Two names for `init`: by its absolute path, and by its path relative to a run's `folder`."""
    if isinstance(init, ParamRestore):
        relative = init._source.as_text(folder)
    else:
        relative = repr(path_text(init.path, folder))
    return [repr(init), f"{type(init).__name__}({relative})"]


def check_session_init(value: Any) -> None:
    if not isinstance(value, SaverRestore | Branch | ParamRestore | None):
        raise TypeError(
            "session_init must be a SaverRestore, a ParamRestore or a Branch, but it is "
            f"{value!r:.80}. Wrap it: SmartInit(source)."
        )
