"""The samples in the HTML page: a slider for each name, with the runs side by side."""

import base64
import contextlib
from collections import defaultdict
from collections.abc import Mapping
from html import escape
from typing import NamedTuple

from ..._util import png, samples
from ..._util.filenames import EVAL, SAMPLES
from ..._util.samples import Sample
from ...rundir import reruns
from ...rundir.storage import files
from ...rundir.storage.locations import Location

_MOST_BYTES, _LONGEST_TEXT = 10_000_000, 20_000
_MOST_SINGLES = 8  # with more names that were used only once, they share a slider
_SMALL_WIDTH = 400  # a narrower picture is enlarged, with sharp pixels
_STYLE = """
h2 { font-size: 1.1em; margin: 1.5em 0 .3em; } h2, figcaption, pre { overflow-wrap: anywhere; }
section input { width: 100%; height: 2.5em; margin: 0; } figure { margin: 0; }
.runs { display: grid; gap: 1em; grid-template-columns: repeat(auto-fit, minmax(var(--w), 1fr)); }
.runs { --w: min(45%, 16em); } .runs:has(pre) { --w: min(100%, 22em); }
figcaption { color: #666; } .small { width: 400px; image-rendering: pixelated; }
pre { white-space: pre-wrap; background: #f5f5f5; padding: .6em; margin: 0; max-height: 30em;
  overflow-y: auto; font-size: 13px; }
"""
# Each run shows its newest sample up to the slider's place. Without scripts, that is its last.
_SCRIPT = """
for (const slider of document.querySelectorAll("section input")) {
  slider.hidden = false;
  slider.oninput = () => {
    for (const run of slider.parentNode.querySelectorAll(".runs > div")) {
      const figures = [...run.children];
      const shown = figures.filter(figure => +figure.dataset.place <= +slider.value).pop();
      for (const figure of figures) figure.hidden = figure !== shown;
    }
  };
}
"""


class _File(NamedTuple):
    path: Location
    size: int


_Files = dict[Sample, _File]
_Sections = dict[tuple[str, str], dict[str, list[Sample]]]
"""By name and kind, and then by run."""


def as_html(runs: Mapping[str, Location]) -> str:
    """It is empty if the runs have no samples."""
    found = {run: _files_of(folder) for run, folder in runs.items()}
    if not (total := sum(map(len, found.values()))):
        return ""
    sections = _sections(found)
    _fit(sections, found)
    count = sum(len(shown) for section in sections.values() for shown in section.values())
    note = f"<p>To keep this page small, it has {count} of the {total} files in {SAMPLES}/.</p>"
    parts = [
        _section(name if kind else "Logged once", section, found)
        for (name, kind), section in sections.items()
        if any(section.values())
    ]
    head = f"<style>{_STYLE}</style><h1>Samples</h1>{note * (count < total)}"
    return f"{head}{''.join(parts)}<script>{_SCRIPT}</script>"


def _files_in(folder: Location) -> _Files:
    stamps = files.stamps(folder / SAMPLES)
    return {
        sample: _File(sample.path(folder), size)
        for name, (size, _) in stamps.items()
        if (sample := samples.parse(name))
    }


def _files_of(run: Location) -> _Files:
    """As with stats, the run's own win over a rerun's, and eval adds only other names."""
    found: _Files = {}
    for folder in (*reruns.folders(run), run):
        found |= _files_in(folder)
    names = {sample.name for sample in found}
    return found | {x: file for x, file in _files_in(run / EVAL).items() if x.name not in names}


def _sections(found: Mapping[str, _Files]) -> _Sections:
    series = samples.series({sample for own in found.values() for sample in own})
    singles = series.pop(("", ""), [])
    if len(singles) <= _MOST_SINGLES:
        series |= {(sample.name, sample.kind): [sample] for sample in singles}
    series = dict(sorted(series.items())) | ({("", ""): singles} if singles[_MOST_SINGLES:] else {})
    sections: _Sections = defaultdict(dict)
    for key, members in series.items():
        for run, own in found.items():
            if shown := [sample for sample in members if sample in own]:
                sections[key][run] = shown
    return sections


def _fit(sections: _Sections, found: Mapping[str, _Files]) -> None:
    """Thins the largest series first. A last sample goes only when all are down to one."""

    def size(run: str, sample: Sample) -> int:
        whole = found[run][sample].size
        return min(whole, _LONGEST_TEXT) if sample.kind == "txt" else whole * 4 // 3

    series = [(run, shown) for section in sections.values() for run, shown in section.items()]
    sizes = [sum(size(run, sample) for sample in shown) for run, shown in series]
    while sum(sizes) > _MOST_BYTES:
        largest = max(range(len(series)), key=lambda i: (len(series[i][1]) > 1, sizes[i]))
        run, shown = series[largest]
        shown.remove(sample := samples.least_missed(shown))
        sizes[largest] -= size(run, sample)


def _section(title: str, section: Mapping[str, list[Sample]], found: Mapping[str, _Files]) -> str:
    places = {x: i for i, x in enumerate(sorted({x for own in section.values() for x in own}))}
    columns = []
    for run, shown in section.items():
        figures = []
        for sample in shown:
            with contextlib.suppress(FileNotFoundError):  # a live run has just thinned it out
                content = _content(sample, found[run][sample].path.read_bytes())
                words = [run] * (len(found) > 1) + [sample.name] * (sample.name != title)
                caption = escape(", ".join([*words, f"step {sample.step:,}"]))
                figures.append(
                    f'<figure data-place="{places[sample]}"{" hidden" * (sample != shown[-1])}>'
                    f"<figcaption>{caption}</figcaption>{content}</figure>"
                )
        columns.append(f"<div>{''.join(figures)}</div>")
    last = len(places) - 1
    slider = (
        f'<input type="range" max="{last}" value="{last}" aria-label="Step" autocomplete="off" '
        "hidden>"
    )
    body = f'{slider * (last > 0)}<div class="runs">{"".join(columns)}</div>'
    return f"<section><h2>{escape(title)}</h2>{body}</section>"


def _content(sample: Sample, data: bytes) -> str:
    if sample.kind == "png":
        small = ' class="small"' * (png.width(data) < _SMALL_WIDTH)
        source = f"data:image/png;base64,{base64.b64encode(data).decode()}"
        return f'<img alt="{escape(sample.name)}"{small} src="{source}">'
    text = data[:_LONGEST_TEXT].decode(errors="ignore")
    note = f"<small>The rest is in {escape(sample.file_name)}.</small>"
    # A browser drops the line break that follows <pre>, and so not the text's own.
    return f"<pre>\n{escape(text)}</pre>{note * (len(data) > _LONGEST_TEXT)}"
