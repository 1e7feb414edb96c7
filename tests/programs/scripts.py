"""Scripts and helpers that the tests of the parser, the printer and structural equality share."""

import dataclasses
import textwrap

from looprules.tir.nodes import Buffer, PrimFunc, Var
from looprules.tir.parser import parse

HEADER = """\
@T.prim_func
def f(X: T.Buffer((8, 8)), Y: T.Buffer((8,)), H: T.Buffer((8,), "float16"), D: T.Buffer((8,), "float64"),
      Q: T.Buffer((8,), "int8"), W: T.Buffer((8,), "uint32"), N: T.Buffer((8,), "int32"),
      i: T.int32, n: T.int64, x: T.float32, flag: T.bool):
"""


def function(body: str, before: str = "", **constants: object) -> PrimFunc:
    """A function with `body`, and parameters of many types."""
    text = textwrap.dedent(before) + "\n" + HEADER + textwrap.indent(textwrap.dedent(body), "    ")
    return parse(text, constants)


def exact(node: object, numbers: dict | None = None) -> object:
    """`node` as nested tuples, with each variable and buffer numbered in order of appearance."""
    numbers = {} if numbers is None else numbers
    if isinstance(node, tuple):
        return tuple(exact(part, numbers) for part in node)
    if not dataclasses.is_dataclass(node):
        return repr(node)
    fields = [field.name for field in dataclasses.fields(node)]
    if isinstance(node, Var | Buffer):
        if node in numbers:
            return numbers[node]
        numbers[node] = len(numbers)
        fields.remove("name")
    return type(node).__name__, *(exact(getattr(node, field), numbers) for field in fields)


ROW_SUM = {
    2022: """
@T.prim_func
def main(a: T.handle, B: T.Buffer[(4,), "float32"]) -> None:
    T.func_attr({"global_symbol": "main", "tir.noalias": True})
    n = T.var("int32")
    A = T.match_buffer(a, [4, n], dtype="float32")
    C = T.alloc_buffer([4], dtype="float32")
    for i, k in T.grid(4, n):
        with T.block("sum"):
            vi = T.axis.S(4, i)
            vk = T.axis.R(n, k)
            with T.init():
                C[vi] = 0
            term = T.exp(A[vi, vk], dtype="float32")
            C[vi] += term
    for i in T.serial(0, 4):
        with T.block("out"):
            i = T.axis.remap("S", [i])
            B[i] = T.max(C[i], T.min_value("float32"))
""",
    2024: """
# from tvm.script import tir as T

@T.prim_func(private=True)
def main(var_A: T.handle, B: T.Buffer((T.int64(4),), "float32")):
    T.func_attr({"tir.noalias": T.bool(True)})
    n = T.int64(is_size_var=True)
    A = T.match_buffer(var_A, (T.int64(4), n))
    with T.block("root"):
        T.reads()
        T.writes()
        C = T.alloc_buffer((T.int64(4),))
        for i, k in T.grid(T.int64(4), n):
            with T.block("sum"):
                vi, vk = T.axis.remap("SR", [i, k])
                T.reads(A[vi, 0:n])
                T.writes(C[vi])
                with T.init():
                    C[vi] = T.float32(0)
                term: T.float32 = T.exp(A[vi, vk])
                C[vi] = C[vi] + term
        for i in range(T.int64(4)):
            with T.block("out"):
                vi = T.axis.spatial(T.int64(4), i)
                B[vi] = T.max(C[vi], T.float32(-3.4028234663852886e+38))
""",
    2026: """
from __future__ import annotations

# from tvm.script import tirx as T

@T.prim_func(s_tir=True)
def main[n](A: T.Buffer((4, n), "float32"), B: T.Buffer((4,), "float32")):
    T.func_attr({"tirx.noalias": True})
    # with T.sblock("root"):
    C = T.sblock_alloc_buffer((4,))
    for i, k in T.grid(4, n):
        with T.sblock("sum"):
            vi = T.axis.spatial(4, i)
            vk = T.axis.reduce(n, k)
            with T.init():
                C[vi] = T.float32(0.0)
            term: T.let[T.float32] = T.exp(A[vi, vk])
            C[vi] = C[vi] + term
    for i in range(4):
        with T.sblock("out"):
            vi = T.axis.spatial(4, i)
            B[vi] = T.max(C[vi], T.float32(-340282346638528859811704183484516925440.0))
""",
}

# Most of the language at once.
SCHEDULED = """
import math
WIDTH = 2 ** 3
SCALES = [1 / math.sqrt(k) for k in (1, 4)]

def gate(v, scale=SCALES[1]):
    return v * T.sigmoid(v * scale) if scale else v

@T.macro
def clear(B, *at):
    B[at] = 0

@T.prim_func
def main(x: T.handle, ids: T.Buffer((WIDTH,), "uint8"), out: T.handle, eps: T.float32):
    T.func_attr({"tir.is_scheduled": 1, "note": {"tiles": [4, 2]}})
    n = T.int64()
    X = T.match_buffer(x, (n, WIDTH), "float16", align=4)
    Out = T.match_buffer(out, ("n + 1",), "float32")
    T.assume(n % 2 == 0)
    Sum = T.alloc_buffer((n,), "float32", scope="shared")
    for row in T.thread_binding(n, thread="blockIdx.x"):
        for step in T.serial(3, annotations={"pragma_unroll_explicit": 1}):
            for lane in T.thread_binding(3, thread="threadIdx.x"):
                with T.block("sum"):
                    vi = T.axis.spatial(n, row)
                    vk = T.axis.reduce(WIDTH, step * 3 + lane)
                    T.where(step * 3 + lane < WIDTH)
                    T.block_attr({"axis": 1})
                    with T.init():
                        clear(Sum, vi)
                    Sum[vi] += gate(T.Cast("float32", X[vi, ids[vk] & 7]))
        Row = T.match_buffer(X[row, 0:WIDTH], (WIDTH,), "float16")
        count = 0
        while count < 4 and Row[count] > 0.5:
            count += 1
        if count == 0:
            Out[row + 1] = -Sum[row]
        elif not 1 < count <= 3:
            assert eps != 0, "eps"
            Out[row + 1] = Sum[row] / eps
        else:
            Out[row + 1] = 0.25
"""
