"""The hub's models give PyTorch's logits and losses: tiny ones here, and real ones if asked for."""

import numpy as np
import optax
import pytest

from flowtrain.callbacks import ModelSaver
from tests.helpers import history, trained, trainer
from tests.model.torch_support import Wrapped, assert_trains_alike, in_pytorch, tensors, torch

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
TEXTS = ["The dog slept.", "Which book did the girl by the window say she had read?"]
IDS = np.array([[5, 9, 3, 7, 8, 2], [4, 6, 2, 0, 0, 0]])
TOKENS = {"input_ids": IDS, "attention_mask": IDS > 0}
LABELS, CLASSES = np.where(IDS > 0, IDS, -100), np.array([1, 0])

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 16}
ENCODER = SIZES | {"intermediate_size": 8, "pad_token_id": 0}
DECODER = ENCODER | {"num_key_value_heads": 1, "tie_word_embeddings": True}
ENDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "decoder_start_token_id": 1}
SPEECH = {"num_mel_bins": 4, "max_source_positions": 5, "decoder_layers": 1}
SPEECH |= {"decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


IMAGES = {"pixel_values": noise(2, 3, 16, 16), "labels": CLASSES}
# Each kind of model has its task, its settings and a batch.
TINY = {
    "bert": ("SequenceClassification", ENCODER, TOKENS | {"labels": CLASSES}),
    "roberta": ("MaskedLM", ENCODER, TOKENS | {"labels": LABELS}),
    "gpt2": ("CausalLM", SIZES | ENDS, TOKENS | {"labels": LABELS}),
    "llama": ("CausalLM", DECODER, TOKENS | {"labels": LABELS}),
    "mixtral": ("CausalLM", DECODER | {"num_local_experts": 4}, TOKENS | {"labels": LABELS}),
    "t5": (
        "Seq2SeqLM",
        SIZES | ENDS | {"d_ff": 8, "num_decoder_layers": 1},
        TOKENS | {"labels": LABELS},
    ),
    "vit": ("ImageClassification", ENCODER | {"image_size": 16, "patch_size": 8}, IMAGES),
    "resnet": ("ImageClassification", {"hidden_sizes": [8, 16], "depths": [1, 1]}, IMAGES),
    "whisper": (
        "SpeechSeq2Seq",
        SIZES | ENDS | SPEECH,
        {"input_features": noise(2, 4, 10), "labels": LABELS},
    ),
}


def without_dropout(module):
    for layer in module.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
        for name, value in vars(layer).items():
            if "dropout" in name and isinstance(value, float):
                setattr(layer, name, 0.0)
    return module


def tiny(kind):
    task, settings, batch = TINY[kind]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    return without_dropout(getattr(transformers, f"AutoModelFor{task}").from_config(config)), batch


def own_loss(net, batch):
    return net(**batch).loss


def assert_same_logits(
    run, module, batch, tolerance, logits=lambda net, batch: net(**batch).logits
):
    ours = run.predict(batch, fn=lambda net, batch, ctx: logits(net, batch))
    with torch.no_grad():
        gap = np.abs(ours - logits(module.eval(), tensors(batch)).numpy()).max()
    print(f"The logits, up to {np.abs(ours).max():.3g}, differ by at most {gap:.1e}.")
    assert gap < tolerance


@pytest.mark.parametrize("kind", TINY)
def test_a_tiny_model_trains_as_in_pytorch(kind):
    module, batch = tiny(kind)
    run, expected = assert_trains_alike(Wrapped(module, own_loss), [batch] * 3, 1e-4)
    assert_same_logits(run, expected, batch, 1e-4)


def test_a_model_that_peft_has_wrapped_is_lora_and_merges_and_saves_by_itself():
    module, batch = tiny("llama")
    module = peft.get_peft_model(module, peft.LoraConfig(r=2, init_lora_weights=False))
    run, expected = assert_trains_alike(Wrapped(module, own_loss), [batch] * 3, devices=2)
    assert all(("lora" in name) != (name in run.frozen) for name in run.params)
    run.module().merge_and_unload().save_pretrained("merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
    assert merged.lm_head.weight is merged.model.embed_tokens.weight
    assert_same_logits(run, merged, batch, 1e-5)

    def of_base(net, batch):
        with net.disable_adapter():
            return net(**batch).logits

    assert_same_logits(run, expected, batch, 1e-5, of_base)


def test_a_run_does_not_resume_with_another_pretrained_model_of_the_same_shape():
    def train(name):
        module = transformers.AutoModelForCausalLM.from_pretrained(name)
        return trained(ModelSaver(), model=Wrapped(module, own_loss), dataflow=[batch])

    module, batch = tiny("llama")
    module.save_pretrained("base")
    module.save_pretrained("instruct")
    train("base")
    with pytest.raises(ValueError, match="now has weights from instruct"):
        train("instruct")


@pytest.mark.slow
def test_transformers_own_checkpointing_changes_nothing():
    module, batch = tiny("llama")
    module.activation_checkpointing_enable()
    assert_trains_alike(Wrapped(module, own_loss), [batch] * 3)


def test_forward_may_return_the_models_outputs_as_they_are():
    module, batch = tiny("llama")
    run = trainer(model=Wrapped(module, own_loss), dataflow=[batch])
    outputs = run.predict(batch, fn=lambda net, batch, ctx: net(**batch))
    assert list(outputs) == ["loss", "logits"]
    assert outputs.logits is outputs["logits"] is outputs[1]
    assert outputs.loss == pytest.approx(module(**tensors(batch)).loss.item())


REAL = {
    "google-bert/bert-base-cased": "MaskedLM",
    "FacebookAI/roberta-base": "MaskedLM",
    "distilbert/distilgpt2": "CausalLM",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "CausalLM",
    "google-t5/t5-small": "Seq2SeqLM",
    "google/vit-base-patch16-224": "ImageClassification",
    "openai/whisper-tiny": "SpeechSeq2Seq",
    "timm/resnet18.a1_in1k": "ImageClassification",
}


def real_batch(name, task):
    if task == "ImageClassification":
        return {"pixel_values": noise(2, 3, 224, 224), "labels": CLASSES}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokens = dict(tokenizer(TEXTS, padding=True, return_tensors="np"))
    others = np.roll(tokens["input_ids"], 2, axis=1)  # merely copying would leave nothing to learn
    labels = {"labels": np.where(tokens["attention_mask"], others, -100)}
    return labels | ({"input_features": noise(2, 80, 3000)} if task == "SpeechSeq2Seq" else tokens)


@pytest.mark.transformers
@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("name", REAL)
def test_a_real_model_gives_pytorchs_logits_and_five_of_its_losses(name):
    """timm's model is timm's own module, inside transformers' wrapper."""
    kind, rate = getattr(transformers, f"AutoModelFor{REAL[name]}"), 1e-4
    module = without_dropout(kind.from_pretrained(name, dtype=torch.float32))
    model, batch = Wrapped(module, own_loss, optax.sgd(rate)), real_batch(name, REAL[name])
    run = trainer(model=model, dataflow=[batch] * 5, max_epoch=1)
    assert_same_logits(run, module, batch, 1e-3)
    run.train()
    found, expected = np.array(history(run, "loss")), in_pytorch(model, [batch] * 5, rate)[1]
    print(f"The losses, {found.round(3)}, differ by at most {abs(found - expected).max():.1e}.")
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)
    assert found[-1] < found[0] - 1e-2
