"""examples/chat.py on the real SmolLM2: `make test-transformers`."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, environment, python, stats_rows, wait_until

SCRIPT, RUN = ROOT / "examples/chat.py", Path("train_log/chat")
AS_FOR_USERS = {"JAX_NUM_CPU_DEVICES": "1", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
# The script itself, and then what its trainer writes for the held-out prompts.
WITH_REPLIES = """
(batch,) = held_out
written = trainer.predict(batch, fn=partial(ft.generate, max_new_tokens=12))
replies = [tokenizer.decode(ids[mask]) for ids, mask in zip(written["ids"], written["mask"])]
import json, pathlib
pathlib.Path("replies.json").write_text(json.dumps([chats[32:], replies]))
"""


def replies_of_transformers(name, chats):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = tokenizer.apply_chat_template(
        [chat[:-1] for chat in chats], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    ids = model.generate(**prompts, max_new_tokens=12, do_sample=False)
    return tokenizer.batch_decode(ids[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)


def exact_match(replies, chats):
    return sum(x == chat[-1]["content"] for x, chat in zip(replies, chats, strict=True)) / 16


def test_the_script_fits_on_a_page():
    assert len(SCRIPT.read_text().splitlines()) <= 50


@pytest.mark.transformers
@pytest.mark.filterwarnings("default")
def test_it_learns_reports_survives_a_kill_and_exports(server):
    command = [sys.executable, SCRIPT, server.url]
    with subprocess.Popen(command, env=environment(**AS_FOR_USERS)) as first:
        try:
            wait_until(lambda: first.poll() is not None or len(server.posted()) == 2, seconds=900)
        finally:
            first.kill()
    assert first.returncode == -signal.SIGKILL
    assert not Path("tuned").exists()

    Path("chat.py").write_text(SCRIPT.read_text() + WITH_REPLIES)
    python("chat.py", server.url, timeout=1800, **AS_FOR_USERS)
    assert "Restored step" in (RUN / "log.log").read_text()
    rows = stats_rows(RUN)
    assert [row["global_step"] for row in rows] == list(range(1, len(rows) + 1))

    chats, replies = json.loads(Path("replies.json").read_text())
    before = exact_match(
        replies_of_transformers("HuggingFaceTB/SmolLM2-135M-Instruct", chats), chats
    )
    scores = [row["exact_match"] for row in rows if "exact_match" in row]
    print(f"The exact match is {before} before training, and {scores} after each epoch.")
    assert before <= scores[0] < scores[-1]
    assert scores[-1] >= 0.75
    assert server.posted()[-1]["stats"] == {"exact_match": scores[-1]}
    assert replies_of_transformers("tuned", chats) == replies
    assert exact_match(replies, chats) == scores[-1]
