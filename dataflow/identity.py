"""Recognising a dataflow's data: between a run and its resume, and between two dataflows."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from flowtrain._util.text import some

from .base import Stage, UserStream, is_loader, node_of
from .core.digests import digests, sample
from .core.node import Context, Node
from .core.origins import Classes, Files, Items
from .core.primitives import Transform
from .core.warn import logger

_MOST_DIGESTED = 16  # sources; the others are known by their length


def sources_of(node: Node) -> Iterator[Node]:
    """Yields the sources of a pipeline in order, with those that a user's stream holds."""
    if not node.parents:
        yield node
    for parent in node.parents:
        yield from sources_of(parent)
    if isinstance(node, UserStream):
        for name, value in sorted(vars(node.flow).items()):
            if isinstance(value, Stage):
                yield from sources_of(node_of(value))
            elif name == "_node" and isinstance(node.flow, Stage):
                yield from sources_of(value)


def _sources(ds: Any) -> list[Node]:
    """Nothing is known of what a user's own loader reads."""
    return [] if is_loader(ds) else list(sources_of(node_of(ds)))


def gives_examples(node: Node) -> bool:
    """True if it reads a table or files, and has no stage that could have made batches of them."""
    reads_rows = all(not isinstance(x.origin, Items | None) for x in sources_of(node))
    return reads_rows and not node.batched and not _has_users_code(node)


def fingerprint(ds: Any, load_items: bool = True) -> dict[str, Any]:
    """Describes which data `ds` reads, as JSON. Compare two descriptions with `differences`.

    It has each source's length and digests of its content. No stage is run and no stream is read,
    so a stream is known only by its length. Content that is not repeatable is left out.

    Args:
        ds: A dataflow.
        load_items: Whether a user's `__getitem__` may be called for a few items.
    """
    sources = _sources(ds)
    digested = sample(range(len(sources)), _MOST_DIGESTED)
    return {
        "sources": [
            {
                "size": _known_size(source),
                "digests": digests(source.origin, len(digested), load_items)
                if number in digested
                else {},
            }
            for number, source in enumerate(sources)
        ]
    }


def _known_size(source: Node) -> int | None:
    return int(source.count(Context())) if source.finite and not source.counted else None


def differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Says how a dataflow's data has changed, in phrases. The list is empty if it has not.

    Args:
        saved: The earlier `fingerprint`. What only one of the two knows is not compared.
        now: The current one.
    """
    before, after = saved.get("sources"), now.get("sources")
    if not before or not after:
        return []
    if len(before) != len(after):
        return [f"it has {len(after)} source{'s' * (len(after) > 1)}, and had {len(before)}"]
    found = []
    for number, (old, new) in enumerate(zip(before, after, strict=True), start=1):
        name = f"its source {number} of {len(after)}" if len(after) > 1 else "its source"
        if None not in (old["size"], new["size"]) and old["size"] != new["size"]:
            found.append(f"{name} has {new['size']:,} examples, and had {old['size']:,}")
        elif any(old["digests"].get(key, value) != value for key, value in new["digests"].items()):
            found.append(f"{name} holds other examples")
    return found if len(found) <= 4 else [*found[:3], f"{len(found) - 3} more sources differ"]


def check_same_classes(train_ds: Any, other_ds: Any) -> None:
    """Checks that the image folders of two dataflows give each class the same label.

    A class that no training folder has is logged as a warning. So is a disagreement that a user's
    own stage may have mended.

    Args:
        train_ds: The training data.
        other_ds: The data that the model is evaluated on.

    Raises:
        ValueError: If a class has one label in a training folder and another in `other_ds`.
    """
    trained, others = _folders(train_ds), _folders(other_ds)
    for first, second in itertools.product(trained, others):
        if problem := _disagreement(first, second):
            if not (_has_users_code(node_of(train_ds)) or _has_users_code(node_of(other_ds))):
                raise ValueError(problem)
            logger.warning("%s Ignore this if your own stage maps the labels.", problem)
    known = {name for folder in trained for name in folder.names}
    for folder in others if trained else ():
        if unknown := [name for name in folder.names if name not in known]:
            logger.warning(
                "%s has classes that the training folder %s lacks: %s. Check their spelling.",
                folder.folder,
                trained[0].folder,
                _quoted(unknown),
            )


def _folders(ds: Any) -> list[Classes]:
    origins = [source.origin for source in _sources(ds)]
    return [origin.classes for origin in origins if isinstance(origin, Files) and origin.classes]


def _has_users_code(node: Node) -> bool:
    is_users = isinstance(node, UserStream) or (isinstance(node, Transform) and node.by_user)
    return is_users or any(map(_has_users_code, node.parents))


def _disagreement(train: Classes, other: Classes) -> str | None:
    labels = {name: label for label, name in enumerate(train.names)}
    moved = [(name, i) for i, name in enumerate(other.names) if labels.get(name, i) != i]
    if not moved:
        return None
    name, label = moved[0]
    missing = sorted(labels.keys() - set(other.names))
    extra = sorted(set(other.names) - labels.keys())
    return (
        f"The images of {train.folder} and {other.folder} disagree on their classes: {name!r} "
        f"has label {labels[name]} in the first and {label} in the second. "
        + (f"Only the first has {_quoted(missing)}. " if missing else "")
        + (f"Only the second has {_quoted(extra)}. " if extra else "")
        + (
            "Give both one list of all the classes, as classes=[...]."
            if extra
            else "Give the second the training set's, as classes=train.classes."
        )
    )


def _quoted(names: list[str]) -> str:
    return some(list(map(repr, names)), most=5)
