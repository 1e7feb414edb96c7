"""Bad scripts give a ParseError that says what is wrong and where."""

import contextlib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from programs.scripts import ROW_SUM, SCHEDULED, exact, function

from looprules.analysis.structural_equal import structural_equal
from looprules.errors import ParseError
from looprules.tir import limits
from looprules.tir.parser import parse

BLOCK = "with T.block('b'):\n    "


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("Y[0] = Z[0]", "`Z` is not defined"),
        ("for k in range(2):\n    pass\nY[k] = 0", "`k` is not defined"),
        ("Y[0] = X[0]", "`X` has rank 2, but is given 1"),
        ("Y[x] = 0", "an index must be an integer"),
        ("Y[0] = X", "got the buffer `X`: index it"),
        ("Y[0:2] = 0", "storing to a slice"),
        ("x[0] = 0", "only a buffer can be stored to"),
        ("Y[0] = i / 2", "`/` on two integers"),
        ("Y[0] = x % 2", "use T.fmod"),
        ("Y[0] = x or 3.0", "take conditions"),
        ("Y[0] = flag and 3.0", "take conditions"),
        ("s = 0.0\nfor k in range(2):\n    s += T.float64(X[0, 0])\nY[0] = s", "declare it as"),
        ("Y[0] = x ** 2", "use T.pow"),
        ("Y[0] = max(x, 0)", "use T.max"),
        ("Y[0] = abs(x)", "use T.abs"),
        ("Y[0] = math.exp(x)", "use T.exp"),
        ("Y[0] = flag + flag", "not defined on two bools"),
        ("Y[0] = T.max(x, x, x)", "`T.max`"),
        ("Y[0] = T.exp()", "T.exp takes 1 operand"),
        ("Y[0] = T.sigmod(x)", "did you mean `T.sigmoid`"),
        ("Y[0] = T.where(flag, x, x)", "use T.if_then_else"),
        ("Y[0] = T.float16(1e5)", "does not fit in float16"),
        ("Y[0] = T.uint8(-1)", "does not fit in uint8"),
        ("Y[0] = x * 1e300", "does not fit in float32"),
        ("Y[0] = T.Cast('float32x4', x)", "unsupported dtype"),
        ("Y[0] = T.Cast(x, 'float16')", "unsupported dtype `x`"),
        ("Y[0] = T.reinterpret('int8', x)", "one width"),
        ("Y[0] = 1 // 0", "by zero"),
        ("Y[0] = 'a'.startswith(3)", "raised TypeError"),
        ("a = (lambda: 0).scope", "has no attribute `scope`"),
        ("a = T.grid(2).ranges", "has no attribute `ranges`"),
        ("Y[0] = (v := 1)", "`:=` is not supported"),
        ("Y[0] = 2j", "complex"),
        ("Y[0] == 1", "does nothing"),
        ("T.call_extern('f', X.data)", "`T.call_extern` is not supported"),
        ("T.evaluate(X.data)", "`.data` is not supported"),
        ("T.tvm_thread_allreduce(1, x)", "barriers and shuffles"),
        ("return Y", "`return` is not supported"),
        ("for k in range(2):\n    break", "`break` is not supported"),
        ("try:\n    pass\nfinally:\n    pass", "`try` is not supported"),
        ("import os", "`import` is not supported"),
        ("for a, b in T.grid(2, 2, 2):\n    pass", "expected 3 names"),
        ("for k in range(x):\n    pass", "must be an integer"),
        ("for k in range(0, 4, 0):\n    pass", "step cannot be 0"),
        ("for k in Y:\n    pass", "not over the buffer `Y`"),
        ("for k in T.thread_binding(2, thread='warp'):\n    pass", "not a thread axis"),
        ("v = T.axis.spatial(8, i)", "directly inside a `with T.block"),
        ("with T.init():\n    pass", "directly inside a `with T.block"),
        (BLOCK + "v = T.axis.remap('S', [i])", "takes loop variables"),
        (BLOCK + "v = T.axis.remap('SS', [i])", "2 kinds for 1 loops"),
        (BLOCK + "B = T.alloc_buffer(1)\n    with T.init():\n        B[0] = 0", "make it outside the block"),
        ("B = T.alloc_buffer((-1,))", "negative extent"),
        ("B = T.alloc_buffer((8,), scope='wmma.matrix_a')", "scope `'wmma.matrix_a'`"),
        ("B = T.alloc_buffer((8,), align=24)", "power of two"),
        ("B = T.alloc_buffer((8, 8), strides=(1,))", "rank 2, but 1 strides"),
        ("V = T.match_buffer(X[0:4, 0], (5,))", "not that of the region"),
        ("m = T.int64()\nY[m] = 0", "nothing gives the symbol `m` a value"),
        ("s = 0\nfor k in range(8):\n    s += Y[k]", "declare it as `s: T.float32"),
        ("assert 1 > 2, 'sizes'", "assertion fails: sizes"),
        ("Y[0] = = 1", "not valid Python"),
    ],
)
def test_bad_bodies(body, message):
    with pytest.raises(ParseError, match=re.escape(message)) as error:
        function(body)
    assert type(error.value) is ParseError
    assert re.search(r"^line \d+: .*\n\n    \S.*\n +\^+$", str(error.value))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no prim func"),
        ("softmax.py", "not its name"),
        (b"\xff\x00\x01", "not UTF-8"),
        ("\0", "not text|not valid Python"),
        (3, "got a"),
        ("@T.prim_func\ndef f(A): pass", "`A` has no annotation"),
        ("@T.prim_func\ndef f(a: T.handle): pass", "`a` has no shape"),
        ("@T.prim_func\ndef f(a: T.handle): a[0] = 1", "T.match_buffer"),
        ("@T.prim_func\ndef f(a: T.int32, a: T.int32): pass", "two parameters"),
        ("@T.prim_func\ndef f(*a): pass", "only positional"),
        ("@T.prim_func\ndef f(A: T.Buffer(('n +',))): pass", "cannot read the extent"),
        ("@T.prim_func\ndef f(A: T.Buffer((2**40, 2**40))): pass", "more elements"),
    ],
)
def test_bad_scripts(text, message):
    with pytest.raises(ParseError, match=message):
        parse(text)


def test_the_caret_is_under_the_mistake():
    with pytest.raises(ParseError) as error:
        parse("\n\t@T.prim_func\r\n\tdef f[ñ](名: T.Buffer((ñ, oops))):\r\n\t\tpass")
    assert str(error.value).startswith("line 3: `oops`")
    assert str(error.value).splitlines()[2:] == ["    def f[ñ](名: T.Buffer((ñ, oops))):", " " * 30 + "^^^^"]


def test_a_long_line_is_cut_around_the_mistake():
    with pytest.raises(ParseError) as error:
        function("Y[0] = " + "Y[1] + " * 50 + "oops" + " + Y[2]" * 50)
    line, carets = str(error.value).splitlines()[2:]
    assert len(line) < 120
    assert line.index("oops") == carets.index("^^^^")


def nest(depth, inside="pass"):
    return (
        "".join(f"{' ' * level}for k{level} in range(1):\n" for level in range(depth)) + " " * depth + inside
    )


def doubling(line, count=60):
    return "".join(line.format(k, k + 1) + "\n" for k in range(count))


PAST_A_LIMIT = {
    "power": ("Y[0] = 9**9**9", ""),
    "shift": ("Y[0] = 1 << 10**12", ""),
    "squaring": ("Y[0] = a60", "a0 = 3\n" + doubling("a{1} = a{0} * a{0}")),
    "string": ("Y[0] = len('a' * 10**12)", ""),
    "list": ("Y[0] = a60 == a60", "a0 = [1]\n" + doubling("a{1} = [a{0}, a{0}]")),
    "range": ("Y[0] = sum(range(10**18))", ""),
    "comprehension": ("Y[0] = [0 for a in range(999) for b in range(999) if a < 0]", ""),
    "zip": ("Y[0] = zip(*[range(9999)] * 9999)", ""),
    "recursion": ("Y[0] = g(x)", "def g(v): return g(v)"),
    "endless helper": ("Y[0] = g()", "def g():\n    while True: pass"),
    "macro recursion": ("g()", "@T.macro\ndef g(): g()"),
    "macro expansion": (
        "g25()",
        "@T.macro\ndef g0(): pass\n" + doubling("@T.macro\ndef g{1}(): g{0}(); g{0}()", 25),
    ),
    "aliases": ("a0 = x\n" + doubling("a{1} = T.meta_var(a{0} * a{0})"), ""),
    "long sum": ("Y[0] = x" + " + x" * limits.MAX_EXPR_DEPTH, ""),
    "longer sum": ("Y[0] = x" + " + x" * 900, ""),
    "longest sum": ("Y[0] = x" + " + x" * 50_000, ""),
    "long condition": ("Y[0] = flag" + " and flag" * 5000, ""),
    "loops": (nest(limits.MAX_NESTING + 1), ""),
    "grid": ("for k in T.grid(*[1] * 100):\n    pass", ""),
    "elif": ("if flag: pass\n" + "elif flag: pass\n" * 500, ""),
    "blocks": ("for k in [0] * 101:\n for j in [0] * 100:\n  with T.block(): pass", ""),
    "rank": ("B = T.alloc_buffer([1] * 100)", ""),
    "text": ("pass", "#" * limits.MAX_TEXT),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_limits(case):
    with pytest.raises(ParseError, match="limit"):
        function(*PAST_A_LIMIT[case])


def test_a_function_at_the_limits_prints_and_compares():
    func = function(nest(limits.MAX_NESTING, "Y[0] = x" + " + x" * (limits.MAX_EXPR_DEPTH - 1)))
    assert structural_equal(func, parse(func.script()))


def test_a_chain_of_locals_does_not_expand():
    func = function("a0 = Y[0]\n" + doubling("a{1} = a{0} * a{0}", 200))
    assert len(func.body) == 201


TOKEN = re.compile(r"""\s+|"[^"\n]*"|T\.[\w.]+|[\w.]+|.""")
SCRIPTS = [TOKEN.findall(text) for text in (*ROW_SUM.values(), SCHEDULED)]
ODD = [
    "None",
    "()",
    "[]",
    "{}",
    '""',
    "-1",
    "1e400",
    "2**70",
    "True",
    "T",
    "T.grid()",
    "...",
    "*",
    "lambda: 0",
]
WORDS = sorted({token for script in SCRIPTS for token in script if token[0].isalnum() or token[0] == '"'})


@st.composite
def damaged_scripts(draw):
    tokens = list(draw(st.sampled_from(SCRIPTS)))
    words = [position for position, token in enumerate(tokens) if token in WORDS]
    for _ in range(draw(st.integers(1, 2))):
        # Mostly swap one word for another, which keeps the text valid Python and so reaches further.
        if draw(st.integers(0, 5)):
            tokens[draw(st.sampled_from(words))] = draw(st.sampled_from(WORDS + ODD * 3))
        else:
            tokens[draw(st.integers(0, len(tokens) - 1))] = draw(st.text(max_size=2))
    return "".join(tokens)


@given(damaged_scripts())
@settings(deadline=None)
def test_a_damaged_script_is_refused_or_round_trips(text):
    func = None
    with contextlib.suppress(ParseError):
        func = parse(text)
    if func is not None:
        assert exact(parse(func.script())) == exact(func)
