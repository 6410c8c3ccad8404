"""What a model tells a source of weights about itself."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Wanted(NamedTuple):
    """The weights that a model can load.

    Attributes:
        arrays: The shape and dtype of each parameter and each array of the model's state, by name.
        optional: Those that a source need not have: a `FunctionalModel`'s integer arrays.
        frozen: The parameters that will not be trained.
        aliases: For each further name of a tied weight, its name in `arrays`.
        layers: Each Flax module by its path, which its parameters' names begin with. It has its
            class and its plain settings, and no arrays or submodules.
    """

    arrays: Mapping[str, Any]
    optional: frozenset[str]
    frozen: frozenset[str]
    aliases: Mapping[str, str]
    layers: Mapping[str, Any]


Pretrained = Callable[[Wanted], Mapping[str, Any]]
"""Chooses the arrays to load. Each is looked up once and then let go, so it may be read late."""
