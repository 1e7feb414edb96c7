"""What an old NVRTC may lack. `make test-oldest-nvrtc` runs this with the oldest that pyproject.toml allows."""

import re
from pathlib import Path

import pytest

import looprules as lr
from looprules.runtime.gpu.nvrtc import compile_cubin

pytest.importorskip("cuda.bindings.nvrtc")

HALF_OPERATIONS = """
@T.prim_func
def main(X: T.Buffer((8, 256), dtype), D: T.Buffer((8,), "float64"), N: T.Buffer((8,), "int64"),
         Y: T.Buffer((8, 256), dtype), Top: T.Buffer((8,), dtype)):
    for i, j in T.grid(8, 256):
        a, b = X[i, j], T.Cast(dtype, D[i]) + T.Cast(dtype, N[i])
        c = T.if_then_else(a < b or a >= 1 or a != b, T.min(a, b) * -a, T.max(a, b) / (a - b))
        Y[i, j] = T.fma(T.abs(c), T.exp(a), T.Cast(dtype, T.Cast("float64", c) + T.Cast("int32", a)))
    for i, k in T.grid(8, 256):
        with T.block("top"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Top[vi] = T.min_value(dtype)
            Top[vi] = T.max(Top[vi], X[vi, vk])
"""


def compiles(func, target):
    program = lr.emit_cuda(func, target)
    return compile_cubin(program.source, program.arch).startswith(b"\x7fELF")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_operations_on_turing(dtype):
    assert compiles(lr.parse(HALF_OPERATIONS, {"dtype": dtype}), "sm_75")


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parent / "ir").glob("*.py")), ids=lambda path: path.stem
)
def test_a_golden_and_its_function_in_bfloat16_on_turing(path, request):
    if not request.config.getoption("--all-targets"):
        pytest.skip("needs --all-targets")
    source, golden = re.split(r"^# ---- scheduled.*$", path.read_text(), flags=re.MULTILINE)
    target = re.search(r"^# target: (.*)$", source, re.MULTILINE)
    assert compiles(golden, target[1] if target else "sm_90")
    assert compiles(re.sub(r"\bfloat16\b", "bfloat16", source), "sm_75")
