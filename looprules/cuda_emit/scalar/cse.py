"""Common subexpression elimination and loop-invariant code motion."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.cuda_emit.kernel_ir import KernelIR, map_bodies_with_facts
from looprules.cuda_emit.threads.accesses import buffers_changed
from looprules.tir.build import in_range
from looprules.tir.functions import FUNCTIONS
from looprules.tir.nodes import (
    DIVISIONS,
    Alloc,
    Binary,
    Body,
    Buffer,
    Call,
    Const,
    Expr,
    Let,
    Load,
    Loop,
    Select,
    Store,
    Var,
)
from looprules.tir.strides import span_of
from looprules.tir.visit import (
    always_computed,
    loads,
    map_exprs,
    map_operands,
    operands,
    statements,
    subexprs,
    swap,
)

# Shorter expressions read better in place.
MIN_NAMED_NODES = 3


def share_values(kernel: KernelIR) -> KernelIR:
    written = buffers_changed(kernel.body)

    hoisted: set[Var] = set()

    def in_body(body: Body, facts: Facts) -> Body:
        result: Body = ()
        for stmt in body:
            if isinstance(stmt, Loop):
                lets, stmt = _hoist(stmt, facts, written)
                hoisted.update(let.var for let in lets)
                result += tuple(named for let in lets for named in _name_repeats(let))
            stmt = map_bodies_with_facts(stmt, facts, in_body)
            result += _name_repeats(stmt) if isinstance(stmt, Store | Let) else (stmt,)
        return result

    body, facts = in_body(kernel.body, kernel.facts), kernel.facts
    for stmt in statements(body):  # An integer that was loaded is data, whose arithmetic wraps.
        facts = facts.inside(stmt) if isinstance(stmt, Let) and stmt.var in hoisted else facts
    return replace(kernel, body=body, facts=facts)


def _hoist(loop: Loop, facts: Facts, written: set[Buffer]) -> tuple[list[Let], Loop]:
    """Moves out of `loop` what is the same in each iteration, and harmless if no iteration needs it."""
    inside = list(statements(loop))
    changing: set[Var | Buffer] = {stmt.var for stmt in inside if isinstance(stmt, Loop | Let)}
    changing |= {stmt.buffer for stmt in inside if isinstance(stmt, Alloc)}
    changing |= buffers_changed((loop,))
    names: dict[Expr, Var] = {}

    # The compiler cannot know that a load under a condition is safe, and would repeat it in each iteration.
    values = [stmt.value for stmt in inside if isinstance(stmt, Store | Let)]
    conditional = {load for value in values for load in {*loads(value)} - {*always_computed(value)}}
    conditional = {load for load in conditional if load.buffer.scope == "global"}

    def can_leave(expr: Expr, known: Facts = facts) -> bool:
        match expr:
            case Var():
                return expr not in changing
            case Load(buffer, (position,)):
                if buffer in changing or buffer.scope == "shared" or not can_leave(position, known):
                    return False
                is_steady = buffer.scope == "local" or buffer not in written
                return is_steady and known.prove(in_range(position, span_of(buffer)))
            case Select(condition, Load() as load, Const()):
                return can_leave(condition, known) and can_leave(load, known.assuming(condition))
            case Binary(op, _, divisor) if op in DIVISIONS and not known.prove(divisor > 0):
                return False
            case Call(op) if op not in FUNCTIONS:
                return False
        return all(can_leave(operand, known) for operand in operands(expr))

    def hoist(expr: Expr) -> Expr:
        if isinstance(expr, Call) and expr.op in ("read_from", "write_to"):
            return replace(expr, args=(map_operands(expr.args[0], hoist),))
        if expr.summary.is_pure:
            return expr
        if not can_leave(expr):
            return map_operands(expr, hoist)
        is_load = (expr.then if isinstance(expr, Select) else expr) in conditional
        if is_load or (expr.dtype.is_float and any(map(_is_costly, subexprs(expr)))):
            return names.setdefault(expr, Var(_name(expr), expr.dtype))
        return map_operands(expr, hoist) if conditional.intersection(loads(expr)) else expr

    loop = replace(loop, body=map_exprs(loop.body, hoist))
    return [Let(var, value) for value, var in names.items()], loop


def _is_costly(expr: Expr) -> bool:
    return (isinstance(expr, Call) and expr.dtype.is_float) or (isinstance(expr, Binary) and expr.op == "/")


def _name_repeats(stmt: Store | Let) -> Body:
    """Names the longest float value that `stmt` is sure to compute and holds twice, until none is left."""
    counts = Counter[Expr](
        expr for expr in subexprs(stmt.value) if expr.dtype.is_float and not isinstance(expr, Load)
    )
    if len(counts) == counts.total():
        return (stmt,)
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
