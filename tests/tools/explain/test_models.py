"""`flowtrain explain` on other models and data, and its own mistakes."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import ROOT, python, write_script

SCRIPT = """
import jax.numpy as jnp
from flowtrain import Weighted
from flowtrain.callbacks import ModelSaver
from flowtrain.dataflow import *

data, options, callbacks = arrays(), {{}}, [ModelSaver()]
ds = None
def extra(params, batch):
    return 0.0
{}
def forward(params, batch, ctx):
    return {{"logits": batch["x"] @ params["w"] + jnp.reshape(extra(params, batch), (-1, 1))}}

def get_config():
    flow = BatchData(ds or DataFromArrays(data), 16)
    return trainer(*callbacks, **{{"model": linear(forward=forward), "dataflow": flow, **options}})
"""


@pytest.fixture
def explained(cli):
    def run(text, *flags, fails=True):
        write_script(SCRIPT.format(text))
        if fails:
            with pytest.raises(FloatingPointError):
                cli("run", "script.py")
        else:
            assert cli("run", "script.py")[0] == 0
        status, out = cli("explain", "run", *flags)
        assert status == 0, out
        return out

    return run


def examples(out):
    return [int(number) for number in re.findall(r"  example (\d+)", out)]


WRAPPERS = {
    "jit": "jax.jit(bad)(x)",
    "remat": "jax.checkpoint(bad)(x)",
    "scan": "jax.lax.scan(lambda c, row: (c + bad(row), c), 0 * x, jnp.stack([1 + 0 * x, x]))[0]",
    "while": "jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, bad(x)), (0, x))[1]",
    "cond": "jax.lax.cond(x.sum() < 1e9, bad, jnp.log1p, x)",
    "vmap": "jax.vmap(bad)(x)",
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_it_looks_inside_loops_and_calls(explained, wrapper):
    out = explained(f"""
data["v"] = np.where(np.isin(np.arange(64), [35, 41]), -4.0, 1.0)
def bad(x):
    return jnp.sqrt(x)
def extra(params, batch):
    x = batch["v"]
    return {WRAPPERS[wrapper]}
""")
    assert re.search(r"sqrt\(-4\) gives nan in float32\n  at \S+script.py:\d+, in bad\n", out)
    assert examples(out) == [35, 41]


def test_a_nan_that_where_discards_but_the_gradient_does_not(explained):
    out = explained("""
data["v"] = np.where(np.arange(64) == 20, -1.0, 1.0)
def extra(params, batch):
    x = batch["v"] * (1 + params["w"][0, 0] ** 2)
    return jnp.where(x > 0, jnp.sqrt(x), 0)
""")
    assert "It arose in the gradient." in out
    assert "  sqrt(-" in out
    assert examples(out) == [20]


def test_a_mask_is_not_blamed_but_a_row_that_it_hides_whole_is(explained):
    out = explained("""
data["keep"] = np.arange(4) < np.where(np.arange(64) == 50, 0, 2)[:, None]
def extra(params, batch):
    scores = jnp.where(batch["keep"], batch["x"], -jnp.inf)
    return jax.nn.softmax(scores)[:, 0]
""")
    assert "sub(-inf, -inf) gives nan" in out
    assert "jax.nn.softmax(scores)" in out
    assert examples(out) == [50]


def test_padding_of_nan_is_not_blamed(explained):
    out = explained("""
data["padded"] = np.where(np.arange(64) % 2, np.nan, 1.0)
data["v"] = np.where(np.arange(64) == 22, 0.0, 1.0)
def extra(params, batch):
    return jnp.nan_to_num(batch["padded"]) / batch["v"]
""")
    assert "div(1, 0) gives inf" in out
    assert examples(out) == [22]


def test_an_image_is_named_by_its_file(explained):
    from PIL import Image

    for number in range(32):
        Image.new("RGB", (2, 2), (0 if number == 9 else 200,) * 3).save(f"{number}\x1b.png")
    out = explained("""
ds = ImageFromFile([f"{i}\\x1b.png" for i in range(32)], True, labels=[0] * 32)
ds = MapData(ds, lambda p: {"x": p["image"][..., 0].ravel() / 200, "label": p["label"]})
def extra(params, batch):
    return 1 / batch["x"].sum(1)
""")
    assert examples(out) == [9]
    assert "9?.png), in row" in out


@pytest.mark.slow
def test_a_state_that_went_bad_long_before_it_was_noticed(explained):
    out = explained("""
data["v"] = np.where(np.arange(64) == 17, -1.0, 1.0)
class Model(Mlp):
    def init_extra(self, params, batch):
        return {"total": 0.0}
    def update_extra(self, extra, step):
        return {"total": extra["total"] + jnp.log(step.batch["v"]).sum()}
options["model"] = Model("nnx")
""")
    assert "The run diverged at step 4." in out
    assert "Step 2 is the first" in out
    assert "The extra state total is not finite." in out
    assert examples(out) == [17]


def test_a_stock_optimizer_is_named_by_its_own_line(explained):
    out = explained("""
data["x"][:, 0] = 0
options["model"] = linear(optimizer=optax.adam(0.1, eps=0.0))
""")
    assert "It arose in the update." in out
    assert re.search(r"div\(-?0, 0\) gives nan in float32\n  at \S+optax", out)


def test_weights_that_are_bad_from_the_start(explained):
    out = explained("""
weights = {"w": np.full((4, 3), np.nan, np.float32)}
options["model"] = FunctionalModel(weights, linear_forward, classify, optax.sgd(0.1))
""")
    assert "The run began with NaN or infinity in params/w." in out


def test_the_figures_of_a_step_are_those_of_numpy(explained):
    from tests.helpers import arrays, first_weights, numpy_loss

    out = explained(
        """
def loss(outputs, batch, ctx):
    return {"loss": Weighted(classify(outputs, batch, ctx)["loss"], 1.0)}
options["model"] = linear(loss)
""",
        "--step",
        1,
        fails=False,
    )
    x, label = arrays()["x"][:16], arrays()["label"][:16]
    logits = x @ first_weights()["w"]
    losses = numpy_loss(logits, label)
    assert examples(out) == np.argsort(-losses)[:8].tolist()
    assert f"loss {losses.max():.4g}" in out
    errors = np.exp(logits) / np.exp(logits).sum(1, keepdims=True) - np.eye(3)[label]
    assert f"w  norm {np.linalg.norm(x.T @ errors / 16):.4g}" in out


def test_a_mean_loss_still_gives_the_gradients(explained):
    text = 'options["model"] = linear(lambda *a: {"loss": classify(*a)["loss"].mean()})'
    out = explained(text, "--step", 5, fails=False)
    assert "make loss() return a value for each" in out
    assert "w  norm" in out


def test_an_edited_script_is_reported_and_mistakes_are_refused(explained, cli):
    explained("", fails=False)
    write_script(SCRIPT.format('data["x"] *= 2'))
    status, out = cli("explain", "run", "--step", 6)
    assert status == 0
    assert "The script has been edited" in out
    assert "The replay differs from the run: at step 5" in out
    for arguments, message in [
        (["run", "--step", 9], "has taken 8 steps"),
        (["nowhere"], "is not the folder of a run"),
    ]:
        status, out = cli("explain", *arguments)
        assert (status, message in out, "Traceback" in out) == (1, True, False)
    Path("script.py").rename("moved.py")
    assert "There is no Python script" in cli("explain", "run")[1]
    assert cli("explain", "run", "--", "flowtrain", "run", "moved.py")[0] == 0


@pytest.mark.slow
def test_the_how_tos_commands_print_what_it_shows():
    page = (ROOT / "docs/how-to/debug.md").read_text()
    script, command, shown = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:3]
    Path("train.py").write_text(script)
    assert "flowtrain explain" in python("-m", "flowtrain", "run", "train.py", check=False).stderr
    out = python("-m", *command.split()).stdout.replace(f"{Path.cwd()}/", "")
    assert set(shown.splitlines()) - set(out.splitlines()) == {"..."}
