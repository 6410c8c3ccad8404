"""Where pretrained weights come from, and what is refused on the way."""

import hashlib
import json
import re
import shutil
from pathlib import Path
from urllib.parse import unquote

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from flowtrain import (
    FunctionalModel,
    ParamRestore,
    Predictor,
    SaverRestore,
    ShardedTrainer,
    SmartInit,
    export_weights,
)
from flowtrain.callbacks import ModelSaver
from flowtrain.checkpoint.checkpoint import Checkpoint
from tests.helpers import (
    Mlp,
    arrays,
    assert_close,
    assert_identical,
    config,
    python,
    trained,
    trainer,
    write_script,
)
from tests.weights.pretrained import Net, normal, predict, random, write_shards

X, WEIGHTS = normal(3, 4), random(kernel=(4, 8), bias=(8,))
EXPECTED = X @ WEIGHTS["kernel"] + WEIGHTS["bias"]
INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00002.safetensors"


def dense(rngs):
    return nn.Dense(8)


def loaded(value, dtype, source=None, **options):
    """`value` as a weight of that dtype holds it."""
    params = {"w": np.zeros(np.shape(value), dtype)}
    model = FunctionalModel(params, lambda p, x, ctx: p["w"][None], None, None)
    restore = ParamRestore(source or {"w": value}, **options)
    return Predictor(model, restore, devices=1)(np.zeros(1))[0]


def test_shards_an_index_and_a_folder_with_one_file():
    write_shards("sharded", WEIGHTS)
    export_weights("sharded", "step-5/model.safetensors")
    export_weights(WEIGHTS, "peft/adapter_model.safetensors")
    for source in ("sharded", f"sharded/{INDEX}", "step-5", "peft"):
        assert isinstance(SmartInit(source), ParamRestore)
        assert_close(predict(dense, X, source), EXPECTED)


def test_a_turned_kernel_goes_into_its_shards():
    folder = write_shards(
        "sharded", {"weight": WEIGHTS["kernel"].T.copy(), "bias": WEIGHTS["bias"]}
    )
    init = ParamRestore(folder, layout="torch", strict=True)
    run = ShardedTrainer(config(model=Net(dense), session_init=init), fsdp=8)
    assert run.state.params["kernel"].addressable_shards[0].data.shape == (4, 1)
    assert_identical(run.params, WEIGHTS)


def test_a_run_that_holds_an_export_is_still_a_run():
    run = trained(ModelSaver())
    export_weights({"w": np.zeros((4, 3))}, "run/model.safetensors")
    assert isinstance(SmartInit("run"), SaverRestore)
    assert_identical(trainer(session_init=ParamRestore("run"), log_dir="new").params, run.params)


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
DAMAGE = {
    f"lacks 1 of the 2 shards.*{SHARD}": lambda f: (f / SHARD).unlink(),
    "Git LFS pointer.*git lfs pull": lambda f: (f / SHARD).write_text(POINTER),
    f"{SHARD}: it is damaged": lambda f: (f / SHARD).write_bytes((f / SHARD).read_bytes()[:-1]),
    f"'bias' is in {SHARD}, but it is not": lambda f: save_file({"b": X}, f / SHARD),
    f"shards, but not their {INDEX}": lambda f: (f / INDEX).unlink(),
    'must be JSON with a "weight_map"': lambda f: (f / INDEX).write_text("{}"),
    "outside its folder": lambda f: (f / INDEX).write_text('{"weight_map": {"a": "../a"}}'),
    "Pass the path of the one": lambda f: save_file(WEIGHTS, f / "model.safetensors"),
    "has pytorch_model.bin, but no.*convert": lambda f: (
        [path.unlink() for path in list(f.iterdir())] and (f / "pytorch_model.bin").touch()
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_folder_names_the_cause(message):
    DAMAGE[message](write_shards("sharded", WEIGHTS))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        export_weights("sharded", "w.npz")


@pytest.mark.parametrize("kind", [str, Path])
def test_other_urls_are_refused_by_their_scheme(kind):
    url = kind("ftp://key:secret@host/w.safetensors")
    for use in (ParamRestore, SaverRestore, SmartInit, lambda url: export_weights(WEIGHTS, url)):
        with pytest.raises(ValueError, match=r"^ftp:// is not supported") as caught:
            use(url)
        assert "secret" not in str(caught.value)
    with pytest.raises(ValueError, match="hf:// is not supported"):
        export_weights(WEIGHTS, kind("hf://me/model/w.safetensors"))
    with pytest.raises(ValueError, match="Write hf://owner/model"):
        ParamRestore(kind("hf://gpt2"))
    assert repr(SmartInit(kind("hf://me/model@v1/"))) == "ParamRestore('hf://me/model@v1')"
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_the_hub_is_asked_for_the_weights_alone_and_not_by_a_resumed_run(server):
    commits = {"main": "a" * 40, "refs/pr/1": "b" * 40}
    write_shards(commits["main"], {"w": normal(4, 3), "other": X})
    export_weights({"w": normal(4, 3, seed=1)}, f"{commits['refs/pr/1']}/small/w.safetensors")
    adapter = Path(commits["main"], "tuned/adapter_model.safetensors")
    export_weights({"fc.lora_B.weight": X}, adapter)
    adapter.with_name("adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 8}))

    def hub(request):
        match = re.fullmatch("/me/model/resolve/([^/]+)/(.+)", request.path)
        if not match:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        commit = commits.get(unquote(match[1]), match[1])
        if not (file := Path(commit, match[2])).exists():
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        data = file.read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}
        return 200, headers | {"Content-Length": len(data)}, data * (request.method == "GET")

    server.respond = hub
    server._server.RequestHandlerClass.do_HEAD = server._server.RequestHandlerClass.do_GET
    script = """
        import shutil, huggingface_hub, pytest
        from flowtrain import ParamRestore, SmartInit, export_weights
        from flowtrain.callbacks import ModelSaver

        export_weights("hf://me/model@refs/pr/1/small/w.safetensors", "pr.safetensors")
        export_weights("hf://me/model/tuned", "tuned.safetensors")
        trained(ModelSaver(), session_init=SmartInit("hf://me/model"), max_epoch=1)
        with pytest.raises(FileNotFoundError, match="no hf://me/other.*hf auth login"):
            export_weights("hf://me/other", "w.npz")
        with pytest.raises(FileNotFoundError, match="has no big/model.safetensors or"):
            export_weights("hf://me/model/big", "w.npz")
        huggingface_hub.constants.HF_HUB_OFFLINE = True
        export_weights("hf://me/model", "cached.safetensors")
        shutil.rmtree("home")
        assert trained(session_init=SmartInit("hf://me/model")).global_step == 8
        with pytest.raises(FileNotFoundError, match="cannot be reached"):
            export_weights("hf://me/model", "w.npz")
    """
    local = {"HF_ENDPOINT": server.url, "HF_HOME": "home", "HF_HUB_CACHE": "home/hub"}
    python(write_script(script), HF_HUB_DISABLE_XET="1", HF_HUB_OFFLINE="0", **local)
    assert_identical(load_file("pr.safetensors"), {"w": normal(4, 3, seed=1)})
    assert_identical(load_file("tuned.safetensors"), {"fc.lora_B.weight": 2 * X})
    assert_identical(load_file("cached.safetensors"), {"w": normal(4, 3), "other": X})
    assert f"/me/model/resolve/{commits['main']}/{SHARD}" in [r.path for r in server.requests]


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8, jnp.uint32, bool])
def test_narrow_types_load_as_they_are_or_widened(dtype):
    value = np.array([[0, 1], [3, 12]]).astype(dtype)
    export_weights({"w": value, "empty": np.zeros((0, 2))}, "w.safetensors")
    assert_identical(loaded(value, np.float32, "w.safetensors"), value.astype(np.float32))
    if dtype is not bool:  # which is no parameter
        assert_identical(loaded(value, dtype, "w.safetensors"), value)


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        ([1, 0.5], np.int8, "does not fit in int8: it holds 0.5"),
        ([np.nan], np.int32, "does not fit in int32"),
        ([200], np.int8, "does not fit in int8"),
        (np.int8([-1]), np.uint8, "does not fit in uint8"),
        ([2**40], np.int32, "does not fit in int32"),
        (np.array([1e5], jnp.bfloat16), np.float16, "overflows float16"),
        ([500.0], jnp.float8_e4m3fn, "overflows float8"),
        ([1j], np.float32, "is complex"),
    ],
)
def test_a_lossy_cast_is_refused(value, dtype, message):
    with pytest.raises(ValueError, match=f"'w' {message}"):
        loaded(np.array(value), dtype)


def test_casts_that_only_round_are_taken():
    assert loaded(np.array([-3.0, 127]), np.int8).tolist() == [-3, 127]
    assert loaded(np.array([1.001, -np.inf]), jnp.bfloat16).tolist() == [1, -np.inf]


def test_quantised_values_are_not_taken_without_their_scale():
    source = {"w": np.int8([2, 4]), "w_scale": np.float32(0.25)}
    with pytest.raises(ValueError, match=r"quantised.*'w_scale'"):
        loaded([0, 0], np.float32, source)
    options = {"rename": {"_scale": ""}, "transform": {"w": np.multiply}}
    assert loaded([0, 0], np.float32, source, **options).tolist() == [0.5, 1]


class Tied(nnx.Module):
    def __init__(self, rngs):
        self.first, self.second = (nnx.Linear(4, 4, use_bias=False, rngs=rngs) for _ in "12")
        self.second.kernel = self.first.kernel

    def __call__(self, x):
        return self.second(self.first(x))


def test_a_tied_weight_loads_under_either_name_or_both():
    w = normal(4, 4)
    for names in (["first"], ["second"], ["second", "first"]):
        source = {f"{name}.weight": w for name in names}
        assert_close(predict(Tied, X, source, layout="torch"), X @ w.T @ w.T)
    source = {"second/kernel": w + 1, "first/kernel": w}
    with pytest.raises(ValueError, match=r"ties 'first/kernel' to.*ignore=\['second/kernel'\]"):
        predict(Tied, X, source)
    assert_close(predict(Tied, X, source, ignore=["second/kernel"]), X @ w @ w)


def test_a_name_that_safetensors_dropped_for_a_tie_is_found():
    save_file({"head": X}, "w.safetensors", metadata={"w": "head", "format": "pt"})
    assert_identical(loaded(X, np.float32, "w.safetensors"), X)


def test_strict_and_a_frozen_weight_that_is_not_loaded():
    def start(freeze, **options):
        init = ParamRestore({"bias": WEIGHTS["bias"]}, **options)
        return trainer(model=Net(dense), session_init=init, freeze=freeze).params["bias"]

    with pytest.raises(ValueError, match="lacks kernel, which strict=True refuses"):
        start((), strict=True)
    with pytest.raises(ValueError, match=r"lacks kernel, which would stay frozen.*ignore="):
        start("kernel")
    assert_close(start("bias"), WEIGHTS["bias"])
    assert_close(start("kernel", ignore="kernel"), WEIGHTS["bias"])


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_statistics_that_are_held_must_be_loaded(kind):
    init = ParamRestore({"norm/scale": np.ones(8), "norm/bias": np.zeros(8)})
    options = {"model": Mlp(kind), "session_init": init, "freeze": "norm"}
    assert trainer(**options).frozen == {"norm/scale", "norm/bias"}
    with pytest.raises(ValueError, match=r"norm/mean.*would stay frozen"):
        trainer(freeze_batch_norm=True, **options).train()


def test_integers_that_differ_are_not_averaged():
    for number in (1, 2):
        np.savez(f"{number}.npz", kernel=np.full(3, number, np.int8))
    with pytest.raises(ValueError, match="Cannot average 'kernel': it holds integers"):
        export_weights(["1.npz", "2.npz"], "mean.npz")


def test_an_adapter_is_exported_alone_and_restored_on_its_base(monkeypatch):
    run = trained(ModelSaver(), model=Mlp(), freeze="hidden")
    export_weights("run", "base.safetensors", only=["hidden", "norm", "head/bias"])
    read, names = Checkpoint.read, []

    def noting(*args, **options):
        names.extend(found := read(*args, **options))
        return found

    monkeypatch.setattr(Checkpoint, "read", noting)
    export_weights("run", "head.safetensors", only="^head/")
    assert names == sorted(load_file("head.safetensors")) == ["head/bias", "head/kernel"]
    names.clear()
    assert trainer(
        model=Mlp(), session_init=ParamRestore("run", ignore="[^l]$"), log_dir="a"
    ).params
    assert names == ["head/kernel", "hidden/kernel"]

    base = ParamRestore("base.safetensors", transform={"head/bias": np.zeros_like})
    both = Predictor(Mlp(), ParamRestore("head.safetensors", base=base))
    assert_close(both(arrays(8)), run.predict(arrays(8)))
    options = {"only": "head/kernel", "rename": {"/kernel": ".w"}, "transform": {"w": np.transpose}}
    export_weights("run", "w.safetensors", **options)
    assert_identical(load_file("w.safetensors"), {"head.w": run.params["head"]["kernel"].T})
    with pytest.raises(ValueError, match="only pattern 'lora' matches nothing"):
        export_weights("run", "w.npz", only="lora")


def test_a_list_of_checkpoints_gives_their_average():
    trained(ModelSaver(), model=Mlp(), freeze="hidden", max_epoch=3)
    paths = sorted(Path("run/checkpoints").glob("step-*"))
    each = [export_weights(p, "w.safetensors") or load_file("w.safetensors") for p in paths]
    export_weights(paths, "mean.safetensors")
    mean = load_file("mean.safetensors")
    assert_close(mean, {name: sum(w[name] for w in each) / 3 for name in mean}, 1e-6)
    assert_identical(mean["hidden/kernel"], each[0]["hidden/kernel"])
    moved = [shutil.copytree(path, path.name) for path in paths]
    params = trainer(model=Mlp(), session_init=ParamRestore(moved), log_dir="new").params
    assert_identical(params["head"]["kernel"], mean["head/kernel"])


def test_an_average_keeps_types_and_refuses_mismatches():
    def averaged(*sources):
        for number, source in enumerate(sources):
            export_weights(source, f"{number}.safetensors")
        export_weights([f"{n}.safetensors" for n in range(len(sources))], "mean.safetensors")
        return load_file("mean.safetensors")

    same = np.array([0.1, np.inf, 1e308])
    sources = [{"same": same, "count": np.int64(n), "w": np.float16(2e4 * n)} for n in (1, 2, 3)]
    assert_identical(averaged(*sources), {"same": same, "count": np.int64(3), "w": np.float16(4e4)})
    for other, message in [
        ({"v": X}, r"\[3, 4\] in .*0.safetensors, but absent in .*1.safetensors"),
        ({"w": X.T}, r"but \[4, 3\] in"),
        ({"w": np.float16(X)}, "float32 in one source and float16"),
    ]:
        with pytest.raises(ValueError, match=f"Cannot average 'w'.*{message}"):
            averaged({"w": X}, other)
    with pytest.raises(ValueError, match="list of weights is empty"):
        export_weights([], "w.npz")
