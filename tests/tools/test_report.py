"""The samples in the HTML report."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from flowtrain._util.samples import SampleFolder
from flowtrain.cli.main import main
from flowtrain.tools.compare import gallery
from tests.browser import chromium
from tests.examples import support
from tests.helpers import tensorboard
from tests.tools.test_plot import figures, write_curves  # noqa: F401

NASTY = "\n</pre><script>document.title = 'pwned'</script><img src=x onerror=alert(1)> &amp; 語"


def write_samples(folder, *samples):
    write_curves(folder, loss={1: 1})
    kept = SampleFolder(Path(folder))
    for sample in samples:
        kept.add(*sample)


def report(*runs):
    assert main(["plot", *runs, "-o", "report.html"]) == 0
    return Path("report.html").read_text()


def pixels(source):
    return np.array(Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))))


@pytest.mark.usefixtures("figures")
def test_the_samples_of_reruns_and_of_eval_are_shown():
    write_samples("run", ("a", 1, "own 1"), ("a", 3, "own 3"))
    write_samples("run/reruns/1", ("a", 2, "rerun 2"), ("a", 3, "rerun 3"))
    write_samples("run/eval", ("a", 4, "eval 4"), ("b", 3, "eval 3"))
    assert re.findall("<pre>\n(.*?)<", report("run")) == ["own 1", "rerun 2", "own 3", "eval 3"]


@pytest.mark.usefixtures("figures")
def test_a_page_stays_small_and_still_spans_the_run(monkeypatch):
    monkeypatch.setattr(gallery, "_MOST_BYTES", 200_000)
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    steps = range(1, 41)
    pictures = [("noise", step, noise) for step in steps]
    write_samples("run", *pictures, *((f"n{x}", x, "t") for x in steps), ("long", 1, "語" * 10**6))
    page = report("run")
    assert len(page.encode()) < 220_000
    shown = list(map(int, re.findall(r"step (\d+)</figcaption><img", page)))
    assert (shown[0], shown[-1]) == (1, 40)
    assert max(np.diff(shown)) <= 8
    assert f"it has {len(shown) + 41} of the 81 files" in page
    assert re.findall("<h2>(.*?)<", page) == ["noise", "Logged once"]


@pytest.mark.slow
def test_a_browser_steps_through_runs_side_by_side_and_text_stays_text():
    write_samples("<i>a", *((NASTY, step, f"{NASTY} a{step}") for step in (1, 2, 3)))
    write_samples("b", (NASTY, 2, "b2"))
    report("<i>a", "b")
    with chromium() as page:
        page.open("report.html")
        seen = [page.visible("pre")]
        left, right = page.visible("pre", "getBoundingClientRect().toJSON()")
        assert (left["top"], left["right"] < right["left"]) == (right["top"], True)
        for _ in range(2):
            page.press("input", "ArrowLeft")
            seen.append(page.visible("pre"))
        assert seen == [[f"{NASTY} a3", "b2"], [f"{NASTY} a2", "b2"], [f"{NASTY} a1"]]
        assert (page.visible("h2"), page.visible("figcaption")) == ([NASTY], ["<i>a, step 1"])
        assert page.value("document.title") == "<i>a, b"


@pytest.mark.slow
def test_a_browser_shows_the_gans_pictures_and_the_lstms_text(capsys):
    with chromium() as page:
        options = "--epochs", 2, "--log-dir"
        support.run(support.load("gan"), "--data", support.write_idx("data"), *options, "gan")
        Path("text.txt").write_text("<script>día</script>\n" * 3000, encoding="utf-8")
        support.run(support.load("char_lstm"), "text.txt", "--width", 16, *options, "lstm")
        texts = re.findall(r"(?s)a sample after epoch \d ---\n(.{215})", capsys.readouterr().out)
        events = tensorboard("gan").Images("samples")
        grids = [np.array(Image.open(io.BytesIO(x.encoded_image_string))) for x in events]
        report("gan", "lstm")
        drawings = set()
        for width in (1200, 390):
            page.open("report.html", width)
            for key, index in (("End", 1), ("Home", 0)):
                page.press("section:has(pre) input", key)
                page.press("section:has(img) input", key)
                assert page.visible("pre") == [texts[index]]
                assert page.visible("figure img", "naturalWidth") == [224]
                np.testing.assert_array_equal(
                    pixels(*page.visible("figure img", "src")), grids[index]
                )
            assert page.value("document.documentElement.scrollWidth") <= width
            drawings.update(page.visible("picture img", "currentSrc"))
            requests = [x["params"]["request"] for x in page.events if "request" in x["params"]]
            assert [x["url"][:5] for x in requests if not x["url"].startswith("data:")] == ["file:"]
        assert len(drawings) == 2
