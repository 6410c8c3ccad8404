"""Scoring the texts that a model has written."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from flowtrain._util import checks

from ..base import Inferencer
from ..watching import prefixed
from . import pictures
from .labelled import Field, field


def exact_match(reference: Any, reply: str) -> bool:
    if not isinstance(reference, str):
        raise TypeError(
            f"An exact match needs a text as the reference, but got {reference!r:.80}. Name the "
            "field that has it with reference=, or pass a function of your own."
        )
    return reference.strip() == reply.strip()


class TextScore(Inferencer):
    """Decodes what `generate` has written, and scores it against a reference.

    The first few prompts, replies and references are logged as the text `<prefix>_<name>_samples`.

    Args:
        tokenizer: One from transformers or tokenizers, which then leaves out special tokens. Or a
            function from a list of ids to a text. Neither is given the end token.
        fn: `fn(reference, reply)` scores one example, and the mean is logged. By default it is the
            exact match, apart from white space at the ends.
        name: The stat's name, by default that of `fn`, such as "exact_match".
        corpus: If True, `fn(references, replies)` is called once with two lists, as BLEU needs.
        reference: The batch's field with the truth: a key, an index or a function of the batch.
        maximize: True if higher is better, as it is for the exact match.
        samples: How many examples to log.

    Examples:
        >>> score = TextScore(lambda ids: "".join("abc"[i] for i in ids))
        >>> written = {"ids": np.array([[0, 1], [2, 0]]), "mask": np.array([[1, 1], [1, 0]], bool)}
        >>> score.update(written, {}, {"reference": ["ab", "ca"]})
        >>> score.result()
        {'exact_match': 0.5}
    """

    reads_values = False

    def __init__(
        self,
        tokenizer: Any,
        fn: Callable[[Any, Any], Any] = exact_match,
        name: str | None = None,
        *,
        corpus: bool = False,
        reference: Field = "reference",
        maximize: bool | None = None,
        samples: int = 4,
    ) -> None:
        if isinstance(tokenizer, bytes) or not callable(getattr(tokenizer, "decode", tokenizer)):
            raise TypeError(
                "TextScore needs a tokenizer, or a function from ids to a text, but it got "
                f"{tokenizer!r:.80}."
            )
        checks.function("fn", fn)
        self._name: str = name or getattr(fn, "__name__", "")
        if name is None and not self._name.isidentifier():
            raise ValueError('fn has no name to log it under. Give one: TextScore(..., name="f1").')
        self._tokenizer, self._fn, self._corpus, self._reference = tokenizer, fn, corpus, reference
        self._most_samples = checks.whole_number("samples", samples, minimum=0)
        maximize = True if maximize is None and fn is exact_match else maximize
        self.higher_is_better = {} if maximize is None else {self._name: maximize}
        self.reset()

    def reset(self) -> None:
        self._references: list[Any] = []
        self._replies: list[str] = []
        self._samples: list[str] = []

    def update(self, outputs: Any, values: Mapping[str, Any], batch: Any) -> None:
        if not isinstance(outputs, Mapping) or not {"ids", "mask"} <= outputs.keys():
            raise TypeError(
                "TextScore reads the 'ids' and 'mask' that generate returns. Give its runner "
                "fn=functools.partial(generate, max_new_tokens=32)."
            )
        try:
            references = np.asarray(field(batch, self._reference), object).tolist()
        except (KeyError, TypeError) as error:
            error.add_note("Name the batch's field with the true texts: TextScore(reference=...).")
            raise
        has_prompts = isinstance(batch, Mapping) and "ids" in batch
        for row, (reference, _) in enumerate(zip(references, outputs["ids"], strict=True)):
            reply = self._text(outputs, row)
            self._references.append(reference)
            self._replies.append(reply)
            if len(self._samples) < self._most_samples:
                prompt = f"prompt: {self._text(batch, row)}\n" if has_prompts else ""
                self._samples.append(f"{prompt}reply: {reply}\nreference: {reference}")

    def _text(self, tokens: Mapping[str, Any], row: int) -> str:
        ids = np.asarray(tokens["ids"][row])
        if "mask" in tokens:
            ids = ids[np.asarray(tokens["mask"][row], bool)]
        if hasattr(self._tokenizer, "decode"):
            text = self._tokenizer.decode(ids.tolist(), skip_special_tokens=True)
        else:
            text = self._tokenizer(ids.tolist())
        if not isinstance(text, str):
            raise TypeError(f"TextScore's tokenizer must decode to a str, but gave {text!r:.80}.")
        return text

    def result(self) -> Mapping[str, float]:
        if self._samples:
            name = prefixed(self.runner_prefix, f"{self._name}_samples")
            pictures.log(self, name, "\n\n".join(self._samples), None)
        if not self._replies:
            return {self._name: math.nan}
        if self._corpus:
            scores = [self._fn(self._references, self._replies)]
        else:
            scores = list(map(self._fn, self._references, self._replies))
        for score in scores:
            if not isinstance(score, numbers.Real | np.bool_):
                raise TypeError(
                    f"The function for {self._name} must return one number, but it returned "
                    f"{score!r:.80}. Wrap it in one that picks the number out."
                )
        return {self._name: math.fsum(scores) / len(scores)}
