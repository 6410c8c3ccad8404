"""A page's blocks marked `python` make one program, which is run. Fragments are marked `py`."""

import importlib
import inspect
import re
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = ["", ".callbacks", ".dataflow", ".dataflow.imgaug", ".dataflow.dataset", ".compat"]


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def is_how_to(page):
    return page.read_text().startswith("# How to ")


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=pytest.mark.slow) if is_how_to(page) else page for page in PAGES[1:]],
    ids=lambda page: page.name,
)
def test_a_pages_code_runs_and_its_links_lead_somewhere(page, monkeypatch, tmp_path_factory):
    (script := tmp_path_factory.mktemp("page") / "page.py").write_text("\n".join(blocks(page)))
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(script), raising=False)
    exec(script.read_text(), {"__name__": "example"})
    if is_how_to(page):
        assert list(Path().rglob("log.log")), "A how-to must train something, in python blocks."
    for fragment in blocks(page, "py"):
        compile(fragment, page.name, "exec")
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()


def test_the_how_tos_come_first_in_the_readme_and_the_site():
    how_tos = {page.name for page in PAGES if is_how_to(page)}
    others = {page.name for page in PAGES[1:]} - how_tos - {"index.md"}
    assert len(how_tos) >= 5
    for text in (PAGES[0].read_text().partition("## Docs")[2], (ROOT / "mkdocs.yml").read_text()):
        order = re.findall(r"[\w-]+\.md", text)
        assert max(map(order.index, how_tos)) < min(map(order.index, others))


@pytest.mark.parametrize("module", MODULES)
def test_each_public_name_has_a_docstring_and_a_place_in_the_manual(module):
    imported = importlib.import_module(f"flowtrain{module}")
    manual = "".join(page.read_text() for page in PAGES)
    assert f"::: flowtrain{module}\n" in manual
    for name in imported.__all__:
        assert getattr(imported, name).__doc__, name
        assert re.search(rf"\b{name}\b", manual), name


def test_public_names_document_their_arguments_and_most_have_an_example():
    modules = [importlib.import_module(f"flowtrain{module}") for module in MODULES]
    exports = {getattr(module, name) for module in modules for name in module.__all__}
    exports = [export for export in exports if not inspect.ismodule(export)]
    for export in exports:
        members = [getattr(export, name) for name in vars(export) if not name.startswith("_")]
        takes_arguments = inspect.isfunction(export) or "__init__" in vars(export)
        for function in [*[export] * takes_arguments, *filter(inspect.isfunction, members)]:
            text = inspect.getdoc(function) or ""
            is_protocol = getattr(function, "_is_protocol", False)
            for name in (
                () if is_protocol else inspect.signature(function).parameters.keys() - {"self"}
            ):
                assert re.search(rf"Args:\n(.*\n)*? +\**{name}: ", text), (function, name)
    assert sum(">>> " in export.__doc__ for export in exports) > len(exports) / 2


@pytest.mark.usefixtures("_fashion_mnist")
@pytest.mark.slow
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
