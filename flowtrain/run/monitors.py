"""`trainer.monitors`: where users log and read stats."""

from typing import Any

import jax
import numpy as np

from .stats import Stats


class Monitors:
    """A trainer's `monitors`."""

    def __init__(self, stats: Stats) -> None:
        self._stats = stats

    def put_scalar(self, name: str, value: Any) -> None:
        """Logs a number at the current step. A value on a device is not waited for."""
        number = value.copy() if isinstance(value, jax.Array) else np.array(value)
        if not isinstance(name, str) or number.size != 1 or number.dtype.kind not in "biufV":
            raise TypeError(f"put_scalar takes a name and one number, not {name!r}, {value!r:.80}.")
        if name in ("global_step", "epoch_num"):
            raise ValueError(f"{name!r} is logged with every stat already. Choose another name.")
        self._stats.put_scalar(name, number)

    def put_image(self, name: str, image: Any) -> None:
        """Logs an (H, W) or (H, W, C) image: integers from 0 to 255, or floats from 0 to 1."""
        pixels = np.atleast_3d(np.array(image))
        if np.ndim(image) < 2 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4):
            raise ValueError(
                f"put_image takes one image, (H, W) or (H, W, C) with 1, 3 or 4 channels, but "
                f"{name!r} has shape {np.shape(image)}. Tile a batch into one picture first."
            )
        if pixels.dtype.kind not in "iu":
            pixels = np.rint(np.nan_to_num(pixels.astype(np.float32)) * 255)
        self._stats.put_image(name, pixels.clip(0, 255).astype(np.uint8))

    def get_latest(self, name: str) -> float:
        """The newest value of a stat. This waits for the device."""
        if (latest := self._stats.latest(name)) is None:
            raise KeyError(f"The stat {name!r} has no value yet.")
        return latest[1]

    def get_history(self, name: str) -> list[tuple[int, float]]:
        """A stat's last 100,000 `(global_step, value)` pairs. This waits for the device."""
        return self._stats.history.pairs(name) if self._stats.latest(name) else []
