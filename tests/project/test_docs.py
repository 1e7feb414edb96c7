"""Every ```python block of the README and the manual runs: one namespace for each page, from the top down."""

import linecache
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def page_name(page):
    return str(page.relative_to(ROOT))


def code_blocks(page):
    """Each block behind blank lines, so that a traceback gives its line in the page."""
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        code = re.sub(f"^{block[1]}", "", block[2], flags=re.MULTILINE)
        yield "\n" * text.count("\n", 0, block.start(2)) + code


@pytest.mark.parametrize("page", [page for page in PAGES if any(code_blocks(page))], ids=page_name)
def test_the_examples_run(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    # A real module, since dataclasses look theirs up.
    module = ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for number, code in enumerate(code_blocks(page)):
        name = f"<{page_name(page)}, block {number}>"
        # @T.prim_func reads its function's source.
        monkeypatch.setitem(linecache.cache, name, (len(code), None, code.splitlines(keepends=True), name))
        try:
            exec(compile(code, name, "exec", dont_inherit=True), module.__dict__)
        except ModuleNotFoundError as missing:
            if missing.name not in ("torch", "tvm"):
                raise
            pytest.skip(f"from block {number} on, the page needs {missing.name}")


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!\w+:)([^)#]+)[^)]*\)", prose)
    assert not [link for link in links if not (page.parent / link).exists()]
