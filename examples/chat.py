"""Teach SmolLM2 to write dates as ISO 8601, with LoRA: python examples/chat.py [URL to notify]"""

import sys
from datetime import date, timedelta
from functools import partial

import optax
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import flowtrain as ft
from flowtrain import dataflow as df
from flowtrain.callbacks import InferenceRunner, ModelSaver, SendStat, TextScore

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Model(ft.ModelDesc):
    def build(self, rngs):
        return get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), LoraConfig(r=8))

    def forward(self, net, batch, ctx):
        return ft.causal_logits(net, batch)

    def loss(self, logits, batch, ctx):
        return {"loss": ft.next_token_loss(logits, batch)}

    def optimizer(self):
        return optax.adam(1e-3)


chats = [
    [{"role": "user", "content": f"{day:%d %B %Y}"}, {"role": "assistant", "content": str(day)}]
    for day in (date(1950, 1, 1) + timedelta(weeks=47 * n) for n in range(48))
]
tokenizer = AutoTokenizer.from_pretrained(NAME)
tokens = df.TokenizeData(chats[:32], df.ChatTemplate(tokenizer), shuffle=True)
train = df.BatchData(df.PackSequences(tokens, 100), 2)
prompts = df.ChatPrompts(chats[32:], tokenizer)
held_out = df.BucketByLength(prompts, 16, [40], pad={"ids": 0}, mask="mask")

runner = InferenceRunner(held_out, TextScore(tokenizer), fn=partial(ft.generate, max_new_tokens=12))
callbacks = [runner, ModelSaver(), *(SendStat(url, "exact_match") for url in sys.argv[1:])]
config = ft.TrainConfig(model=Model(), dataflow=train, callbacks=callbacks, max_epoch=3)
trainer = ft.SyncMultiDeviceTrainer(config)
trainer.train()
if trainer.progress.finished:  # if it was paused or killed, the same command resumes it
    trainer.module().merge_and_unload().save_pretrained("tuned")
    tokenizer.save_pretrained("tuned")
