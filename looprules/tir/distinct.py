"""`T.distinct`: the promise that a store through a loaded index never writes one element twice in a call."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from looprules.tir.functions import DISTINCT
from looprules.tir.nodes import Body, Call, Expr, Let, Var
from looprules.tir.visit import rewrite, statements, variables


def distinct(value: Expr) -> Expr:
    return Call(DISTINCT, (value,), value.dtype)


def has_promise(indices: Iterable[Expr], promised: Collection[Var] = ()) -> bool:
    """Whether one of `indices` carries the promise, itself or through a local among `promised`."""
    return any(
        DISTINCT in value.summary.ops or (promised and any(var in promised for var in variables(value)))
        for value in indices
    )


def promised_locals(body: Body) -> set[Var]:
    found: set[Var] = set()
    for stmt in statements(body):
        if isinstance(stmt, Let) and stmt.var.dtype.is_integer and has_promise([stmt.value], found):
            found.add(stmt.var)
    return found


def without_promise(expr: Expr) -> Expr:
    return rewrite(expr, lambda e: e.args[0] if isinstance(e, Call) and e.op == DISTINCT else e)


def promised_by(indices: Sequence[Expr], body: Body) -> set[Var] | None:
    """If `indices` carry the promise, the variables that they depend on, also through the locals of `body`."""
    if not has_promise(indices, promised_locals(body)):
        return None
    used = {var for value in indices for var in variables(value)}
    for stmt in reversed(list(statements(body))):
        if isinstance(stmt, Let) and stmt.var in used:
            used.update(variables(stmt.value))
    return used
