"""The type of each operation on each pair of operands, against TVM's parser. docs/language.md lists the differences."""

import re
from itertools import product

import numpy as np
import pytest

import looprules as lr
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Var
from looprules.tir.parser.expressions.values import Value
from looprules.tir.parser.expressions.vocabulary import TIRX

BIT_OPERATIONS = ["a << b", "a >> b", "a & b", "a | b", "a ^ b", "shift_left(a, b)", "bitwise_xor(a, b)"]
OPERATIONS = [
    *BIT_OPERATIONS,
    *(f"a {op} b" for op in ("+", "-", "*", "/", "//", "%")),
    *(f"{name}(a, b)" for name in ("min", "max", "truncdiv", "truncmod", "floordiv", "floormod")),
    *("if_then_else(c, a, b)", "Select(c, a, b)", "-a", "~a", "abs(a)", "floor(a)", "popcount(a)", "clz(a)"),
]


def type_of(operation, names, variable, a, b):
    """None if it is refused."""
    operands = {
        k: variable(x) if isinstance(x, DType) else x for k, x in {"a": a, "b": b, "c": DType.BOOL}.items()
    }
    try:
        result = eval(operation, names, operands)
        return str(result.dtype if isinstance(result, Value) else result.ty.dtype)
    except Exception:
        return None


@pytest.mark.parametrize("operation", OPERATIONS)
def test_types_are_tvms(operation):
    tvm = pytest.importorskip("tvm", reason="needs the tvm extra")
    script = pytest.importorskip("tvm.script.tirx")
    theirs = {name: getattr(script, name) for name in re.findall(r"(\w+)\(", operation)}
    compared = 0
    for a, b in product([*DType, 3, 0.1], [*DType, 3, 0.1] if re.search(r"\bb\b", operation) else [3]):
        if not any(isinstance(x, DType) for x in (a, b)):
            continue
        wanted = type_of(operation, theirs, lambda dtype: tvm.tirx.Var("v", dtype.value), a, b)
        got = type_of(operation, dict(TIRX.members), lambda dtype: Value(Var("v", dtype)), a, b)
        if {a, b} == {"float16", "bfloat16"} and got:
            wanted = "float32"
        if got == "float32" and str(wanted).startswith("float8"):  # We have no arithmetic in 8 bits.
            wanted = "float32"
        wanted = {("clz(a)", "int64"): "int64", ("popcount(a)", "bool"): "int32"}.get((operation, a), wanted)
        compared += bool(wanted and got)
        assert got == wanted or None in (got, wanted), (a, b)
    assert compared >= 8


def program(dtype, value, before="pass"):
    return f"""
    @T.prim_func
    def main(Q: T.Buffer((2,), "{dtype}"), Y: T.Buffer((2,), "int64")):
        {before}
        for i in range(2):
            Y[i] = {value.replace("q", "Q[i]")}
    """


@pytest.mark.parametrize(
    ("dtype", "given", "value", "before", "expected"),
    [
        ("int16", [0x0FFF, 7], "T.shift_right(T.shift_left(q, 4), 4)", "pass", [-1, 7]),
        ("uint8", [0xF1, 7], "q << 4", "pass", [0x10, 0x70]),
        ("uint8", [0xF1, 7], "~(q & 15)", "pass", [0xFE, 0xF8]),
        ("uint8", [0xF1, 7], "(3 | q) * q", "pass", [0xF3 * 0xF1 % 256, 49]),
        ("uint8", [0xF1, 7], "(q & 15) - 8", "pass", [-7, -1]),
        # What the narrow type cannot hold widens it.
        ("uint8", [0xF1, 7], "(q << 8) | q", "pass", [0xF1F1, 0x707]),
        ("uint8", [0xF1, 7], "q | 0x100", "pass", [0x1F1, 0x107]),
        ("uint8", [0xF1, 7], "(q & ~3) << 1", "pass", [0x1E0, 8]),
        ("int8", [-15, 7], "q & 255", "pass", [0xF1, 7]),
        # A name that the function assigns is an int32.
        ("uint8", [0xF1, 7], "q << (bits + 1)", "bits = 3", [0xF10, 0x70]),
        ("uint8", [0xF1, 7], "q << bits", "bits = T.meta_var(4)", [0x10, 0x70]),
        ("uint32", [0, 8], "T.max(31 - T.clz(q), 0)", "pass", [0, 3]),
    ],
)
def test_a_bare_integer_in_a_bit_operation(dtype, given, value, before, expected):
    func = lr.parse(program(dtype, value, before))
    assert lr.parse(func.script()).script() == func.script()
    lr.evaluate(func, np.array(given, dtype), y := np.zeros(2, "int64"))
    assert y.tolist() == expected


def test_ir_that_version_1_printed_keeps_its_widened_meaning():
    printed = '(T.Cast("int32", q) << 4) >> 4'  # for `(q << 4) >> 4`
    lr.evaluate(program("int8", printed), np.array([127, 9], "int8"), y := np.zeros(2, "int64"))
    assert y.tolist() == [127, 9]
