"""Every released name and argument is still there, in its place and with its default.

released_api.txt has a line for each. To add a release's lines, run this with its code:

    python -m tests.test_released_api
"""

import argparse
import dataclasses
import importlib
import inspect
from pathlib import Path

from flowtrain import SyncMultiDeviceTrainer
from flowtrain.callbacks import InferenceRunner, ScalarStats, Step
from flowtrain.cli.main import _parser
from flowtrain.model.context import StepContext
from flowtrain.model.state import TrainState
from flowtrain.step.context import TrainStepContext
from tests.helpers import config, flow, hooks, linear, linear_forward, trained

LIST = Path(__file__).with_name("released_api.txt")
MODULES = ["", ".callbacks", ".compat", ".dataflow", ".dataflow.dataset", ".dataflow.imgaug"]
HANDED = "checkpoints", "hyperparams", "monitors", "progress", "state", "timings"


def arguments(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        place = position if parameter.kind < parameter.KEYWORD_ONLY else "keyword"
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        yield f"{name}({place}: {stars}{parameter.name})"
        if parameter.default is not parameter.empty:
            yield f"{name}({parameter.name}={parameter.default!r})"
        elif not stars:
            yield f"{name} requires {parameter.name}"


def internal(value):
    """The members of a handed object that have no underscore, but that api.md does not list."""
    if isinstance(value, TrainStepContext):
        return {*dir(value)} - {*dir(StepContext), *StepContext.__annotations__}
    return {"scratch"} if isinstance(value, TrainState) else set()


def members(name, value):
    kind = value if inspect.isclass(value) else type(value)
    foreign = {member for base in (tuple, Exception) for member in dir(base)}
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for member in {*dir(value), *fields} - foreign - internal(value):
        if not member.startswith("_") or member in ("__call__", "__len__", "__iter__"):
            yield f"{name}.{member}"
            if inspect.isfunction(method := getattr(kind, member, None)):
                yield from arguments(f"{name}.{member}", method)


def handed_objects():
    """What users are given but never import."""
    found = {}

    def forward(params, batch, ctx):
        found["ctx"] = ctx
        return linear_forward(params, batch, ctx)

    def train_step(state, batch, ctx):
        found["train_step's ctx"] = ctx
        return type(model).train_step(model, state, batch, ctx)

    model = linear(forward=forward)
    model.train_step = train_step
    run = trained(hooks(), model=model, max_epoch=1)
    return found | {name: getattr(run, name) for name in HANDED}


def commands():
    (choices,) = [
        a.choices for a in _parser()._actions if isinstance(a, argparse._SubParsersAction)
    ]
    for command, parser in choices.items():
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                yield f"command {command} {flag}"
                yield from (f"command {command} {flag} {word}" for word in action.choices or ())


def api():
    lines = {*commands()}
    for name, value in handed_objects().items():
        lines.update(members(name, value))
    for module in (importlib.import_module(f"flowtrain{suffix}") for suffix in MODULES):
        for export in module.__all__:
            name, value = f"{module.__name__}.{export}", getattr(module, export)
            lines.add(name)
            if inspect.isclass(value):
                lines.update(members(name, value))
            has_init = inspect.isfunction(getattr(value, "__init__", None)) and value is not Step
            if has_init or inspect.isfunction(value):
                lines.update(arguments(name, value))
    return lines


def is_demand(line):
    return " requires " in line


def test_nothing_released_is_gone_and_no_released_call_needs_more():
    released, present = set(LIST.read_text().splitlines()), api()
    assert len(released) > 1000
    assert not sorted(line for line in released - present if not is_demand(line))
    new_demands = filter(is_demand, present - released)
    assert not sorted(line for line in new_demands if line.split(" requires ")[0] in released)


def test_a_subclass_may_override_evaluate_with_no_arguments():
    class Rounding(SyncMultiDeviceTrainer):
        def evaluate(self):
            return {name: round(value, 1) for name, value in super().evaluate().items()}

    trainer = Rounding(config(InferenceRunner(flow(), ScalarStats("loss")), max_epoch=1), 1)
    trainer.train()
    logged = trainer.monitors.get_latest("validation_loss")
    assert (
        trainer.evaluate() == {"validation_loss": round(logged, 1)} != {"validation_loss": logged}
    )


if __name__ == "__main__":
    import contextlib
    import tempfile

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        known = LIST.read_text().splitlines() if LIST.exists() else []
        LIST.write_text("".join(f"{line}\n" for line in sorted({*known, *api()})))
