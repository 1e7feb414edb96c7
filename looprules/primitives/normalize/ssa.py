"""Conversion to SSA form: a local that is assigned several times becomes a `Let` for each of its values."""

from __future__ import annotations

from functools import partial

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.analysis.patterns.assignments import net_updates
from looprules.primitives.support.cleanup import without_unused_locals
from looprules.tir.dtypes import DType
from looprules.tir.limits import MAX_EXPR_DEPTH, MAX_EXPR_SIZE
from looprules.tir.nodes import Alloc, Block, Body, Expr, If, Let, Load, Stmt, Store, Var
from looprules.tir.visit import (
    buffers_allocated,
    map_bodies,
    map_own_exprs,
    own_exprs,
    statements,
    subexprs,
    substitute,
    swap,
    variables,
)


def name_locals(stmt: Stmt, facts: Facts) -> Stmt:
    """Rewrites the scalar buffers inside `stmt` that only stores, `Let`s and `if`s use."""
    if not any(isinstance(inner, Alloc) for inner in statements(stmt)) or _hides_half_sum(stmt):
        return stmt
    return map_bodies(stmt, partial(_in_body, facts=facts.inside(stmt)))


def _in_body(body: Body, facts: Facts) -> Body:
    body = tuple(name_locals(stmt, facts) for stmt in body)
    for alloc in [stmt for stmt in body if isinstance(stmt, Alloc) and not stmt.buffer.shape]:
        local = Load(alloc.buffer, ())
        named = without_unused_locals(
            with_named_values(tuple(stmt for stmt in body if stmt is not alloc), local, local)
        )
        if named and not joint_footprint(named).touches(alloc.buffer) and _is_safe(named, local.dtype, facts):
            body = named
    return body


def with_named_values(body: Body, local: Load, present: Expr) -> Body:
    """`body`, in which `local` starts as `present`. A use that cannot be followed still names the buffer."""
    done: list[Stmt] = []
    for stmt in body:
        read, before = partial(swap, replacements={local: present}), present
        if local.buffer in footprint(stmt).writes:
            # What a statement leaves is in terms of the values before it, and is as lazy as its `if`s.
            if not (updates := net_updates((stmt,))):
                return body
            present = Var(local.buffer.name, local.dtype)
            done.append(Let(present, read(updates[local])))
        match stmt:
            case If(condition, then, otherwise):
                done.append(
                    If(
                        read(condition),
                        with_named_values(then, local, before),
                        with_named_values(otherwise, local, before),
                    )
                )
            case Store() if stmt.buffer is local.buffer:
                pass
            case _:
                done.append(map_own_exprs(stmt, read) if isinstance(stmt, Store | Let) else stmt)
    return tuple(done)


def _is_safe(body: Body, dtype: DType, facts: Facts) -> bool:
    """Whether the `Let`s of `body` can be written out, as later steps do, and still mean the same.

    Arithmetic on a loaded integer wraps, but index arithmetic is taken never to overflow.
    """
    values: dict[Var, Expr] = {}
    for stmt in statements(body):
        if isinstance(stmt, Let):
            values[stmt.var] = substitute(stmt.value, values)
        for expr in own_exprs(stmt):
            whole = substitute(expr, values).summary
            if whole.depth > MAX_EXPR_DEPTH // 2 or whole.size > MAX_EXPR_SIZE:
                return False
    if not dtype.is_index and dtype is not DType.BOOL:
        return True
    parts = (substitute(part, values) for part in subexprs(body) if values.keys() & set(variables(part)))
    return all(facts.fits(part, part.dtype) for part in parts if facts.is_index(part))


def _hides_half_sum(stmt: Stmt) -> bool:
    """A 16-bit sum that passes through a buffer rounds at each step, which it would not through a `Let`."""
    if not isinstance(stmt, Block) or all(it.kind != "reduce" for it in stmt.iters):
        return False
    own = buffers_allocated(stmt)
    sums = {buffer for buffer in footprint(stmt).writes - own if buffer.dtype.is_half}
    copies = (footprint(inner) for inner in statements(stmt) if isinstance(inner, Let | Store))
    return any(sums & copy.reads - copy.writes for copy in copies)
