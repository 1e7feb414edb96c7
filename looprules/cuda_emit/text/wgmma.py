"""The text of a wgmma instruction, which lists each accumulator and so differs with the tile's width."""

from __future__ import annotations

import re
import textwrap

_CALL = re.compile(r"\blr_wgmma<(half|__nv_bfloat16), (\d+), (true|false), (true|false)>")
_DECLARATION = """\
// Starts d (64 x N) += a (64 x 16) times b (16 x N), for four warps that each hold 16 rows of d.
template <class T, int N, bool TRANSPOSE_A, bool TRANSPOSE_B>
__device__ __forceinline__ void lr_wgmma(float* d, unsigned long long a, unsigned long long b);
#define LR_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])"""


def wgmma_helpers(kernels: str) -> list[str]:
    """The definitions of the instructions that `kernels` call."""
    calls = {match[0]: match for match in _CALL.finditer(kernels)}
    return [_DECLARATION] * bool(calls) + [_definition(match) for match in calls.values()]


def _definition(call: re.Match[str]) -> str:
    kind, count = "f16" if call[1] == "half" else "bf16", int(call[2]) // 2
    transposes = ", ".join(str(int(flag == "true")) for flag in call.groups()[2:])
    registers = textwrap.wrap("{" + ", ".join(f"%{i}" for i in range(count)) + "},", 96)
    text = [f"wgmma.mma_async.sync.aligned.m64n{call[2]}k16.f32.{kind}.{kind}", *registers]
    lines = [f'"{line} "' for line in text] + [f'"%{count}, %{count + 1}, 1, 1, 1, {transposes};"']
    lines += textwrap.wrap(": " + ", ".join(f"LR_4({i})" for i in range(0, count, 4)), 100)
    return (
        f"template <>\n__device__ __forceinline__ void {call[0]}(\n"
        "    float* d, unsigned long long a, unsigned long long b) {\n  asm volatile(\n"
        + textwrap.indent("\n".join([*lines, ': "l"(a), "l"(b));']), " " * 6)
        + "\n}"
    )
