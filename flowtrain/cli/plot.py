"""`flowtrain plot`."""

import base64
import contextlib
import json
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

from flowtrain._util.checks import choices

from .._util import curves
from ..rundir import status
from .watch import headline

_STYLE = """
body { font: 15px system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em; }
img { max-width: 100%; } div { overflow-x: auto; } table { border-collapse: collapse; }
th, td { padding: .4em .8em; border-bottom: 1px solid #ddd; text-align: left; white-space: nowrap; }
small { color: #666; font-weight: normal; display: block; }
"""


def plot(folders: Sequence[Path], output: Path, stats: Sequence[str] | None) -> None:
    kind = output.suffix.lower()[1:]
    if kind not in ("png", "svg", "html"):
        raise ValueError(f"The output must end in .png, .svg or .html, but it is {output}.")
    names = [folder.resolve().name for folder in folders]
    runs = dict(
        zip(names if len(set(names)) == len(names) else map(str, folders), folders, strict=True)
    )
    found = {run: _read_stats(folder) for run, folder in runs.items()}
    known = list(dict.fromkeys(stat for run in found.values() for stat in run))
    for stat in stats or ():
        if stat not in known:
            raise ValueError(f"No run has a stat named {stat!r}. {choices(stat, known)}")
    if not known:
        raise ValueError("These runs have logged nothing yet.")
    panels = {s: {run: own[s] for run, own in found.items() if s in own} for s in stats or known}
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_bytes(_page(runs, panels) if kind == "html" else curves.draw(panels, kind))


def _read_stats(folder: Path) -> Mapping[str, curves.Curve]:
    if not (folder / "stats.jsonl").is_file():
        raise FileNotFoundError(f"{folder} is not the folder of a run: it has no stats.jsonl.")
    found: dict[str, tuple[array[float], array[float]]] = defaultdict(
        lambda: (array("d"), array("d"))
    )
    with (folder / "stats.jsonl").open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                break  # a live run is still writing it
            try:
                row = json.loads(line)
                step, _ = row.pop("global_step"), row.pop("epoch_num")
            except (ValueError, KeyError):
                raise ValueError(f"Line {number} of {file.name} is damaged. Remove it.") from None
            for name, value in row.items():
                found[name][0].append(step)
                found[name][1].append(float(value))
    return found


def _page(runs: Mapping[str, Path], panels: Mapping[str, Mapping[str, curves.Curve]]) -> bytes:
    rows = ["<th>Run</th>" + "".join(f"<th>{escape(stat)}</th>" for stat in panels)]
    for run, folder in runs.items():
        state, best = "", {}
        with contextlib.suppress(OSError, ValueError):
            report = status.read(folder)
            state, best = headline(report), report["best"]
        cells = [f"<th>{escape(run)}<small>{escape(state)}</small></th>"]
        for stat, panel in panels.items():
            note = f"<small>best {best[stat]:.4g}</small>" if stat in best else ""
            cells.append(f"<td>{panel[run][1][-1]:.4g}{note}</td>" if run in panel else "<td></td>")
        rows.append("".join(cells))
    picture = base64.b64encode(curves.draw(panels, "svg")).decode()
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{escape(', '.join(runs))}</title><style>{_STYLE}</style><h1>Latest values</h1>"
        f"<div><table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table></div><h1>Curves</h1>"
        f'<img alt="Each stat against the step" src="data:image/svg+xml;base64,{picture}"></html>'
    ).encode()
