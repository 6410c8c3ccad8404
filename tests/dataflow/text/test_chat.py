"""Conversations through real transformers tokenizers, with templates of the usual kinds."""

import json
import re
from itertools import pairwise
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from flowtrain.dataflow import (
    BucketByLength,
    ChatPrompts,
    ChatTemplate,
    DataFromJsonLines,
    MapData,
    PackSequences,
    TokenizeData,
)

transformers = pytest.importorskip("transformers")


def template(turn="{{ m.content }}<end>", header="<start>{{ m.role }}\n", last=""):
    return (
        "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
        + f"{header}{turn}{{{{ '\\n' }}}}{{% endfor %}}{{% if add_generation_prompt %}}"
        + header.replace("m.role", "'assistant'")
        + f"{{% else %}}{last}{{% endif %}}"
    )


PLAIN = template()
TOOLS = template(
    "{{ m.content }}"
    "{% if 'tool_calls' in m %}<call>{{ m.tool_calls[0].name }}<call>{% endif %}<end>"
)
FORGETS = template("{{ m.content if loop.last else m.content.split('|')[-1] }}<end>")


def make_tokenizer(chat_template=PLAIN):
    """A token is a byte, but for " H". Plain text gets <bos> and <eos>."""
    vocabulary = {x: n for n, x in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĠH"])}
    backend = Tokenizer(models.BPE(vocabulary, [("Ġ", "H")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<bos>", "<eos>", "<start>", "<end>", "<call>"])
    backend.post_processor = processors.TemplateProcessing(
        "<bos> $A <eos>", special_tokens=[(x, backend.token_to_id(x)) for x in ("<bos>", "<eos>")]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=chat_template
    )


def said(role, content, **more):
    return {"role": role, "content": content, **more}


SHORT = [said("user", "Hi"), said("assistant", "Hello")]
LONG = [said("system", "Echo."), said("user", "é🙂"), said("assistant", " é🙂 "), *SHORT]


def tokenized(chats, tokenizer, **options):
    return TokenizeData(chats, ChatTemplate(tokenizer), key="messages", **options)


def marked(tokenizer, document):
    """The text, with each run of labels in square brackets."""
    ids, mask = document["ids"].tolist(), [False, *document["loss_mask"].tolist(), False]
    cuts = [0, *(n for n in range(len(ids) + 1) if mask[n] != mask[n + 1]), len(ids)]
    parts = [tokenizer.decode(ids[low:high]) for low, high in pairwise(cuts)]
    return "".join(f"[{part}]" if n % 2 else part for n, part in enumerate(parts))


def labels(tokenizer, chat):
    (document,) = tokenized([chat], tokenizer)
    return re.findall(r"\[(.*?)\]", marked(tokenizer, document), re.DOTALL)


def test_only_the_replies_and_their_end_tokens_are_labels():
    tokenizer = make_tokenizer()
    (document,) = tokenized([{"messages": LONG}], tokenizer)
    assert document["loss_mask"].dtype == bool
    assert marked(tokenizer, document) == (
        "<bos><start>system\nEcho.<end>\n<start>user\né🙂<end>\n<start>assistant\n[ é🙂 <end>]\n"
        "<start>user\nHi<end>\n<start>assistant\n[Hello<end>]\n"
    )


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("m.content | trim", {}, ["é🙂<end>", "Hello<end>"]),
        ("m.content", {"last": "<eos>"}, [" é🙂 <end>", "Hello<end>"]),
        ("m.content", {"header": "{{ m.role }}: "}, [" é🙂 <end>", " Hello<end>"]),
    ],
    ids=["trims", "closes the chat", "a token spans the header's end"],
)
def test_the_labels_are_those_of_a_generation_tag(content, options, expected):
    turn = f"{{{{ {content} }}}}<end>"
    tokenizer = make_tokenizer(template(turn, **options))
    assert labels(tokenizer, LONG) == expected
    tagged = f"{{% generation %}}{turn}{{% endgeneration %}}"
    tagged = f"{{% if m.role == 'assistant' %}}{tagged}{{% else %}}{turn}{{% endif %}}"
    theirs = tokenizer.apply_chat_template(
        LONG, chat_template=template(tagged, **options), return_assistant_tokens_mask=True
    )
    (ours,) = tokenized([LONG], tokenizer)
    assert ours["ids"].tolist() == theirs["input_ids"]
    assert ours["loss_mask"].tolist() == theirs["assistant_masks"]


def test_a_tool_call_is_a_label_and_its_result_is_not():
    call = said("assistant", None, tool_calls=[{"name": "add"}])
    answer = said("assistant", "4", tool_calls=None)  # as Arrow gives it
    chat = {"messages": [SHORT[0], call, said("tool", "4.0"), answer], "tools": [{"name": "add"}]}
    tokenizer = make_tokenizer(TOOLS)
    assert labels(tokenizer, chat) == ['{"name": "add"}', "<call>add<call><end>", "4<end>"]
    with pytest.raises(ValueError, match="leaves out the tool_calls of message 1"):
        tokenized([chat], make_tokenizer())


def test_an_opening_greeting_is_no_reply():
    assert labels(make_tokenizer(), [said("assistant", "Welcome"), *SHORT]) == ["Hello<end>"]


def test_a_template_that_rewrites_earlier_replies_is_refused_with_a_fix_that_works():
    tokenizer, first = make_tokenizer(FORGETS), said("assistant", "Hmm|One")
    rest = [SHORT[0], said("assistant", "Well|Two")]
    with pytest.raises(ValueError, match=r"rewrites message 1 .* 'weight': 0"):
        tokenized([[SHORT[0], first, *rest]], tokenizer)
    assert labels(tokenizer, [SHORT[0], first | {"weight": 0}, *rest]) == ["Well|Two<end>"]


SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
MISTAKES = {
    "Conversation 1 has no reply": ([SHORT, SHORT[:1]], PLAIN),
    "For ShareGPT's": ([SHAREGPT], PLAIN),
    "Message 2 of conversation 0 is .*'Assistant'": ([[*SHORT, said("Assistant", "Hi")]], PLAIN),
    "has the content None": ([[SHORT[0], said("assistant", None)]], PLAIN),
    "has the weight 0.5": ([[SHORT[0], said("assistant", "Hi", weight=0.5)]], PLAIN),
    "not a list of messages": ([{"messages": json.dumps(SHORT)}], PLAIN),
    "add a second time": ([[SHORT[0], said("assistant", "Hi<end>")]], PLAIN),
    "no chat template": ([SHORT], None),
    "could not learn to stop": ([SHORT], template("{{ m.content }}")),
    "prompts for message 1": ([SHORT], PLAIN + "{{ 'Hmm' if add_generation_prompt }}"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    chats, chat_template = MISTAKES[message]
    with pytest.raises((TypeError, ValueError), match=message):
        tokenized(chats, make_tokenizer(chat_template))


def test_the_arguments_that_do_not_suit_a_chat_are_refused():
    tokenizer = make_tokenizer()
    with pytest.raises(ValueError, match="Leave eos= out"):
        tokenized([SHORT], tokenizer, eos=1)
    with pytest.raises(TypeError, match=r"pass ChatTemplate\(tokenizer\)"):
        TokenizeData([{"messages": SHORT}], tokenizer, key="messages")
    with pytest.raises(TypeError, match="AutoTokenizer"):
        ChatTemplate(tokenizer.backend_tokenizer)


def test_the_cache_follows_the_template_and_its_options():
    Path("chats.jsonl").write_text(json.dumps({"messages": SHORT}))

    def folder(chat_template=PLAIN, **options):
        chat = ChatTemplate(make_tokenizer(chat_template), **options)
        return TokenizeData(DataFromJsonLines("chats.jsonl"), chat, key="messages").folder

    assert folder() == folder()
    assert len({None, folder(), folder(TOOLS), folder(tools=[{"name": "add"}])}) == 4


def test_a_conversation_is_never_cut():
    tokenizer = make_tokenizer()
    chats = tokenized([SHORT, LONG, SHORT], tokenizer, shuffle=True)
    longest = len(tokenizer.apply_chat_template(LONG)["input_ids"])
    assert sorted(row["segment_ids"].max() for row in PackSequences(chats, longest)) == [1, 2]
    with pytest.raises(ValueError, match=f"has {longest} tokens"):
        PackSequences(chats, longest - 1)
    with pytest.raises(ValueError, match=f"has {longest} tokens"):
        list(PackSequences(MapData(chats, dict), longest - 1))
    with pytest.raises(ValueError, match="fill=True"):
        PackSequences(chats, longest, fill=True)
    (row,) = PackSequences(MapData(chats, lambda x: x if len(x["ids"]) <= 64 else None), 64)
    assert tokenizer.decode(row["ids"][row["loss_mask"]]) == "Hello<end>" * 2


def test_prompts_end_where_the_last_reply_begins():
    tokenizer = make_tokenizer()
    prompts = ChatPrompts([{"messages": [*LONG[:3], SHORT[0]]}, {"messages": LONG}], tokenizer)
    (batch,) = BucketByLength(prompts, 2, [128], pad={"ids": 0}, mask="mask")
    assert batch["reference"].tolist() == [" é🙂 ", "Hello"]
    for ids, mask, count in zip(batch["ids"], batch["mask"], (2, 4), strict=True):
        theirs = tokenizer.apply_chat_template(LONG[:count], add_generation_prompt=True)
        assert ids[mask].tolist() == theirs["input_ids"]


def test_plain_text_takes_a_transformers_tokenizer_whatever_its_last_call_was():
    tokenizer, texts = make_tokenizer(), ["Hello there", "Hi"]
    expected, folder = tokenizer(texts)["input_ids"], TokenizeData(texts, tokenizer).folder
    tokenizer(texts, truncation=True, max_length=4)
    assert folder is not None
    assert TokenizeData(texts, tokenizer).folder == folder
    ended = TokenizeData(texts, tokenizer, eos=tokenizer.eos_token_id)
    assert [document["ids"].tolist() for document in ended] == expected
