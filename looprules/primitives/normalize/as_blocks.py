"""Cuts a loose nest into blocks. If rules would not know them, it is first spelled in other ways."""

from __future__ import annotations

from collections.abc import Iterator

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.indexed.match_segments import Segments, as_segments
from looprules.analysis.patterns.reduction_loops import reduce_loops
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.primitives.normalize.distribute import distribute, rows_first, without_hints
from looprules.primitives.normalize.fission import cut_into_stages
from looprules.primitives.normalize.iterators import with_block
from looprules.primitives.normalize.recognise import is_scatter, stage_of
from looprules.primitives.normalize.recurrences import expose_scans
from looprules.primitives.normalize.reduction_init import fills_apart
from looprules.primitives.normalize.spellings.counters import counted, counter_apart
from looprules.primitives.normalize.spellings.reroll import rerolled
from looprules.primitives.normalize.spellings.uneven import rectangular, with_bounds_written_out
from looprules.primitives.normalize.spellings.unflatten import delinearized, is_fused_by_hand, unflattened
from looprules.primitives.normalize.ssa import name_locals
from looprules.primitives.normalize.storage import expand_locals, lift_large_buffers
from looprules.tir.build import product, within_shape
from looprules.tir.nodes import GRID_AXES, Alloc, Body, Buffer, Let, Loop, Stmt
from looprules.tir.visit import blocks, rewrite_stmts, statements

# With fewer iterations than this left to each thread, a nest is as good as scheduled.
MIN_UNBOUND = 64


def as_blocks(loose: Body, temps: list[Buffer], names: set[str], facts: Facts) -> list[Stmt]:
    """Nests of one block each. Adds to `temps` and `names` those that they bring."""
    nests: list[Stmt] = []
    for whole in distribute(with_bounds_written_out(loose), (), temps, facts):
        made, taken = list[Buffer](), set(names)
        parts = _cut(whole, made, taken, facts)
        is_plain = all(stage_of(part, facts) or is_scatter(part, facts) for part in parts)
        for spelling in _spellings(whole, facts) if not is_plain or is_fused_by_hand(whole) else ():
            (body, more), others = expand_locals(spelling, ()), set(names)
            tried = [
                part for each in distribute(body, (), more, facts) for part in _cut(each, more, others, facts)
            ]
            if _are_known(tried, facts) and all(facts.prove(n >= 0) for temp in more for n in temp.shape):
                parts, made, taken, is_plain = tried, more, others, True
                break
        for body, more in _restructured(whole, facts) if not is_plain else ():
            tried = as_blocks(body, more, others := set(names), facts)
            if _are_known(tried, facts) and not _are_known(parts, facts):
                parts, made, taken = tried, more, others
                break
        nests += parts
        temps += made
        names |= taken
    return nests


def with_rows_first(loose: Body, temps: list[Buffer], names: set[str], facts: Facts) -> list[Stmt]:
    """`as_blocks`. What rules would not know has its independent loops outermost, as a recurrence's rows are."""
    nests: list[Stmt] = []
    is_whole = any(isinstance(stmt, Let | Alloc) for stmt in loose)
    for body in [loose] if is_whole else [(nest,) for nest in loose]:
        parts = as_blocks(body, made := list[Buffer](), taken := set(names), facts)
        is_nested = not is_whole and any(isinstance(s, Loop) for b in blocks(tuple(parts)) for s in b.body)
        if is_nested and (turned := rows_first(body[0], facts)):
            parts = as_blocks((turned,), made := [], taken := set(names), facts)
        nests += parts
        temps += made
        names |= taken
    return nests


def unbound(nest: Stmt, temps: list[Buffer], names: set[str], facts: Facts) -> list[Stmt]:
    """A nest that has threads, as it is; but as blocks, if it is only partly bound and rules know those."""
    if is_partly_bound(nest, facts):
        made, taken = list[Buffer](), set(names)
        parts = as_blocks(loosened(nest, facts), made, taken, facts)
        if _are_known(parts, facts):
            temps += made
            names |= taken
            return parts
    return [nest]


def loosened(nest: Stmt, facts: Facts) -> Body:
    return tuple(name_locals(stmt, facts) for stmt in rewrite_stmts((nest,), without_hints))


def is_partly_bound(nest: Stmt, facts: Facts) -> bool:
    """Whether it has thread blocks or threads but not both, much left to do, and no other sign of a schedule."""
    loops = [stmt for stmt in statements(nest) if isinstance(stmt, Loop)]
    bound = {loop.var for loop in loops if loop.thread}
    if len({loop.thread in GRID_AXES for loop in loops if loop.thread}) > 1:
        return False
    if any(loop.annotations or loop.kind in ("unroll", "vectorized") for loop in loops):
        return False
    own = {
        stmt.buffer for stmt in statements(nest) if isinstance(stmt, Alloc) and stmt.buffer.scope == "local"
    }
    if any(buffer.scope != "global" for buffer in (footprint(nest).reads | footprint(nest).writes) - own):
        return False
    if any(block.annotations or reduce_loops(block, bound) for block in blocks(nest)):
        return False
    return not facts.prove(product(loop.extent for loop in loops if not loop.thread) < MIN_UNBOUND)


def _cut(nest: Stmt, temps: list[Buffer], names: set[str], facts: Facts) -> list[Stmt]:
    parts = fills_apart(nest) or cut_into_stages(nest, temps, facts)
    return [with_block(lift_large_buffers(part, temps, facts), names, facts) for part in parts]


def _spellings(nest: Stmt, facts: Facts) -> Iterator[Body]:
    seen: list[Body] = [(nest,)]
    for each in dict.fromkeys((unflattened(nest, facts), nest)):
        for apart in (False, True):
            if (spelling := rectangular(each, facts, apart=apart)) not in seen:
                seen.append(spelling)
                yield spelling


def _restructured(nest: Stmt, facts: Facts) -> Iterator[tuple[Body, list[Buffer]]]:
    """Other loops that do the same, each with the temporaries that they need."""
    for body in (delinearized(nest, facts), counted(nest), rerolled(nest)):
        if body:
            yield body, []
    if body := counter_apart(nest, made := list[Buffer](), facts):
        yield body, made


def _are_known(nests: list[Stmt], facts: Facts) -> bool:
    for nest in expose_scans(tuple(nests), [], set(), facts):
        stage = stage_of(nest, facts) or as_stage(nest, facts, scans=True)
        if not isinstance(stage, Stage):
            if not (is_scatter(nest, facts) or isinstance(as_segments(nest, facts), Segments)):
                return False
        # Threads store a reduction's result even where a mask left it no terms.
        elif stage.reduction and not all(
            facts.with_loops(stage.spatial).prove(within_shape(e)) for e in stage.writes
        ):
            return False
    return True
