"""Brings a function down to loops, `if`s and stores, in which a reduction is a store of `total op term`."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from looprules.analysis.arith.facts import Facts
from looprules.analysis.patterns.assignments import common_guard, net_updates, written_out
from looprules.analysis.patterns.match_reduction import match_reduction, match_updates
from looprules.analysis.patterns.match_scan import match_scan
from looprules.analysis.patterns.reducer import OPERATORS, Kind
from looprules.primitives.checks import why_not_split_passes
from looprules.primitives.normalize import normalize
from looprules.primitives.normalize.distribute import without_hints
from looprules.primitives.schedule import Schedule
from looprules.tir.build import as_int, cast, const, index, select
from looprules.tir.evaluator.empty_inits import with_empty_inits
from looprules.tir.evaluator.reductions import find_reductions
from looprules.tir.nests import first_step, guarded, loop_chain, wrap
from looprules.tir.nodes import (
    TRUE,
    Alloc,
    Assert,
    Block,
    Body,
    Buffer,
    Const,
    Expr,
    If,
    Let,
    Load,
    Loop,
    PrimFunc,
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import (
    blocks,
    buffers_read,
    buffers_written,
    loads,
    map_bodies,
    own_exprs,
    replace_buffers,
    rewrite_stmts,
    statements,
    stores,
    substitute_body,
    variables,
)


def prepared(func: PrimFunc) -> PrimFunc:
    """`func` normalised, without its threads, and with a hand-written online softmax as passes."""
    body = rewrite_stmts(func.body, without_hints)
    sch = Schedule(normalize(replace(func, body=body, attrs=func.attrs.without("tir.is_scheduled"))))
    for block in blocks(sch.func.body):
        has_loops = any(isinstance(stmt, Loop) for stmt in statements(block.body))
        if has_loops and block in blocks(sch.func.body) and why_not_split_passes(sch, block.name) is None:
            sch.split_passes(block.name)
    return sch.func


def opened(nest: Stmt, facts: Facts) -> Body:
    body = _with_init_apart(nest, facts)
    body = rewrite_stmts(with_empty_inits(body, find_reductions(body)), _open)
    return _with_plain_updates(written_out(body, loaded=False))


def _with_init_apart(nest: Stmt, facts: Facts) -> Body:
    loops, body = loop_chain(nest)
    match body:
        case (Block(_, iters, _, init, predicate) as block,) if init and predicate == TRUE:
            steps = {it.value for it in iters if it.kind == "reduce"}
            rows = [loop for loop in loops if loop.var not in steps]
            others = [*(loop.extent for loop in rows), *(it.value for it in iters if it.kind != "reduce")]
            if (
                {loop.var for loop in loops} == {it.value for it in iters if as_int(it.value) != 0}
                and not any(steps.intersection(variables(expr)) for expr in others)
                and (match_reduction(block, facts) or match_scan(block, facts))
            ):
                first = {it.var: index(0) if it.kind == "reduce" else it.value for it in iters}
                start = substitute_body(
                    init, first | {var: index(0) for var in steps if isinstance(var, Var)}
                )
                return *wrap(rows, start), *wrap(loops, (replace(block, init=()),))
    return (nest,)


def _open(stmt: Stmt) -> Body:
    match stmt:
        case Block(_, iters, body, init, predicate):
            is_first = first_step(iters)
            body = (*(guarded(is_first, init) if init else ()), *body)
            lets = [Let(it.var, cast(it.var.dtype, it.value)) for it in iters if loads(it.value)]
            values = {it.var: it.value for it in iters if not loads(it.value)}
            return guarded(predicate, (*lets, *substitute_body(body, values)))
        case If(condition, then, otherwise) if _store_alike(stmt):
            pairs = zip(stores(then), stores(otherwise), strict=True)
            return tuple(
                replace(a, value=a.value if a == b else select(condition, a.value, b.value)) for a, b in pairs
            )
        case Loop(var, extent, body) if as_int(extent) == 1:
            return substitute_body(body, {var: index(0)})
        case Loop(_, extent) if isinstance(extent, Const) and extent.value <= 0:
            return ()
        case Loop():
            return (replace(stmt, body=reduce(_through_a_local, stores(stmt.body), stmt.body)),)
    return () if isinstance(stmt, Assert) else (stmt,)


def _through_a_local(body: Body, start: Store) -> Body:
    """Scalar replacement of an element at a loaded index that `start` sets and later statements update."""
    if start not in body or not any(map(loads, start.indices)):
        return body
    before, rest = body[: body.index(start)], body[body.index(start) + 1 :]
    others = {
        e for e in (*loads(rest), *(store.target for store in stores(rest))) if e.buffer is start.buffer
    }
    is_steady = {*buffers_written(body)}.isdisjoint(b for i in start.indices for b in buffers_read(i))
    if others != {start.target} or not is_steady:
        return body
    local = Buffer(start.buffer.name, (), start.buffer.dtype, "local")
    rest = replace_buffers(rest, {start.buffer: local}, lambda _: ())
    return (
        *before,
        Alloc(local),
        Store(local, (), start.value),
        *rest,
        replace(start, value=Load(local, ())),
    )


def _store_alike(choice: If) -> bool:
    """Whether both arms only store, to the same elements, and the condition stays as it is."""
    targets = [
        [s.target if isinstance(s, Store) else s for s in arm] for arm in (choice.then, choice.otherwise)
    ]
    is_steady = {*buffers_written(choice)}.isdisjoint(buffers_read(choice.condition))
    return is_steady and targets[0] == targets[1] and all(isinstance(target, Load) for target in targets[0])


def as_accumulation(store: Store) -> tuple[Kind, Expr] | None:
    """How `store` combines its element with a term, and that term."""
    found = match_updates({store.target: store.value}, {store.target: const(0, store.buffer.dtype)})
    if found is None or store.buffer in buffers_read(found.values[0]):
        return None
    (kind,) = (slot.kind for slot in found.reducer.slots)
    # The gradient of a product needs the products before and after each term, which a recurrence keeps.
    if kind == "product" and store.buffer.dtype.is_float:
        return None
    return (kind, found.values[0]) if kind in (*OPERATORS, "nan_min", "nan_max") else None


def _with_plain_updates(body: Body) -> Body:
    """Writes as single stores the reductions that go through locals or `if`s."""
    if plain := _as_stores(body):
        return plain
    parts = (_as_stores((stmt,)) or (map_bodies(stmt, _with_plain_updates),) for stmt in body)
    return tuple(stmt for part in parts for stmt in part)


def _as_stores(body: Body) -> Body:
    tests = (expr for stmt in statements(body) if isinstance(stmt, Let | If) for expr in own_exprs(stmt))
    written = set(buffers_written(body))
    if not any(written.intersection(buffers_read(expr)) for expr in tests):
        return ()
    done: list[Stmt] = []
    for target, update in (net_updates(body) or {}).items():
        guard, inner = common_guard({target: update}, [target])
        store = Store(target.buffer, target.indices, inner[target])
        if written.intersection(buffers_read(update)) != {target.buffer} or not as_accumulation(store):
            return ()
        done += guarded(guard, (store,))
    return tuple(done)
