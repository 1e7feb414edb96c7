"""The text of mma.sync and wgmma, which names the operands' types and lists each accumulator."""

from __future__ import annotations

import re
import textwrap

from looprules.analysis.patterns.contraction.operand_types import PTX_TYPES, OperandTypes
from looprules.cuda_emit.text.expressions import C_TYPES
from looprules.tir.dtypes import DType

_BY_C_NAME = {C_TYPES[dtype]: dtype for dtype in PTX_TYPES}
_BY_PTX_NAME = {name: dtype for dtype, name in PTX_TYPES.items()}
_MMA = re.compile(r"\blr_mma_({0})(?:_({0}))?(?=\()".format("|".join(_BY_PTX_NAME)))
_WGMMA = re.compile(
    r"\b(lr_wgmma(?:_registers)?(?:_set)?)<({0}), (\d+), ({1}), ({1})(?:, ({0}))?>".format(
        "|".join(_BY_C_NAME), "true|false"
    )
)
# For each form: what it does, and the type of its left operand.
_FORMS = {
    "lr_wgmma": (
        "Starts d (64 x N) += a times b, over 32 bytes of their rows, for four warps that each hold 16 rows of d.",
        "unsigned long long",
    ),
    "lr_wgmma_set": (
        "Starts d (64 x N) = a times b, over 32 bytes of their rows, whatever d held.",
        "unsigned long long",
    ),
    "lr_wgmma_registers": (
        "Starts d (64 x N) += a times b, over 32 bytes of their rows, with `a` in the lanes' registers.",
        "const unsigned*",
    ),
    "lr_wgmma_registers_set": (
        "Starts d (64 x N) = a times b, whatever d held, with `a` in the lanes' registers.",
        "const unsigned*",
    ),
}
_FOUR = "#define LR_4(use, i) use(d[i]), use(d[i + 1]), use(d[i + 2]), use(d[i + 3])"
# The type of the sums in PTX, and the kind of their registers.
_SUMS = {DType.FLOAT32: ("f32", "f"), DType.INT32: ("s32", "r")}


def mma_name(types: OperandTypes) -> str:
    return "_".join(["lr_mma", *(PTX_TYPES[dtype] for dtype in dict.fromkeys((types.a, types.b)))])


def wgmma_arguments(types: OperandTypes, columns: int, *transposed: bool) -> str:
    """The template arguments of each form of wgmma. The right operand's type is given only where it differs."""
    flags = (str(flag).lower() for flag in transposed)
    other = [C_TYPES[types.b]] * (types.b is not types.a)
    return f"<{', '.join([C_TYPES[types.a], str(columns), *flags, *other])}>"


def matrix_helpers(kernels: str) -> list[str]:
    """The definitions of the instructions that `kernels` call."""
    mmas, wgmmas = ({match[0]: match for match in call.finditer(kernels)}.values() for call in (_MMA, _WGMMA))
    declarations = [
        f"// {_FORMS[form][0]}\ntemplate <class A, int N, bool TRANSPOSE_A, bool TRANSPOSE_B, class B = A, class Sum>\n"
        f"__device__ __forceinline__ void {form}({_parameters(form, 'Sum')});"
        for form in dict.fromkeys(match[1] for match in wgmmas)
    ]
    return [*map(_mma, mmas), *declarations, *[_FOUR] * bool(wgmmas), *map(_wgmma, wgmmas)]


def _mma(call: re.Match[str]) -> str:
    types = OperandTypes(_BY_PTX_NAME[call[1]], _BY_PTX_NAME[call[2] or call[1]])
    (sums, register), k = _SUMS[types.sums], types.depth
    outputs = ", ".join(f'"+{register}"(d[{i}])' for i in range(4))
    return f"""// d (16x8) += a (16x{k}) times b ({k}x8), each spread over the warp.
__device__ __forceinline__ void {call[0]}({C_TYPES[types.sums]}* d, const unsigned* a, const unsigned* b) {{
  asm volatile("mma.sync.aligned.m16n8k{k}.row.col.{sums}.{PTX_TYPES[types.a]}.{PTX_TYPES[types.b]}.{sums} "
               "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
               : {outputs}
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}}"""


def _parameters(form: str, sums: str) -> str:
    return f"{sums}* d, {_FORMS[form][1]} a, unsigned long long b"


def _wgmma(call: re.Match[str]) -> str:
    form, left, columns, *flags, right = call.groups()
    types = OperandTypes(_BY_C_NAME[left], _BY_C_NAME[right or left])
    (sums, register), count = _SUMS[types.sums], int(columns) // 2
    transposes, adds = [int(flag == "true") for flag in flags], not form.endswith("_set")
    operands, inputs = f"%{count}, %{count + 1}", '"l"(a)'
    if "_registers" in form:
        operands = f"{{{_numbers(count, count + 4)}}}, %{count + 4}"
        transposes, inputs = transposes[1:], ", ".join(f'"r"(a[{i}])' for i in range(4))
    # Floats have a sign for each operand.
    options = [int(adds), *[1, 1] * types.a.is_float, *transposes * types.can_transpose]
    shape = f"m64n{columns}k{types.depth}.{sums}.{PTX_TYPES[types.a]}.{PTX_TYPES[types.b]}"
    text = [f"wgmma.mma_async.sync.aligned.{shape}", *textwrap.wrap(f"{{{_numbers(0, count)}}},", 96)]
    lines = [f'"{line} "' for line in text] + [f'"{operands}, {", ".join(map(str, options))};"']
    use = f'"{"+" if adds else "="}{register}"'
    lines += textwrap.wrap(": " + ", ".join(f"LR_4({use},{i})" for i in range(0, count, 4)), 100)
    return (
        f"template <>\n__device__ __forceinline__ void {call[0]}(\n"
        f"    {_parameters(form, C_TYPES[types.sums])}) {{\n  asm volatile(\n"
        + textwrap.indent("\n".join([*lines, f': {inputs}, "l"(b));']), " " * 6)
        + "\n}"
    )


def _numbers(start: int, end: int) -> str:
    return ", ".join(f"%{i}" for i in range(start, end))
