"""Greedy generation with the key-value cache, without it, and by transformers' own `generate`.

    python benchmarks/generate_case.py [--model NAME] [--tokens 256] [--rounds 2]

The default model is a Llama of 9 million random weights, since a real one takes many minutes
without the cache. A compiled loop has fixed shapes, so without the cache each token costs a pass
over the final length, which is nearly twice the work of a text that grows. Compiling is not timed.
"""

import argparse
import functools
import statistics
import time

import numpy as np
import torch
import transformers
from harness import interleave, summary, table
from step_common import report

from flowtrain import ModelDesc, ParamRestore, Predictor, generate


class Model(ModelDesc):
    def __init__(self, module):
        self.module = module

    def build(self, rngs):
        return self.module


def load(name):
    if name:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "vocab_size": 8192}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, **heads, num_hidden_layers=4, tie_word_embeddings=True, initializer_range=0.1
    )
    return transformers.LlamaForCausalLM(config).eval()


def race(module, tokens, rounds):
    mask = np.arange(16) >= np.array([[0], [7]])
    batch = {"ids": np.random.default_rng(0).integers(1000, size=mask.shape), "mask": mask}
    weights = ParamRestore({n.replace(".", "/"): x.detach() for n, x in module.named_parameters()})

    def ours(cache):
        write = functools.partial(generate, max_new_tokens=tokens, eos=(), cache=cache)
        predictor = Predictor(Model(module), weights, write, devices=1)
        return lambda: predictor(batch)["ids"]

    def theirs():
        inputs = {"input_ids": torch.tensor(batch["ids"]), "attention_mask": torch.tensor(mask)}
        options = {"max_new_tokens": tokens, "eos_token_id": None, "do_sample": False}
        return module.generate(**inputs, **options)[:, -tokens:].numpy()

    def seconds(write):
        began = time.perf_counter()
        write()
        return time.perf_counter() - began

    writers = {"With the cache": ours(True), "Without": ours(False), "transformers": theirs}
    written = {name: write() for name, write in writers.items()}
    times = interleave({n: functools.partial(seconds, x) for n, x in writers.items()}, rounds)
    best = statistics.median(times["With the cache"])
    ratios = {name: statistics.median(values) / best for name, values in times.items()}
    same = {name: np.mean(ids == written["transformers"]) for name, ids in written.items()}
    table(
        f"{tokens} new tokens for each of {len(mask)} prompts",
        ["", "Seconds", "Times as long", "Tokens equal to transformers'"],
        [[n, summary(times[n], 2), f"{ratios[n]:.1f}", f"{same[n]:.0%}"] for n in writers],
    )
    return ratios


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a causal model on the hub")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    report(race(load(args.model), args.tokens, args.rounds))
