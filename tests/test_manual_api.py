"""What the manual shows of flowtrain exists, and the reference shows all that is public.

test_docs.py runs the `python` blocks. These tests also read the fragments and the code in the text.
"""

import argparse
import ast
import builtins
import contextlib
import importlib
import inspect
import re
import shlex
from itertools import chain

import numpy as np
import optax
import pytest

from flowtrain import FunctionalModel, SyncMultiDeviceTrainer, TrainConfig
from flowtrain.callbacks import Step
from flowtrain.cli.main import _parser, _sweep_parser
from tests.test_docs import DOCS, MODULES, PAGES, blocks, page_id

PUBLIC = {
    name: getattr(module, name)
    for module in reversed(MODULES)  # so that flowtrain's own names win over those of compat
    for name in module.__all__
}
# Names in the fragments that stand for the reader's own, or that are another library's.
NOT_OURS = {"Model", "Net", "Path", "IterDataset", "IterableDataset", "Tokenizer"}
NOT_OURS |= {"Linear", "Embedding", "MultiheadAttention", "ModuleList", "Sequential"}
NOT_OURS |= {"Trainer", "no_grad", "state_dict", "requires_grad", "dtype"}
NOT_OURS |= {"TrainState", "approximate", "param_dtype"}
# Flags that are the settings of a script, or that belong to Slurm or the benchmark.
OTHER_FLAGS = {"--lr", "--seed", "--fold", "--width", "--epochs", "--clip", "--hidden", "--dropout"}
OTHER_FLAGS |= {"--optim.lr", "--config", "--dependency", "--only", "--rounds", "--load"}

MANUAL = [page for page in PAGES if page.name != "architecture.md"]
each_page = pytest.mark.parametrize("page", MANUAL, ids=page_id)


def spans(page):
    """The code within the page's sentences and tables."""
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    if page.name == "tensorpack.md":  # the first column has Tensorpack's names
        text = re.sub(r"^\|.*?\|", "", text, flags=re.MULTILINE)
    return re.findall(r"`([^`]+)`", text)


def nodes(page):
    """The syntax of all the page's Python. A span such as `drops=False` is read as a keyword."""
    trees = [ast.parse(block) for block in blocks(page) + blocks(page, "py")]
    for span in spans(page):
        if keyword := re.fullmatch(r"([a-z_]+)=.*", span):
            trees.append(ast.parse(f"anything({keyword[1]}=0)"))
        else:
            with contextlib.suppress(SyntaxError):  # a path, a command or the like
                trees.append(ast.parse(span))
    return [node for tree in trees for node in ast.walk(tree)]


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    """What a name in the manual may stand for. `ctx` has two meanings, so each has a list."""
    contexts = []

    class Model(FunctionalModel):
        def train_step(self, state, batch, ctx):
            contexts.append(ctx)
            return super().train_step(state, batch, ctx)

    def forward(params, batch, ctx):
        contexts.append(ctx)
        return batch * params["w"]

    model = Model({"w": 1.0}, forward, lambda outputs, *_: {"loss": outputs}, optax.sgd(0.1))
    log_dir = tmp_path_factory.mktemp("run")
    config = TrainConfig(model=model, dataflow=[np.ones(2)], max_steps=1, log_dir=log_dir)
    trainer = SyncMultiDeviceTrainer(config, devices=1)
    trainer.train()
    handed = {"trainer": [trainer], "config": [config], "ctx": contexts, "step": [Step]}
    return {name: [value] for name, value in PUBLIC.items()} | handed


def meanings(node, known):
    """The objects that an expression such as `self.trainer.monitors.peek` names, if it is ours."""
    path = ast.unparse(node).removeprefix("self.") if isinstance(node, ast.expr) else ""
    first, *members = path.split(".")
    if first not in known or not all(map(str.isidentifier, members)):
        return []
    found = known[first]
    for member in members:
        found = [getattr(value, member) for value in found if member in dir(value)]
        assert found, f"There is no {path}."
    return found


def imports(page):
    """What the page imports from flowtrain, by name."""
    return {
        alias.name: [getattr(importlib.import_module(node.module), alias.name)]
        for node in nodes(page)
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "flowtrain"
        for alias in node.names
    }


@pytest.fixture(scope="module")
def vocabulary(known):
    """The names of all members and parameters of what is public or is handed to users."""
    (trainer,) = known["trainer"]
    handed = [trainer.monitors, trainer.checkpoints, trainer.progress, trainer.state]
    words = set()
    for owner in [*chain(*known.values()), *handed]:
        members = [name for name in dir(owner) if not name.startswith("_")]
        methods = [inspect.getattr_static(owner, name, None) for name in members]
        words.update(members)
        for function in [owner, *filter(inspect.isfunction, methods)]:
            with contextlib.suppress(TypeError, ValueError):  # it has no signature
                words.update(inspect.signature(function).parameters)
    return words


@each_page
def test_the_names_that_a_page_shows_exist(page, known, vocabulary):
    known, found = known | imports(page), nodes(page)
    own = {node.name for node in found if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    own |= {node.name for node in found if isinstance(node, ast.alias)}
    # A word such as `train` stands for something of the reader's. The name of a class, and one that
    # is called as `export_weights(...)` is, must be ours or the page's own.
    names = [node.id for node in found if isinstance(node, ast.Name)]
    called = [ast.unparse(node.func) for node in found if isinstance(node, ast.Call)]
    shown = {name for name in names if re.fullmatch(r"[A-Z]+[a-z][A-Za-z\d]*", name)}
    shown |= {name for name in called if re.fullmatch(r"[a-z]+_\w+", name)}
    assert sorted(shown - {*known, *vocabulary, *own, *NOT_OURS, *dir(builtins)}) == []
    for node in found:
        meanings(node, known)  # it asserts that each member exists


@each_page
def test_the_arguments_that_a_page_shows_are_accepted(page, known, vocabulary):
    known = known | imports(page)
    for call in [node for node in nodes(page) if isinstance(node, ast.Call)]:
        keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
        if ast.unparse(call.func) == "anything":
            assert sorted(keywords.keys() - vocabulary - NOT_OURS) == []
        for function in meanings(call.func, known):
            with contextlib.suppress(ValueError):  # a built-in has no signature
                inspect.signature(function).bind_partial(*call.args, **keywords)


def command_parsers():
    (commands,) = [a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction)]
    return commands.choices | {"sweep": _sweep_parser()}


def flags(parser):
    return {flag for action in parser._actions for flag in action.option_strings}


def flags_among(words):
    return {word.partition("=")[0] for word in words if re.match(r"--?[a-z]", word)}


@each_page
def test_the_commands_that_a_page_shows_parse(page):
    parsers = command_parsers()
    shell = "".join(blocks(page, "sh") + blocks(page, "console")).replace("\\\n", " ")
    for line in [*shell.splitlines(), *spans(page)]:
        if line.startswith("--"):
            ours = {flag for parser in parsers.values() for flag in flags(parser)}
            assert flags_among(line.split()) <= ours | OTHER_FLAGS, line
        elif match := re.search(r"(?:^|\s)flowtrain (.+)", line):
            name, *words = shlex.split(match[1].partition(" -- ")[0], comments=True)
            assert name in parsers, line
            if words:  # without any, the text only names the command
                _, settings = parsers[name].parse_known_args(words)
                assert name == "sweep" or not settings, line
                assert flags_among(words) <= flags(parsers[name]) | OTHER_FLAGS, line


def test_the_page_of_commands_has_every_command_and_flag():
    text = (DOCS / "reference/commands.md").read_text()
    sections = {part.partition("\n")[0]: part for part in text.split("\n## ")}
    shown = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text))
    for name, parser in command_parsers().items():
        assert f"flowtrain {name} " in sections[name]
        assert not flags(parser) - shown - {"-h"}, name


def entry(name, value):
    """A public name as api.md lists it."""
    is_exception = inspect.isclass(value) and issubclass(value, Exception)
    if inspect.ismodule(value) or is_exception or value is Step:
        return name
    parameters = []
    for parameter in inspect.signature(value).parameters.values():
        default = parameter.default
        if default is not parameter.empty and re.search(r"<|.{20}", repr(default)):
            default = ...
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return f"{name}{inspect.Signature(parameters)}".replace("Ellipsis", "...")


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_the_api_reference_lists_every_public_name_with_its_signature(module):
    text = (DOCS / "api.md").read_text()
    section = text.partition(f"## `{module.__name__}`\n")[2].partition("\n## ")[0]
    listed = "".join(re.findall(r"```text\n(.*?)```", section, re.DOTALL)).replace("\n    ", " ")
    expected = [entry(name, getattr(module, name)) for name in module.__all__]
    assert sorted(listed.splitlines()) == sorted(expected)


def test_every_public_name_is_also_explained_on_a_page():
    text = "".join(page.read_text() for page in MANUAL if page.name != "api.md")
    assert [name for name in PUBLIC if not re.search(rf"\b{name}\b", text)] == []


def test_the_reference_has_every_member_of_a_trainer_and_of_a_callback(known):
    text = "".join(page.read_text() for page in (DOCS / "reference").glob("*.md"))
    for owner, prefix in [(type(known["trainer"][0]), "`trainer."), (PUBLIC["Callback"], "")]:
        members = [name for name in dir(owner) if not name.startswith("_")]
        assert [name for name in members if prefix + name not in text] == []


def test_the_members_that_the_api_reference_lists_exist(known):
    rows = re.findall(r"^\| `([\w.]+)`.*? \| (.*)", (DOCS / "api.md").read_text(), re.MULTILINE)
    assert rows
    for owner, members in rows:
        for member in re.findall(r"`(\w+)`", members):
            assert meanings(ast.parse(f"{owner}.{member}", mode="eval").body, known)
