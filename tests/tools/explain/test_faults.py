"""Planted faults, with fused steps, 4 devices and shuffled, augmented data."""

import itertools
import re
import shlex
from pathlib import Path

import pytest

from flowtrain.dataflow.reader import Reader
from tests.helpers import write_script
from tests.tools.explain import faults
from tests.tools.explain.faults import CULPRIT

SCRIPT = Path(faults.__file__)


@pytest.fixture(scope="module")
def order():
    """The ids in each step's batch, read from the batches themselves."""
    reader = Reader(faults.get_config().config.dataflow, 0)
    found = [batch["id"].tolist() for batch, _ in itertools.islice(reader.training_batches(), 38)]
    reader.close()
    return found


@pytest.fixture
def culprit(order):
    """Its step, and the line that names it."""
    ((step, ids),) = [(step, ids) for step, ids in enumerate(order, 1) if CULPRIT in ids]
    assert step > 16  # so that the replay begins at a checkpoint
    return step, f"  example {CULPRIT}, in row {ids.index(CULPRIT)} of the batch"


def line_of(mark):
    lines = SCRIPT.read_text().splitlines()
    (number,) = [i for i, line in enumerate(lines, 1) if f"  # {mark}" in line]
    return f"at {SCRIPT}:{number}, in "


def explained(cli, *flags):
    """Trains until it fails, and runs the command that the error gives."""
    with pytest.raises(FloatingPointError) as failure:
        cli("run", SCRIPT, *flags)
    program, *command = shlex.split(str(failure.value).rpartition("run: ")[2])
    files = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    status, out = cli(*command)
    print(out)
    assert (program, status) == ("flowtrain", 0)
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == files
    assert f"Calling the get_config of: flowtrain run {SCRIPT}" in out
    assert "The losses are the logged ones, bit for bit." in out
    return out


def blamed(out):
    return [line.split(":")[0] for line in out.splitlines() if ", in row " in line]


@pytest.mark.slow
def test_a_nan_pixel(cli, culprit, calls):
    out = explained(cli, "--fault", "pixel")
    assert max(calls) == 8
    assert f"Step {culprit[0]} is the first" in out
    assert "It arose in the data: the batch's field 'image'" in out
    assert line_of("overflow") in out
    assert blamed(out) == [culprit[1]]
    assert re.search(r"nan at \[3, [25], 0\], and the source has it already", out)


@pytest.mark.slow
def test_an_infinity_that_a_stage_makes(cli, culprit):
    out = explained(cli, "--fault", "stage")
    assert "It arose in the data" in out
    assert blamed(out) == [culprit[1]]
    assert "which a stage made" in out


@pytest.mark.parametrize(
    "flags",
    [
        "",
        *(
            pytest.param(flags, marks=pytest.mark.slow)
            for flags in (
                "--accumulate 2",
                "--trainer sharded",
                "--trainer async",
                "--trainer per_device",
            )
        ),
    ],
)
@pytest.mark.slow
def test_the_log_of_a_negative(cli, culprit, flags):
    out = explained(cli, "--fault", "log", *flags.split())
    assert "It arose in the forward pass." in out
    assert "log(-2) gives nan in float32" in out
    assert line_of("log") in out
    assert blamed(out) == [culprit[1]]  # though BatchNorm has spread it to the others


@pytest.mark.slow
def test_a_nan_that_arises_only_in_the_gradient(cli, culprit):
    out = explained(cli, "--fault", "gradient")
    assert re.search(rf"Step {culprit[0]} is the first .* Its loss is \d", out)
    assert "It arose in the gradient." in out
    assert "div(0.5, 0) gives inf" in out
    assert line_of("gradient") in out
    assert blamed(out) == [culprit[1]]


@pytest.mark.slow
def test_an_fp16_overflow(cli, culprit):
    out = explained(cli, "--fault", "overflow")
    assert "It arose in the forward pass." in out
    assert re.search(r"dot_general\(values up to 60000, .*\) gives -?inf in float16", out)
    assert "in the layer Net/hidden" in out
    assert line_of("overflow") in out
    assert "This is an overflow" in out
    assert blamed(out) == [culprit[1]]


@pytest.mark.slow
def test_a_nan_in_the_update_blames_no_example(cli):
    out = explained(cli, "--fault", "update")
    assert "Step 26 is the first" in out
    assert "It arose in the update." in out
    assert line_of("update") in out
    assert not blamed(out)
    assert "the cause is not in a few of its examples" in out


@pytest.mark.parametrize("trainer", ["per_device", pytest.param("async", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_mislabelled_batch_that_causes_a_spike(cli, order, trainer):
    wrong = order[29][::2]
    assert cli("run", SCRIPT, "--mislabelled", wrong, "--trainer", trainer)[0] == 0
    status, out = cli("explain", "run")
    print(out)
    assert status == 0
    assert "The sharpest rise is at step 30." in out
    listed = [int(number) for number in re.findall(r"example (\d+), in row", out)]
    assert len(listed) == 8
    assert set(listed) <= set(wrong)
    assert "16 of its 32 examples are above all of that batch's" in out
    layers = re.findall(r"  (\w+) +norm (\S+), after (\S+) in", out)
    assert {name for name, *_ in layers} == {"hidden", "norm", "head"}
    assert all(float(now) > 2 * float(before) for _, now, before in layers)


@pytest.mark.slow
def test_a_step_that_was_rolled_back(cli, culprit):
    assert cli("run", SCRIPT, "--fault", "log", "--guard", "true")[0] == 0
    status, out = cli("explain", "run")
    assert status == 0
    assert f"The run was rolled back for step {culprit[0]}." in out
    assert "The losses are the logged ones" in out
    assert blamed(out) == [culprit[1]]


def test_what_has_changed_since_the_run_is_named(cli):
    write_script("""
        def get_config(lr: float = 0.1, note: str = "a"):
            model = linear(lambda out, *_: {"loss": out["logits"] ** 2}, optax.sgd(lr))
            made = config(model=model, max_epoch=3)
            return SyncMultiDeviceTrainer(made, int(Path("devices").read_text()))
    """)
    Path("devices").write_text("4")
    Path("run.yaml").write_text("lr: 1.0e+20")
    with pytest.raises(FloatingPointError):
        cli("run", "script.py", "--config", "run.yaml")
    Path("devices").write_text("2")
    Path("run.yaml").write_text("lr: 0.01\nnote: hunter2")
    status, out = cli("explain", "run")
    assert status == 1
    assert "the device layout was 4 cpu devices and is now 2 cpu devices" in out
    assert "lr was 1e+20 and is now 0.01, note was a and is now different" in out
    assert "The replay does not diverge" in out
    assert not blamed(out)
