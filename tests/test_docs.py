"""A page's blocks marked `python` make one program, which is run. Fragments are marked `py`."""

import importlib
import inspect
import re
import sys

import pytest

from tests.helpers import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
MODULES = [
    importlib.import_module(f"flowtrain{suffix}")
    for suffix in [
        "",
        ".callbacks",
        ".dataflow",
        ".dataflow.imgaug",
        ".dataflow.dataset",
        ".compat",
    ]
]


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def page_id(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=pytest.mark.slow) if page.parent.name == "how-to" else page
        for page in PAGES[1:]
        if blocks(page)
    ],
    ids=page_id,
)
def test_a_pages_code_runs(page, monkeypatch, tmp_path_factory):
    code = "\n".join(blocks(page))
    assert "://" not in code, "A block that is run must reach no server. Mark it `py`."
    (script := tmp_path_factory.mktemp("page") / "page.py").write_text(code)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(script), raising=False)
    exec(code, {"__name__": "example"})


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_a_file_and_a_heading():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            assert not anchor or anchor in anchors(target), (page, path, anchor)


def test_the_readme_links_every_page_that_can_be_read_without_building():
    readme = PAGES[0].read_text()
    for page in PAGES[1:]:
        needs_building = "\n::: " in page.read_text()
        assert (f"({page_id(page)})" in readme) != needs_building, page


def test_public_names_document_their_arguments_and_most_have_an_example():
    exports = {getattr(module, name) for module in MODULES for name in module.__all__}
    assert [export for export in exports if not export.__doc__] == []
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
