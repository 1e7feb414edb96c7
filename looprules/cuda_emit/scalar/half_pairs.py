"""Decodes quantised values two at a time, in the halves of a register, and without the slow conversion unit."""

from __future__ import annotations

from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.numerics.float_terms import unwiden
from looprules.analysis.patterns.contraction.match_quantized import code_range
from looprules.cuda_emit.kernel_ir import KernelIR, map_bodies_with_facts, read_from
from looprules.tir.build import as_int, binary, cast, const, index
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Binary, Body, Call, Cast, Expr, Let, Load, Loop, Select, Stmt, Store, Var
from looprules.tir.visit import buffers_read, subexprs, substitute, variables

WORD = DType.UINT32
BOTH = 0x10001  # puts a number in each half of a word
# The bits and the value of the float whose last place is 1, so that a code can be planted in it.
_UNITS = {DType.FLOAT16: (0x6400, 1024), DType.BFLOAT16: (0x4300, 128)}
_PAIRS = {DType.FLOAT16: "half2", DType.BFLOAT16: "__nv_bfloat162"}
_OPERATIONS = {"+": "lr_add_pairs", "-": "lr_sub_pairs", "*": "lr_mul_pairs"}


def decode_in_pairs(kernel: KernelIR) -> KernelIR:
    """Rewrites the unrolled loops that make 16-bit floats in registers out of small integers."""

    def visit(body: Body, facts: Facts) -> Body:
        return tuple(_paired(stmt, facts) or map_bodies_with_facts(stmt, facts, visit) for stmt in body)

    has_codes = any(_code(expr) is not None for expr in subexprs(kernel.body))
    return replace(kernel, body=visit(kernel.body, kernel.facts)) if has_codes else kernel


def _paired(loop: Stmt, facts: Facts) -> Loop | None:
    match loop:
        case Loop(kind="unroll", body=(Store(buffer, indices, value),)) if buffer.dtype.is_half:
            count = as_int(loop.extent) or 1
        case _:
            return None
    if count % 2 or buffer.scope != "local" or buffer in buffers_read(value):
        return None
    loop = replace(loop, extent=index(count // 2))
    pairs, word = _Pairs(loop.var, buffer.dtype, facts.inside(loop)), Var("pair", WORD)
    both = pairs.word(value)
    if not pairs.decodes:
        return None
    halves = (Call(f"lr_half_of<{n}>", (word,), DType.UINT16) for n in (0, 1))
    stores = (
        Store(buffer, tuple(pairs.at(i, n) for i in indices), Call("reinterpret", (half,), buffer.dtype))
        for n, half in enumerate(halves)
    )
    return replace(loop, body=(Let(word, both), *stores))


@dataclass
class _Pairs:
    """Computes a value for `2 * var` and for `2 * var + 1` in one word. `decodes` once that has met a code."""

    var: Var
    dtype: DType
    facts: Facts
    decodes: bool = False

    def at(self, expr: Expr, half: int) -> Expr:
        return self.facts.simplify(substitute(expr, {self.var: self.var * 2 + half}))

    def word(self, value: Expr) -> Expr:
        if isinstance(value, Select) and self.var not in variables(value.condition):
            return Select(value.condition, self.word(value.then), self.word(value.otherwise))
        if isinstance(value, Binary) and value.op in _OPERATIONS and self.var in variables(value):
            return self._apply(value.op, self.word(value.a), self.word(value.b))
        code = _code(value)
        for decode in (self._nibbles, self._bytes):
            if code is not None and self.var in variables(code) and (word := decode(code)) is not None:
                self.decodes = True
                return word
        return Call("lr_pair", (self.at(value, 0), self.at(value, 1)), WORD)

    def _nibbles(self, code: Expr) -> Expr | None:
        """For the two halves of one byte, less an offset. A product copies the upper one to the upper half."""
        offset = 0
        if isinstance(code, Binary) and code.op in ("+", "-") and (number := as_int(code.b)) is not None:
            offset, code = number if code.op == "-" else -number, code.a
        match unwiden(code):
            case Binary("&", Binary(">>", bits, shift), mask) if as_int(mask) == 15 and bits.dtype.bits <= 32:
                source, start = self.at(bits, 0), self.at(cast(DType.INT32, _as_index(shift)), 0)
                end = self.at(cast(DType.INT32, _as_index(shift)), 1)
            case _:
                return None
        is_byte = (
            self.facts.divides(8, start) and self.facts.equal(end, start + 4) and source == self.at(bits, 1)
        )
        if not (is_byte and 0 <= offset <= 15 and self.facts.prove(start < bits.dtype.bits)):
            return None
        byte = Call("__byte_perm", (source, index(0), self.facts.simplify(start // 8) + 0x4440), WORD)
        planted = self._plant(binary("*", byte, const(0x1001, WORD)), 15)
        return self._apply("-", planted, const((_UNITS[self.dtype][0] + offset) * BOTH, WORD))

    def _bytes(self, code: Expr) -> Expr | None:
        """A signed byte is its lower seven bits less its highest."""
        low, high = code_range(code)
        first, second = self.at(code, 0), self.at(code, 1)
        both = Call("__byte_perm", (cast(DType.INT32, first), cast(DType.INT32, second), index(0x0400)), WORD)
        if isinstance(first, Load) and isinstance(second, Load) and self._are_one_load(first, second):
            both = Call("lr_two_bytes", (read_from(first),), WORD)
        if low >= -128 and high < 128:
            return self._apply("-", self._plant(both, 0x7F), self._plant(both, 0x80))
        if low >= 0 and high < min(256, _UNITS[self.dtype][1]):
            return self._apply("-", self._plant(both, 0xFF), const(_UNITS[self.dtype][0] * BOTH, WORD))
        return None

    def _are_one_load(self, first: Load, second: Load) -> bool:
        (start,), (end,), is_held = first.indices, second.indices, first.buffer.scope == "local"
        return (
            is_held
            and first.dtype.bytes == 1
            and self.facts.divides(2, start)
            and self.facts.equal(end, start + 1)
        )

    def _plant(self, bits: Expr, mask: int) -> Expr:
        return Call(
            "lr_and_or", (bits, const(mask * BOTH, WORD), const(_UNITS[self.dtype][0] * BOTH, WORD)), WORD
        )

    def _apply(self, op: str, a: Expr, b: Expr) -> Expr:
        return Call(f"{_OPERATIONS[op]}<{_PAIRS[self.dtype]}>", (a, b), WORD)


def _code(value: Expr) -> Expr | None:
    """The integer of which `value` makes a 16-bit float."""
    is_code = isinstance(value, Cast) and value.dtype.is_half and value.value.dtype.is_integer
    return value.value if isinstance(value, Cast) and is_code else None


def _as_index(shift: Expr) -> Expr:
    """A shift's count, without the cast to the type of what it shifts."""
    return shift.value if isinstance(shift, Cast) and shift.value.dtype.is_index else shift
