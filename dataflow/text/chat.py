"""Conversations as tokens, by way of a tokenizer's own chat template."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..core import datapoints
from ..core.checksums import checksum
from ..core.chunk import Chunk
from ..core.flow import Stage, node_of
from ..core.node import Node
from ..core.primitives import Table, Transform

_FORMAT = 1  # of the labels. It is part of a cache's name
_ROLES = ["system", "developer", "user", "assistant", "tool", "function", "ipython"]
_EXAMPLE = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello there"}]

Messages = list[dict[str, Any]]


class Conversation(NamedTuple):
    """Checked messages, the numbers of those that are to be learned, and the tools on offer."""

    messages: Messages
    replies: list[int]
    tools: Any


class TokenizedChats(Table):
    """A source whose documents must not be cut. The longest has `longest` tokens."""

    longest: int


def conversations(node: Node, key: str | int | None) -> Node:
    """Takes a `Conversation` from each datapoint."""

    def pick(chunk: Chunk, _: None) -> Chunk:
        numbered = zip(chunk.positions.tolist(), chunk.rows(), strict=True)
        return chunk.with_data([_conversation(number, point, key) for number, point in numbered])

    return Transform(node, pick)


def _conversation(number: int, point: Any, key: str | int | None) -> Conversation:
    is_bare = key is None or (isinstance(key, str) and not isinstance(point, Mapping))
    given = point if key is None or is_bare else datapoints.get_field(point, key)
    if not isinstance(given, list | tuple | np.ndarray):
        raise TypeError(
            f"Conversation {number} is {given!r:.80}, and not a list of messages such as "
            f"{_EXAMPLE}. Name the field that has them with key=, or make them in a MapData."
        )
    messages = [_message(f"Message {n} of conversation {number}", x) for n, x in enumerate(given)]
    replies = [
        n for n, x in enumerate(messages) if n and x["role"] == "assistant" and x.get("weight", 1)
    ]
    if not replies:
        raise ValueError(
            f"Conversation {number} has no reply to learn: its roles are "
            f"{[x['role'] for x in messages]}. It needs an 'assistant' message that follows "
            "another and has no weight of 0. Add one, or drop the conversation with MapData."
        )
    return Conversation(messages, replies, point.get("tools") if hasattr(point, "get") else None)


def _message(where: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping) or given.get("role") not in _ROLES:
        raise ValueError(
            f"{where} is {given!r:.80}. It needs a 'content', and a 'role' among {_ROLES}. Convert "
            "other forms in a MapData. For ShareGPT's, each message m becomes {'role': {'human': "
            "'user', 'gpt': 'assistant'}.get(m['from'], m['from']), 'content': m['value']}."
        )
    # Arrow gives each message the fields of all others, as None. Templates would take them as set.
    message = {name: value for name, value in given.items() if value is not None}
    if "tool_calls" in message:
        message.setdefault("content", "")
    if not isinstance(message.get("content"), str):
        raise TypeError(
            f"{where} has the content {message.get('content')!r:.80}. Make it text in a MapData."
        )
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"{where} has the weight {message['weight']!r}. It must be 0 or 1.")
    return message


def plain_tokenizer(tokenizer: Any) -> Any:
    """A copy of a transformers tokenizer's backend, in which each call leaves its own settings."""
    backend = tokenizer.backend_tokenizer
    copy = type(backend).from_str(backend.to_str())
    copy.no_truncation()
    copy.no_padding()
    copy.encode_special_tokens = tokenizer.split_special_tokens
    return copy


class ChatTemplate:
    """A tokenizer for `TokenizeData` that takes conversations, and marks the replies' tokens.

    Each document gets the `ids` that the tokenizer's `apply_chat_template` gives, and a boolean
    `loss_mask`. That is True from the end of each reply's generation prompt up to and including the
    token that ends its turn. The template needs no `{% generation %}` tag.

    A conversation is a list of messages, each with a "role" and a "content". A reply is a message
    of the "assistant" that follows another message, unless it has `"weight": 0`. A field "tools"
    beside the messages goes to the template too.

    Args:
        tokenizer: A transformers tokenizer.
        **options: Further arguments of `apply_chat_template` that JSON can hold, such as
            `chat_template` or `enable_thinking`.

    Attributes:
        definition: A checksum of all that decides the tokens, which goes into a cache's name.
    """

    def __init__(self, tokenizer: Any, **options: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise TypeError(
                f"A chat needs a transformers tokenizer with a backend_tokenizer, but this is a "
                f"{type(tokenizer).__name__}. Load it with AutoTokenizer.from_pretrained(name)."
            )
        if not (tokenizer.chat_template or options.get("chat_template")):
            raise ValueError(
                "This tokenizer has no chat template, as is usual for a base model. Take the "
                "model's instruction-tuned version, or set tokenizer.chat_template to a template."
            )
        if getattr(tokenizer, "sanitize_control_tokens", False):
            raise ValueError(
                "Replies cannot be located in a chat whose control tokens are sanitised. If the "
                "messages hold none, set tokenizer.sanitize_control_tokens = False."
            )
        self._tokenizer, self._options = tokenizer, options
        self._backend = plain_tokenizer(tokenizer)
        self._end_token, self._after_end = self._ending()
        template = [tokenizer.chat_template, tokenizer.special_tokens_map, json.dumps(options)]
        backend = [self._backend.encode_special_tokens, self._backend.to_str()]
        self.definition = checksum([_FORMAT, *template, *backend])

    def _ending(self) -> tuple[str, str]:
        """The token that the template writes after a reply, and the text that follows it."""
        text = self._render(_EXAMPLE).rpartition(_EXAMPLE[-1]["content"])[2]
        added = self._tokenizer.get_added_vocab()
        found = [token for token in added if token.strip() and token in text]
        if not found:
            raise ValueError(
                f"The chat template ends a reply with {text!r}, which has no special token, so the "
                "model could not learn to stop. Have it write {{ eos_token }} after each reply."
            )
        token = min(found, key=lambda token: (text.index(token), -len(token)))
        return token, text.partition(token)[2]

    def _render(self, messages: Messages, tools: Any = None, prompt: bool = False) -> str:
        options = self._options if tools is None else self._options | {"tools": tools}
        text: str = self._tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=prompt, **options
        )
        return text

    def _labelled(self, chat: Conversation) -> dict[str, Any]:
        text = self._render(chat.messages, chat.tools)
        encoding = self._backend.encode(text, add_special_tokens=False)
        starts, ends = np.array(encoding.offsets).T
        mask = np.zeros(len(starts), bool)
        for number in chat.replies:
            low, high = self._span(chat, number, text)
            mask |= (ends > low) & (starts < high)
        return {"ids": encoding.ids, "loss_mask": mask}

    def _span(self, chat: Conversation, number: int, text: str) -> tuple[int, int]:
        """Where in the conversation's text the model would have written this reply."""
        *before, reply = chat.messages[: number + 1]
        prompt = self._render(before, chat.tools, prompt=True)
        answered = self._render([*before, reply], chat.tools)
        if reply["content"].rstrip().endswith(self._end_token):
            raise ValueError(
                f"Message {number} ends with {self._end_token}, which the chat template would add "
                "a second time. Remove it from the content."
            )
        if len(reply.get("tool_calls", ())):
            said = {name: value for name, value in reply.items() if name != "tool_calls"}
            if answered == self._render([*before, said], chat.tools):
                raise ValueError(
                    f"The chat template leaves out the tool_calls of message {number}. Write them "
                    "into its content, or use a template for tools."
                )
        answered = answered.removesuffix(self._after_end)
        if not answered.startswith(prompt):
            raise ValueError(
                f"The chat template prompts for message {number} with {prompt[-60:]!r}, but does "
                f"not write that before the message itself: {answered[-120:]!r}. Give ChatTemplate "
                "the options or the chat_template= with which the two agree."
            )
        if not text.startswith(answered):
            raise ValueError(
                f"The chat template rewrites message {number} or its prompt once others follow, as "
                "those that drop earlier reasoning do. Make a conversation for each reply, which "
                "ends with it, and give the earlier replies in that one 'weight': 0."
            )
        return len(prompt), len(answered)

    def _prompt(self, chat: Conversation) -> dict[str, Any]:
        *before, reply = chat.messages[: chat.replies[-1] + 1]
        text = self._render(before, chat.tools, prompt=True)
        ids = self._backend.encode(text, add_special_tokens=False).ids
        return {"ids": np.array(ids, np.int32), "reference": reply["content"]}


class ChatPrompts(Stage):
    """Yields each conversation's prompt and its last reply, for validation by generation.

    The field "ids" has the tokens of all that comes before the last reply, with the template's
    generation prompt. The field "reference" has that reply's text.

    Args:
        ds: The conversations, in the form that `ChatTemplate` describes.
        tokenizer: A transformers tokenizer, or a `ChatTemplate`.
        key: The field with the messages. A datapoint may also be the list of messages itself.
    """

    def __init__(self, ds: Any, tokenizer: Any, key: str | int | None = "messages") -> None:
        template = tokenizer if isinstance(tokenizer, ChatTemplate) else ChatTemplate(tokenizer)

        def prompts(chunk: Chunk, _: None) -> Chunk:
            return chunk.with_data([template._prompt(chat) for chat in chunk.rows()])

        super().__init__(Transform(conversations(node_of(ds), key), prompts))
