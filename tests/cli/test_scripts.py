"""The commands import a script for its `get_config`, and never run it."""

import shutil
from pathlib import Path

import pytest

from flowtrain.callbacks import ModelSaver
from tests.helpers import python, trained, validation, write_script

COMMANDS = [
    ("check", "script.py"),
    ("eval", "run", "--", "python", "script.py"),
    ("explain", "run", "--", "python", "script.py"),
]


def files():
    paths = [path for path in Path().rglob("*") if path.is_file()]
    return {p: p.read_bytes() for p in paths if not {"eval", "__pycache__"} & {*p.parts}}


@pytest.fixture(autouse=True)
def _a_run_and_its_results():
    trained(ModelSaver(), validation())
    Path("results.csv").write_text("seed,error\n0,0.1\n")


@pytest.mark.parametrize("command", [*COMMANDS, ("run", "script.py")], ids=lambda words: words[0])
def test_nothing_of_a_plain_script_runs(cli, command):
    write_script("""
        os.system("rm -rf run")
        results = open("results.csv", "w")
        trained(validation())  # no get_config here
    """)
    before = files()
    status, out = cli(*command)
    assert status == 1
    assert "def get_config():" in out
    assert "trainer.check(), evaluate(), explain() or rerun()" in out
    assert files() == before


@pytest.mark.parametrize("command", COMMANDS, ids=lambda words: words[0])
def test_what_is_under_main_does_not_run(cli, command):
    write_script("""
        def get_config():
            assert "FLOWTRAIN_EVAL" in os.environ or "FLOWTRAIN_CHECK" in os.environ
            return trainer(validation())

        if __name__ == "__main__":
            os.system("rm -rf run")
            results = open("results.csv", "w")
    """)
    before = files()
    status, out = cli(*command)
    assert status == 0, out
    assert files() == before


@pytest.mark.parametrize("command", [*COMMANDS, ("run", "script.py")], ids=lambda words: words[0])
def test_training_during_the_import_is_an_error(cli, command):
    write_script("""
        def get_config():
            return trainer(validation(), resume=False)

        get_config().train()
    """)
    before = files()
    status, out = cli(*command)
    assert (status, "trains as soon as it is imported" in out) == (1, True)
    assert files() == before
    assert trained(log_dir="other").global_step == 8


@pytest.mark.slow
def test_explain_takes_a_script_that_sets_the_number_of_devices(monkeypatch):
    shutil.rmtree("run")
    write_script("""
        from flowtrain.callbacks import ModelSaver

        jax.config.update("jax_num_cpu_devices", 4)

        def get_config():
            return SyncMultiDeviceTrainer(config(ModelSaver()))

        if __name__ == "__main__":
            get_config().train()
    """)
    assert "4 cpu devices" in python("script.py").stdout
    out = python("-m", "flowtrain", "explain", "run", "--step", 6).stdout
    assert "The losses are the logged ones, bit for bit." in out
