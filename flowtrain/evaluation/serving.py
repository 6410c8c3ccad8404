"""Turning a model and its weights into one `jax.export` file."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._util.checks import choices, optional_import
from .._util.trees import named
from ..dataflow.core import batches
from ..learner.trainable import Trainable
from ..model.axis import as_one_device
from ..model.inputs import numeric_part
from ..model.state import Batch, TrainState, Tree
from ..parallel import processes
from ..step.evaluation import Job
from ..step.train_step import EVALUATION

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_MOST_BYTES = 2**31 - 2**24  # a FlatBuffer's limit, less room for the program


def serialized(
    trainable: Trainable,
    state: TrainState,
    job: Job,
    batch: Batch,
    platforms: Sequence[str],
    any_size: bool,
    seed: int | None,
) -> bytes:
    """The model for one device, as a function of the batch and, unless it has one, of a seed."""
    optional_import("flatbuffers", "export")
    for platform in platforms or [""]:
        if platform not in _PLATFORMS:
            raise ValueError(f"There is no platform {platform!r}. {choices(platform, _PLATFORMS)}")
    if (size := sum(x.nbytes for x in jax.tree.leaves(state))) > _MOST_BYTES:
        raise ValueError(
            f"The weights take {size / 2**30:.2f} GiB, and a jax.export file holds less than 2. "
            "Write them with export_weights, and serve them with the model's code."
        )
    if any_size and not batches.has_rows(batch):
        raise ValueError(
            f"The fields have the lengths {batches.describe_lengths(batch)}, so there is no batch "
            "size to leave open. Pass a batch and not one example, or any_batch_size=False."
        )
    inputs, program = _plain(_arrays(batch)), _program(trainable, state, job, batch, seed)
    seeds = [jax.ShapeDtypeStruct((), np.uint32)] if seed is None else []

    def shapes(rows: Any) -> Tree:
        def shape(x: Any) -> jax.ShapeDtypeStruct:
            dtype = jax.dtypes.canonicalize_dtype(x.dtype)
            return jax.ShapeDtypeStruct(x.shape if rows is None else (rows, *x.shape[1:]), dtype)

        return jax.tree.map(shape, inputs), *seeds

    program.trace(*shapes(None))  # so that a mistake in the model gets none of the notes below
    arguments = shapes(jax.export.symbolic_shape("batch")[0] if any_size else None)
    try:
        program.trace(*arguments)
    except Exception as error:
        raise ValueError(
            "The model cannot be exported for any batch size, since it needs the size as a plain "
            "number: the traceback above shows where. Write x.shape[0] for len(x), jnp for NumPy, "
            "and vmap for a loop over examples. Or pass any_batch_size=False, to export for the "
            "size of this batch alone."
        ) from error
    try:
        return bytes(jax.export.export(program, platforms=platforms)(*arguments).serialize())
    except Exception as error:
        error.add_note(
            f"This was while exporting for {', '.join(platforms)}. Remove any jax.debug call or "
            "Python callback from the model. For an operation that one platform lacks, pass fewer "
            "platforms=, and for one that needs a fixed size, any_batch_size=False."
        )
        raise


def _program(
    trainable: Trainable, state: TrainState, job: Job, batch: Batch, seed: int | None
) -> Any:
    step = trainable.eval_step(job)
    leaves, structure = jax.tree.flatten(state)
    weights = [_to_host(x) for x in leaves]
    arrays = _arrays(batch)
    places = _plain(jax.tree.unflatten(jax.tree.structure(arrays), range(len(named(arrays)))))
    # The same mesh with one device, so that a model's sharding constraints hold.
    axes = trainable.layout.mesh.axis_names
    mesh = jax.sharding.Mesh(np.reshape(jax.local_devices()[:1], (1,) * len(axes)), axes)

    def predict(inputs: Tree, seed: Any = seed) -> Tree:
        given = dict(zip(jax.tree.leaves(places), jax.tree.leaves(inputs), strict=True))
        whole = jax.tree.unflatten(jax.tree.structure(arrays), [given[i] for i in sorted(given)])
        state = jax.tree.unflatten(structure, [make() for make in weights])
        draws = jnp.array([seed, EVALUATION, 0], np.uint32)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return _plain(as_one_device(step)(state, draws, whole, None).outputs)

    return jax.jit(predict)


def _to_host(array: Any) -> Any:
    """A function that gives the array as a constant of the trace, which is tied to no device."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        data, kind = processes.to_host(jax.random.key_data(array)), jax.random.key_impl(array)
        return lambda: jax.random.wrap_key_data(data, impl=kind)
    value = processes.to_host(array)
    return lambda: jnp.asarray(value)


def _arrays(batch: Batch) -> Batch:
    """The batch with None for each field that the model cannot read."""
    return batches.map_batch(
        lambda _, x: x if isinstance(x, np.ndarray | jax.Array) else None, numeric_part(batch)
    )


def _plain(tree: Tree) -> Tree:
    """In the containers that JAX knows without the user's classes. A dict drops what is None."""
    if isinstance(tree, Mapping) or hasattr(tree, "_asdict"):
        items = (tree if isinstance(tree, Mapping) else tree._asdict()).items()
        return {str(key): _plain(x) for key, x in items if x is not None}
    if type(tree) in (list, tuple):
        return type(tree)(map(_plain, tree))
    return tree if tree is None or jax.tree_util.all_leaves([tree]) else named(tree)
