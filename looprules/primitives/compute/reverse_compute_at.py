"""reverse_compute_at: moving a consumer under a loop of its producer, to use each region once it is made."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.inverse import inverse_of
from looprules.analysis.index_maps.iter_map import complete
from looprules.analysis.memory.accesses import accesses, accesses_to
from looprules.analysis.memory.dependence import Independent, dependence_between
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.memory.regions import Span, span_of
from looprules.analysis.patterns.reduction_loops import may_be_empty, reduce_loops
from looprules.primitives.compute.compute_at import require_free_to_move
from looprules.primitives.support.build_nest import nest_over, outer_variables
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.reorder_checks import (
    accesses_over_iterators,
    require_any_order,
    visits_domain,
)
from looprules.primitives.support.sites import Site, find_block, find_loop
from looprules.tir.build import all_of, conjuncts, flat_index
from looprules.tir.nodes import Block, Buffer, Loop, PrimFunc, Stmt, Var
from looprules.tir.visit import variables


def reverse_compute_at(func: PrimFunc, block: str, loop: Var, preserve_unit_loops: bool = False) -> PrimFunc:
    """Moves a consumer under `loop`, to run in each iteration the instances that read what is produced there.

    Legal when those regions take it through its whole domain once, and each element that it shares with
    another statement is still touched by the two in the same order.
    """
    site = find_block(func, block)
    with refusing(f"move under loop `{find_loop(func, loop).stmt.var.name}` the consumer", site):
        return _moved(site, find_loop(func, loop), preserve_unit_loops)


def _moved(site: Site[Block], target: Site[Loop], preserve_unit_loops: bool) -> PrimFunc:
    block = site.stmt
    require_free_to_move(site, target)
    if not _runs_once(site):
        raise Obstacle("Its loops are not proved to visit its whole domain once.")
    reducing = [it for it in block.iters if it.kind == "reduce"]
    require_any_order(
        site, _scope(site), flat_index([it.var for it in reducing], [it.extent for it in reducing])
    )
    order = _order(site)

    target = find_loop(site.replace(), target.stmt.var)
    facts, body = target.facts.inside(target.stmt), target.stmt.body
    producing = [n for n, stmt in enumerate(body) if footprint(stmt).writes & footprint(block).reads]
    if not producing:
        raise Obstacle("Nothing that it reads is written under that loop.")
    position = producing[-1] + 1
    for spans in _tilings(block, target, facts):
        nest = nest_over(block, spans, facts, preserve_unit_loops)
        func = target.replace(replace(target.stmt, body=(*body[:position], nest, *body[position:])))
        moved = find_block(func, block.name)
        for buffer, count in _order(moved).items():
            if count != order[buffer]:
                raise Obstacle(
                    f"It would pass a statement that also uses `{buffer.name}`, and one of them writes it."
                )
        if _runs_once(moved):
            return func
    raise Obstacle("The regions produced in that loop are not proved to take it through its domain once.")


def _scope(site: Site[Block]) -> Site[Stmt]:
    """The outermost of the loops around the block."""
    return find_loop(site.func, site.loops[0].var) if site.loops else site


def _runs_once(site: Site[Block]) -> bool:
    scope = _scope(site)
    is_plain = all(isinstance(parent, Loop) for parent in site.parents[len(scope.parents) :])
    block, facts = site.stmt, scope.facts
    if not is_plain or not visits_domain(block.iters, site.loops, block.predicate, facts):
        return False
    if not may_be_empty(block, facts):
        return True
    # An empty reduction still stores its init, so the other loops must reach every spatial point by themselves.
    reducing = set(reduce_loops(block, (loop.var for loop in site.loops)))
    predicate = all_of(part for part in conjuncts(block.predicate) if reducing.isdisjoint(variables(part)))
    loops = [loop for loop in site.loops if loop.var not in reducing]
    return visits_domain([it for it in block.iters if it.kind != "reduce"], loops, predicate, facts)


def _tilings(block: Block, target: Site[Loop], facts: Facts) -> Iterator[list[Span]]:
    """For each load of something written in `target`, the instances that read one iteration's elements."""
    spatial = {it.var: it.extent for it in block.iters if it.kind != "reduce"}
    outer = [*outer_variables(target), target.stmt.var]
    for read in accesses_over_iterators(block):
        found = (access for stmt in target.stmt.body for access in accesses_to(read.buffer, stmt))
        writes = [access for access in found if access.is_write]
        if read.is_write or not writes:
            continue
        varying = {*read.ranges, *read.context.opaque} - spatial.keys()
        dims = [n for n, value in enumerate(read.indices) if varying.isdisjoint(variables(value))]
        dims = [n for n in dims if read.context.is_static(read.indices[n]) and variables(read.indices[n])]
        indices = [read.indices[n] for n in dims]
        # `Mean[c // 3]` leaves the digit `c % 3` free: it runs like one more loop around the write.
        digits = complete(indices, spatial, target.facts) or []
        free = tuple(Loop(Var("digit", extent.dtype), extent, ()) for _, extent in digits)
        inverse = inverse_of([*indices, *(digit for digit, _ in digits)], spatial, facts)
        points = [
            (
                inverse.at([*(write.indices[n] for n in dims), *(loop.var for loop in free)]),
                replace(write, context=replace(write.context, loops=(*write.context.loops, *free))),
            )
            for write in writes
        ]
        yield [
            span_of(
                [(point[it.var], write) for point, write in points if it.var in point],
                it.extent,
                facts,
                outer,
            )
            for it in block.iters
        ]


def _order(site: Site[Block]) -> dict[Buffer, int]:
    """For each buffer of the block, how many of the accesses that conflict with its own come before them.

    Raises an obstacle unless the text's order is the order in time: where the block shares loops with such
    an access, the two may meet only within one iteration.
    """
    block, top = site.stmt, site.ancestor(0)
    counts: dict[Buffer, int] = {}
    for buffer in dict.fromkeys(access.buffer for access in accesses(block)):
        is_written = buffer in footprint(block).writes
        tops = [stmt for stmt in site.func.body[: top.position] if footprint(stmt).touches(buffer)]
        counts[buffer] = sum(is_written or a.is_write for stmt in tops for a in accesses_to(buffer, stmt))
        found = accesses_to(buffer, top.stmt)
        ours = [access for access in found if any(inner is block for inner in access.context.blocks)]
        for other in found:
            if other not in ours and (is_written or other.is_write):
                counts[buffer] += found.index(other) < found.index(ours[0])
                shared = [var for var in other.ranges if var in ours[0].ranges]
                verdict = dependence_between([other], ours, shared, top.facts)
                if not isinstance(verdict, Independent):
                    raise Obstacle(f"`{buffer.name}` is shared across iterations there. {verdict.describe()}")
    return counts
