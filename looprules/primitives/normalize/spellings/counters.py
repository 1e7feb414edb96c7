"""Induction variables: a counter that steers a `while` loop, or that says where a loop's next store goes."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.analysis.patterns.assignments import net_updates
from looprules.primitives.support.names import fresh_copy
from looprules.tir.build import all_of, as_int, binary, cast, conjuncts
from looprules.tir.distinct import distinct
from looprules.tir.dtypes import DType
from looprules.tir.nests import loop_chain, ranges_of, wrap
from looprules.tir.nodes import (
    FALSE,
    TRUE,
    Alloc,
    Binary,
    Body,
    Buffer,
    Expr,
    If,
    Let,
    Load,
    Loop,
    Stmt,
    Store,
    Var,
    While,
)
from looprules.tir.visit import (
    blocks,
    buffers_read,
    buffers_written,
    declared_variables,
    loads,
    map_exprs,
    rewrite_stmts,
    statements,
    stores,
    substitute_body,
    swap,
    variables,
)


def counted(nest: Stmt) -> Body | None:
    """`nest` with a `for` loop in the place of `j = start; while j < end and ...: ...; j += 1`."""
    loops, body = loop_chain(nest)
    for position, loop in enumerate(body):
        if isinstance(loop, While) and (new := _counted(loop, body[:position], loops)):
            return wrap(loops, (*body[:position], *new, *body[position + 1 :]))
    return None


def _counted(loop: While, earlier: Body, around: list[Loop]) -> Body | None:
    test, *others = conjuncts(loop.condition) or [TRUE]
    if not (isinstance(test, Binary) and test.op == "<" and isinstance(counter := test.a, Load)):
        return None
    own = [store for store in stores(loop) if store.buffer is counter.buffer]
    first = next((n for n in reversed(range(len(earlier))) if _writes(earlier[n], counter.buffer)), None)
    if counter.indices or not counter.dtype.is_index or first is None or len(own) != 1:
        return None
    start = earlier[first]
    if not isinstance(start, Store) or own[0] not in loop.body or _increment(own[0]) != 1:
        return None
    if joint_footprint((*earlier[first:], loop)).writes & {*buffers_read(start.value), *buffers_read(test.b)}:
        return None

    step, at = Var("step", counter.dtype), loop.body.index(own[0])
    now = cast(counter.dtype, start.value + step)
    head, tail = _with(loop.body[:at], counter, now), _with(loop.body[at + 1 :], counter, now + 1)
    count = cast(counter.dtype, test.b - start.value)
    if not others:
        return Loop(step, count, head + tail), replace(start, value=binary("max", start.value, test.b))
    # The new loop runs to the end, which is cheap enough only if that reads no element twice.
    going = Buffer("going", (), DType.BOOL, "local")
    steps = (*head, replace(start, value=cast(counter.dtype, now + 1)), *tail)
    rest = If(swap(all_of(others), {counter: now}), steps, (Store(going, (), FALSE),))
    moving = {step, *(each.var for each in around if as_int(each.extent) != 1)}
    if not any(moving <= set(variables(load)) for load in loads(rest)):
        return None
    return Alloc(going), Store(going, (), TRUE), Loop(step, count, (If(Load(going, ()), (rest,)),))


def counter_apart(nest: Stmt, temps: list[Buffer], facts: Facts) -> Body | None:
    """A nest for a counter that steers subscripts or extents, as in `Y[count] = x; count += 1`, and then the rest.

    Adds to `temps` a buffer of the counter's value before each iteration.
    """
    loops, body = loop_chain(nest)
    ranges = ranges_of(loops)
    if not loops or blocks(nest) or any(loads(n) or not facts.prove(n >= 0) for n in ranges.values()):
        return None
    if any(var in ranges for extent in ranges.values() for var in variables(extent)):
        return None
    written = footprint(nest).writes
    body = _with_steady_locals_written_out(body, written)
    elements = [*loads(body), *(store.target for store in stores(body))]
    for counter in _steering(body, elements):
        if not counter.dtype.is_index or set(declared_variables(body)) & set(variables(counter)):
            continue
        if any(e.buffer is counter.buffer and e != counter for e in elements):
            continue
        counting = _slice(body, counter.buffer)
        if not net_updates(counting) or Alloc(counter.buffer) in statements(body):
            continue
        is_steered = any(counter in loads(e) for e in loads(counting) if e != counter)
        if is_steered or set(buffers_read(counting)) & written != {counter.buffer}:
            continue
        before = Load(
            Buffer(f"{counter.buffer.name}_before", tuple(ranges.values()), counter.dtype), tuple(ranges)
        )
        keep = Store(before.buffer, before.indices, counter)
        if len(loads(counter)) == 1 and loops[-1].var not in variables(counter):
            scan, body = (keep, *counting), _with_promise(body, counter, nest)
        elif len(loads(counter)) > 1 and (fetching := _fetching(body, counting, keep)):
            scan = fetching
        else:
            continue
        temps.append(before.buffer)
        return *fresh_copy(wrap(loops, scan)), *wrap(loops, _given(body, counter, before))
    return None


def _with_steady_locals_written_out(body: Body, written: Collection[Buffer]) -> Body:
    def is_steady(let: Let) -> bool:
        is_index = let.var.dtype.is_index and isinstance(let.value, Load)
        return is_index and not any(buffer in written for buffer in buffers_read(let.value))

    while let := next((s for s in statements(body) if isinstance(s, Let) and is_steady(s)), None):
        body = substitute_body(rewrite_stmts(body, lambda s: () if s == let else (s,)), {let.var: let.value})
    return body


def _steering(body: Body, elements: list[Load]) -> list[Load]:
    """The loads on which a subscript or an extent depends."""
    parts = [stmt.extent for stmt in statements(body) if isinstance(stmt, Loop)]
    parts += [subscript for element in elements for subscript in element.indices]
    for stmt in reversed(list(statements(body))):
        if isinstance(stmt, Let) and any(stmt.var in variables(part) for part in parts):
            parts.append(stmt.value)
    return list(dict.fromkeys(load for part in parts for load in loads(part)))


def _fetching(body: Body, counting: Body, keep: Store) -> Body | None:
    """A counter for each key exists only where the body counts, so it is fetched under the same conditions."""
    match body, counting:
        case (If(_, inner, ()),), (If(condition, then, ()),) if keep.value not in loads(condition):
            return (found := _fetching(inner, then, keep)) and (If(condition, found),)
    return (keep, *counting) if any(isinstance(stmt, Store) for stmt in counting) else None


def _slice(body: Body, buffer: Buffer) -> Body:
    """The statements that store to `buffer`, with their conditions and the locals that they need."""
    kept: Body = ()
    for stmt in reversed(body):
        if isinstance(stmt, If) and _writes(stmt, buffer):
            stmt = If(stmt.condition, _slice(stmt.then, buffer), _slice(stmt.otherwise, buffer))
        if _writes(stmt, buffer) or (isinstance(stmt, Let) and stmt.var in variables(kept)):
            kept = (stmt, *kept)
    return kept


def _given(body: Body, counter: Load, value: Expr) -> Body:
    """`body` without its stores to `counter`, which starts as `value`."""
    done: Body = ()
    for position, stmt in enumerate(body):
        if not _writes(stmt, counter.buffer):
            done += _with((stmt,), counter, value)
            continue
        if isinstance(stmt, If):
            arms = [_given(arm, counter, value) for arm in (stmt.then, stmt.otherwise)]
            done += (If(swap(stmt.condition, {counter: value}), *arms),) if any(arms) else ()
        if body[position + 1 :]:
            updates = net_updates(_slice((stmt,), counter.buffer)) or {}
            value = swap(updates[counter], {counter: value})
    return done


def _with_promise(body: Body, counter: Load, nest: Stmt) -> Body:
    """A counter that goes up whenever a store uses it gives that store another element each time."""
    (count, *others) = (store for store in stores(body) if store.buffer is counter.buffer)
    arm = next((s.then for s in statements(body) if isinstance(s, If) and count in s.then), ())
    if others or (_increment(count) or 0) < 1:
        return body
    apart = {*variables(counter), *(stmt.var for stmt in statements(arm) if isinstance(stmt, Loop))}
    is_counted = not any(isinstance(stmt, While) for stmt in statements(arm))

    def promised(stmt: Stmt) -> Body:
        if not isinstance(stmt, Store) or stmt not in stores(arm) or not {counter, *apart} <= {*stmt.indices}:
            return (stmt,)
        if stmt.buffer in footprint(nest).reads or sum(s.buffer is stmt.buffer for s in stores(nest)) > 1:
            return (stmt,)
        return (replace(stmt, indices=tuple(distinct(i) if i == counter else i for i in stmt.indices)),)

    return rewrite_stmts(body, promised) if is_counted else body


def _increment(store: Store) -> int | None:
    match store.value:
        case Binary("+", a, b) if store.target in (a, b):
            return as_int(b if a == store.target else a)
    return None


def _with(body: Body, counter: Load, value: Expr) -> Body:
    return map_exprs(body, partial(swap, replacements={counter: value}))


def _writes(stmt: Stmt, buffer: Buffer) -> bool:
    return buffer in buffers_written(stmt)
