"""A `StepModel`'s state as named arrays, and as the `TrainState` that the rest of flowtrain sees.

The weights are its `params`. Other floating-point arrays, such as BatchNorm's statistics, are its
`model_state`. Optax's state, counters and keys are its `opt_state`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from .._util.trees import diff, named, same_type
from .state import Params, TrainState, Tree

Arrays = dict[str, Any]
_SAME_FORM = "A step must return a state of the form that it was given."


class Form:
    """All of a state but its arrays: its containers, its NNX variables and its other leaves.

    Attributes:
        constants: The leaves that are not arrays, such as an Equinox module's functions.
        key_kinds: For each random key, its generator. Keys are kept as their integers.
    """

    def __init__(self, state: Tree) -> None:
        self._outer: Any
        self._inner: Any
        flat, self._outer = jax.tree.flatten_with_path(state, is_leaf=_is_variable)
        self._boxes: dict[str, Any] = {}
        self._places: list[str] = []  # a variable that is tied is named by its first place
        first: dict[int, str] = {}
        for path, node in flat:
            name = _name(path)
            if isinstance(node, nnx.Pytree):
                raise TypeError(
                    f"The state's {type(node).__name__} is no pytree, so its arrays cannot be "
                    "found. Leave pytree=False out of its class, or pass nnx.split(model)."
                )
            if _is_variable(node):
                name = first.setdefault(id(node), name)
                self._boxes[name] = _unbox(node)[1]
            self._places.append(name)
        values = self._values(state)
        self._inner, leaves = jax.tree.structure(values), named(values)
        self._names = list(leaves)
        self.constants = {name: x for name, x in leaves.items() if not _is_array(x)}
        self.key_kinds = {name: jax.random.key_impl(x) for name, x in leaves.items() if _is_key(x)}

    def _values(self, state: Tree) -> dict[str, Any]:
        nodes = zip(self._places, jax.tree.leaves(state, is_leaf=_is_variable), strict=True)
        return {name: _unbox(x)[0] if _is_variable(x) else x for name, x in nodes}

    def leaves(self, state: Tree) -> Arrays:
        """Every leaf of a state that a step has returned, by its path."""
        other = Form(state)
        if changed := sorted(set(self._names) ^ set(other._names)):
            verb = "drops" if changed[0] in self._names else "adds"
            raise ValueError(
                f"train_step {verb} {changed[0]!r} in the state that it returns. {_SAME_FORM} "
                "Check that it ends with: return state, metrics"
            )
        if (other._outer, other._inner) != (self._outer, self._inner):
            raise ValueError(
                "train_step changes a container's type or a static field of the state, such as a "
                f"module's mode. {_SAME_FORM} Make that change before you pass the state in."
            )
        leaves = named(self._values(state))
        return {name: jax.random.key_data(x) if _is_key(x) else x for name, x in leaves.items()}

    def arrays(self, state: Tree) -> Arrays:
        return {name: x for name, x in self.leaves(state).items() if name not in self.constants}

    def state(self, arrays: Mapping[str, Any]) -> Tree:
        """A new state in the user's own types."""
        keys = {n: jax.random.wrap_key_data(arrays[n], impl=x) for n, x in self.key_kinds.items()}
        leaves = {**self.constants, **arrays, **keys}
        values = self._inner.unflatten([leaves[name] for name in self._names])
        values |= {name: box.unflatten([values[name]]) for name, box in self._boxes.items()}
        return self._outer.unflatten([values[name] for name in self._places])

    def next_arrays(self, old: Arrays, returned: Tree) -> Arrays:
        """The arrays of the state that a step has returned. Nothing else may have changed."""
        leaves = self.leaves(returned)
        for name, was in self.constants.items():
            if _is_array(now := leaves.pop(name)) or now != was:
                raise ValueError(
                    f"train_step changes {name!r}, which is a {type(was).__name__} and cannot be "
                    "kept on a device. Start it as an array."
                )
        new = {name: jnp.asarray(x) for name, x in leaves.items()}
        for name, was, now in diff(old, new, same_type):
            raise ValueError(
                f"The state's {name!r} starts as {was}, but train_step makes it {now}. Start it "
                "with the shape and type that it will have."
            )
        return new

    def changing_numbers(self, returned: Tree) -> Arrays:
        """The Python numbers that a step changes, as a new `TrainState`'s step is, as arrays."""
        leaves = self.leaves(returned)
        return {
            name: np.asarray(was, jnp.result_type(leaves[name]))
            for name, was in self.numbers().items()
            if _is_array(leaves[name]) or leaves[name] != was
        }

    def numbers(self) -> dict[str, Any]:
        return {n: x for n, x in self.constants.items() if isinstance(x, int | float | complex)}


class Roles:
    """Sorts a state's arrays into the fields of a `TrainState`, and gathers them again.

    Attributes:
        aliases: For each weight, its path in the state and its path among the `params`.
    """

    def __init__(self, form: Form, arrays: Arrays, pick: Callable[[Tree], Params] | None) -> None:
        self.form = form
        # Traced, so that each array is an object of its own, by which it can be told.
        jax.eval_shape(lambda traced: self._sort(traced, pick), arrays)
        self.aliases = {path: name for name, path in named(self._params).items()}
        if not self.aliases:
            raise ValueError("The state has no weights. Pass StepModel(..., params=) to pick them.")
        if clash := sorted((arrays.keys() - self.aliases.keys()) & {*self.aliases.values()}):
            raise ValueError(
                f"Both the params and the rest of the state have an array at {clash[0]!r}. Put the "
                'weights under a name: params=lambda state: {"weights": ...}.'
            )

    def _sort(self, arrays: Arrays, pick: Callable[[Tree], Params] | None) -> None:
        state = self.form.state(arrays)
        paths = {id(array): path for path, array in arrays.items()}
        of_optimizer = _within(state, _is_optimizer_state, paths)
        floats = [path for path, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.inexact)]
        floats = [path for path in floats if path not in of_optimizer]
        left_out = _within(state, lambda node: isinstance(node, nnx.RngState), paths)
        if (picked := (pick or _own_params)(state)) is None:
            picked = state
            left_out |= (arrays.keys() - floats) | _within(state, _is_not_trained, paths)

        def path_of(leaf: Any) -> str | None:
            if not _is_array(leaf) or _is_key(leaf):
                return None
            if id(leaf) not in paths:
                raise ValueError(
                    "params(state) must only pick arrays of the state, as lambda state: "
                    "state.params does, but it computes new ones."
                )
            is_wanted = (path := paths[id(leaf)]) not in left_out
            left_out.add(path)  # a tied weight counts once
            return path if is_wanted else None

        plain = jax.tree.map(
            lambda x: _unbox(x)[0] if _is_variable(x) else x, picked, is_leaf=_is_variable
        )
        self._params = jax.tree.map(path_of, plain)
        weights = set(jax.tree.leaves(self._params))
        self._model_state = [path for path in floats if path not in weights]
        self._opt_state = sorted(arrays.keys() - weights - set(self._model_state))

    def sorted(self, step: Any, arrays: Arrays) -> TrainState:
        return TrainState(
            step,
            params=jax.tree.map(arrays.__getitem__, self._params),
            model_state={path: arrays[path] for path in self._model_state},
            opt_state={path: arrays[path] for path in self._opt_state},
        )

    def gathered(self, state: TrainState) -> Arrays:
        weights = zip(self.aliases, jax.tree.leaves(state.params), strict=True)
        return {**dict(weights), **state.model_state, **state.opt_state}


def _own_params(state: Tree) -> Params:
    return state.get("params") if isinstance(state, Mapping) else getattr(state, "params", None)


def _within(state: Tree, is_chosen: Callable[[Any], bool], paths: Mapping[int, str]) -> set[str]:
    """The paths of the arrays inside the chosen nodes."""
    nodes = list(filter(is_chosen, jax.tree.leaves(state, is_leaf=is_chosen)))
    return {paths[id(leaf)] for leaf in jax.tree.leaves(nodes) if id(leaf) in paths}


def _is_optimizer_state(node: Any) -> bool:
    return type(node).__module__.startswith("optax.") or isinstance(node, nnx.OptState)


def _is_not_trained(node: Any) -> bool:
    return _is_variable(node) and not isinstance(node, nnx.Param)


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _unbox(variable: Any) -> tuple[Any, Any]:
    """An NNX variable's value, and the structure that makes such a variable of another."""
    (value,), box = jax.tree.flatten(variable, is_leaf=lambda node: node is not variable)
    return value, box


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
