"""What takes a device's memory, for a dry run and for an out-of-memory error."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from rich.filesize import decimal

from ..model.state import Tree
from ..parallel import processes
from .compiled import CompiledStep

_STEP = "the step's activations and gradients"
_OTHERS = "other arrays: prefetched batches, and any that the script or a callback keeps"


def bytes_per_device(tree: Tree) -> int:
    """The bytes that each device holds of some arrays, or of their placeholders."""
    return sum(
        math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree)
    )


def holders(step: CompiledStep, with_step: bool = True) -> dict[str, int]:
    """The bytes on each device, by what holds them. `with_step` compiles the step."""
    state, frozen, batch = step.example
    trees = {
        "trained parameters": state.params,
        "frozen parameters": frozen,
        "the optimizer's state": state.opt_state,
        "the moving average": state.average,
        "the model's other state": (state.model_state, state.extra),
        "a batch": batch,
    }
    found = {name: bytes_per_device(tree) for name, tree in trees.items()}
    if with_step:
        used = step.traced.lower().compile().memory_analysis()
        new_outputs = used.output_size_in_bytes - used.alias_size_in_bytes
        found[_STEP] = used.temp_size_in_bytes + new_outputs
    return {name: size for name, size in found.items() if size}


def limit_of(device: Any) -> int | None:
    """The bytes that JAX may use on a device. CPU devices share the host's memory."""
    if device.platform == "cpu":
        host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return host // len(jax.local_devices(backend="cpu"))
    limit: int | None = (device.memory_stats() or {}).get("bytes_limit")
    return limit


def listing(sizes: Mapping[str, int], limit: int | None) -> str:
    """A line for each holder, the largest first, and one for their total."""
    total = sum(sizes.values())
    ranked = sorted(sizes.items(), key=lambda item: -item[1])
    share = f", {total / limit:.0%} of the device's {decimal(limit)}" if limit else ""
    lines = [*ranked, (f"in all{share}", total)]
    return "\n".join(f"{decimal(size):>12}  {name}" for name, size in lines)


def advice(sizes: Mapping[str, int], step: CompiledStep, precision: str, remat: bool) -> str:
    """What would save memory and is not in use yet, for the largest holder first."""
    gradients = bytes_per_device(step.example[0].params)
    activations = sizes.get(_STEP, 0) - gradients
    for_step = [
        "a larger accumulate=, which splits each batch and keeps its gradient",
        *['precision="bf16"'] * (precision == "fp32"),
        *["remat=True"] * (not remat),
    ]
    for_state = [
        "ShardedTrainer(config, fsdp=N), with the state split over more devices",
        "an optimizer with less state, such as optax.adafactor",
        "freeze=, or LoRA",
    ]
    is_step = activations > sum(sizes.values()) / 2
    options = for_step + for_state if is_step else for_state + for_step
    return "To save memory, try:\n" + "\n".join(f"  - {option}" for option in options)


@contextlib.contextmanager
def explaining(explain: Callable[[], str]) -> Iterator[None]:
    """Adds `explain()` to an out-of-memory error, as a note. XLA marks one only in its text."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        is_out = "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
        if is_out and not hasattr(error, "__notes__"):
            error.add_note(explain())
        raise


def explanation(step: CompiledStep, state: Tree, precision: str, remat: bool) -> str:
    """What holds the memory of this process's first device, of which `state` is the live part."""
    device = step.example[0].step.sharding.mesh.local_devices[0]
    sizes = holders(step, with_step=False)
    is_allocated = all(isinstance(x, jax.Array) for x in jax.tree.leaves(state))
    if is_allocated and processes.is_alone():  # several processes would have to compile together
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # a TPU runs out while it compiles
            sizes = holders(step)
    own = set(map(id, jax.tree.leaves(state)))
    others = [x for x in jax.live_arrays() if id(x) not in own and device in x.sharding.device_set]
    if size := bytes_per_device(others) * is_allocated:
        sizes[_OTHERS] = size
    return (
        f"A device ran out of memory. Training needs this much on each:\n"
        f"{listing(sizes, limit_of(device))}\n{advice(sizes, step, precision, remat)}\n"
        "  - a smaller validation batch, if that is where it ran out\n"
        "`flowtrain check SCRIPT` gives these figures without training."
    )
