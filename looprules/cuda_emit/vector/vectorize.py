"""Turns a vectorized loop into wide loads, an unrolled loop over registers, and wide stores.

Where a guard cuts through the vector, this is done for whole vectors, and a scalar loop takes the edge.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.patterns.assignments import always_stored
from looprules.cuda_emit.kernel_ir import KernelIR, map_bodies_with_facts
from looprules.cuda_emit.scalar.simplify import simplify_body
from looprules.cuda_emit.vector.alignment import Run, VectorLoop, shifted_copy
from looprules.cuda_emit.vector.constant_shifts import unswitch_shifts
from looprules.cuda_emit.vector.row_ends import row_ends
from looprules.cuda_emit.vector.unswitch import split_off_interior
from looprules.tir.annotations import ASYNC_VECTORS
from looprules.tir.attrs import Attrs
from looprules.tir.build import all_of, as_int, conjuncts, negate
from looprules.tir.nests import guarded
from looprules.tir.nodes import (
    FALSE,
    TRUE,
    Alloc,
    Binary,
    Body,
    Buffer,
    Const,
    Expr,
    If,
    Let,
    Load,
    Loop,
    Select,
    Stmt,
    Store,
)
from looprules.tir.strides import span_of
from looprules.tir.visit import (
    always_computed,
    buffers_read,
    buffers_written,
    loads,
    map_accesses,
    map_operands,
    map_own_exprs,
    rewrite_stmts,
    stores,
    variables,
)


def vectorize(kernel: KernelIR) -> KernelIR:
    written = frozenset(buffers_written(kernel.body))

    def in_body(body: Body, facts: Facts) -> Body:
        result: Body = ()
        for stmt in body:
            stmt = map_bodies_with_facts(stmt, facts, in_body)
            if isinstance(stmt, Loop) and stmt.kind == "vectorized":
                result += _lower_by_rows(stmt, VectorLoop(stmt, facts, written), kernel)
            else:
                result += (stmt,)
        return result

    body = split_off_interior(in_body(kernel.body, kernel.facts), kernel.facts)
    return unswitch_shifts(replace(kernel, body=body))


def _lower_by_rows(loop: Loop, vector_loop: VectorLoop, kernel: KernelIR) -> Body:
    if (ends := row_ends(loop, vector_loop)) is None:
        return _lower(loop, vector_loop, kernel)
    anywhere = _lower(ends.anywhere, vector_loop, kernel)
    if ends.within is None:
        return anywhere
    condition, within = ends.within
    return (If(condition, _lower(within, vector_loop, kernel), anywhere),)


def _lower(loop: Loop, vector_loop: VectorLoop, kernel: KernelIR) -> Body:
    if as_int(loop.extent) is None:
        return (replace(loop, kind="serial"),)
    guards, body = list[Expr](), loop.body
    while len(body) == 1 and isinstance(branch := body[0], If) and not branch.otherwise:
        guards, body = guards + conjuncts(branch.condition), branch.then
    uniform = vector_loop.uniform_part(guards)
    guards = [guard for guard in guards if guard not in uniform]
    vector_loop = vector_loop.assuming(all_of(uniform))
    if not all(map(vector_loop.is_monotone, guards)):
        return guarded(all_of(uniform), _unrolled(loop, guarded(all_of(guards), body)))

    copy = _as_copy(body, vector_loop)
    asynchronous = bool(loop.annotations.get(ASYNC_VECTORS))
    if guards and copy and copy[0].buffer in kernel.written_once and vector_loop.can_overread(*copy):
        # The elements past the edge land in slots that nobody reads, so the edge needs no slow path.
        overread = vector_loop.overread(*copy, asynchronous=asynchronous)
        wanted = all_of([*uniform, vector_loop.in_any(guards)])
        if copy[0].buffer.scope == "shared" and vector_loop.can_shift(*copy):
            # A test at each step would keep the next loads waiting, so it is in the IR, for unswitching to move.
            is_clear = all_of([wanted, copy[1].can_reach_past])
            return (If(is_clear, (shifted_copy(*copy),), guarded(wanted, overread)),)
        return guarded(wanted, overread)

    whole = vector_loop.in_all(guards)
    if not guards and (padded := _padded_copy(loop, body, vector_loop)):
        return guarded(all_of(uniform), padded)
    if guards and (padded := _padded_copy(loop, _padded_past(guards, body, kernel), vector_loop)):
        return guarded(all_of([*uniform, vector_loop.in_any(guards)]), padded)
    known = vector_loop.assuming(whole)
    fast = known.copy(*copy, asynchronous=asynchronous) if copy else None
    if fast is None:
        # Where there is an edge anyway, it also takes the vectors too near an array's end for a shifted load.
        needs: list[Expr] | None = [] if guards else None
        fast = _through_registers(loop, simplify_body(body, known.inside), known, needs)
        whole = vector_loop.facts.simplify(all_of([whole, *(needs or ())]))
    if whole != TRUE:
        edge = _edge(loop, all_of(guards), body)
        fast = edge if whole == FALSE else (If(whole, fast, guarded(vector_loop.in_any(guards), edge)),)
    return guarded(all_of(uniform), fast)


def _unrolled(loop: Loop, body: Body) -> Body:
    return (replace(loop, body=body, kind="unroll", annotations=Attrs()),)


def _edge(loop: Loop, guard: Expr, body: Body) -> Body:
    """One element at a time, but all loads first: a load after a guarded store would wait for its turn."""
    written = buffers_written(body)
    needed = [e for stmt in body if isinstance(stmt, Store | Let) for e in always_computed(stmt.value)]
    early = [
        element
        for element in dict.fromkeys(needed)
        if isinstance(element, Load)
        and element.buffer.scope == "global"
        and element.buffer not in written
        and is_index(element.indices[0])
        and loop.var in variables(element)
        and not any(isinstance(stmt, Let) and stmt.var in variables(element) for stmt in body)
    ]
    if not early or all(buffer.scope == "local" for buffer in written):
        return _unrolled(loop, guarded(guard, body))
    slots = {
        e: Load(Buffer(f"{e.buffer.name}_edge", (loop.extent,), e.dtype, "local"), (loop.var,)) for e in early
    }
    fetch = tuple(Store(slot.buffer, slot.indices, element) for element, slot in slots.items())
    rest = map_accesses(body, lambda element: slots.get(element, element))
    allocs = (Alloc(slot.buffer) for slot in slots.values())
    return (*allocs, *_unrolled(loop, guarded(guard, fetch)), *_unrolled(loop, guarded(guard, rest)))


def _as_copy(body: Body, vector_loop: VectorLoop) -> tuple[Run, Run] | None:
    """Where to and where from, if `body` only moves consecutive elements between two buffers."""
    match body:
        case (Store(value=Load() as source) as store,) if source.buffer is not store.buffer:
            to, origin = vector_loop.run(store.target), vector_loop.run(source)
            if (
                to
                and origin
                and to.is_dense
                and origin.is_dense
                and {to.buffer.scope, origin.buffer.scope} != {"local"}
            ):
                return to, origin
    return None


def _padded_past(guards: list[Expr], body: Body, kernel: KernelIR) -> Body:
    """A padded copy to registers as one that also pads where `guards` fail, since nobody reads those slots."""
    match body:
        case (Store(buffer, _, Select(condition, Load(), Const()) as value) as store,) if (
            buffer.scope == "local" and buffer in kernel.written_once
        ):
            return (replace(store, value=replace(value, condition=all_of([*guards, condition]))),)
    return ()


def _is_phase(guard: Expr, vector_loop: VectorLoop) -> bool:
    """Whether it is an equation of indices that no element changes, such as a test of a stride's remainder."""
    is_equation = isinstance(guard, Binary) and guard.op == "==" and is_index(guard.a) and is_index(guard.b)
    return is_equation and vector_loop.is_uniform(guard)


def _padded_copy(loop: Loop, body: Body, vector_loop: VectorLoop) -> Body | None:
    """For `cache = source if inside else filler`: a plain copy of each vector that is all inside."""
    match body:
        case (Store(buffer, indices, Select(condition, Load() as source) as value),) if (
            buffer.scope != "global"
        ):
            guards = conjuncts(condition)
            copy = _as_copy((Store(buffer, indices, source),), vector_loop)
            if copy is None or not all(
                vector_loop.is_monotone(x) or _is_phase(x, vector_loop) for x in guards
            ):
                return None
            whole, (to, origin) = vector_loop.in_all(guards), copy
            fast = vector_loop.assuming(whole).copy(
                to, origin, asynchronous=bool(loop.annotations.get(ASYNC_VECTORS))
            )
            vector = to.vector(f"{buffer.name}_edge")
            if fast is not None and (finish := vector_loop.copy(to, vector)) is not None:
                edge = value if loop.var in variables(condition) else value.otherwise
                gather = _unrolled(loop, (Store(vector.buffer, vector.element.indices, edge),))
                return (If(whole, fast, (Alloc(vector.buffer), *gather, *finish)),)
    return None


def _through_registers(loop: Loop, body: Body, vector_loop: VectorLoop, needs: list[Expr] | None) -> Body:
    """If `needs` is a list, the result may rely on conditions that it adds there."""
    before: list[Stmt] = []
    after: list[Stmt] = []
    fetched: dict[tuple[Load, Expr], Expr] = {}

    def fetch(expr: Expr, guards: list[Expr], stale: set[Buffer]) -> Expr:
        """`expr` with its loads served from vectors. It is evaluated where `guards` hold."""
        match expr:
            case Select(condition, then, otherwise):
                return Select(
                    fetch(condition, guards, stale),
                    fetch(then, [*guards, *conjuncts(condition)], stale),
                    fetch(otherwise, [*guards, negate(condition)], stale),
                )
            case Binary("and" | "or", a, b):
                decided = conjuncts(a) if expr.op == "and" else [negate(a)]
                return Binary(expr.op, fetch(a, guards, stale), fetch(b, [*guards, *decided], stale))
            case Load(buffer) if (
                buffer.scope != "local" and buffer not in stale and (run := vector_loop.run(expr))
            ):
                for key in ((expr, TRUE), (expr, all_of(guards))):
                    if key in fetched:
                        return fetched[key]
                vector = run.vector(f"{buffer.name}_vector")
                if (
                    needs is not None
                    and not guards
                    and vector_loop.can_shift(vector, run)
                    and is_index(run.start)
                ):
                    load: Body | None = (shifted_copy(vector, run),)
                    needs.append(run.start + 2 * run.count <= span_of(buffer))
                else:
                    load = vector_loop.load(vector, run, guards)
                if load is not None:
                    before.extend((Alloc(vector.buffer), *load))
                    return fetched.setdefault((expr, all_of(guards)), vector.element)
        return map_operands(expr, lambda operand: fetch(operand, guards, stale))

    # A buffer is safe to move out of the loop if each iteration keeps to its own element of it.
    elements = {*loads(body), *(store.target for store in stores(body))}
    tangled = {b for b in buffers_written(body) if sum(element.buffer is b for element in elements) > 1}
    inner: list[Stmt] = []
    for i, stmt in enumerate(body):
        if isinstance(stmt, Store | Let):
            stale = tangled | set(buffers_written(body[:i]))
            stmt = map_own_exprs(stmt, partial(fetch, guards=[], stale=stale))
        later = {*(load.buffer for load in loads(body[i + 1 :])), *buffers_written(body[i + 1 :])}
        later |= set() if isinstance(stmt, Store) else set(buffers_read(stmt))
        for target in dict.fromkeys(always_stored((stmt,))):
            is_last = target.buffer.scope != "local" and target.buffer not in tangled | later
            run = vector_loop.run(target) if is_last else None
            vector = run.vector(f"{target.buffer.name}_result") if run and vector_loop.fills(run) else None
            if run and vector and (copy := vector_loop.copy(run, vector)) is not None:
                before.append(Alloc(vector.buffer))
                after.extend(copy)
                (stmt,) = rewrite_stmts((stmt,), partial(_redirected, target.buffer, vector.element))
        inner.append(stmt)
    return (*before, *_unrolled(loop, tuple(inner)), *after)


def _redirected(buffer: Buffer, element: Load, stmt: Stmt) -> Body:
    if isinstance(stmt, Store) and stmt.buffer is buffer:
        return (Store(element.buffer, element.indices, stmt.value),)
    return (stmt,)
