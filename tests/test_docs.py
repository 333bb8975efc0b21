"""Runs the ```python blocks of each page in order, in one namespace, in an empty folder."""

import importlib
import re
import shutil
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^( *)```python *\n(.*?)^\1``` *$", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    """Each is padded with empty lines, so that tracebacks give the page's own line numbers."""
    text = page.read_text(encoding="utf-8")
    return ["\n" * text.count("\n", 0, found.start(2)) + textwrap.dedent(found[2]) for found in BLOCK.finditer(text)]


def run(page, monkeypatch):
    # A real module, because dataclasses and pickle look a class's module up by name.
    module = ModuleType("documented")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), vars(module))
    return module


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    from bibun.viz.dot import GraphvizMissing

    if page.name == "export.md":
        pytest.importorskip("onnx")
    monkeypatch.chdir(tmp_path)
    try:
        run(page, monkeypatch)
    except GraphvizMissing:
        assert shutil.which("dot") is None
        pytest.skip("the rest of the page needs Graphviz's program dot")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?![a-z]+:|#)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_only_python_blocks_run_and_failures_name_the_line(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 1\n```\n```py\nx = 5\n```\n- item\n  ```python\n  y = x + 1\n  ```\n")
    assert run(page, monkeypatch).y == 2
    page.write_text("text\n\n```python\n1 / 0\n```\n")
    with pytest.raises(ZeroDivisionError) as caught:
        run(page, monkeypatch)
    assert caught.traceback[-1].lineno + 1 == 4


@pytest.mark.parametrize("name", re.findall(r"automodule:: (\S+)", (ROOT / "docs/reference.md").read_text("utf-8")))
def test_public_names_have_docstrings(name):
    """The reference leaves out, without a word, a name that has none."""
    module = importlib.import_module(name)
    own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == name and key[0] != "_"]
    assert [key for key in getattr(module, "__all__", own) if not getattr(module, key).__doc__] == []
