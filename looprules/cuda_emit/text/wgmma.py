"""The text of a wgmma instruction, which lists each accumulator and so differs with the tile's width."""

from __future__ import annotations

import re
import textwrap

_CALL = re.compile(
    r"\b(lr_wgmma(?:_set|_registers)?)<(half|__nv_bfloat16), (\d+), (true|false), (true|false)>"
)
# For each form: what it does, and the type of its left operand.
_FORMS = {
    "lr_wgmma": (
        "Starts d (64 x N) += a (64 x 16) times b (16 x N), for four warps that each hold 16 rows of d.",
        "unsigned long long",
    ),
    "lr_wgmma_set": (
        "Starts d (64 x N) = a (64 x 16) times b (16 x N), whatever d held.",
        "unsigned long long",
    ),
    "lr_wgmma_registers": (
        "Starts d (64 x N) += a (64 x 16) times b (16 x N), with `a` spread over the lanes as d is.",
        "const unsigned*",
    ),
}
_FOUR = "#define LR_4(use, i) use(d[i]), use(d[i + 1]), use(d[i + 2]), use(d[i + 3])"


def wgmma_helpers(kernels: str) -> list[str]:
    """The definitions of the instructions that `kernels` call."""
    calls = {match[0]: match for match in _CALL.finditer(kernels)}
    declarations = [
        f"// {_FORMS[form][0]}\ntemplate <class T, int N, bool TRANSPOSE_A, bool TRANSPOSE_B>\n"
        f"__device__ __forceinline__ void {form}({_parameters(form)});"
        for form in dict.fromkeys(match[1] for match in calls.values())
    ]
    return [*declarations, *[_FOUR] * bool(calls), *map(_definition, calls.values())]


def _parameters(form: str) -> str:
    return f"float* d, {_FORMS[form][1]} a, unsigned long long b"


def _definition(call: re.Match[str]) -> str:
    form, dtype, columns, *flags = call.groups()
    kind, count = "f16" if dtype == "half" else "bf16", int(columns) // 2
    transposes, adds = [str(int(flag == "true")) for flag in flags], form != "lr_wgmma_set"
    operands, inputs = f"%{count}, %{count + 1}", '"l"(a)'
    if form == "lr_wgmma_registers":
        operands = f"{{{_numbers(count, count + 4)}}}, %{count + 4}"
        transposes, inputs = transposes[1:], ", ".join(f'"r"(a[{i}])' for i in range(4))
    registers = textwrap.wrap(f"{{{_numbers(0, count)}}},", 96)
    text = [f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind}", *registers]
    lines = [f'"{line} "' for line in text] + [f'"{operands}, {adds:d}, 1, 1, {", ".join(transposes)};"']
    use = '"+f"' if adds else '"=f"'
    lines += textwrap.wrap(": " + ", ".join(f"LR_4({use},{i})" for i in range(0, count, 4)), 100)
    return (
        f"template <>\n__device__ __forceinline__ void {call[0]}(\n    {_parameters(form)}) {{\n  asm volatile(\n"
        + textwrap.indent("\n".join([*lines, f': {inputs}, "l"(b));']), " " * 6)
        + "\n}"
    )


def _numbers(start: int, end: int) -> str:
    return ", ".join(f"%{i}" for i in range(start, end))
