"""Blocks marked `python` are whole programs, and run. Fragments are marked `py`."""

import re

import pytest

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_links_lead_somewhere(page):
    for code in blocks(page):
        exec(code, {"__name__": "example"})
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()


@pytest.mark.usefixtures("_fashion_mnist")
def test_the_readmes_script_trains_and_notifies(server):
    (code,) = blocks(PAGES[0])
    assert code.count("ntfy://") == 1
    exec(code.replace("ntfy://", f"ntfy://{server.host}/"), {"__name__": "example"})
    messages = [request.ntfy["message"] for request in server.requests[:-1]]
    errors = [
        float(error) for text in messages for error in re.findall(r"val-error ([\d.]+)", text)
    ]
    assert len(errors) == 3
    assert errors[-1] < 0.17
