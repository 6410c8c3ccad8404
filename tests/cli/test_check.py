import re
from pathlib import Path

import pytest

from tests.helpers import python, write_script


def check(*words, **env):
    return python("-m", "flowtrain", "check", *words, check=False, **env)


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_a_model_far_larger_than_the_machine_is_described_and_nothing_is_written():
    script = write_script("""
        from flowtrain import ShardedTrainer
        from flowtrain.callbacks import ModelSaver
        settings = config(ModelSaver(), model=Enormous(), freeze="layers/2")
        ShardedTrainer(settings, fsdp=2).train()
        Path("after").touch()
    """)
    done = check("--device-memory", "80GB", script)
    assert done.returncode == 1, done.stderr
    for line in (
        "Batches of 16 on 2 cpu devices (data=1, fsdp=2, tensor=1).",
        "100,000,070,000,000 parameters, 100,000,040,000,000 of them trained.",
        f"{3 * 2 * 16 * 10**14:.3g} floating-point operations",
        "400.0 TB  the optimizer's state",
        "200.0 TB  trained parameters",
        "60.0 MB  frozen parameters",
        "TB  the step's activations",
        "of the device's 80.0 GB",
        "It does not fit.",
    ):
        assert line in done.stdout
    assert [path.name for path in Path().iterdir()] == [script]


@pytest.mark.parametrize(
    ("settings", "count"), [((), 75), (("--width", "16"), 147)], ids=["defaults", "settings"]
)
@pytest.mark.slow
def test_a_script_with_get_config_takes_its_settings(settings, count):
    script = write_script("""
        from flowtrain.dataflow import MapData

        def get_config(width: int = 8):
            slow = MapData(flow(), lambda batch: time.sleep(0.002) or batch)
            return config(model=Mlp(width=width), dataflow=slow)
    """)
    done = check(script, *settings)
    assert done.returncode == 0, done.stderr
    assert f"{count} parameters" in done.stdout
    batches, examples = re.search(r"([\d.]+) batches, or ([\d,]+) examples", done.stdout).groups()
    assert 0 < float(batches) <= 500
    assert int(examples.replace(",", "")) == pytest.approx(16 * float(batches), abs=2)


@pytest.mark.slow
def test_a_script_that_clears_its_folder_does_not_cost_the_run():
    script = write_script("""
        import shutil
        from flowtrain.callbacks import ModelSaver
        if "FLOWTRAIN_CHECK" not in os.environ or sys.argv[1:]:
            shutil.rmtree("logs", ignore_errors=True)
        trained(ModelSaver(), log_dir="logs/a", resume=False)
    """)
    python(script)
    before = files()
    refused, careful = check(script, "--clear"), check("--", "python", script)
    assert refused.returncode == 1
    assert "about to delete" in refused.stderr
    assert "FLOWTRAIN_CHECK" in refused.stderr
    assert careful.returncode == 0, careful.stderr
    assert files() == before


@pytest.mark.parametrize(
    ("words", "text", "message"),
    [
        ((), "", "Name the script"),
        (("absent.py",), "", "There is no script absent.py"),
        (("--device-memory", "lots", "script.py"), "", "such as 80"),
        (("script.py",), "x = 1", "neither called train() nor defined get_config()"),
        (
            ("script.py",),
            "trained(dataflow=flow(batch=3), devices=2, per_device=True)",
            "does not divide",
        ),
    ],
)
def test_mistakes_are_named(words, text, message):
    Path("script.py").write_text(text and f"from tests.helpers import *\n{text}")
    done = check(*words)
    assert done.returncode
    assert message in done.stderr
