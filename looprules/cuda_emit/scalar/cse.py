"""Common subexpression elimination and loop-invariant code motion."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.cuda_emit.kernel_ir import KernelIR, map_bodies_with_facts
from looprules.cuda_emit.threads.accesses import own_touches
from looprules.tir.build import as_int, in_range
from looprules.tir.functions import FUNCTIONS
from looprules.tir.nodes import (
    DIVISIONS,
    Alloc,
    Binary,
    Body,
    Buffer,
    Call,
    Expr,
    Let,
    Load,
    Loop,
    Store,
    Var,
)
from looprules.tir.strides import span_of
from looprules.tir.visit import always_computed, map_exprs, map_operands, operands, statements, subexprs, swap

# Shorter expressions read better in place.
MIN_NAMED_NODES = 3


def share_values(kernel: KernelIR) -> KernelIR:
    written = {
        touch.element.buffer
        for stmt in statements(kernel.body)
        for touch in own_touches(stmt, (), kernel.facts)
        if touch.writes
    }

    def in_body(body: Body, facts: Facts) -> Body:
        result: Body = ()
        for stmt in body:
            if isinstance(stmt, Loop):
                lets, stmt = _hoist(stmt, facts, written)
                result += tuple(named for let in lets for named in _name_repeats(let))
            stmt = map_bodies_with_facts(stmt, facts, in_body)
            result += _name_repeats(stmt) if isinstance(stmt, Store | Let) else (stmt,)
        return result

    return replace(kernel, body=in_body(kernel.body, kernel.facts))


def _hoist(loop: Loop, facts: Facts, written: set[Buffer]) -> tuple[list[Let], Loop]:
    """Moves out of `loop` what is the same in each iteration, and harmless if no iteration needs it."""
    inside = list(statements(loop))
    changing: set[Var | Buffer] = {stmt.var for stmt in inside if isinstance(stmt, Loop | Let)}
    changing |= {stmt.buffer for stmt in inside if isinstance(stmt, Alloc)}
    changing |= {t.element.buffer for stmt in inside for t in own_touches(stmt, (), facts) if t.writes}
    names: dict[Expr, Var] = {}

    def can_leave(expr: Expr) -> bool:
        match expr:
            case Var():
                return expr not in changing
            case Load(buffer, (position,)):
                if buffer in changing or buffer.scope == "shared" or not can_leave(position):
                    return False
                if buffer.scope == "local":
                    return as_int(position) is not None
                return buffer not in written and facts.prove(in_range(position, span_of(buffer)))
            case Binary(op, _, divisor) if op in DIVISIONS and not facts.prove(divisor > 0):
                return False
            case Call(op) if op not in FUNCTIONS:
                return False
        return all(map(can_leave, operands(expr)))

    def hoist(expr: Expr) -> Expr:
        if can_leave(expr):
            if any(map(_is_costly, subexprs(expr))):
                return names.setdefault(expr, Var(_name(expr), expr.dtype)) if expr.dtype.is_float else expr
            return expr
        return map_operands(expr, hoist)

    loop = replace(loop, body=map_exprs(loop.body, hoist))
    return [Let(var, value) for value, var in names.items()], loop


def _is_costly(expr: Expr) -> bool:
    return (isinstance(expr, Call) and expr.dtype.is_float) or (isinstance(expr, Binary) and expr.op == "/")


def _name_repeats(stmt: Store | Let) -> Body:
    """Names the longest float value that `stmt` is sure to compute and holds twice, until none is left."""
    counts = Counter[Expr](
        expr for expr in subexprs(stmt.value) if expr.dtype.is_float and not isinstance(expr, Load)
    )
    for value in always_computed(stmt.value):
        if counts[value] > 1 and _float_nodes(value) >= MIN_NAMED_NODES:
            var = Var(_name(value), value.dtype)
            return _name_repeats(Let(var, value)) + _name_repeats(
                replace(stmt, value=swap(stmt.value, {value: var}))
            )
    return (stmt,)


def _float_nodes(expr: Expr) -> int:
    return sum(part.dtype.is_float for part in subexprs(expr))


def _name(value: Expr) -> str:
    """After the outermost function in `value`, and the first buffer that it reads."""
    function = next((e.op.removeprefix("fast_") for e in subexprs(value) if isinstance(e, Call)), "from")
    source = next(
        (e.buffer.name.removesuffix("_local") for e in subexprs(value) if isinstance(e, Load)), "sizes"
    )
    return f"{function}_{source}"
