"""Telling from a stat's name whether lower or higher is better."""

import re

_WORD = r"(?<![a-z])({})(?![a-z])"
_LOWER = re.compile(
    r"loss(es)?(?![a-z])|error|wrong|perplexity|" + _WORD.format("errs?|r?mse|mae|ppl|wer"), re.I
)
_HIGHER = re.compile(
    r"accura|precision|recall|reward|" + _WORD.format("acc|auc|f1|mcc|m?iou|bleu"), re.I
)


def direction_of(name: str) -> int:
    """1 if lower is better, -1 if higher is, and 0 if the name does not say."""
    return bool(_LOWER.search(name)) - bool(_HIGHER.search(name))
