"""Packed and padded documents against each one alone, in tiny random models of transformers."""

import numpy as np
import pytest

from flowtrain import ModelDesc, ParamRestore, Predictor, causal_logits
from flowtrain.dataflow import BatchData, BucketByLength, PackSequences
from flowtrain.model.next_token import PACKABLE

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

DOCUMENTS = [{"ids": np.arange(low, high)} for low, high in [(3, 10), (10, 11), (11, 17)]]
SIZES = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 3}
SIZES |= {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.3}


def tiny(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES)
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


def logits(net, batch):
    class Model(ModelDesc):
        def build(self, rngs):
            return net

        def forward(self, net, batch, ctx):
            return causal_logits(net, batch)

    weights = {name: x.detach().numpy() for name, x in net.named_parameters()}
    return Predictor(Model(), ParamRestore(weights), devices=1)(batch)


def alone(net):
    with torch.no_grad():
        return np.concatenate([net(torch.tensor(x["ids"])[None]).logits[0] for x in DOCUMENTS])


def packed():
    (batch,) = BatchData(PackSequences(DOCUMENTS, 16), 1)
    return batch


@pytest.mark.parametrize("attention", ["eager", None])
@pytest.mark.parametrize(
    "kind",
    [
        kind if kind == "mistral" else pytest.param(kind, marks=pytest.mark.transformers)
        for kind in PACKABLE
    ],
)
def test_packed_documents_get_the_logits_that_each_gets_alone(kind, attention):
    net, batch = tiny(kind, attn_implementation=attention), packed()
    assert batch["segment_ids"].max() == 3
    np.testing.assert_allclose(logits(net, batch)[0, :14], alone(net), atol=1e-4)


def test_a_model_that_would_leak_is_refused_and_can_be_padded():
    net = tiny("bloom")
    with pytest.raises(ValueError, match=r"'bloom' model.*BucketByLength"):
        logits(net, packed())
    (batch,) = BucketByLength(DOCUMENTS, 3, [8], pad={"ids": 0}, mask="mask")
    np.testing.assert_allclose(logits(net, batch)[batch["mask"]], alone(net), atol=1e-4)


def test_a_learned_prefix_is_refused():
    peft = pytest.importorskip("peft")
    prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="learned prompt"):
        logits(peft.get_peft_model(tiny("llama"), prefix), packed())
