"""The table of parameters."""

import io
import re

import jax
from rich import box, filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text

from flowtrain._util.log import logger
from flowtrain._util.trees import named

from ..base import Callback

_MOST_ROWS = 60


class ParamTable(Callback):
    """Logs the parameters' names, shapes and sizes at the start; a large model's by layer."""

    phase, provides = "report", ()

    def before_train(self) -> None:
        trainer = self.trainer
        params = named(trainer.arrays.params)
        table = Table("parameter", "shape", "dtype", box=box.MARKDOWN, show_edge=False)
        table.add_column("size", justify="right")
        sharded = any(not array.is_fully_replicated for array in params.values())
        if sharded:
            table.add_column("split by")
        for name, members in _groups(list(params)).items():
            arrays = [params[member] for member in members]
            shape = str(list(arrays[0].shape)) if len(arrays) == 1 else f"{len(arrays)} arrays"
            frozen = " (frozen)" * trainer.frozen.issuperset(members)
            dtypes = ", ".join(sorted({str(array.dtype) for array in arrays}))
            size = f"{sum(array.size for array in arrays):,}"
            specs = sorted({str(list(array.sharding.spec) or "-") for array in arrays})
            cells = [name + frozen, shape, dtypes, size] + [" ".join(specs)] * sharded
            table.add_row(*map(Text, cells))
        text = io.StringIO()
        Console(file=text, width=200, color_system=None, force_jupyter=False).print(table)
        state = {
            id(array): array for array in jax.tree.leaves(trainer.arrays)
        }.values()  # each once
        total = sum(array.size for array in params.values())
        trained = total - sum(params[name].size for name in trainer.frozen)
        logger.info(
            "%s%s parameters, %s of them trained.\nEach device holds %s of the state's %s.",
            text.getvalue(),
            f"{total:,}",
            f"{trained:,}",
            filesize.decimal(sum(array.addressable_shards[0].data.nbytes for array in state)),
            filesize.decimal(sum(array.nbytes for array in state)),
        )


def _groups(names: list[str]) -> dict[str, list[str]]:
    """Groups the names by the longest prefixes that still make a table of readable length."""
    parts = {name: re.split("(?=[/.])", name) for name in names}
    for depth in range(max(map(len, parts.values())), 0, -1):
        groups: dict[str, list[str]] = {}
        for name in names:
            groups.setdefault("".join(parts[name][:depth]), []).append(name)
        if len(groups) <= _MOST_ROWS:
            break
    return groups
