"""Generating with a user's own decoder, against a naive loop, and scoring the texts."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from flowtrain import FunctionalModel, ModelDesc, ParamRestore, Predictor, generate
from flowtrain.callbacks import InferenceRunner, Monitor, SendStat, TextScore
from flowtrain.dataflow import BucketByLength, PaddedBatchData
from tests.helpers import history, trained, trainer

VOCABULARY, POSITIONS, NEW = 12, 16, 6
PROMPTS = [[3], [1, 2, 3, 4, 5], [7, 7], [9, 0, 4], [2, 8, 6, 1], [11], [5, 10], [6, 3, 9]]
SHAPES = {"tokens": (VOCABULARY, 8), "places": (POSITIONS, 8), "qkv": (2, 8, 24)}
SHAPES |= {"head": (8, VOCABULARY)}
RNG = np.random.default_rng(0)
WEIGHTS = {name: RNG.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}


def numpy_greedy(prompt, eos=()):
    text = list(prompt)
    for _ in range(NEW):
        x = WEIGHTS["tokens"][text] + WEIGHTS["places"][: len(text)]
        for qkv in WEIGHTS["qkv"]:
            queries, keys, values = np.split(np.tanh(x @ qkv), 3, axis=1)
            scores = np.tril(np.exp(queries @ keys.T / np.sqrt(8)))
            x = x + 3 * scores / scores.sum(1, keepdims=True) @ values
        if (token := int((x[-1] @ WEIGHTS["head"]).argmax())) in eos:
            break
        text.append(token)
    return text[len(prompt) :]


def decode(weights, ids, cache=None):
    positions = jnp.arange(ids.shape[1]) if cache is None else cache.positions
    x, mask = weights["tokens"][ids] + weights["places"][positions], None
    for qkv in weights["qkv"]:
        queries, keys, values = jnp.split(jnp.tanh(x @ qkv)[:, :, None], 3, axis=-1)
        if cache is not None:
            keys, values, mask = cache.update(keys, values)
        mixed = jax.nn.dot_product_attention(queries, keys, values, mask=mask, is_causal=not cache)
        x += 3 * mixed[:, :, 0]
    return x @ weights["head"]


class LinenDecoder(nn.Module):
    @nn.compact
    def __call__(self, ids, cache=None):
        names = [name for name in WEIGHTS if name != "head"]
        weights = {
            name: self.param(name, lambda _, n=name: jnp.array(WEIGHTS[n])) for name in names
        }
        x = decode(weights | {"head": np.eye(8)}, ids, cache)
        return nn.Dense(VOCABULARY, kernel_init=lambda *_: jnp.asarray(WEIGHTS["head"]))(x)


class NnxDecoder(nnx.Module):
    def __init__(self, rngs):
        self.weights = nnx.Dict({name: nnx.Param(jnp.asarray(x)) for name, x in WEIGHTS.items()})
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, ids, cache=None):
        return self.dropout(decode({n: self.weights[n][...] for n in WEIGHTS}, ids, cache))


class LanguageModel(ModelDesc):
    def __init__(self, make):
        self.make = make

    def build(self, rngs):
        return self.make(rngs)

    def forward(self, net, batch, ctx):
        return net(batch["ids"])

    def loss(self, logits, batch, ctx):
        return {"loss": logits.mean((1, 2))}

    def optimizer(self):
        return optax.sgd(0.0)


def padded(prompts, left=False):
    """The padding is no token, and must never be looked up."""
    mask = np.arange(5) < np.array([len(prompt) for prompt in prompts])[:, None]
    mask = mask[:, ::-1] if left else mask
    ids = np.full(mask.shape, 1000)
    ids[mask] = np.concatenate(prompts)
    return {"ids": ids, "mask": mask}


def writer(**options):
    defaults = {"max_new_tokens": NEW, "max_positions": POSITIONS}
    return functools.partial(generate, **defaults | options)


def predictor(devices=1, seed=0, **options):
    model, fn = FunctionalModel(WEIGHTS, None, None, None), writer(**{"call": decode} | options)
    return Predictor(model, ParamRestore(WEIGHTS), fn, devices=devices, seed=seed)


def replies(written):
    return [ids[mask].tolist() for ids, mask in zip(written["ids"], written["mask"], strict=True)]


@pytest.mark.parametrize("cache", [True, False])
def test_greedy_equals_a_naive_loop_wherever_the_padding_is(cache):
    expected = [numpy_greedy(prompt) for prompt in PROMPTS]
    assert len(set(map(tuple, expected))) > 4
    write = predictor(cache=cache)
    assert replies(write(padded(PROMPTS))) == expected
    assert replies(write(padded(PROMPTS, left=True))) == expected
    assert replies(write(padded([[], *PROMPTS[1:]]))) == [[], *expected[1:]]


@pytest.mark.parametrize("make", [lambda _: LinenDecoder(), NnxDecoder], ids=["linen", "nnx"])
def test_a_flax_decoder_without_a_mask(make):
    batch = {"ids": np.array([[3], [11]])}
    written = trainer(model=LanguageModel(make), dataflow=[batch]).predict(batch, fn=writer())
    assert replies(written) == [numpy_greedy([3]), numpy_greedy([11])]


def test_rows_stop_at_any_end_token_and_the_loop_with_the_last():
    eos, calls = [5, 2], []

    def counted(weights, ids, cache):
        if ids.shape[1] == 1:
            jax.debug.callback(lambda: calls.append(1))
        return decode(weights, ids, cache)

    prompts = [prompt for prompt in PROMPTS if len(numpy_greedy(prompt, eos)) < NEW - 1]
    expected = [numpy_greedy(prompt, eos) for prompt in prompts]
    assert len(set(map(len, expected))) > 2
    written = predictor(eos=eos, call=counted)(padded(prompts))
    assert replies(written) == expected
    assert set(written["ids"][~written["mask"]]) == set(eos)
    jax.effects_barrier()
    assert len(calls) == max(map(len, expected)) + 1


@pytest.mark.parametrize(
    ("top_p", "expected"), [(1.0, [1, 16, 4, 9]), (0.8, [0, 16, 0, 9]), (0.01, [0, 1, 0, 0])]
)
def test_samples_follow_the_temperature_and_top_p(top_p, expected):
    def constant(weights, ids):
        return jnp.broadcast_to(jnp.log(np.array([0.1, 0.4, 0.2, 0.3])), (*ids.shape, 4))

    write = predictor(call=constant, cache=False, temperature=0.5, top_p=top_p, max_new_tokens=2)
    first, second = write({"ids": np.zeros((20_000, 1), int)})["ids"].T
    pairs = np.bincount(4 * first + second, minlength=16) / len(first)
    chances = np.array(expected) / sum(expected)
    np.testing.assert_allclose(pairs, np.outer(chances, chances).ravel(), atol=0.012)
    assert (pairs[np.outer(chances, chances).ravel() == 0] == 0).all()


def test_samples_depend_on_the_seed_and_not_on_the_devices():
    def sampled(**options):
        return replies(predictor(temperature=4.0, top_p=0.9, eos=0, **options)(padded(PROMPTS)))

    assert sampled(devices=4) == sampled() != sampled(seed=1)


def under_remat(weights, ids, cache):
    return jax.checkpoint(lambda ids: decode(weights, ids, cache))(ids)


def heads_first(weights, ids, cache):
    return cache.update(*[jnp.zeros((len(ids), 2, ids.shape[1], 4))] * 2)


MISTAKES = {
    "need 17 positions, but the model has 16": {"max_new_tokens": 12},
    "as in max_positions=1024": {"max_positions": None},
    "max_new_tokens must be at least 1": {"max_new_tokens": 0},
    "temperature must be a number": {"temperature": -1},
    "top_p must be a number above 0": {"top_p": 90, "temperature": 1},
    "does nothing at temperature 0": {"top_p": 0.9},
    "a token's id, must be a whole number, but it is '</s>'": {"eos": "</s>"},
    "there are only 12 tokens": {"eos": [1, 12]},
    "is a dict, which cannot be called": {"call": None},
    "never called cache.update": {"call": lambda weights, ids, cache: decode(weights, ids)},
    "returned a tuple": {"call": lambda *args: (decode(*args), None)},
    "inside a scan, a remat": {"call": under_remat},
    "must begin with (batch, tokens)": {"call": heads_first},
    "but the batch has ['input_ids']": {"batch": {"input_ids": np.ones((2, 3), int)}},
    "'ids' is int32[3]": {"batch": {"ids": np.ones(3, int)}},
    "'mask' must have the shape": {"batch": {"ids": np.ones((2, 3), int), "mask": np.ones(2)}},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    options = dict(MISTAKES[message])
    batch = options.pop("batch", padded(PROMPTS))
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        predictor(**options)(batch)


def spelled(ids):
    return "".join(chr(ord("a") + token) for token in ids)


def test_a_runner_scores_the_replies_logs_samples_and_sends_the_stat(server):
    texts = {}

    class Texts(Monitor):
        def process_text(self, name, step, text):
            texts[name] = text

    true = [spelled(numpy_greedy(prompt, [5])) for prompt in PROMPTS]
    references = [*true[:5], "no", "no", "no"]
    points = [{"ids": x, "reference": y} for x, y in zip(PROMPTS, references, strict=True)]
    prompts = BucketByLength(points, 4, [5], pad={"ids": 0}, mask="mask")
    runner = InferenceRunner(prompts, TextScore(spelled, samples=2), fn=writer(eos=5))
    callbacks = runner, Texts(), SendStat(server.url, "exact_match")
    run = trained(*callbacks, model=LanguageModel(NnxDecoder), dataflow=prompts, max_epoch=1)
    assert history(run, "exact_match") == [5 / 8]
    assert texts["validation_exact_match_samples"] == (
        f"prompt: d\nreply: {true[0]}\nreference: {true[0]}\n\n"
        f"prompt: bcdef\nreply: {true[1]}\nreference: {true[1]}"
    )
    assert any('"exact_match": 0.625' in request.body.decode() for request in server.requests)


def scored(score, references=("ab", "c", "dd")):
    written = padded([[0, 1], [2, 2, 2], [3]])
    for rows in (slice(2), slice(2, 3)):
        part = {name: x[rows] for name, x in written.items()}
        score.update(part, {}, {"reference": np.array(references[rows])})
    return score.result()


def test_a_function_scores_each_example_or_the_whole_corpus():
    def ratio(reference, reply):
        return len(reply) / len(reference)

    def corpus_ratio(references, replies):
        return len("".join(replies)) / len("".join(references))

    assert scored(TextScore(spelled), (" ab\n", "c", "dd")) == {"exact_match": 1 / 3}
    assert scored(TextScore(spelled, ratio)) == {"ratio": (1 + 3 + 0.5) / 3}
    assert scored(TextScore(spelled, corpus_ratio, "all", corpus=True)) == {"all": 6 / 5}
    any_of = TextScore(spelled, lambda references, reply: reply in references, "any")
    assert scored(any_of, (["x", "ab"], ["ccc", "y"], ["dd", "z"])) == {"any": 2 / 3}


def test_a_tokenizer_leaves_out_its_special_tokens():
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({"<s>": 0, "b": 1, "c": 2, "d": 3}, "<s>")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.add_special_tokens(["<s>"])
    assert scored(TextScore(tokenizer), ("b", "c c c", "x")) == {"exact_match": 2 / 3}


SCORE_MISTAKES = {
    "needs a tokenizer": lambda: TextScore("gpt2"),
    "has no name": lambda: TextScore(spelled, lambda reference, reply: 1),
    "fn=functools.partial(generate": lambda: TextScore(spelled).update(np.ones((2, 3)), {}, {}),
    "TextScore(reference=...)": lambda: scored(TextScore(spelled, reference="answer")),
    "needs a text as the reference": lambda: scored(TextScore(spelled), (1, 2, 3)),
    "must return one number": lambda: scored(TextScore(spelled, lambda *_: {"f1": 1}, "f1")),
    "must decode to a str": lambda: scored(TextScore(list)),
}


@pytest.mark.parametrize("message", SCORE_MISTAKES)
def test_mistakes_in_scoring_are_named(message):
    with pytest.raises((KeyError, TypeError, ValueError), match=re.escape(message)):
        SCORE_MISTAKES[message]()


def test_the_padding_of_padded_batch_data_is_no_part_of_a_prompt():
    (batch,) = PaddedBatchData([{"ids": prompt} for prompt in PROMPTS], 8, {"ids": 5})
    assert replies(predictor()(batch)) == [numpy_greedy(prompt) for prompt in PROMPTS]
