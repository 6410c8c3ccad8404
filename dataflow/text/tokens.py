"""Tokenising a corpus once, into a cache on disk with random access."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from flowtrain._util import checks

from ..core import datapoints
from ..core.checksums import checksum
from ..core.chunk import START, Chunk, Cursor
from ..core.files import StrPath, cache_folder
from ..core.flow import Stage, node_of
from ..core.foreign import is_library_instance
from ..core.node import Context, Items, Node
from ..core.pool import Pools, Prefetch
from ..core.primitives import Table, Transform, shuffled
from . import cache_names, chat, token_cache

_FORMAT = 2  # of the cache. It is part of the folder's name
_WIDTH = 64  # documents that are tokenised together
_TRANSFORMERS = "PreTrainedTokenizerBase"
_SURROGATE = re.compile("[\ud800-\udfff]")
_STORED = {"b": np.dtype("?"), "i": np.dtype("<i4"), "u": np.dtype("<i4"), "f": np.dtype("<f4")}


def _texts(node: Node, key: str | int) -> Node:
    def pick(chunk: Chunk, _: None) -> Chunk:
        texts = [x if isinstance(x, str) else datapoints.get_field(x, key) for x in chunk.rows()]
        for position, text in zip(chunk.positions, texts, strict=True):
            if not isinstance(text, str):
                raise TypeError(
                    f"Field {key!r} of document {position} is {text!r:.60}, and not text. Drop or "
                    "convert it with MapData, or pass key=None to give your function the "
                    "datapoint. For conversations, pass ChatTemplate(tokenizer)."
                )
        return chunk.with_data(texts)

    return Transform(node, pick)


def _tokenized(node: Node, tokenizer: Any, eos: int | None) -> Node:
    def encode(chunk: Chunk, _: None) -> Chunk:
        numbered = list(zip(chunk.positions.tolist(), chunk.rows(), strict=True))
        if callable(tokenizer):
            return chunk.with_data([_call(tokenizer, *document, eos) for document in numbered])
        for position, text in numbered:
            _check_text(position, text)
        return chunk.with_data(
            [_document_fields(x.ids, eos) for x in tokenizer.encode_batch(chunk.rows())]
        )

    return Transform(node, encode)


def _call(fn: Callable[[Any], Any], position: int, document: Any, eos: int | None) -> Any:
    try:
        return _document_fields(fn(document), eos)
    except Exception as error:
        error.add_note(f"TokenizeData was at document {position}: {document!r:.200}")
        raise


def _check_text(position: int, document: Any) -> None:
    """Refuses what a `Tokenizer` would, since its own error does not say which document it was."""
    where = f"TokenizeData was at document {position}"
    for text in document if isinstance(document, tuple | list) else [document]:
        if not isinstance(text, str):
            raise TypeError(
                f"{where}, which is {document!r:.200}. A Tokenizer takes text: name its field with "
                "key=, or pass a function."
            )
        if not text.isascii() and (surrogate := _SURROGATE.search(text)):
            raise TypeError(
                f"{where}, which has the lone surrogate {surrogate[0]!a} and so is not valid text. "
                "Mend it in a MapData, as with text.encode(errors='replace').decode()."
            )


def _document_fields(result: Any, eos: int | None) -> dict[str, Any]:
    """Converts what the tokenizer gave for one document into arrays as they are stored."""
    if not isinstance(result, Mapping):
        ids = _as_stored("ids", result, kinds="iu")
        if eos is not None and ids[-1:].tolist() != [eos]:
            ids = np.concatenate([ids, [eos]], dtype=ids.dtype)
        return {"ids": ids}
    if eos is not None:
        raise ValueError(
            "eos= cannot tell what to add to each field of a dict. Add the last token in your "
            "function, or return only the ids."
        )
    fields = {name: _as_stored(name, values, kinds="biuf") for name, values in result.items()}
    if len({len(array) for array in fields.values()}) != 1:
        lengths = {name: len(array) for name, array in fields.items()}
        raise ValueError(f"Each field needs one entry for each token, but they have {lengths}.")
    return fields


def _as_stored(name: str, values: Any, kinds: str) -> Any:
    array = np.frombuffer(values, np.uint8) if isinstance(values, bytes) else np.asarray(values)
    if array.shape == (0,):
        return array.astype(_STORED["i"])
    if array.ndim != 1 or array.dtype.kind not in kinds:
        raise TypeError(
            f"The tokenizer must give a flat list of numbers for {name!r}, which are whole for "
            f"token ids, but it gave {values!r:.80}. If you have a tokenizers.Tokenizer, pass it, "
            "and not its encode method."
        )
    stored = array.astype(_STORED[array.dtype.kind])
    if array.dtype.kind in "iu" and (stored != array).any():
        raise ValueError(f"The tokenizer gave numbers for {name!r} that do not fit in int32.")
    return stored


def _definition(tokenizer: Any) -> str | None:
    """All that decides what a tokenizer does, or None for a function that may do anything."""
    if tokenizer is str.encode:
        return "UTF-8"
    library = sys.modules.get("tokenizers")  # whoever has a Tokenizer has imported it
    if not (library and isinstance(tokenizer, library.Tokenizer)):
        if callable(tokenizer):
            return None
        raise TypeError(
            "TokenizeData takes a tokenizers.Tokenizer or a function from text to token ids, such "
            f"as tokenizer.encode, but got a {type(tokenizer).__name__}."
        )
    for setting in ("truncation", "padding"):
        if getattr(tokenizer, setting):
            raise ValueError(
                f"The tokenizer has {setting} switched on, which would change the documents' "
                f"lengths. Call tokenizer.no_{setting}() first."
            )
    return f"{tokenizer.encode_special_tokens} {tokenizer.to_str()}"


def _encoding(node: Node, tokenizer: Any, key: Any, eos: int | None) -> tuple[Node, str | None]:
    """The node that tokenises the datapoints, and the tokenizer's definition."""
    if isinstance(tokenizer, chat.ChatTemplate):
        if eos is not None:
            raise ValueError("A chat template writes its own end tokens. Leave eos= out.")
        chats = chat.conversations(node, key)
        return _tokenized(chats, tokenizer._labelled, None), tokenizer.definition
    if is_library_instance(tokenizer, "transformers.tokenization_utils_base", _TRANSFORMERS):
        has_backend = hasattr(tokenizer, "backend_tokenizer")
        tokenizer = chat.plain_tokenizer(tokenizer) if has_backend else tokenizer.encode
    texts = node if key is None else _texts(node, key)
    return _tokenized(texts, tokenizer, eos), _definition(tokenizer)


def _first_document(node: Node) -> Any:
    return next((chunk.rows() for chunk in node.read(Context(), START, 1) if len(chunk)), None)


def _build(folder: Path, node: Node, name_now: Callable[[], str]) -> None:
    with token_cache.locked(folder), contextlib.closing(Pools()) as pools:

        def chunks_from(position: int) -> Iterator[Chunk]:
            yield from node.read(Context(pools=pools), Cursor(position), _WIDTH)
            if name_now() != folder.name:
                raise ValueError(
                    "TokenizeData got other documents when it looked at its input again. Either "
                    "the files changed meanwhile, or a generator does not start anew, or an "
                    "earlier stage is random. Put random stages after it."
                )

        if not token_cache.is_complete(folder):
            token_cache.write(folder, chunks_from)


class TokenizeData(Stage):
    """Tokenises a corpus once, and yields `{"ids": ...}` for each document.

    The work is done when you create the stage, and the result is shuffled and resumed as an array
    is. As in `CacheData`, earlier stages run once, with seed 0.

    Files or lists that go straight to a tokenizer, a `ChatTemplate` or `str.encode` are cached on
    disk, and any change makes a new cache. A change in other code, such as a `MapData` function or
    a generator, cannot be seen. Such a corpus is tokenised at each launch, into at most 256 MiB of
    memory, unless you give it a `version` and change that with the code.

    Later launches only open a cache, and never load it whole. After a kill, tokenising goes on
    where it was. Of several processes, one writes and the others wait.

    A token takes 4 bytes. Old caches are never deleted, and opening one checks only the sizes of
    its files.

    Args:
        ds: The input dataflow, of dicts or of strings. It must not be endless.
        tokenizer: A tokenizer of transformers or of tokenizers, a `ChatTemplate`, or a function
            from text to token ids. The function may also return a dict of fields with one number
            for each token. Integers are stored as int32, and floats as float32.
        key: The field with the text or the messages. If None, a function gets the whole datapoint.
        eos: A token id to add to each document that does not already end with it.
        shuffle: Whether to shuffle the documents anew for each pass.
        version: Your name for this corpus and the code that makes it. Another one makes another
            cache.
        cache_dir: The folder for the caches. By default, `tokens` in `$FLOWTRAIN_CACHE` or in
            `~/.cache/flowtrain`.
        workers: If given, that many processes share the tokenising. A `Tokenizer` needs none, as it
            uses all cores by itself.

    Attributes:
        num_tokens: The number of tokens in all documents.
        folder: The folder of this cache, or None if the tokens are in memory.

    Examples:
        >>> from flowtrain.dataflow import TokenizeData
        >>> ds = TokenizeData([{"text": "Hi"}, {"text": "you"}], str.encode, eos=256)
        >>> [document["ids"].tolist() for document in ds], ds.num_tokens
        ([[72, 105, 256], [121, 111, 117, 256]], 7)
    """

    def __init__(
        self,
        ds: Any,
        tokenizer: Any,
        key: str | int | None = "text",
        *,
        eos: int | None = None,
        shuffle: bool = False,
        version: str | float = "",
        cache_dir: StrPath | None = None,
        workers: int | None = None,
    ) -> None:
        node = node_of(ds)
        if node.endless:
            raise ValueError(
                "Cannot tokenise an endless flow. Put RepeatedData after TokenizeData."
            )
        eos = None if eos is None else checks.whole_number("eos", eos, minimum=0)
        if cache_dir is not None and "://" in str(cache_dir):
            raise ValueError(f"cache_dir must be a folder on a disk, but it is {cache_dir}.")
        root = Path(cache_dir or cache_folder("tokens")).expanduser().absolute()
        encoded, definition = _encoding(node, tokenizer, key, eos)
        if workers is not None:
            encoded = Prefetch(encoded, checks.whole_number("workers", workers), True)
        is_known = cache_names.is_known(node)

        def name_now() -> str:
            # The first document keeps apart two corpora, such as splits, that have one version.
            first = None if is_known else _first_document(node)
            pipeline = cache_names.description(node, root)
            ending = None if eos is None else [eos, "once"]  # older caches may have it twice
            return checksum([_FORMAT, pipeline, first, definition, key, ending, str(version)])

        self.folder: Path | None = None
        cache: token_cache.TokenCache | token_cache.TokensInMemory
        if (is_known and definition) or version not in ("", None):
            root.mkdir(parents=True, exist_ok=True)
            self.folder = root / name_now()
            if not token_cache.is_complete(self.folder):
                _build(self.folder, encoded, name_now)
            cache = token_cache.TokenCache(self.folder)
        else:
            with contextlib.closing(Pools()) as pools:
                cache = token_cache.TokensInMemory(
                    encoded.read(Context(pools=pools), START, _WIDTH)
                )
        self.num_tokens = cache.extent.tokens
        origin = Items([cache.extent.tokens, cache.extent.crc])
        table = Table(cache.extent.documents, cache.load, origin)
        if isinstance(tokenizer, chat.ChatTemplate):
            table = chat.TokenizedChats(table.size, cache.load, origin)
            table.longest = cache.longest()
        super().__init__(shuffled(table, shuffle))
