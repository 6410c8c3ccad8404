"""Peak memory of a restore: restore_case.py write FOLDER, or restore FOLDER FSDP EMBEDDING.

The weights have the shapes of Llama 3.2 1B with 12 layers, in bfloat16 and PyTorch's layout.
EMBEDDING is the model's name for the largest array, which puts it first or last in the tree.
"""

import json
import re
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from safetensors.numpy import save_file

from flowtrain import ModelDesc, ParamRestore, ShardedTrainer, TrainConfig
from flowtrain.dataflow import BatchData, DataFromArrays

VOCABULARY, WIDTH, INNER, LAYERS = 128_256, 2048, 8192, 12
SIZES = {"q": (WIDTH, WIDTH), "k": (WIDTH, 512), "v": (WIDTH, 512), "o": (WIDTH, WIDTH)}
SIZES |= {"gate": (WIDTH, INNER), "up": (WIDTH, INNER), "down": (INNER, WIDTH)}


def write(folder):
    shapes = {f"layers.{i}.{n}.weight": s[::-1] for i in range(LAYERS) for n, s in SIZES.items()}
    names = [*shapes]
    shapes["embed.weight"] = VOCABULARY, WIDTH
    rng, files = np.random.default_rng(0), {}
    for number, shard in enumerate([["embed.weight"], names[::3], names[1::3], names[2::3]], 1):
        file = f"model-{number:05}-of-00004.safetensors"
        bits = {name: rng.integers(0x3000, 0x3D00, shapes[name], np.uint16) for name in shard}
        save_file({name: x.view(jnp.bfloat16) for name, x in bits.items()}, folder / file)
        files |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


class Model(ModelDesc):
    def __init__(self, embedding):
        self.embedding = embedding

    def build(self, rngs):
        options = {"param_dtype": jnp.bfloat16, "rngs": rngs}
        layers = nnx.List(
            nnx.Dict({n: nnx.Linear(*size, use_bias=False, **options) for n, size in SIZES.items()})
            for _ in range(LAYERS)
        )
        table = nnx.Embed(VOCABULARY, WIDTH, **options)
        return nnx.Dict(
            {self.embedding: table}, layers=layers, head=nnx.Linear(WIDTH, 1, rngs=rngs)
        )

    def forward(self, net, batch, ctx):
        x = net[self.embedding](batch["ids"])
        for layer in net.layers:
            x += layer.down(layer.gate(x) * layer.up(layer.o(layer.q(x))))
        return net.head(x)[:, 0]

    def loss(self, outputs, batch, ctx):
        return {"loss": outputs**2}

    def optimizer(self):
        return optax.sgd(0.1)


def resident(field):
    """Bytes, in which the pages of mapped files count too."""
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def restore(folder, fsdp, embedding):
    config = TrainConfig(
        model=Model(embedding),
        dataflow=BatchData(DataFromArrays({"ids": np.arange(8)}), 8),
        session_init=ParamRestore(
            folder, layout="torch", rename={"embed": embedding}, ignore="head"
        ),
        freeze="^(?!head)",
        log_dir=folder / "run",
    )
    jnp.zeros(1).block_until_ready()
    before, began = resident("VmRSS"), time.perf_counter()
    params = jax.block_until_ready(ShardedTrainer(config, fsdp=int(fsdp)).state.params)
    seconds, model = time.perf_counter() - began, sum(x.nbytes for x in jax.tree.leaves(params))
    return {"model": model, "before": before, "peak": resident("VmHWM"), "seconds": seconds}


if __name__ == "__main__":
    case, folder, *rest = sys.argv[1:]
    print("result:", json.dumps({"write": write, "restore": restore}[case](Path(folder), *rest)))
