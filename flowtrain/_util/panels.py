"""Which stats share a panel, and which panels come first, wherever curves are drawn."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

_LOSS = re.compile(r"((train|validation|valid|val)[-_/])?loss")
_VALIDATION = re.compile(r"(?:validation|valid|val)[-_/](.+)")
# What the stock callbacks log for each layer, class or device. Others may differ in their units.
_FAMILY = re.compile(
    r"((?:grad|update|weight)_norm|peak_memory_gb|[^/]+_(?:precision|recall|f1|iou))/.+", re.S
)


class Panel(NamedTuple):
    """A stat, perhaps with its `training` twin, or the `members` of a family like grad_norm."""

    title: str
    training: str | None = None
    members: tuple[str, ...] = ()

    @property
    def stats(self) -> tuple[str, ...]:
        return self.members or ((self.training, self.title) if self.training else (self.title,))


def grouped(
    stats: Iterable[str], pairs: Mapping[str, str] | None = None, alone: Collection[str] = ()
) -> list[Panel]:
    """The panels, in the order of their stats.

    Args:
        stats: Their names.
        pairs: For a validation stat, its training stat, where the names do not show it.
        alone: Stats that join no family.
    """
    families: dict[str, list[str]] = defaultdict(list)
    for stat in stats:
        match = None if stat in alone else _FAMILY.fullmatch(stat)
        families[f"{match[1]}/*" if match else stat].append(stat)
    twins = _twins([names[0] for names in families.values() if len(names) == 1], pairs or {})
    return [
        Panel(title, members=tuple(sorted(names, key=_by_number)))
        if len(names) > 1
        else Panel(names[0], twins.get(names[0]))
        for title, names in families.items()
        if names[0] not in twins.values()
    ]


def _by_number(name: str) -> str:
    return re.sub(r"\d+", lambda match: match[0].zfill(9), name)


def _twins(stats: Collection[str], pairs: Mapping[str, str]) -> dict[str, str]:
    """Adds the pairs that names show, as "validation_loss" and "loss". None forms a chain."""
    found = list(pairs.items())
    for stat in stats:
        if match := _VALIDATION.fullmatch(stat):
            names = [match[1], *(f"train{mark}{match[1]}" for mark in "-_/")]
            names += ["wrong"] * (match[1] == "error")  # as ClassificationError names the two
            found += [(stat, name) for name in names if name in stats]
    twins: dict[str, str] = {}
    for validation, training in found:
        if validation not in (*twins, *twins.values()) and training not in twins:
            twins[validation] = training
    return twins


def ordered(panels: Iterable[Panel], scores: Collection[str] = ()) -> list[Panel]:
    """The loss, validation, the other single stats, and the families.

    `scores` are the stats that have a best value. They count as validation, whatever their names.
    """

    def rank(panel: Panel) -> int:
        if panel.members:
            return 3
        if any(map(_LOSS.fullmatch, panel.stats)):
            return 0
        return 1 if panel.title in scores or _VALIDATION.fullmatch(panel.title) else 2

    return sorted(panels, key=rank)


def first(panels: Sequence[Panel], most: int) -> list[Panel]:
    """At most so many, in their order.

    Titles that differ only in digits or after a slash are of one sort. The sorts take turns, so
    that a large one cannot crowd out the others.
    """
    seen, turns = Counter[str](), {}
    for panel in panels:
        sort = re.sub(r"\d+|(?<=/).*", "", panel.title)
        turns[panel] = seen[sort]
        seen[sort] += 1
    chosen = set(sorted(panels, key=turns.__getitem__)[:most])
    return [panel for panel in panels if panel in chosen]
