"""Whether an expression may be computed where the source did not compute it, and which loads always happen."""

from __future__ import annotations

from collections.abc import Iterator

from looprules.analysis.arith.facts import Facts
from looprules.tir.build import as_int, within_shape
from looprules.tir.nodes import TRUE, Block, Body, Expr, Load, Loop, Store
from looprules.tir.visit import always_computed, divisors, loads, own_exprs, substitute_body


def is_total(expr: Expr) -> bool:
    """Whether `expr` can be computed anywhere: it loads nothing, and divides only by literals."""
    return not loads(expr) and all(map(as_int, divisors(expr)))


def divides_safely(expr: Expr, facts: Facts) -> bool:
    return all(as_int(divisor) or facts.prove(divisor > 0) for divisor in divisors(expr))


def loads_safely(expr: Expr, facts: Facts) -> bool:
    return all(facts.prove(within_shape(element)) for element in loads(expr))


def is_safe(expr: Expr, facts: Facts) -> bool:
    """Whether `expr` stays in bounds, and divides by no zero, wherever `facts` hold."""
    return loads_safely(expr, facts) and divides_safely(expr, facts)


def hides_a_division(block: Block, part: Expr, facts: Facts) -> bool:
    """Whether `block` computes `part` only under a condition, without which it might divide by zero."""
    exprs = (expr for stmt in block.body for expr in own_exprs(stmt))
    return not divides_safely(part, facts) and not any(part in always_computed(expr) for expr in exprs)


def certain_subscripts(body: Body, facts: Facts) -> Iterator[tuple[Expr, Expr, Facts]]:
    """The subscripts that each run of `body` uses, with the extent that each stays below, and what holds there."""
    for stmt in body:
        exprs = [*own_exprs(stmt), *([stmt.target] if isinstance(stmt, Store) else [])]
        for element in (e for expr in exprs for e in always_computed(expr) if isinstance(e, Load)):
            yield from ((*axis, facts) for axis in zip(element.indices, element.buffer.shape, strict=True))
        if isinstance(stmt, Loop) and facts.prove(stmt.extent >= 1):
            yield from certain_subscripts(stmt.body, facts.inside(stmt))
        elif isinstance(stmt, Block) and stmt.predicate == TRUE:
            yield from certain_subscripts(substitute_body(stmt.body, stmt.bindings), facts)
