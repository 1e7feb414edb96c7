"""What tests of primitives share: a short way to write functions, and the checks that every schedule must pass."""

import re
import textwrap
from functools import lru_cache

import numpy as np
import pytest

from looprules.analysis.structural_equal import assert_structural_equal
from looprules.errors import ScheduleError
from looprules.primitives import checks
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.refusals import Refusal
from looprules.primitives.trace.trace import Trace
from looprules.tir.evaluator import evaluate
from looprules.tir.host import shape_of
from looprules.tir.parser import parse
from looprules.tir.signature import buffer_params, sizes


def nest(name, iterators, body, init=None):
    """A block in its own nest. `iterators` is like "i:n k:4:R": a name, an extent and perhaps a kind."""
    specs = [[*spec.split(":"), "S"] for spec in iterators.split()]
    loops = ", ".join(f"l{spec[0]}" for spec in specs)
    lines = [f"with T.block({name!r}):"]
    if specs:
        kinds = "".join(spec[2] for spec in specs)
        lines.append(f"    {', '.join(spec[0] for spec in specs)} = T.axis.remap({kinds!r}, [{loops}])")
    if init is not None:
        lines += ["    with T.init():", textwrap.indent(init, " " * 8)]
    text = "\n".join([*lines, textwrap.indent(body, " " * 4)])
    if not specs:
        return text
    return f"for {loops} in T.grid({', '.join(spec[1] for spec in specs)}):\n{textwrap.indent(text, ' ' * 4)}"


def function(params, temps, *nests):
    """Buffers are like "X[n,4] Ids[n]:int32", and `n`, `m` and `p` are symbolic sizes."""

    def declared(text):
        for name, shape, dtype in re.findall(r"(\w+)\[(.*?)\](?::(\w+))?", text):
            yield name, f"({shape}{',' if shape else ''}), {dtype or 'float32'!r}"

    lines = [f"{size} = T.int32()" for size in "nmp" if re.search(rf"\b{size}\b", params)]
    lines += [f"{name} = T.match_buffer(p{name}, {rest})" for name, rest in declared(params)]
    lines += [f"{name} = T.alloc_buffer({rest})" for name, rest in declared(temps)]
    lines += [textwrap.dedent(text).strip("\n") for text in nests]
    header = ", ".join(f"p{name}: T.handle" for name, _ in declared(params))
    return parse(f"@T.prim_func\ndef main({header}):\n" + textwrap.indent("\n".join(lines), " " * 4))


@lru_cache(maxsize=8)
def results(func, **values):
    """All buffers after a run on seeded inputs. Few distinct values make ties, and integers are valid indices."""
    random = np.random.default_rng(0)
    known = {var: values[var.name] for var in sizes(func)}
    arrays = [
        random.integers(0, 3 if buffer.dtype.is_integer else 9, shape_of(buffer, known)).astype(
            buffer.dtype.numpy
        )
        for buffer in buffer_params(func)
    ]
    evaluate(func, *arrays)
    return arrays


def assert_same_values(before, after, *cases):
    for values in cases or ({"n": 5, "m": 7, "p": 3},):
        for expected, actual in zip(results(before, **values), results(after, **values), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, err_msg=after.script())


def check(sch, original, *cases):
    """The schedule keeps the values, prints and parses back, and replays from its JSON and from its text."""
    assert_same_values(original, sch.func, *cases)
    assert_structural_equal(parse(sch.func.script()), sch.func)
    replayed = Trace.from_json(sch.trace.to_json()).apply_to_schedule(Schedule(parse(original.script())))
    assert replayed.func.script() == sch.func.script()
    scripted = Schedule(original)
    exec(str(sch.trace), {"sch": scripted})
    assert scripted.func.script() == sch.func.script()


def refuses(sch, pattern, method, *args, **options):
    """The primitive raises an error that matches `pattern`, as its check foretells, and changes nothing."""
    func, steps = sch.func, len(sch.trace)
    with pytest.raises(ScheduleError, match=pattern) as raised:
        getattr(sch, method)(*args, **options)
    if isinstance(raised.value, Refusal) and (ask := getattr(checks, f"why_not_{method}", None)):
        assert str(raised.value).endswith(f"\n\n{ask(sch, *args, **options)}")
    assert sch.func is func
    assert len(sch.trace) == steps


def softmax(n="n", m="m", out="Y"):
    return function(
        f"X[{n},{m}]" + f" Y[{n},{m}]" * (out == "Y"),
        f"Top[{n}] E[{n},{m}] Sum[{n}]",
        nest("top", f"i:{n} k:{m}:R", "Top[i] = T.max(Top[i], X[i, k])", 'Top[i] = T.min_value("float32")'),
        nest("exp", f"i:{n} j:{m}", "E[i, j] = T.exp(X[i, j] - Top[i])"),
        nest("sum", f"i:{n} k:{m}:R", "Sum[i] = Sum[i] + E[i, k]", "Sum[i] = 0.0"),
        nest("out", f"i:{n} j:{m}", f"{out}[i, j] = E[i, j] / Sum[i]"),
    )


def matmul(n="n", m="m", p="p"):
    return function(
        f"A[{n},{p}] B[{p},{m}] Bias[{m}] Y[{n},{m}]",
        f"C[{n},{m}]",
        nest("dot", f"i:{n} j:{m} k:{p}:R", "C[i, j] = C[i, j] + A[i, k] * B[k, j]", "C[i, j] = 0.0"),
        nest("relu", f"i:{n} j:{m}", "Y[i, j] = T.max(C[i, j] + Bias[j], 0.0)"),
    )


def group_norm(n="n", m="m"):
    """Twelve channels in four groups of three."""
    return function(
        f"X[{n},12,{m}] Y[{n},12,{m}]",
        f"R[{n},4,3,{m}] S[{n},4] Q[{n},4]",
        nest("reshape", f"i:{n} g:4 c:3 j:{m}", "R[i, g, c, j] = X[i, g * 3 + c, j]"),
        nest(
            "moments",
            f"i:{n} g:4 c:3:R k:{m}:R",
            "s: T.float32 = S[i, g] + R[i, g, c, k]\nq: T.float32 = Q[i, g] + R[i, g, c, k] * R[i, g, c, k]\n"
            "S[i, g] = s\nQ[i, g] = q",
            "S[i, g] = 0.0\nQ[i, g] = 1.0",
        ),
        nest("out", f"i:{n} c:12 j:{m}", "Y[i, c, j] = (X[i, c, j] - S[i, c // 3]) / Q[i, c // 3]"),
    )


def row_sum(name, source, rows, length, init="0.0"):
    return nest(
        name, f"i:{rows} k:{length}:R", f"{name}[i] = {name}[i] + {source}", init and f"{name}[i] = {init}"
    )
