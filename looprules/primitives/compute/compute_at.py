"""compute_at: moving a producer under a loop of its consumers, with a nest over the region needed there."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from looprules.analysis.arith.facts import Facts, function_facts
from looprules.analysis.index_maps.inverse import inverse_of
from looprules.analysis.memory.accesses import Access, accesses, accesses_to
from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.analysis.memory.regions import Span, span_of
from looprules.analysis.patterns.assignments import net_updates
from looprules.analysis.patterns.match_reduction import match_reduction
from looprules.analysis.patterns.reduction_loops import may_be_empty, reduce_loops
from looprules.primitives.support.build_nest import loops_below, nest_over, outer_variables
from looprules.primitives.support.cooperative_fetch import sharing_loops
from looprules.primitives.support.def_use import (
    Window,
    name_of,
    outside,
    readers,
    require_no_locals_of,
    require_same_iteration,
    require_sole_writer,
    shared_depth,
)
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.reorder_checks import (
    accesses_over_iterators,
    require_any_order,
    require_self_contained,
    visits_domain,
)
from looprules.primitives.support.sites import Site, find_block, find_loop
from looprules.tir.build import all_of, conjuncts, flat_index, within_shape
from looprules.tir.nests import wrap
from looprules.tir.nodes import Block, Buffer, Expr, Load, Loop, PrimFunc, Stmt, Var
from looprules.tir.visit import buffers_read, statements, variables


def compute_at(func: PrimFunc, block: str, loop: Var, preserve_unit_loops: bool = False) -> PrimFunc:
    """Moves a producer under `loop`, to compute in each iteration the region that its consumers read there.

    For shared memory, that is the region that all the threads of a block read.

    Legal when the block alone writes its temporaries, from scratch, all their readers are under `loop`, and
    nothing that it reads changes between its old place and the end of the loop.
    """
    site = find_block(func, block)
    with refusing(f"move under loop `{find_loop(func, loop).stmt.var.name}` the producer", site):
        return _computed_at(site, find_loop(func, loop), preserve_unit_loops)


def _computed_at(site: Site[Block], target: Site[Loop], preserve_unit_loops: bool) -> PrimFunc:
    block = site.stmt
    require_free_to_move(site, target)
    written = list(dict.fromkeys(access.buffer for access in accesses(block) if access.is_write))
    consumers: list[Site[Stmt]] = []
    for buffer in written:
        require_sole_writer(site, buffer)
        consumers += outside(site, readers(site.func, buffer))
    if not consumers:
        raise Obstacle("Nothing reads what it writes. Use remove_dead.")
    for consumer in consumers:
        if not target.holds(consumer) or consumer.stmt is target.stmt:
            raise Obstacle(f"Its result is also read by {name_of(consumer)}, which is not under that loop.")
        _require_init_fed(consumer, target)
    window = Window.between(site, consumers)
    if target.holds(site):
        passed: Sequence[Stmt] = target.stmt.body
    else:
        passed = Window.between(site, [target]).stmts
    for buffer in joint_footprint(passed).writes & footprint(block).reads - set(written):
        raise Obstacle(f"It reads `{buffer.name}`, which is written on the way or under that loop.")
    _require_from_scratch(site, written, window)
    require_same_iteration(window, written)

    target = find_loop(site.replace(), target.stmt.var)
    facts, body = target.facts.inside(target.stmt), target.stmt.body
    spans = _needed_spans(block, target, facts)
    position = next(n for n, stmt in enumerate(body) if not footprint(stmt).reads.isdisjoint(written))
    nest = nest_over(block, spans, facts, preserve_unit_loops)
    _require_safe_excess(site, nest, facts)
    return target.replace(replace(target.stmt, body=(*body[:position], nest, *body[position:])))


def _require_init_fed(consumer: Site[Stmt], target: Site[Loop]) -> None:
    """The init of an empty reduction runs although its reduce loops, and a producer under them, do not."""
    around = [*outer_variables(target), target.stmt.var]
    for parent, (which, _) in zip(consumer.parents, consumer.route[1:], strict=True):
        if not isinstance(parent, Block) or which != 0:
            continue
        if reduce_loops(parent, around) and may_be_empty(parent, function_facts(target.func)):
            raise Obstacle(
                f"The init of block `{parent.name}` needs its result even if the reduction is empty."
            )


def require_free_to_move(site: Site[Block], target: Site[Loop]) -> None:
    if site.nest.holds(target) or site.holds(target):
        raise Obstacle("That loop is one of the block's own.")
    depth = shared_depth(site, [target])
    if not all(isinstance(p, Loop) for p in (*site.parents[depth:], *target.parents[depth:])):
        raise Obstacle("A block, an `if` or a `while` stands between it and that loop.")
    require_self_contained(site, site.loops)
    start = site.ancestor(depth)
    nearby = start.siblings[min(start.position, target.route[depth][1]) :]
    inner = {id(stmt) for stmt in statements(site.stmt)}
    require_no_locals_of(site.stmt, (s for s in (*nearby, *statements(start.stmt)) if id(s) not in inner))


def _require_from_scratch(site: Site[Block], written: Sequence[Buffer], window: Window) -> None:
    """Each spatial point must give the same result whenever, and however often, it is computed."""
    block = site.stmt
    reducing = [it for it in block.iters if it.kind == "reduce"]
    if reducing:
        reduction = match_reduction(block, site.facts)
        if reduction is None or reduction.init is None or _reads(reduction.init, written):
            raise Obstacle("It is not a reduction with an init, so it cannot be computed again.")
        _require_whole_reduction(site, window)
    elif not footprint(block).reads.isdisjoint(written):
        updates = net_updates(block.init + block.body)
        if updates is None or _reads(updates.values(), written):
            raise Obstacle("It builds on what its temporary held before, so it cannot be computed again.")
    position = flat_index([it.var for it in reducing], [it.extent for it in reducing])
    require_any_order(site, window.first, position)


def _reads(values: Iterable[Expr], buffers: Sequence[Buffer]) -> bool:
    return any(buffer in buffers for value in values for buffer in buffers_read(value))


def _require_whole_reduction(site: Site[Block], window: Window) -> None:
    block, below = site.stmt, loops_below(site, window.first)
    moving = set(reduce_loops(block, (loop.var for loop in site.loops)))
    loops, facts = [loop for loop in below if loop.var in moving], window.facts
    for loop in below:
        facts = facts if loop.var in moving else facts.inside(loop)
    reducing = [it for it in block.iters if it.kind == "reduce"]
    predicate = all_of(part for part in conjuncts(block.predicate) if not moving.isdisjoint(variables(part)))
    if len(loops) < len(moving) or not visits_domain(reducing, loops, predicate, facts):
        raise Obstacle("Its reduce loops are not proved to visit the whole reduction once before it is read.")


def _needed_spans(block: Block, target: Site[Loop], facts: Facts) -> list[Span]:
    """For each iterator of a producer, the values that make the elements read in one iteration of `target`."""
    spatial = [it.var for it in block.iters if it.kind != "reduce"]
    needed: dict[Var, list[tuple[Expr, Access]]] = {var: [] for var in spatial}
    iteration = wrap(sharing_loops(block, target), target.stmt.body)
    for write in accesses_over_iterators(block):
        if write.is_write:
            inverse = inverse_of(write.indices, write.ranges, facts, varying=write.context.opaque)
            needed = {var: values for var, values in needed.items() if var in inverse.values}
            for read in (access for stmt in iteration for access in accesses_to(write.buffer, stmt)):
                point = inverse.at(read.indices)
                for var, values in needed.items():
                    values.append((point[var], read))
    outer = [*outer_variables(target), target.stmt.var]
    return [span_of(needed.get(it.var, ()), it.extent, facts, outer) for it in block.iters]


def _require_safe_excess(site: Site[Block], nest: Stmt, facts: Facts) -> None:
    """A box may hold instances that never ran before. They are harmless if they stay in bounds."""
    block = site.stmt
    top = site.ancestor(len(site.parents) - len(site.loops))
    if visits_domain(block.iters, site.loops, block.predicate, top.facts):
        return
    for access in accesses(nest):
        is_inside = access.facts(facts).prove(within_shape(Load(access.buffer, access.indices)))
        if not (is_inside or access.in_block(facts).prove(within_shape(access.load))):
            raise Obstacle(
                f"It does not run on its whole domain now, and `{access.load}` may leave its buffer elsewhere."
            )
