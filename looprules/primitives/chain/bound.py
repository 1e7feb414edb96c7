"""Using a mask to do less: `bound_loop` skips the iterations that it hides, and `unmask_interior` its own tests."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.projection import shadow
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.chain.hidden_steps import Mask, masks_that_hide
from looprules.primitives.support.cleanup import block_facts
from looprules.primitives.support.def_use import outside, readers, writers
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import Site, find_loop
from looprules.primitives.support.speculation import is_safe, loads_safely
from looprules.tir.build import all_of, as_int, binary, cast, conjuncts, fold, index, negate, select
from looprules.tir.nests import loop_chain, ranges_of, wrap
from looprules.tir.nodes import (
    FALSE,
    Block,
    Body,
    Buffer,
    Const,
    Expr,
    If,
    Load,
    Loop,
    PrimFunc,
    Select,
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import blocks, loads, map_accesses, stores, substitute, substitute_body, variables

Span = tuple[Expr, Expr]


def bound_loop(func: PrimFunc, loop: Var) -> PrimFunc:
    """Runs only the iterations of `loop` in which a mask may hold. The loop still counts from 0.

    Legal when an iteration in which the masks all fail changes nothing but temporaries of its own. It takes
    `0 * y` for 0 there, even if `y` is not finite. Loaded values, such as lengths, may be part of a mask.
    """
    site = find_loop(func, loop)
    with refusing("bound", site):
        return _bounded(site)


def _bounded(site: Site[Loop]) -> PrimFunc:
    loop, facts = site.stmt, site.facts
    if loop.kind != "serial" or loop.annotations or loads(loop.extent):
        raise Obstacle("It is bound, marked or annotated, or its extent is loaded.")
    steps = _steps(loop)
    private = _private(site, steps)
    masks = masks_that_hide(steps, private, footprint(loop).writes)
    if isinstance(masks, str):
        raise Obstacle(masks)
    spans = _in_order([span for mask in masks for span in _spans(site, mask)], facts)
    count, actual = _count_through(spans, loop.var, facts)
    if any(block.init and not footprint(block).writes <= private.keys() for block in steps):
        # An init needs an iteration to run in, and a hidden one does no harm.
        count = fold("min", fold("max", count, 1), loop.extent)
        actual = actual if actual is loop.var else fold("min", actual, loop.extent - 1)
    count = cast(loop.var.dtype, facts.simplify_index(count))
    actual = facts.with_loop(loop.var, count).simplify_index(actual)
    if not (loads_safely(count, facts) and loads_safely(actual, facts)):
        raise Obstacle("Its bounds would load elements that the mask loads only under a condition.")

    def rebound(nest: Stmt) -> Stmt:
        loops, (block,) = loop_chain(nest)
        assert isinstance(block, Block)
        step, kept = steps[block], Var("kept", steps[block].dtype)
        own = {it.value: it.var for it in block.iters if isinstance(it.value, Var)}
        if not {*variables(actual)} & {each.var for each in (*site.loops, loop)} <= own.keys():
            raise Obstacle(f"Block `{block.name}` has no iterator for a loop that the bounds depend on.")

        def keep(element: Load) -> Load:
            at = private.get(element.buffer)
            return Load(element.buffer, tuple(kept if n == at else i for n, i in enumerate(element.indices)))

        def convert(body: Body) -> Body:
            return substitute_body(map_accesses(body, keep), {step: substitute(actual, own), kept: step})

        iters = tuple(replace(it, extent=count) if it.var is step else it for it in block.iters)
        block = replace(block, init=convert(block.init), body=convert(block.body))
        return wrap(loops, (replace(block, iters=iters),))[0]

    return site.replace(replace(loop, extent=count, body=tuple(map(rebound, loop.body))))


def _steps(loop: Loop) -> dict[Block, Var]:
    """The blocks of the loop, each with the iterator that stands for it."""
    steps = {}
    for nest in loop.body:
        loops, (block, *others) = loop_chain(nest)
        if others or not isinstance(block, Block) or len(blocks(block)) > 1:
            raise Obstacle("Its body is not a sequence of nests with one block each.")
        uses = [it for it in block.iters if loop.var in variables(it.value)]
        extents = (*(each.extent for each in loops), *(it.extent for it in block.iters))
        elsewhere = any(
            loop.var in variables(part) for part in (*extents, block.predicate, block.init, block.body)
        )
        if elsewhere or len(uses) != 1 or uses[0].value is not loop.var:
            raise Obstacle(
                f"Block `{block.name}` does not use the loop through one iterator, bound to it alone."
            )
        steps[block] = uses[0].var
    return steps


def _private(site: Site[Loop], steps: dict[Block, Var]) -> dict[Buffer, int]:
    """The temporaries that no iteration leaves for another, each with the dimension that the loop indexes."""
    func, found = site.func, {}
    for buffer in footprint(site.stmt).writes:
        users = [block for block in steps if footprint(block).touches(buffer)]
        if buffer not in func.temps or outside(site, (*readers(func, buffer), *writers(func, buffer))):
            continue
        if [block for block in users if buffer in footprint(block).writes] != users[:1]:
            continue
        elements = [
            (steps[b], e)
            for b in users
            for e in (*loads(b), *(s.target for s in stores(b)))
            if e.buffer is buffer
        ]
        for at in range(len(buffer.shape)):
            if all(element.indices[at] is step for step, element in elements):
                found[buffer] = at
    for block, step in steps.items():
        is_carried = not footprint(block).writes <= found.keys()
        is_summed = any(it.var is step and it.kind == "reduce" for it in block.iters)
        if block.init and is_carried and (step in variables(block.init) or not is_summed):
            raise Obstacle(
                f"The init of block `{block.name}` must run in an iteration that might be skipped."
            )
    return found


def _inner(nest: Stmt) -> dict[Var, Expr]:
    """The ranges of those iterators of the nest's block that its own loops move."""
    own = ranges_of(loop_chain(nest)[0]).keys()
    return {it.var: it.extent for it in blocks(nest)[0].iters if not own.isdisjoint(variables(it.value))}


def _spans(site: Site[Loop], mask: Mask) -> list[Span]:
    loop = site.stmt
    inner = _inner(next(nest for nest in loop.body if blocks(nest)[0] is mask.block))
    outer = {it.var: it.value for it in mask.block.iters if it.var not in inner}
    facts = site.facts.inside(loop)
    live = shadow(substitute(mask.condition, outer), inner, facts, loop.var)
    return live.spans(loop.var, loop.extent, site.facts)


def _in_order(spans: list[Span], facts: Facts) -> list[Span]:
    """Spans that hold all of `spans`, and start in order. Two that start together, or in no known order, are joined."""
    ordered: list[Span] = []
    for start, stop in dict.fromkeys(spans):
        for other in list(ordered):
            if facts.prove(start <= other[0]) == facts.prove(other[0] <= start):
                ordered.remove(other)
                start = facts.simplify_index(fold("min", start, other[0]))
                stop = facts.simplify_index(fold("max", stop, other[1]))
        ordered.insert(sum(facts.prove(other <= start) for other, _ in ordered), (start, stop))
    return ordered


def _count_through(spans: list[Span], step: Var, facts: Facts) -> tuple[Expr, Expr]:
    """How many iterations `spans` hold, and which is the `step`-th."""
    count, end, offset = index(0), index(0), index(0)
    for n, (start, stop) in enumerate(spans):
        start = facts.simplify_index(fold("max", start, end))
        offset = select(count <= step, start - count, offset) if n else start
        size = facts.simplify_index(fold("max", stop - start, 0))
        count, end = count + size, start + size
    return count, step if as_int(offset) == 0 else step + offset


def unmask_interior(func: PrimFunc, loop: Var) -> PrimFunc:
    """Puts a cheap test before each mask in the blocks of `loop`, which says that it holds for a whole iteration.

    The mask becomes `clear or mask`, where `clear` is the same for all of the iteration. It changes no value.
    """
    site = find_loop(func, loop)
    with refusing("unmask the interior of", site):
        _steps(site.stmt)
    written = footprint(site.stmt).writes

    def unmasked(nest: Stmt) -> Stmt:
        loops, (block,) = loop_chain(nest)
        assert isinstance(block, Block)
        inner = _inner(nest)
        facts = block_facts(block, func)

        def shortened(mask: Expr) -> Expr:
            def is_known(part: Expr) -> bool:
                steady = (
                    inner.keys().isdisjoint(variables(e)) and e.buffer not in written for e in loads(part)
                )
                return all(steady) and is_safe(part, facts)

            tests = all_of(part for part in conjuncts(mask) if is_known(part))
            if inner.keys().isdisjoint(variables(tests)):
                return mask
            clear = facts.simplify(shadow(negate(tests), inner, facts).complement)
            rest = [part for part in conjuncts(mask) if not is_known(part)]
            return mask if clear == FALSE else all_of([binary("or", clear, tests), *rest])

        def in_stmt(stmt: Stmt) -> Stmt:
            match stmt:
                case If(otherwise=()):
                    return replace(stmt, condition=shortened(stmt.condition))
                case Store(value=Select(otherwise=Const()) as value):
                    return replace(stmt, value=replace(value, condition=shortened(value.condition)))
            return stmt

        return wrap(loops, (replace(block, body=tuple(map(in_stmt, block.body))),))[0]

    return site.replace(replace(site.stmt, body=tuple(map(unmasked, site.stmt.body))))
