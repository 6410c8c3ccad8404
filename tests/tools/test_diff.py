"""`flowtrain diff`, on pairs of real runs."""

import contextlib
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from flowtrain import FunctionalModel, diff_runs, export_weights
from flowtrain.callbacks import ModelSaver, ScheduledHyperParamSetter
from flowtrain.checkpoint import arrays as stored
from flowtrain.rundir.record.provenance import packages
from flowtrain.weights import lazy
from tests.checkpoint import large, released_runs
from tests.helpers import (
    ROOT,
    classify,
    first_weights,
    flow,
    hooks,
    injected,
    linear,
    linear_forward,
    python,
    scripted,
    stats_rows,
    trained,
    write_script,
)

FILES = {
    "layers.py": """
import jax

def activation(x):
    return jax.numpy.tanh(x)
""",
    "train.py": """
import layers
from flowtrain import tracked
from flowtrain.callbacks import ModelSaver
from flowtrain.dataflow import MapData
from flowtrain.loop.actions import Command
from tests.helpers import *

def forward(p, batch, ctx):
    hidden = layers.activation(batch["x"].astype(ctx.dtype) @ p["hidden"]["w"])
    return {"logits": hidden @ p["head"]["w"] + p["head"]["b"]}

def operator(self, metrics):
    if self.global_step == 5 and Path("command").exists():
        self.trainer.send_command(Path("command").read_text())
        wait_until(lambda: self.trainer._actions.waiting(Command))

def get_config(
    lr: float = 0.1, seed: int = 0, size: int = 16, flip: bool = False, precision: str = "fp32",
    epochs: int = 2, note: str = "", token: str = "", log_dir: str = "run",
):
    rng = np.random.default_rng(0)
    hidden, head = (rng.normal(size=shape).astype("f") for shape in [(4, 5), (5, 3)])
    params = {"hidden": {"w": hidden}, "head": {"w": head, "b": np.zeros(3, "f")}}
    ds = DataFromArrays(dict(np.load("data.npz")), shuffle=True)
    ds = MapData(ds, lambda point: {**point, "x": -point["x"] if flip else point["x"]})
    return trainer(
        ModelSaver(), hooks(trigger_step=operator), dataflow=BatchData(ds, size), seed=seed,
        model=FunctionalModel(params, forward, classify, tracked(optax.sgd, lr)), log_dir=log_dir,
        steps_per_epoch=4, max_epoch=epochs, precision=precision,
        devices=int(Path("devices").read_text()),
    )
""",
    "devices": "1",
    "command": None,
}


@pytest.fixture
def launch(cli, monkeypatch):
    """Trains in a project folder of its own, with some files edited. Returns the run's folder."""

    def run(project, *flags, edits=(), outlier=0.0):
        Path(project).mkdir(exist_ok=True)
        with contextlib.chdir(project):
            for name, text in (FILES | dict(edits)).items():
                if text is not None:
                    Path(name).write_text(text)
            x = np.random.default_rng(0).normal(size=(128, 4)).astype(np.float32)
            label = x[:, :3].argmax(-1)
            x[7] += outlier
            np.savez("data.npz", x=x, label=label)
            try:
                assert cli("run", "train.py", *flags)[0] == 0
            finally:
                sys.modules.pop("layers", None)
        return Path(project, "run")

    return run


@pytest.fixture
def base(launch, tmp_path_factory):
    """It is trained once, and no test may change it."""
    project = tmp_path_factory.getbasetemp() / "diff-base"
    return project / "run" if project.exists() else launch(project)


def edited(name, old, new):
    assert old in FILES[name]
    return {"edits": {name: FILES[name].replace(old, new)}}


def sections(text):
    """The lines under each heading."""
    parts = [part.splitlines() for part in text.strip().split("\n\n")[1:]]
    return {head: [line.strip() for line in lines] for head, *lines in parts}


def causes(text):
    others = "Losses", "Weights", "Unknown"
    return [line for head, lines in sections(text).items() if head not in others for line in lines]


def weights(checkpoint):
    export_weights(checkpoint, "weights.npz")
    with np.load("weights.npz") as file:
        return {name: file[name].astype(float) for name in file}


def distances(first, second):
    a, b, found = weights(first), weights(second), {}
    for layer in ("hidden", "head"):
        x, y = (np.hstack([z[n].ravel() for n in sorted(a) if layer in n]) for z in (a, b))
        found[layer] = np.linalg.norm(x - y) / max(np.linalg.norm(x), np.linalg.norm(y))
    return {layer: 100 * x for layer, x in sorted(found.items(), key=lambda item: -item[1]) if x}


def shown_distances(text):
    return {name: float(x) for name, x in re.findall(r"^ +(\w+), by (\S+)%$", text, re.MULTILINE)}


def files(folder):
    return {x: (x.stat().st_mtime_ns, x.is_file() and x.read_bytes()) for x in folder.rglob("*")}


STEP = "the model, the loss or the optimizer computes something else"
PAIRS = {
    "setting": (
        ["--lr=0.2"],
        {},
        ["lr was 0.1 and is now 0.2", "the initial learning_rate was 0.1 and is now 0.2"],
    ),
    "seed": (["--seed=1"], {}, ["seed was 0 and is now 1"]),
    "script": (
        [],
        edited("train.py", '{"logits": hidden @', '{"logits": 0.5 * hidden @'),
        ["the script has changed", rf"{STEP} \(it now has 0.5\)"],
    ),
    "module": (
        [],
        edited("layers.py", "numpy.tanh", "numpy.sin"),
        ["the module layers has changed", rf"{STEP} \(it now has .*sin.*no longer has .*tanh.*\)"],
    ),
    "one example": (
        [],
        {"outlier": 3.0},
        [r"the training data has changed \(its source holds other examples\)"],
    ),
    "augmentation": (
        ["--flip=true"],
        {},
        [
            "flip was False and is now True",
            "the training data .*first batch has other values in x.",
        ],
    ),
    "batch size": (
        ["--size=8"],
        {},
        ["size was 16 and is now 8", "the batch size was 16 and is now 8"],
    ),
    "devices": (
        [],
        {"edits": {"devices": "4"}},
        ["the device layout was 1 .* device and is now 4 .* devices"],
    ),
    "package": ([], {}, [r"optax was [\d.]+ and is now 99"]),
    "precision": (["--precision=bf16"], {}, ["precision was fp32 and is now bf16"]),
    "ctl set": (
        [],
        {"edits": {"command": "set learning_rate=0.5"}},
        ["other/run, after step 5: flowtrain ctl set learning_rate to 0.5"],
    ),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_it_names_the_one_cause_and_nothing_else(pair, base, launch, cli, monkeypatch):
    flags, options, expected = PAIRS[pair]
    if pair == "package":
        monkeypatch.setitem(packages(), "optax", "99")
    other = launch("other", *flags, **options)
    status, text = cli("diff", base, other)
    assert (status, len(causes(text))) == (0, len(expected)), text
    assert all(map(re.fullmatch, expected, causes(text))), text

    a, b = (np.array([row["loss"] for row in stats_rows(run)]) for run in (base, other))
    steps = re.findall(r"loss first differs at step (\d+): (\S+) against (\S+)", text)
    assert [int(step) for step, *_ in steps] == list(np.flatnonzero(a != b)[:1] + 1)
    for step, *values in steps:
        assert [*map(float, values)] == pytest.approx([a[int(step) - 1], b[int(step) - 1]], 1e-3)
    by_numpy = distances(base, other)
    assert list(shown_distances(text)) == list(by_numpy)
    assert shown_distances(text) == pytest.approx(by_numpy, 1e-2)
    assert by_numpy or pair in ("package", "devices")
    assert "Not recorded" not in text or pair in ("devices", "ctl set")
    if pair == "ctl set":
        assert "learning_rate first differs at step 6: 0.1 against 0.5" in text


def test_identical_runs_say_so_and_no_file_changes(base, launch):
    launch("other", "--log_dir=elsewhere")
    before = files(base), files(Path("other"))
    assert diff_runs(base, "other/elsewhere").splitlines() == [
        f"No difference was found between {base} and other/elsewhere.",
        *("", "Losses", "  loss is the same in both, from step 1 to step 8"),
        *("", "Weights", "  at step 8, they are the same in 2 layer(s)"),
    ]
    assert (files(base), files(Path("other"))) == before


def test_a_longer_run_of_two_launches_is_compared_at_a_step_of_both(base, launch):
    launch("other", "--epochs=1")
    other = launch("other", "--epochs=3", "--lr=0.3", "--resume-anyway")
    text = diff_runs(base, other)
    assert "other/run, after step 4: it was launched again, and lr was 0.1 and is now 0.3" in text
    assert "loss first differs at step 6" in text
    assert "up to step 8, and other/run to 12" in text
    assert "at step 8, 2 of 2 layers differ" in text
    assert shown_distances(text) == pytest.approx(
        distances(base, other / "checkpoints/step-8"), 0.01
    )
    for step in (4, 8):
        shutil.rmtree(other / f"checkpoints/step-{step}")
    assert "at steps 8 and 12, since no step has a checkpoint in both" in diff_runs(base, other)


def test_no_secret_is_shown_and_text_stays_text(base, launch):
    other = launch("other", "--token=hidden1", "--note", "\x1b[2J\nWeights")
    record = json.loads((other / "run.json").read_text())
    for stored_token in ("<withheld>", "hidden1"):  # as a record with other rules might have it
        record["flowtrain_launches"][0]["settings"]["token"] = stored_token
        (other / "run.json").write_text(json.dumps(record))
        text = diff_runs(other, base)
        assert causes(text) == ['note was ?[2J?Weights and is now ""']
        assert "the setting token cannot be compared, since it is withheld" in text
        assert "hidden" not in text


def test_a_refused_resume_has_the_same_words():
    changes = {"model": linear(optimizer=injected(0.3)), "dataflow": flow(60), "seed": 1}
    trained(ModelSaver(), model=linear(optimizer=injected(0.1)), max_epoch=1)
    trained(ModelSaver(), **changes, max_epoch=1, log_dir="other")
    with pytest.raises(ValueError, match="another experiment") as refusal:
        trained(ModelSaver(), **changes)
    assert refusal.value.changes == causes(diff_runs("run", "other"))
    assert len(refusal.value.changes) == 3
    trained(ModelSaver(), **changes, resume="anyway")
    history = sections(diff_runs("run", "other"))["History"]
    assert history[1:] == [
        f"run, after step 4: it was resumed, although {phrase}" for phrase in refusal.value.changes
    ]


def test_what_parts_before_the_loss_is_shown_and_a_longer_run_hides_no_hint():
    for name, schedule, epochs in (("a", [(1, 0.9), (2, 0.5)], 3), ("b", [(3, 0.5)], 4)):
        setter = ScheduledHyperParamSetter("momentum", schedule)
        scores = scripted("validation_loss", [1, epochs, 1, 1])
        model = linear(optimizer=injected(momentum=0.9))
        trained(setter, scores, model=model, max_epoch=epochs, log_dir=name)
    text = diff_runs("a", "b")
    assert sections(text)["Losses"][-2:] == [
        "validation_loss first differs at step 8: 3 against 4",
        "momentum first differs at step 8: 0.5 against 0.9",
    ]
    assert text.splitlines()[-1].startswith("Not recorded: the initial weights")


def test_a_score_alone_is_a_difference_and_a_plain_scripts_defaults_are_none(base):
    shutil.copytree(base, "other")
    record = json.loads(Path("other/run.json").read_text())
    record["flowtrain_launches"][0] |= {"command": ["python", "train.py"], "settings": {"lr": 0.1}}
    Path("other/run.json").write_text(json.dumps(record))
    text = diff_runs("other", base)
    assert text.startswith("No difference")
    assert "the setting(s) epochs, flip, note, precision, seed" in text
    shutil.copytree("other", "third")
    for name, error in (("other", 0.1), ("third", 0.2)):
        rows = [json.dumps(row | {"val-error": error}) + "\n" for row in stats_rows(name)]
        Path(name, "stats.jsonl").write_text("".join(rows))
    assert diff_runs("other", "third").startswith("From other to third")


@pytest.mark.slow
def test_a_rollback_a_callback_and_a_cause_that_is_not_recorded():
    def trigger_step(self, metrics):
        if self.global_step == 6 and bad:
            self.trainer.request_rollback(bad.pop(), skip_batches=1)

    def run(folder, *more):
        callbacks = ModelSaver(), hooks(trigger_step=trigger_step), *more
        trained(*callbacks, model=linear(optimizer=injected()), log_dir=folder)

    bad = [6]
    run("rolled")
    run("plain")
    for rate in (0.2, 0.3):
        run(str(rate), ScheduledHyperParamSetter("learning_rate", [(1, rate)]))
    text = diff_runs("plain", "rolled")
    assert causes(text) == ["rolled, after step 5: it was rolled back, and skipped 1 batch(es)"]
    assert "loss first differs at step 6" in text
    assert "callbacks has changed (it now has ScheduledHyperParamSetter" in diff_runs(
        "plain", "0.2"
    )
    text = diff_runs("0.2", "0.3")
    assert "learning_rate first differs at step 5: 0.2 against 0.3" in text
    assert "Nothing that they recorded explains it" in text


def test_other_shapes_and_what_a_notebook_or_a_damaged_run_lacks(cli, monkeypatch):
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
    for width in (8, 9):
        params = {**first_weights(), "table": np.ones(width, "f")}
        model = FunctionalModel(params, linear_forward, classify, injected(width / 100))
        trained(ModelSaver(), model=model, max_epoch=1, log_dir=f"w{width}")
    text = diff_runs("w8", "w9")
    assert "the model has changed: table was float32[8] and is now float32[9]" in text
    assert "2 of 2 layers differ, 1 of them in shape" in text
    assert list(shown_distances(text)) == ["w"]
    assert "table cannot be compared, since the runs do not both" in text
    assert "the script cannot be compared, since w8 had none, as in a notebook" in text
    with large.flipped(Path("w9/checkpoints/step-4/host.safetensors")):
        assert re.search("weights cannot be compared.*is damaged", diff_runs("w8", "w9"))
    shutil.rmtree("w9/checkpoints")
    found = sections(diff_runs("w8", "w9"))
    assert "Weights" not in found
    assert (
        "weights cannot be compared, since w9 has no undamaged checkpoint" in found["Unknown"][-1]
    )
    assert found["Losses"][0].startswith("loss first differs at step 2")
    Path("w9/stats.jsonl").unlink()
    assert "the losses cannot be compared" in diff_runs("w8", "w9")
    status, text = cli("diff", "w8", "w10")
    assert (status, "There is no run in w10" in text) == (1, True)


def test_weights_are_read_an_array_at_a_time(monkeypatch):
    params = {**first_weights(), "a": np.ones(40, "f"), "mask": np.float32([0, -np.inf] * 15)}
    model = FunctionalModel(params, linear_forward, classify, injected())
    trained(ModelSaver(), model=model, max_epoch=1, freeze="mask")
    reads, read = [], stored.read
    monkeypatch.setattr(lazy, "_NUMBERS_READ_TOGETHER", 40)
    monkeypatch.setattr(stored, "read", lambda *x: reads.append([*x[1]]) or read(*x))
    assert "they are the same in 3 layer(s)" in diff_runs("run", "run")
    assert [x for x in reads if x[0] in params] == [["a"], ["a"], ["mask"], ["mask"], ["w"], ["w"]]


@pytest.mark.parametrize(
    "version",
    [pytest.param(x, marks=[pytest.mark.slow] * (x > 1)) for x in released_runs.RUNS],
)
def test_a_run_of_any_format_can_be_compared(version, base):
    shutil.unpack_archive(ROOT / f"tests/checkpoint/format-{version}-runs.tar.gz", filter="data")
    assert diff_runs("skips/run", "skips/run").startswith("No difference")
    text = diff_runs("skips/run", base)
    assert "the model has changed" in text
    assert "loss first differs at step 1" in text
    assert ("from an earlier version of flowtrain" in text) == (version < 6)


@pytest.mark.slow
def test_it_runs_no_script_and_starts_no_accelerator():
    script = write_script("""
        from flowtrain.callbacks import ModelSaver
        shuffled = flow(shuffle=True)
        trained(ModelSaver(), seed=int(sys.argv[2]), log_dir=sys.argv[4], dataflow=shuffled)
    """)
    for seed in "01":
        python(script, "--seed", seed, "--log-dir", f"run{seed}")
    write_script("1 / 0")
    text = python("-m", "flowtrain", "diff", "run0", "run1", JAX_PLATFORMS="cuda").stdout
    assert causes(text) == ["seed was 0 and is now 1"]
    assert "1 of 1 layers differ" in text
