"""The HTML page of `flowtrain plot`: one file that loads nothing. A user's text stays text."""

import base64
from collections.abc import Collection, Mapping, Sequence
from html import escape
from typing import NamedTuple

from ..._util.curves import Curve
from . import ranking, tables

_STYLE = """
body { font: 15px system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em; }
img { max-width: 100%; } div { overflow-x: auto; } table { border-collapse: collapse; }
th, td { padding: .4em .8em; border-bottom: 1px solid #ddd; text-align: left; white-space: nowrap; }
small { color: #666; font-weight: normal; display: block; }
th small { white-space: normal; min-width: 10em; }
.ranks td { border-bottom: 0; border-top: 1px solid #ddd; } .ranks .same td { border-top: 0; }
"""


class Run(NamedTuple):
    stats: Mapping[str, Curve]
    headline: str  # its state, in words
    best: Mapping[str, float]


def page(
    ranked: Sequence[ranking.Table], runs: Collection[str], latest: str, drawn: str, samples: str
) -> bytes:
    """The last three are HTML."""
    title = ", ".join([table.folder.resolve().name for table in ranked] or runs)
    ranks = "".join(f"<h1>Ranking</h1>{tables.as_html(table)}" for table in ranked)
    body = ranks + drawn + latest if ranks else latest + drawn
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>{body}{samples}</html>"
    ).encode(errors="replace")


def curves(wide: bytes, narrow: bytes) -> str:
    """Of the two SVG drawings, a phone shows the narrow one."""
    large, small = (
        f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}" for svg in (wide, narrow)
    )
    source = "" if small == large else f'<source media="(max-width: 40em)" srcset="{small}">'
    image = f'<img alt="Each stat against the step" src="{large}">'
    return f"<h1>Curves</h1><picture>{source}{image}</picture>"


def latest_values(runs: Mapping[str, Run], leading: Sequence[str], stats: Sequence[str]) -> str:
    """A table of the `leading` stats, and a folded one of the other `stats`."""

    def cell(run: Run, stat: str) -> str:
        note = f"<small>best {run.best[stat]:.4g}</small>" if stat in run.best else ""
        return f"{run.stats[stat][1][-1]:.4g}{note}" if stat in run.stats else ""

    html = _table(
        ["Run", *map(escape, leading)],
        [
            [f"{escape(name)}<small>{escape(x.headline)}</small>", *(cell(x, s) for s in leading)]
            for name, x in runs.items()
        ],
    )
    if rest := [stat for stat in stats if stat not in leading]:
        table = _table(
            ["Stat", *map(escape, runs)],
            [[escape(stat), *(cell(run, stat) for run in runs.values())] for stat in rest],
        )
        html += f"<details><summary>{len(rest)} more</summary>{table}</details>"
    return f"<h1>Latest values</h1>{html}"


def _table(head: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    """The cells are HTML."""
    rows = ["".join(f"<th>{cell}</th>" for cell in head)]
    rows += [f"<th>{name}</th>" + "".join(f"<td>{x}</td>" for x in cells) for name, *cells in body]
    return f"<div><table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table></div>"
