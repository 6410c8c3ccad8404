"""examples/lora.py on tiny random models. test_transformers.py has the real one."""

import re
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.examples.support import WORDS, load, run_with_a_break

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


def write_model(folder, kind):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(WORDS), "intermediate_size": 16, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gpt_neox"])
def test_it_learns_and_peft_gets_the_same_loss_from_the_export(kind, capsys):
    Path("text.txt").write_text("a very good day " * 100)
    options = ["text.txt", "--model", write_model("base", kind), "--length", 8, "--lr", 0.02]
    options += ["--steps-per-epoch", 3, "--rank", 2, "--export", "adapter"]
    after = run_with_a_break(load("lora"), *options)[-1]["validation_loss"]
    before = float(re.search(r"before training: ([\d.]+)", capsys.readouterr().out)[1])
    assert after < before

    ids = torch.tensor([[WORDS.index(word) for word in ["a", "very", "good", "day"] * 2 + ["a"]]])
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    np.testing.assert_allclose(base(ids, labels=ids).loss.item(), before, atol=1e-3)
    tuned = peft.PeftModel.from_pretrained(base, "adapter")
    np.testing.assert_allclose(tuned(input_ids=ids, labels=ids).loss.item(), after, atol=1e-4)
