"""Generating with transformers' models, against transformers' own `generate`."""

import functools

import numpy as np
import optax
import pytest

from flowtrain import ModelDesc, generate
from tests.helpers import trainer

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

PROMPTS, NEW = [[3, 4, 5, 6, 7, 8], [9], [10, 11, 12], [20, 1, 30, 7]], 7
SHARED = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SHARED |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = {"intermediate_size": 16, "num_key_value_heads": 1, "max_position_embeddings": 16}
WINDOW = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
WHISPER = {"num_mel_bins": 4, "max_source_positions": 5, "max_target_positions": 16}
WHISPER |= {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_start_token_id": 1}
CONFIGS = {
    "llama": LLAMA,
    "gpt2": {},
    "qwen2": LLAMA | WINDOW | {"num_hidden_layers": 2},
    "t5": {"d_kv": 2, "d_ff": 16, "num_decoder_layers": 1, "decoder_start_token_id": 0},
    "whisper": WHISPER | {"begin_suppress_tokens": None},
    "gpt_neo": {"attention_types": [[["local"], 1]], "window_size": 3},
    "lfm2": LLAMA | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "bloom": {},
}
CLASSES = {"t5": "AutoModelForSeq2SeqLM", "whisper": "AutoModelForSpeechSeq2Seq"}


def tiny(kind):
    config = transformers.AutoConfig.for_model(kind, **SHARED | CONFIGS[kind])
    auto = getattr(transformers, CLASSES.get(kind, "AutoModelForCausalLM"))
    return scrambled(auto.from_config(config))


def scrambled(module):
    """With the usual small weights, a model only repeats its last token."""
    torch.manual_seed(0)
    for weight in module.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight)
    torch.nn.init.normal_(module.get_input_embeddings().weight, std=0.3)
    return module.eval()


class Model(ModelDesc):
    def __init__(self, module):
        self.module = module

    def build(self, rngs):
        return self.module

    def forward(self, net, batch, ctx):
        return net.get_input_embeddings()(batch["ids"])

    def loss(self, outputs, batch, ctx):
        return {"loss": outputs.mean()}

    def optimizer(self):
        return optax.sgd(0.0)


def ours(module, prompts=PROMPTS, devices=1, fields=None, **options):
    lengths = np.array([len(prompt) for prompt in prompts])
    mask = np.arange(lengths.max()) < lengths[:, None]
    batch = {"ids": np.zeros(mask.shape, int), "mask": mask, **(fields or {})}
    batch["ids"][mask] = np.concatenate(prompts)
    write = functools.partial(generate, **{"max_new_tokens": NEW} | options)
    run = trainer(model=Model(module), dataflow=[batch], devices=devices)
    written = run.predict(batch, fn=write)
    return [ids[mask].tolist() for ids, mask in zip(written["ids"], written["mask"], strict=True)]


def theirs(module, prompts=PROMPTS, new=NEW):
    """Each prompt alone, so that no padding has a part in the answer."""
    ends, found = np.ravel(module.generation_config.eos_token_id), []
    for ids in (torch.tensor([prompt]) for prompt in prompts):
        text = module.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, do_sample=False
        )
        start = 1 if module.config.is_encoder_decoder else ids.shape[1]
        found.append([token for token in text[0, start:].tolist() if token not in ends])
    return found


@pytest.mark.parametrize(
    ("kind", "cache"),
    [("gpt2", True), ("qwen2", True), ("t5", True), ("t5", False), ("gpt_neo", False)],
)
def test_greedy_equals_transformers(kind, cache):
    expected = theirs(module := tiny(kind))
    assert len(set().union(*expected)) > 4
    assert ours(module, cache=cache) == expected


def test_a_lora_model_on_two_devices_stops_at_its_own_end_tokens(caplog):
    peft = pytest.importorskip("peft")
    module = scrambled(peft.get_peft_model(tiny("llama"), peft.LoraConfig("CAUSAL_LM")))
    unended = theirs(module)
    module.generation_config.eos_token_id = [unended[0][4], unended[1][2]]
    expected = theirs(module)
    assert len(set(map(len, expected))) > 1
    module.generation_config.repetition_penalty = 1.3
    assert ours(module, devices=2) == expected
    assert "generation_config sets repetition_penalty." in caplog.text


def test_whisper_continues_the_decoders_prompt():
    module, prompts = tiny("whisper"), [[1, 5, 6], [1], [1, 9]]
    sounds, expected = torch.randn(3, 4, 10), []
    for sound, prompt in zip(sounds, prompts, strict=True):
        text = list(prompt)
        for _ in range(NEW):
            logits = module(sound[None], decoder_input_ids=torch.tensor([text])).logits
            text.append(int(logits[0, -1].argmax()))
        expected.append(text[len(prompt) :])
    assert len(set().union(*expected)) > 4
    assert ours(module, prompts, fields={"input_features": sounds.numpy()}, eos=()) == expected


@pytest.mark.parametrize(
    ("kind", "new", "message"),
    [
        ("llama", 11, "need 17 positions, but the model has 16"),
        ("gpt_neo", 1, "does not support a key-value cache of fixed size. Pass cache=False"),
        ("lfm2", 1, "beside keys and values"),
        ("bloom", 1, "takes no positions"),
        ("whisper", 1, "encoder reads 'input_features'"),
    ],
)
def test_what_cannot_be_served_is_refused(kind, new, message):
    with pytest.raises(ValueError, match=message):
        ours(tiny(kind), max_new_tokens=new)


def test_prompt_tuning_is_refused():
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="prompt or prefix tuning"):
        ours(peft.get_peft_model(tiny("llama"), config))


@pytest.mark.transformers
def test_smollm2_writes_what_transformers_writes_for_16_prompts():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    words = ["river", "bread", "winter", "music", "stone", "garden", "engine", "letter", "cloud"]
    words += ["horse", "window", "paper", "bridge", "candle", "market", "island"]
    questions = [f"Which comes last: {', '.join(words[:count])}?" for count in range(1, 17)]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    assert len(set(map(len, prompts))) == 16
    expected = theirs(module, prompts, new=32)
    assert min(map(len, expected)) < 32 == max(map(len, expected))
    assert ours(module, prompts, max_new_tokens=32) == expected
