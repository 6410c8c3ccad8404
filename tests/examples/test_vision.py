import io
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

from flowtrain import ParamRestore, Predictor
from flowtrain.dataflow import BatchData, dataset
from tests.examples import support
from tests.examples.support import load, run, run_with_a_break
from tests.helpers import ROOT, assert_identical, idx_bytes, stats_rows, tensorboard

# The first takes a YAML config, and the others need PyTorch.
LEFT_OUT = {"haiku_mlp", "chat", "glue", "lora"}


@pytest.mark.parametrize("name", sorted({x.stem for x in ROOT.glob("examples/*.py")} - LEFT_OUT))
@pytest.mark.slow
def test_an_example_gives_help(name, capsys):
    example = load(name)
    with pytest.raises(SystemExit, match="0"):
        run(example, "--help")
    assert "--log-dir" in capsys.readouterr().out
    assert f"examples/{name}.py" in example.__doc__


@pytest.mark.usefixtures("_fashion_mnist")
@pytest.mark.slow
def test_fashion_mnist_learns_and_notifies(server):
    Path("few").mkdir()
    for prefix, split, count in (("train", "train", 1280), ("t10k", "test", 256)):
        batch = next(iter(BatchData(dataset.FashionMnist(split), count)))
        for name, array in (("images", batch["image"][..., 0]), ("labels", batch["label"])):
            Path(f"few/{prefix}-{name}-idx{array.ndim}-ubyte").write_bytes(idx_bytes(array))
    run_with_a_break(load("fashion_mnist"), "--data", "few", "--notify", server.url)
    assert server.posted()[1]["stats"]["val-error"] < 0.45


def test_ternary_weights_and_gradients_are_the_papers():
    latent, upstream = np.random.default_rng(0).normal(size=(2, 9, 11)).astype(np.float32)
    threshold = 0.05 * abs(latent).max()
    above, below = latent > threshold, latent < -threshold
    assert 0 < (~above & ~below).sum() < 30
    weights, pull = jax.vjp(load("ternarynet").ternarize, latent, 1.5, 0.25)
    np.testing.assert_array_equal(weights, 1.5 * above - 0.25 * below)
    of_latent, of_wp, of_wn = pull(upstream)
    np.testing.assert_allclose(of_latent, upstream * np.select([above, below], [1.5, 0.25], 1))
    np.testing.assert_allclose(
        [of_wp, of_wn], [upstream[above].sum(), -upstream[below].sum()], 1e-5
    )


@pytest.mark.slow
def test_a_ternary_export_has_two_bits_a_weight_and_predicts_the_same(capsys):
    example, size = load("ternarynet"), ("--width", 3)
    options = "--data", support.write_idx("data", 512), "--batch", 8, "--export", "w.npz"
    rows = run_with_a_break(example, "fashion", *size, *options)
    assert rows[-1]["val-error-top1"] < 0.4
    with np.load("w.npz") as export:
        assert {name for name in export if "kernel" in name} == {"Layer_0/kernel", "Dense_0/kernel"}
        assert export["Layer_1/bits"].nbytes == np.ceil(3 * 3 * 3 * 6 / 4)
        assert export["Layer_1/wp"] != 1 != export["Layer_1/wn"]

    images, _ = support.shades(3, np.random.default_rng(0), (28, 28, 1))
    args = example.argparse.Namespace(network="fashion", full_precision=False, width=3)
    sources = "run", example.unpack(Path("w.npz"))
    logits = [Predictor(example.Model(args), ParamRestore(s))({"image": images}) for s in sources]
    assert_identical(*logits)
    Image.fromarray(images[2, ..., 0]).save("bright.png")
    run(example, "fashion", *size, "--load", "w.npz", "--run", "bright.png")
    assert f"bright.png: {logits[0][2].argmax()} (" in capsys.readouterr().out


@pytest.mark.slow
def test_alexnet_trains_validates_and_classifies_real_jpegs(real_data, server, capsys):
    example, data = load("ternarynet"), support.write_ilsvrc("data", real_data)
    options = "--data", data, "--batch", 8, "--notify", server.url, "--log-dir", "run"
    run(example, "alexnet", "--width", 8, "--epochs", 2, *options)
    last = stats_rows()[-1]
    assert server.posted()[-1]["stats"] == {k: v for k, v in last.items() if "val-error" in k}
    files = sorted(Path(data, "val").iterdir())
    run(example, "alexnet", "--width", 8, "--load", "run", "--run", *files)
    lines = [line for line in capsys.readouterr().out.splitlines() if ".JPEG: " in line]
    top5 = np.array([re.findall(r"(\d+) \(", line) for line in lines], int)
    assert last["val-error-top5"] == 1 - (top5 == np.arange(8)[:, None]).any(1).mean()


@pytest.mark.slow
def test_resnet_learns_and_resumes():
    options = "--data", support.write_idx("data", 256), "--depth", 8, "--width", 4, "--batch", 8
    rows = run_with_a_break(load("resnet"), "fashion", *options)
    assert rows[-1]["val-error"] < 0.1
    assert rows[0]["learning_rate"] == 0 < rows[-1]["learning_rate"] < 1e-3


@pytest.mark.parametrize(
    ("data", "depth", "width", "count"),
    [
        ("ilsvrc12", 18, 64, 11_689_512),
        ("ilsvrc12", 50, 64, 25_557_032),
        ("cifar10", 20, 16, 272_474),
    ],
)
def test_a_resnet_has_the_known_number_of_parameters(data, depth, width, count):
    example = load("resnet")
    nnx, side = example.nnx, 224 if data == "ilsvrc12" else 32

    def traced():
        net = example.ResNet(data, depth, width, nnx.Rngs(0))
        return nnx.state(net, nnx.Param), net(np.zeros((2, side, side, 3), np.float32))

    params, logits = jax.eval_shape(traced)
    assert sum(array.size for array in jax.tree.leaves(params)) == count
    assert logits.shape == (2, 1000 if data == "ilsvrc12" else 10)


@pytest.mark.slow
def test_the_gan_trains_both_networks_and_logs_grids():
    rows = run_with_a_break(load("gan"), "--data", support.write_idx("data"))
    assert rows[-1]["critic_loss"] < 2 * np.log(2)
    events = tensorboard().Images("samples")
    first, second = (np.array(Image.open(io.BytesIO(e.encoded_image_string))) for e in events)
    assert first.shape == (224, 224)
    assert (first != second).any()
