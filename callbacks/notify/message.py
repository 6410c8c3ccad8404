"""A notification, before any service's form."""

import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from flowtrain._util import curves, png

URGENT = ("crashed", "diverged", "stalled", "silent", "alert")
_SAMPLE_BYTES = 1800  # of all texts together. With the stats, that fits every service
_GAP = 8  # pixels between two pictures


@dataclass
class Message:
    kind: str  # "stats", "test", or an alert: "finished", "restarted", one of URGENT...
    title: str
    lines: dict[str, str]  # by the stat that each is about, or by any other key
    data: dict[str, Any] = field(default_factory=dict)
    history: dict[str, curves.Curve] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)  # the samples, by their names
    images: dict[str, Any] = field(default_factory=dict)
    time: float = field(default_factory=time.time)
    id: str = field(default_factory=lambda: f"msg_{uuid.uuid4().hex}")

    @property
    def text(self) -> str:
        parts = [*self.lines.values(), *(f"{name} (picture)" for name in self.images)]
        for name, text in self.texts.items():
            parts.append(f"{name}:\n{clipped(text, max(80, _SAMPLE_BYTES // len(self.texts)))}")
        return "\n".join(parts).encode(errors="replace").decode()

    @cached_property
    def picture(self) -> bytes | None:
        """The images if it has any, or else the curves. It is made by the sender's thread."""
        if self.images:
            return png.encode(_stacked(list(self.images.values())))
        return curves.overview(self.history, self.history.__getitem__, self.data.get("best", ()))

    @property
    def picture_name(self) -> str:
        return "samples.png" if self.images else "curves.png"

    def absorbing(self, older: "Message") -> "Message":
        """This message, with the stats and samples of an older one that it lacks."""
        stats = {**older.data["stats"], **self.data["stats"]}
        return replace(
            self,
            lines={name: line for name, line in older.lines.items() if name in stats} | self.lines,
            data={**self.data, "stats": stats},
            history=older.history | self.history,
            texts=older.texts | self.texts,
            images=older.images | self.images,
        )


def stat_lines(stats: Mapping[str, float], bests: Mapping[str, float]) -> dict[str, str]:
    lines = {name: f"{name} {value:.4g}" for name, value in stats.items()}
    for name, best in bests.items():
        lines[name] += " (best so far)" if stats[name] == best else f" (best {best:.4g})"
    return lines


def _stacked(images: Sequence[Any]) -> Any:
    """One above the other, since most services take one picture with a message."""
    if len(images) == 1:
        return images[0]
    height = sum(len(image) + _GAP for image in images) - _GAP
    sheet = np.full((height, max(image.shape[1] for image in images), 4), 255, np.uint8)
    top = 0
    for image in images:
        rows, columns, channels = image.shape
        sheet[top : top + rows, :columns, : max(channels, 3)] = image
        top += rows + _GAP
    return sheet


def clipped(text: str, most_bytes: int) -> str:
    data = text.encode(errors="replace")
    return (
        data.decode()
        if len(data) <= most_bytes
        else data[: most_bytes - 3].decode(errors="ignore") + "..."
    )
