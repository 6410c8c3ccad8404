"""Importing, installing, and the quickstart."""

import doctest
import importlib
import os
import pkgutil
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

import flowtrain
from tests.helpers import ROOT, python


def test_importing_loads_no_jax_and_changes_no_setting():
    code = """
import logging, sys
import flowtrain, flowtrain.dataflow
assert not {"jax", "grain", "orbax", "cv2", "PIL"} & sys.modules.keys()
import jax
before = dict(jax.config.values)
exports = [getattr(flowtrain, name) for name in flowtrain.__all__]
from flowtrain.callbacks import ModelSaver
assert not jax._src.xla_bridge.backends_are_initialized()
assert before.items() <= jax.config.values.items()
assert not logging.root.handlers
assert not {"callbacks", "dataflow", "torch", "tensorflow"} & sys.modules.keys()
print("unchanged")
"""
    assert python("-c", code).stdout == "unchanged\n"


def test_a_failed_import_names_its_cause():
    code = "import sys; sys.platform = 'win32'; import flowtrain"
    assert "On Windows, run it in WSL" in python("-c", code, check=False).stderr
    Path("jax.py").write_text("import os; os.a_name_that_was_removed")
    error = python("-c", "from flowtrain import ModelDesc", check=False).stderr.splitlines()[-1]
    assert re.match("ImportError: .*a_name_that_was_removed.*Flax and JAX", error)


def test_the_stock_callbacks_door_to_the_engine_has_only_public_names():
    from flowtrain import callbacks
    from flowtrain.callbacks import base

    names = {name for name in vars(base) if not name.startswith("__")}
    # The handle is the type of `self.trainer`, whose methods are the public trainers' own.
    assert names - {"TrainerHandle"} <= {*flowtrain.__all__, *callbacks.__all__}
    assert base.TrainerHandle.evaluate is flowtrain.SyncMultiDeviceTrainer.evaluate


def test_docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(flowtrain.__path__, "flowtrain.")]
    names = [name for name in names if ".pytorch." not in name]  # which needs PyTorch, and has none
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 5
    assert not sum(result.failed for result in results)


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_install_outside_the_checkout_trains(source, tmp_path):
    """From a copy of the working tree, into an environment that borrows only the dependencies."""
    copy = tmp_path / "copy"
    copy.mkdir()
    for name in ("flowtrain", "callbacks", "dataflow"):
        shutil.copytree(
            ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        python("-m", "build", "--no-isolation", "--outdir", "dist", copy)
        (target,) = Path("dist").glob("*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Copy"]):
            subprocess.run(["git", *command], cwd=copy, check=True)
        target = f"git+{copy.as_uri()}"
    site = tmp_path / "site"
    python(
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        target,
    )
    shutil.rmtree(copy)
    assert [
        path.name for path in site.iterdir() if "dist-info" not in path.name and path.name != "bin"
    ] == ["flowtrain"]
    assert (site / "flowtrain/py.typed").exists()
    assert list(site.glob("*.dist-info/licenses/LICENSE"))

    shutil.copy(ROOT / "examples/quickstart.py", ".")
    Path("callbacks.py").write_text("raise SystemExit('a file of the user was imported')")
    # -S leaves out the editable install of the checkout.
    path = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    out = python("-S", "quickstart.py", PYTHONPATH=path).stdout
    errors = re.findall(r"\[notification\] quickstart: epoch \d/8 \| val-error ([\d.]+)", out)
    assert len(errors) == 8
    assert float(errors[-1]) < 0.05
    assert list(Path("train_log/quickstart/min-val-error").glob("step-*"))
