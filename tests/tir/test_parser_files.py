"""Scripts as people save and paste them."""

import textwrap

import pytest
from programs.scripts import ROW_SUM, exact

from looprules.errors import ParseError
from looprules.tir.nodes import IRModule, PrimFunc
from looprules.tir.parser import parse

TEXT = ROW_SUM[2026]
BARE = TEXT[TEXT.index("@T") :]


def fill(name, extent, margin=0):
    text = f"@T.prim_func\ndef {name}(A: T.Buffer(({extent},))):\n    A[0] = 1\n"
    return textwrap.indent(text, " " * margin)


def extents(module):
    return {name: func.params[0].shape[0].value for name, func in module.items()}


SAVED = {
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "bom": "\ufeff" + TEXT,
    "tabs": TEXT.replace("    ", "\t"),
    "tabs and spaces": TEXT.replace("\n        ", "\n\t    "),
    "no-break spaces": TEXT.replace("    ", "\xa0" * 4),
    "indented": textwrap.indent(TEXT, " " * 8),
    "indented but for the first line": textwrap.indent(BARE, " " * 4).lstrip(),
    "indented with a comment at the margin": textwrap.indent(BARE, " " * 4).replace(
        "        # with", "# with"
    ),
    "highlighted": TEXT.replace("with", "\x1b[1;32mwith\x1b[0m"),
    "fenced": f"```python\n{TEXT}```\n",
    "non-ascii": TEXT.replace("term", "项").replace("[n]", "[ñ]").replace(" n)", " ñ)").replace("(n,", "(ñ,"),
    "type parameters on several lines": TEXT.replace("[n]", "[\n    n,\n]"),
    "utf-8 bytes": (TEXT + "# é").encode("utf-8-sig"),
    "utf-16 bytes": TEXT.encode("utf-16"),
    "latin-1 bytes": ("# coding: latin-1\n# é" + TEXT).encode("latin-1"),
    "another alias": "from tvm.script import tir as S\n" + BARE.replace("T.", "S."),
    "dotted import": "import tvm\n" + BARE.replace("T.", "tvm.script.tir."),
    "in a string": f"import numpy as np\nSOURCE = '''{TEXT}'''\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_saved_forms(form):
    assert exact(parse(SAVED[form])) == exact(parse(TEXT))


def test_what_comes_back():
    func = parse(fill("a", 1))
    assert isinstance(func, PrimFunc)
    assert parse(func) is func
    assert extents(parse(fill("a", 1) + fill("b", 2))) == {"a": 1, "b": 2}
    relax = "    @R.function\n    def main(x: R.Tensor((1,))):\n        return x\n"
    module = parse("@I.ir_module\nclass Module:\n" + fill("a", 1, 4) + relax)
    assert isinstance(module, IRModule)
    assert list(module) == ["a"]


def test_anything_with_a_script_method():
    class Foreign:
        def script(self):
            return TEXT

    assert exact(parse(Foreign())) == exact(parse(TEXT))


def test_a_test_file_loses_no_function():
    text = f"""
import pytest, tvm.testing
from nowhere import something

def _check(before, after):
    with something() as target:
        assert target.apply(before) == after

def test_one():
    @I.ir_module
    class Before:
{fill("main", 1, 8)}
    @tvm.script.ir_module
    class After:
{fill("main", 2, 8)}
{fill("extra", 3, 8)}
    _check(Before, After)

@pytest.mark.parametrize("unused", [9**9**9])
def test_two(unused, size=4):
    @I.ir_module
    class Before:
{fill("main", "size", 8)}
{fill("twice", 5)}
{fill("twice", 6)}
if __name__ == "__main__":
    raise SystemExit(tvm.testing.main())
"""
    module = parse(text)
    assert extents(module) == {
        "test_one_Before_main": 1,
        "After_main": 2,
        "extra": 3,
        "test_two_Before_main": 4,
        "twice": 5,
        "twice_1": 6,
    }
    assert all(func.name == name for name, func in module.items())


def test_constants_have_the_value_that_they_have_at_each_function():
    text = f"N, M = 2, 3\nK = N * M\nN += K\n{fill('a', 'N')}N = 1\n{fill('b', 'N + K')}"
    assert extents(parse(text)) == {"a": 8, "b": 7}
    assert extents(parse(text, {"N": 10})) == {"a": 10, "b": 40}


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        ("from config import N", "is imported"),
        ("N = 1\nif open('x'):\n    N = 2", "depends on what line 2 does"),
        ("for N in (1, 2):\n    pass", "depends on what line 1 does"),
        ("N = 1\nwith open('x') as N:\n    pass", "gets its value when the file runs"),
        ("S = [1]\nS[0] = 2\nN = S[0]", "is changed in place"),
        ("S = [1]\nS.append(2)\nN = len(S)", "may be changed by a method call"),
    ],
)
def test_a_constant_that_only_running_the_file_could_give(before, reason):
    text = f"{before}\n{fill('a', 'N')}"
    with pytest.raises(ParseError, match=f"{reason}.*pass it in `constants`"):
        parse(text)
    assert parse(text, {"N": 7}).params[0].shape[0].value == 7


def test_the_text_is_never_executed(tmp_path):
    mark = tmp_path / "mark"
    touch = f"open({str(mark)!r}, 'w')"
    parse(f"{touch}\nN = {touch}\n@{touch}\n{fill('a', 1)}")
    for extent in (touch, "__import__('os')", "T.exp.__globals__", "'{0}'.format(1)", "T.Buffer(1).source"):
        with pytest.raises(ParseError):
            parse(fill("a", extent))
    assert not mark.exists()
