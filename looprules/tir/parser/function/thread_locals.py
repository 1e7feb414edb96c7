"""Privatisation of a hand schedule's `local` buffers.

In TVM each thread has its own copy of a local buffer, so all may keep different values at one index from one
thread loop to the next. Here a function means its sequential execution, so the thread becomes an index.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce

from looprules.tir.build import as_int, cast, fold, index
from looprules.tir.nodes import (
    BLOCK_AXES,
    Alloc,
    Binary,
    Block,
    Body,
    Buffer,
    Cast,
    Expr,
    If,
    Let,
    Load,
    Loop,
    PrimFunc,
    Stmt,
    Store,
    ThreadAxis,
    Var,
)
from looprules.tir.visit import (
    bodies,
    loads,
    map_bodies,
    map_own_exprs,
    own_exprs,
    rewrite,
    statements,
    variables,
)


@dataclass(frozen=True)
class _Place:
    """What surrounds a statement: for each axis its innermost loop, then the `if`s and reductions."""

    threads: Mapping[ThreadAxis, Loop] = field(default_factory=dict)
    definitions: tuple[tuple[Var, Expr], ...] = ()
    conditions: tuple[Expr, ...] = ()
    reduced: tuple[Expr, ...] = ()


def index_by_thread(func: PrimFunc) -> PrimFunc:
    """`func` with the thread as a first index of such buffers. One that this misses, `verify` refutes.

    Printed IR must stay as it is, and there threads may store the same value to one element. So it takes two
    different values to show that a function was written with a copy for each thread in mind.
    """
    is_shown = False
    while found := next(_clashes(func, even_alike=is_shown), None):
        func, is_shown = _with_dimension(func, *found), True
    return func


def _clashes(func: PrimFunc, even_alike: bool) -> Iterator[tuple[Buffer, ThreadAxis, Expr]]:
    """The local buffers in which threads along an axis overwrite each other, and how many such threads there are."""
    if not any(isinstance(stmt, Loop) and stmt.thread in BLOCK_AXES for stmt in statements(func.body)):
        return
    uses: dict[Buffer, list[tuple[Stmt, _Place]]] = defaultdict(list)
    for stmt, place in _walk(func.body, _Place()):
        touched = [load.buffer for expr in own_exprs(stmt) for load in loads(expr)]
        for buffer in dict.fromkeys([*touched, stmt.buffer] if isinstance(stmt, Store) else touched):
            if buffer.scope == "local" and buffer not in func.params:
                uses[buffer].append((stmt, place))
    for buffer, found in uses.items():
        stores = [(stmt, place) for stmt, place in found if isinstance(stmt, Store) and stmt.buffer is buffer]
        for axis in BLOCK_AXES:
            loops = {id(loop): loop for _, place in found if (loop := place.threads.get(axis))}
            if len(loops) < 2 or any(axis not in place.threads for _, place in found):
                continue
            if any(_differ(place.reduced, place, axis, 1) for _, place in stores):
                continue  # a reduction across the threads, which all get its result
            extents = [loop.extent for loop in loops.values()]
            if not any(map(variables, extents)) and any(_clash(*store, axis, even_alike) for store in stores):
                yield buffer, axis, reduce(lambda a, b: fold("max", a, b), extents)


def _walk(body: Body, place: _Place) -> Iterator[tuple[Stmt, _Place]]:
    for stmt in body:
        yield stmt, place
        inside = place
        match stmt:
            case Let():
                place = replace(place, definitions=(*place.definitions, (stmt.var, stmt.value)))
            case Loop(thread=str() as axis):
                inside = replace(place, threads={**place.threads, axis: stmt})
            case If():
                inside = replace(place, conditions=(*place.conditions, stmt.condition))
            case Block():
                inside = replace(
                    place,
                    definitions=(*place.definitions, *((it.var, it.value) for it in stmt.iters)),
                    reduced=(*place.reduced, *(it.var for it in stmt.iters if it.kind == "reduce")),
                )
        for inner in bodies(stmt):
            yield from _walk(inner, inside)


def _clash(store: Store, place: _Place, axis: ThreadAxis, even_alike: bool) -> bool:
    """Whether thread 0 and one of a few others store to one element."""
    threads = as_int(place.threads[axis].extent) or 1
    return any(
        not _differ(store.indices, place, axis, other)
        and (even_alike or _differ((store.value, *place.conditions), place, axis, other))
        for other in (1 << power for power in range((threads - 1).bit_length()))
    )


def _differ(exprs: tuple[Expr, ...], place: _Place, axis: ThreadAxis, other: int) -> bool:
    """Whether `exprs` are other expressions in thread `other` than in thread 0."""
    var = place.threads[axis].var
    return any(_at(expr, place, {var: index(0)}) != _at(expr, place, {var: index(other)}) for expr in exprs)


def _at(expr: Expr, place: _Place, values: dict[Var, Expr]) -> Expr:
    """`expr` with `values` put in, and 0 for the other loops."""

    def evaluated(part: Expr) -> Expr:
        match part:
            case Var():
                if part not in values:
                    values[part] = rewrite(defined[part], evaluated) if part in defined else index(0)
                return cast(part.dtype, values[part])
            case Binary():
                return fold(part.op, part.a, part.b)
            case Cast():
                return cast(part.dtype, part.value)
        return part

    defined = dict(place.definitions)
    return rewrite(expr, evaluated)


def _with_dimension(func: PrimFunc, old: Buffer, axis: ThreadAxis, threads: Expr) -> PrimFunc:
    new = replace(old, shape=(threads, *old.shape))

    def moved(stmt: Stmt, thread: tuple[Expr, ...]) -> Stmt:
        def load(part: Expr) -> Expr:
            return Load(new, thread + part.indices) if isinstance(part, Load) and part.buffer is old else part

        stmt = map_own_exprs(stmt, lambda expr: rewrite(expr, load))
        match stmt:
            case Alloc() if stmt.buffer is old:
                return Alloc(new)
            case Store() if stmt.buffer is old:
                return Store(new, thread + stmt.indices, stmt.value)
        inside = (stmt.var,) if isinstance(stmt, Loop) and stmt.thread == axis else thread
        return map_bodies(stmt, lambda body: tuple(moved(inner, inside) for inner in body))

    temps = tuple(new if temp is old else temp for temp in func.temps)
    return replace(func, body=tuple(moved(stmt, ()) for stmt in func.body), temps=temps)
