"""A `torch.nn.Module` as the network, against a hand-written PyTorch loop."""

import copy
import dataclasses
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

from flowtrain import ParamRestore, Predictor, ShardedTrainer, export_weights
from flowtrain.callbacks import InferenceRunner, LayerStats, ModelSaver, ScalarStats, Unfreeze
from tests.helpers import (
    Crash,
    assert_close,
    assert_identical,
    config,
    crash_at,
    history,
    python,
    stats_rows,
    trained,
    trainer,
)
from tests.model.torch_support import (
    Wrapped,
    assert_same_state,
    assert_trains_alike,
    in_pytorch,
    state_of,
    tensors,
    torch,
)

nn, prune = torch.nn, pytest.importorskip("torch.nn.utils.prune")
BATCHES = [{"x": x} for x in np.random.default_rng(0).normal(size=(3, 8, 4)).astype(np.float32)]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Net(nn.Module):
    """It has statistics, a frozen weight, a tied one, and a buffer that is not saved."""

    def __init__(self, norm=nn.BatchNorm1d, dropout=0.0):
        super().__init__()
        self.first, self.norm, self.drop = nn.Linear(4, 4), norm(4), nn.Dropout(dropout)
        self.last = nn.Linear(4, 4)
        self.last.weight = self.first.weight
        self.first.bias.requires_grad_(False)
        self.register_buffer("scale", torch.tensor([1, 0.5, 2, 1]), persistent=False)

    def forward(self, x):
        return self.last(self.drop(self.norm(self.first(x)).tanh())) * self.scale


class Calling(nn.Linear):
    def __init__(self, fn):
        super().__init__(4, 4)
        self.fn = fn
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        return self.fn(self, super().forward(x))


@pytest.mark.parametrize("devices", [1, 2])
def test_it_trains_as_in_pytorch_and_leaves_the_users_module_alone(devices):
    module = Net().eval()  # as from_pretrained leaves it
    before = copy.deepcopy(module)
    run, expected = assert_trains_alike(Wrapped(module), BATCHES, devices=devices)
    assert run.frozen == {"first.bias"}
    assert_close(run.predict(BATCHES[0]), expected(tensors(BATCHES[0])["x"]).detach().numpy() ** 2)
    result = run.module()
    assert (type(result), result.training) == (Net, False)
    assert result.last.weight is result.first.weight
    assert [x.requires_grad for x in result.first.parameters()] == [True, False]
    assert result.norm.num_batches_tracked.dtype == torch.int64
    assert_same_state(module, before, 0)
    assert not module.training


def fsdp(**options):
    return ShardedTrainer(config(**options), 2, fsdp=2)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"accumulate": 2, "remat": True, "make": fsdp}, 1e-5),
        ({"devices": 2, "per_device": True, "steps_per_call": 2}, 1e-5),
        ({"precision": "bf16"}, 2e-2),
        ({"precision": "fp16"}, 2e-3),
    ],
)
def test_the_steps_options_change_only_the_rounding(options, tolerance, monkeypatch):
    monkeypatch.setattr("flowtrain.parallel.sharding.SMALL", 1)
    assert_trains_alike(Wrapped(Net(nn.LayerNorm)), BATCHES, tolerance, **options)


def test_16_bits_are_pytorchs_autocast_and_only_frozen_weights_stay_narrow():
    seen = set()

    def note(self, y):
        with torch.autocast("cuda", enabled=False):
            seen.add((y.dtype, (self.weight @ self.weight).dtype))
        return y

    module = Calling(note).bfloat16()
    module.bias.requires_grad_(False)
    run, _ = assert_trains_alike(Wrapped(module), BATCHES)
    assert {name: x.dtype for name, x in run.params.items()} == {"weight": "f4", "bias": "bfloat16"}
    assert seen == {(torch.float32, torch.float32)}
    trained(model=Wrapped(module), dataflow=BATCHES, precision="bf16", log_dir="narrow")
    assert (torch.bfloat16, torch.float32) in seen


def test_dropout_differs_by_call_step_and_seed_but_not_by_devices_and_is_off_in_evaluation():
    def codes(net, batch):
        masks = [net[1](jnp.ones(22)) > 0 for _ in range(2)]
        return jnp.stack(masks) @ 2.0 ** jnp.arange(22)

    class Model(Wrapped):
        def loss(self, outputs, batch, ctx):
            return {"loss": 0.0, "a": outputs[0], "b": outputs[1]}

    def masks(**options):
        model = Model(nn.Sequential(nn.Linear(1, 1), nn.Dropout(0.5)), codes)
        run = trained(model=model, dataflow=BATCHES, max_epoch=1, **options)
        assert run.predict(BATCHES[0]).tolist() == [2**22 - 1] * 2
        return history(run, "a") + history(run, "b")

    first = masks()
    assert len({*first, *masks(seed=1)}) == 12
    assert masks(devices=2) == first


def test_new_weights_come_from_the_runs_seed_and_pytorchs_generator_is_left_alone():
    def weights(seed):
        return trainer(model=Wrapped(Net), dataflow=BATCHES, seed=seed).params

    generator, first = torch.get_rng_state(), weights(0)
    assert torch.get_rng_state().equal(generator)
    torch.manual_seed(5)
    assert_identical(weights(0), first)
    assert (weights(1)["first.weight"] != first["first.weight"]).all()


@pytest.mark.slow
def test_a_flax_run_imports_no_pytorch_and_the_seed_holds_if_build_is_first_to_import():
    code = """
        from tests.helpers import *
        class Model(Mlp):
            def build(self, rngs):
                import torch
                return torch.nn.Linear(4, 3)
        trained(model=Mlp(), max_steps=1)
        assert "torch" not in sys.modules
        print(trainer(model=Model("nnx"), log_dir="other").params["bias"].tolist())
    """
    out = python("-c", textwrap.dedent(code)).stdout
    assert out.splitlines()[-1] == str(nn.Linear(4, 3).bias.tolist())


def test_a_resume_is_exact_and_the_callbacks_and_exports_work():
    def run(*more, log_dir):
        runner = InferenceRunner(BATCHES, ScalarStats("loss"))
        callbacks = (
            ModelSaver(),
            runner,
            LayerStats(every=3),
            Unfreeze("first.bias", after_epoch=1),
            *more,
        )
        model = Wrapped(lambda: Net(dropout=0.3), optimizer=optax.adam(0.01))
        return trained(*callbacks, model=model, dataflow=BATCHES, log_dir=log_dir, ema_decay=0.5)

    with pytest.raises(Crash):
        run(crash_at(5), log_dir="run")
    resumed, unbroken = run(crash_at(99), log_dir="run"), run(log_dir="unbroken")
    assert_identical(state_of(resumed.module()), state_of(unbroken.module()))
    assert not resumed.frozen
    assert any(name.endswith("/norm") for row in stats_rows() for name in row)

    averaged = resumed.module()
    assert not averaged.last.bias.equal(resumed.module(averaged=False).last.bias)
    assert_same_state(Predictor(Wrapped(Net), ParamRestore("run")).module(), averaged, 0)
    export_weights("run", "weights.safetensors")
    exported = load_file("weights.safetensors")
    assert_close(
        *([x[name] for name in exported if name != "scale"] for x in (exported, state_of(averaged)))
    )


def test_a_state_dict_loads_under_its_own_names():
    source = Net()
    restore = ParamRestore(
        {name: x.numpy() for name, x in source.state_dict().items()}, strict=True
    )
    run = trainer(model=Wrapped(Net()), dataflow=BATCHES, session_init=restore)
    assert_same_state(run.module(), source, 0)


def test_freeze_batch_norm_holds_pytorchs_layers():
    class Held(Net):
        def train(self, mode=True):
            super().train(mode).norm.eval()
            return self

    module = Net()
    run = trained(
        model=Wrapped(module), dataflow=BATCHES, freeze=r"^norm\.", freeze_batch_norm=True
    )
    module.__class__ = Held
    module.norm.requires_grad_(False)
    assert_same_state(run.module(), in_pytorch(Wrapped(module), BATCHES * 2)[0])


def test_forward_reaches_submodules_methods_tensors_and_settings():
    def run(net, batch):
        x = net[0].forward(batch["x"]) @ net[1].weight.T / net[1].in_features
        with torch.no_grad():
            target = net(batch["x"])
        return (x - target) ** 2 + sum((p**2).sum() for p in net.parameters()) / len(net)

    assert_trains_alike(Wrapped(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), run), BATCHES)


def test_a_script_that_turns_gradients_off_still_trains():
    model = Wrapped(Net())
    with torch.inference_mode():
        run = trained(model=model, dataflow=BATCHES, max_epoch=1)
    assert_same_state(run.module(), in_pytorch(model, BATCHES)[0])


def test_views_and_changes_in_place_follow_pytorch_also_in_their_gradients():
    def fn(self, y):
        early, out = y[:, 1:3], torch.zeros(len(y), 6)
        y += 1
        y.T[1].mul_(2)
        out[:, ::2] = y[:, :3]
        out[:, 1] += early.sum(1)
        out[out < 0] = 0.25
        y.data[:, 0].sign_()
        out[:, 5].copy_((y.detach() * y).mean(1))
        with torch.no_grad():
            out[:, 3] += y[:, 3]
            self.count += y.mean()
        flags = torch.zeros(2, 3, dtype=torch.bool)
        flags[0, 1:] = y[0, :2] > 1
        return (
            (out * flags.view(-1) + out + y[:, :1]).unsqueeze_(0) * int(torch.arange(3).sum()) / 9
        )

    assert_trains_alike(Wrapped(Calling(fn)), BATCHES)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def replace_data(self, y):
    self.count.data = y.mean()
    return y


def hook_on_gradient(self, y):
    y.register_hook(torch.neg)
    return y


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda self, y: torch.linalg.matrix_exp(y[:4]), "operation aten.linalg_matrix_exp"),
        (lambda self, y: y if y.sum() > 0 else -y, "control flow"),
        (lambda self, y: y[y > 0], "control flow or shapes"),
        (lambda self, y: y if torch.rand([]) < 0.1 else -y, "layerdrop"),
        (lambda self, y: Reversed.apply(y), "torch.autograd.Function"),
        (lambda self, y: y * self.bias.data.clamp_(0, 1), "parameter 'bias' in place"),
        (hook_on_gradient, "hook"),
        (replace_data, r"x\.copy_\(y\)"),
    ],
)
def test_what_cannot_be_converted_is_named_before_the_first_step(fn, message):
    run = trainer(model=Wrapped(Calling(fn)), dataflow=BATCHES)
    with pytest.raises(NotImplementedError, match=message):
        run.train()
    assert not Path("run/checkpoints").exists()


def test_a_custom_gradient_is_no_obstacle_where_none_passes():
    module = Calling(lambda self, y: y * Reversed.apply(y.detach()))
    assert_trains_alike(Wrapped(module), BATCHES, 1e-4)


def with_hook():
    module = nn.Linear(4, 4)
    module.register_full_backward_hook(lambda *_: None)
    return Wrapped(module)


def sharing_memory():
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    module[1].weight.data = module[0].weight.data
    return Wrapped(module)


def setting_buffer(name, first):
    module = Calling(lambda self, y: self.register_buffer(name, y.mean().detach()) or y)
    module.register_buffer(name, first)
    return Wrapped(module)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: Wrapped(nn.LazyLinear(3)), "weight, bias have no values yet"),
        (lambda: Wrapped(torch.jit.script(nn.Linear(4, 3))), "TorchScript"),
        (with_hook, "hook"),
        (sharing_memory, "b.weight = a.weight"),
        (lambda: setting_buffer("late", None), "creates or removes the buffer late"),
        (lambda: setting_buffer("mean", torch.tensor(0)), "'mean' starts as int32"),
        (lambda: setting_buffer("big", torch.tensor(2**33)), "JAX_ENABLE_X64"),
        (lambda: Wrapped(Net(), lambda net, b: jax.checkpoint(lambda x: net(x))(b["x"])), "remat"),
        (lambda: Wrapped(Calling(lambda m, y: y.index_select(1, torch.arange(5)))), "axis of 4"),
    ],
)
def test_a_module_that_would_train_wrongly_is_refused(model, message):
    with pytest.raises((ValueError, TypeError, IndexError, NotImplementedError), match=message):
        trained(model=model(), dataflow=BATCHES)


def test_a_negative_label_gives_nan_and_is_not_taken_for_the_last_class():
    module = Calling(lambda self, y: nn.functional.cross_entropy(y, -(y[:, 0] < 99).long()))
    assert np.isnan(trainer(model=Wrapped(module), dataflow=BATCHES).predict(BATCHES[0]))


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    penalty: torch.Tensor


class Tangled(nn.Module):
    """Lambdas and hooks that mention `self`, and weights that hooks compute."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.utils.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4)
        self.last, self.kept = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5), {}
        self.body = lambda x: self.norm(self.first(x))
        self.norm.register_forward_hook(lambda layer, x, y: self.kept.update(features=y))
        self.norm.bias.requires_grad_(False)

    def forward(self, x):
        self.body(x)
        self.last.bias.requires_grad_(False)
        penalty = sum((p**2).sum() for p in self.parameters() if p.requires_grad)
        logits = self.last(self.kept["features"])
        return Result(torch.distributions.Normal(logits, 2.0).log_prob(x), penalty)


def test_closures_hooks_and_requires_grad_mean_what_they_do_in_pytorch():
    def run(net, batch):
        result = net(batch["x"])
        return result.penalty / 10 - result.logits

    theirs, x = Tangled(), torch.tensor(BATCHES[0]["x"])
    torch.manual_seed(0)
    ours = trained(model=Wrapped(Tangled(), run), dataflow=BATCHES, max_epoch=1).module()
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1)
    for batch in BATCHES:
        optimizer.zero_grad()
        run(theirs, tensors(batch)).mean().backward()
        optimizer.step()
    assert_same_state(ours, theirs)
    assert_close(ours(x).logits.detach().numpy(), theirs.eval()(x).logits.detach().numpy())


def test_a_teacher_has_its_own_weights_and_mode_beside_the_student():
    class Model(Wrapped):
        def forward(self, net, batch, ctx):
            halved = jax.tree.map(lambda x: x / 2, ctx.params)
            return (
                ctx.call(halved, lambda teacher: net(batch["x"]) - teacher(batch["x"]), False) ** 2
            )

    def by_hand(net, batch):
        teacher = copy.deepcopy(net).eval()
        halved = {name: x.detach() / 2 for name, x in teacher.named_parameters()}
        return (net(batch["x"]) - torch.func.functional_call(teacher, halved, batch["x"])) ** 2

    module = Net()
    run = trained(model=Model(module), dataflow=BATCHES, max_epoch=1)
    assert_same_state(run.module(), in_pytorch(Wrapped(module, by_hand), BATCHES)[0])
