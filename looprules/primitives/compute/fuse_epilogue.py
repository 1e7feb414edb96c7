"""fuse_epilogue: computes an elementwise consumer where its producer has the value in a register."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

from looprules.analysis.arith.facts import Facts, function_facts
from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.index_maps.iter_map import covers, invert
from looprules.analysis.memory.accesses import accesses
from looprules.analysis.memory.dependence import Independent, dependence_between, reads_before_writes
from looprules.analysis.memory.ownership import provides
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.numerics.integer_overflow import as_loaded
from looprules.primitives.support.cleanup import without_unused_locals
from looprules.primitives.support.def_use import drop_unused, require_no_locals_of
from looprules.primitives.support.names import fresh_copy
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import Site, find_block
from looprules.tir.build import all_of, as_int, conjuncts, eq, in_range, index
from looprules.tir.nests import guarded, ranges_of
from looprules.tir.nodes import TRUE, Binary, Block, Buffer, Expr, If, Let, Load, PrimFunc, Stmt, Store, Var
from looprules.tir.visit import (
    buffers_read,
    loads,
    map_exprs,
    rewrite_stmts,
    statements,
    stores,
    substitute,
    substitute_body,
    swap,
    variables,
)


@dataclass(frozen=True)
class _Fusion:
    """The consumer reads what `feeds` store. Its iterators take `values`, where `guard` holds.

    Both are in terms of the producer's iterators.
    """

    feeds: dict[Load, Store]
    values: dict[Var, Expr]
    guard: Expr


def fuse_epilogue(func: PrimFunc, block: str, consumer: str) -> tuple[PrimFunc, str]:
    """Moves the statements of `consumer` into `block`, and returns the block that then holds them.

    It is `reverse_compute_at` the innermost loop, with the value handed over in a register. A consumer of
    only part of what `block` stores gets a copy of its loops instead, under a narrower predicate. Stores
    that nothing reads any more go. Legal when the consumer reads each element at most once, its iterations
    are independent, and nothing between the two depends on it.
    """
    host, guest = find_block(func, block), find_block(func, consumer)
    with refusing(f"fuse into `{block}` the", guest):
        fusion = _check(host, guest)

    names: dict[Expr, Var] = {load: Var(load.buffer.name.lower(), load.dtype) for load in fusion.feeds}
    handed = map_exprs(guest.stmt.body, lambda expr: swap(expr, names))
    inside = host.facts.inside(host.stmt)
    # Until they are defined, the locals must not pass for index arithmetic.
    facts = reduce(Facts.inside, (Let(var, load) for load, var in names.items()), inside)
    moved = map_exprs(substitute_body(handed, fusion.values), facts.simplify)
    before: list[Stmt] = []
    for stmt in host.stmt.body:
        var = next((names[load] for load, store in fusion.feeds.items() if store is stmt), None)
        if var is None or not isinstance(stmt, Store):
            before.append(stmt)
        elif isinstance(value := as_loaded(stmt.value, stmt.buffer, guest.stmt.body, inside), Var):
            moved = substitute_body(moved, {var: value})
            before.append(stmt)
        else:
            before += [Let(var, value), replace(stmt, value=var)]

    func = guest.nest.replace()
    host = find_block(func, block)
    if fusion.guard == TRUE:
        overwritten = footprint(guest.stmt).writes
        kept = (stmt for stmt in before if not (isinstance(stmt, Store) and stmt.buffer in overwritten))
        func, holder = host.replace(replace(host.stmt, body=(*kept, *moved))), block
    else:
        # A predicate may only trim a domain's ends, so a test for one row or column goes into the body.
        picks = [part for part in conjuncts(fusion.guard) if isinstance(part, Binary) and part.op == "=="]
        trims = all_of(part for part in conjuncts(fusion.guard) if part not in picks)
        guard = host.facts.simplify(substitute(trims, host.stmt.bindings))
        lets = (stmt for stmt in before if isinstance(stmt, Let))
        body = without_unused_locals((*lets, *guarded(all_of(picks), moved)))
        part = replace(host.stmt, name=consumer, body=body, predicate=all_of([host.stmt.predicate, guard]))
        nest = rewrite_stmts((host.nest.stmt,), lambda stmt: (part if isinstance(stmt, Block) else stmt,))
        func, holder = host.nest.replace(host.nest.stmt, *fresh_copy(nest)), consumer
    return _drop_unread(func, block, {load.buffer for load in fusion.feeds}), holder


def _check(host: Site[Block], guest: Site[Block]) -> _Fusion:
    func, consumer = host.func, guest.stmt
    for site in (host, guest):
        kinds = Let | Store if site is host else Let | Store | If
        plain = all(isinstance(stmt, kinds) for stmt in statements(site.stmt.body)) and not site.stmt.init
        if (
            not plain
            or any(it.kind != "spatial" for it in site.stmt.iters)
            or len(site.loops) < len(site.parents)
        ):
            raise Obstacle(
                f"`{site.stmt.name}` must be spatial, hold only stores and locals, and lie in loops alone."
            )
    start, end = host.route[0][1], guest.route[0][1]
    if guest.nest.parents or end <= start or any(loop.kind != "serial" for loop in guest.loops):
        raise Obstacle("It must have an unscheduled nest of its own, after the producer's.")

    mine, theirs, facts = footprint(consumer), footprint(func.body[start]), function_facts(func)
    reads = [load for load in dict.fromkeys(loads(consumer.body)) if load.buffer in theirs.writes]
    fed = {load.buffer for load in reads}
    written = [store for store in stores(func.body[start]) if store.buffer in fed]
    feeds = {load: store for load in reads for store in written if store.buffer is load.buffer}
    if not reads or len(written) != len(fed) or not all(store in host.stmt.body for store in written):
        raise Obstacle(f"It must read what `{host.stmt.name}`, and no other block of that nest, stores.")
    if len({load.indices for load in reads}) > 1 or len({store.indices for store in written}) > 1:
        raise Obstacle("It reads the producer's results at more than one index.")
    for stmt in func.body[start + 1 : end]:
        if clashes := mine.clashes(footprint(stmt)):
            raise Obstacle(f"Code between the two also uses `{clashes[0].name}`.")
    for store in stores(consumer):
        if theirs.touches(store.buffer) and store.target not in feeds:
            raise Obstacle(f"It writes `{store.buffer.name}`, which the producer's nest uses.")
        if store.buffer in fed and store is not consumer.body[-1]:
            raise Obstacle(f"It goes on after overwriting `{store.buffer.name}`.")

        if store.buffer in fed and not reads_before_writes(func.body[start], store.buffer, facts):
            raise Obstacle(f"It overwrites `{store.buffer.name}`, which the producer's nest reads back.")
    require_no_locals_of(consumer, func.body[start:end])
    _require_elementwise(guest)
    _require_supplied(host, guest, fed)
    ranges = {it.var: it.extent for it in consumer.iters if as_int(it.extent) != 1}
    units: dict[Var, Expr] = {it.var: index(0) for it in consumer.iters if it.var not in ranges}
    at, shape = [substitute(i, units) for i in reads[0].indices], reads[0].buffer.shape
    element = [Var(f"at{n}", extent.dtype) for n, extent in enumerate(shape)]
    values = invert(at, ranges, element, facts) if all(map(is_index, at)) else {}
    locals_ = {stmt.var for stmt in statements(consumer.body) if isinstance(stmt, Let)}
    if len(values) < len(ranges) or not all(map(is_index, at)) or locals_ & set(variables(reads[0])):
        raise Obstacle(f"It may read an element of `{reads[0].buffer.name}` more than once.")
    facts = facts.with_loops(dict(zip(element, shape, strict=True)))
    needs = [bound for var, extent in ranges.items() for bound in (values[var] >= 0, values[var] < extent)]
    needs += [eq(substitute(i, values), var) for i, var in zip(at, element, strict=True)]
    stored = dict(zip(element, written[0].indices, strict=True))
    guard = substitute(facts.simplify(all_of(needs)), stored)
    if guard != TRUE and (
        footprint(host.stmt).reads & theirs.writes & (footprint(host.stmt).writes | mine.writes)
        or mine.writes & fed
    ):
        raise Obstacle("It reads only part of a result that is updated in place.")
    return _Fusion(feeds, {var: substitute(value, stored) for var, value in values.items()} | units, guard)


def _require_elementwise(site: Site[Block]) -> None:
    block, facts = site.stmt, function_facts(site.func)
    ranges = ranges_of(site.loops)
    values, extents = [it.value for it in block.iters], [it.extent for it in block.iters]
    if ranges.keys() & set(variables(block.body)) or not covers(
        values, ranges, extents, facts, block.predicate
    ):
        raise Obstacle(
            "Its loops must visit each value of its iterators once, and its body must use only those."
        )
    found = accesses(site.nest.stmt)
    verdict = dependence_between(found, found, list(ranges), facts)
    if not isinstance(verdict, Independent):
        raise Obstacle(f"Its iterations depend on one another. {verdict.describe()}")


def _require_supplied(host: Site[Block], guest: Site[Block], fed: set[Buffer]) -> None:
    """The host must store each element that the guest reads, and only once."""
    func, facts = host.func, function_facts(host.func)
    for write in (a for a in accesses(host.ancestor(0).stmt) if a.is_write and a.buffer in fed):
        if not isinstance(dependence_between([write], [write], list(write.ranges), facts), Independent):
            raise Obstacle(f"An element of `{write.buffer.name}` may be stored more than once.")
        reads = [a for a in accesses(guest.nest.stmt) if a.buffer is write.buffer and not a.is_write]
        # The guest will run only where the host stores, also where a condition would have skipped its read.
        always = replace(reads[0], context=replace(reads[0].context, guards=()))
        if all(read.context.guards or not read.context.exact for read in reads):
            known, pairs = always.facts(facts), zip(always.indices, write.buffer.shape, strict=True)
            if not all(is_index(i) and known.prove(in_range(i, extent)) for i, extent in pairs):
                raise Obstacle(f"It also runs beyond the ends of `{write.buffer.name}`.")
        elif write.buffer in func.temps and sum(write.buffer in footprint(s).writes for s in func.body) == 1:
            continue  # What the only writer of a temporary skips is undefined, and no valid program reads it.
        if not provides(write, always, facts):
            raise Obstacle(f"It may read elements of `{write.buffer.name}` that the producer does not store.")


def _drop_unread(func: PrimFunc, block: str, buffers: set[Buffer]) -> PrimFunc:
    """Removes the stores of `block` to those of `buffers` that are temporaries and no longer read."""
    dead = (buffers & set(func.temps)) - set(buffers_read(func.body))
    site = find_block(func, block)
    body = without_unused_locals(
        tuple(s for s in site.stmt.body if not (isinstance(s, Store) and s.buffer in dead))
    )
    func = site.replace(replace(site.stmt, body=body)) if body else site.replace()
    return drop_unused(func, dead)
