"""Any nest at all, correctly if slowly."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from looprules.analysis.memory.accesses import accesses
from looprules.analysis.memory.dependence import Independent, dependence_between
from looprules.primitives.handles import LoopRef
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import Site, find_block, find_loop
from looprules.rules.engine.loop_helpers import Tiling, stays_parallel
from looprules.rules.engine.rule import Claim, Context, Declined, Rule
from looprules.target import WARP
from looprules.tir.build import as_int, product
from looprules.tir.nests import loop_chain, ranges_of, wrap
from looprules.tir.nodes import TRUE, Block, Body, If, Let, Loop, Stmt, Store, Var
from looprules.tir.visit import blocks, loads, variables

THREADS = 256


@dataclass(frozen=True)
class Fallback(Rule):
    """One launch for a nest: a thread for each iteration of its independent loops, which runs the rest in order.

    Where few of the outer iterations are independent, as in time steps, each gets a thread block instead, whose
    threads share the independent loops further in.
    """

    def claim(self, sch: Schedule, anchor: str, context: Context) -> Claim | Declined:
        site = find_block(sch.func, anchor).ancestor(0)
        names = tuple(block.name for block in blocks(site.stmt))
        if empty := [loop for loop in _spatial(site) if site.facts.prove(loop.extent <= 0)]:
            sch.bind(LoopRef(empty[0].var), "blockIdx.x")  # A grid with no blocks is not launched.
            return Claim(names)
        outer = _fusable(site, _independent(site))
        count = product(loop.extent for loop in outer)
        inner = []
        if not outer or not site.facts.prove(count >= WARP * context.target.multiprocessors):
            inner = list(_inner_nests(sch, (site.stmt,), {loop.var for loop in outer}))
        if outer and not inner:
            grid, thread = sch.split(_gather(sch, site, outer), [None, THREADS], names=["tile", "thread"])
            sch.bind(thread, "threadIdx.x")
        elif outer:
            grid = _gather(sch, site, outer)
        else:
            grid = sch.add_unit_loop(LoopRef(site.stmt.var) if isinstance(site.stmt, Loop) else anchor)
        sch.bind(grid, "blockIdx.x")
        for first, loops in inner:
            nest = find_loop(sch.func, first)
            fused = _gather(sch, nest, _fusable(nest, loops))
            sch.bind(sch.split(fused, [None, THREADS], names=["step", "thread"])[1], "threadIdx.x")
        return Claim(names)


def _spatial(site: Site[Stmt]) -> list[Loop]:
    """The loops at the top of a nest that have a fixed extent and move no reduction.

    A reduction over at most one term has no dependence, but must still store its init if there is none.
    """
    loops, _ = loop_chain(site.stmt)
    iters = (it for block in blocks(site.stmt) for it in block.iters if it.kind == "reduce")
    reducing, own = {var for it in iters for var in variables(it.value)}, {loop.var for loop in loops}
    return [
        loop
        for loop in loops
        if not (loop.var in reducing or loads(loop.extent) or own & set(variables(loop.extent)))
    ]


def _independent(site: Site[Stmt]) -> list[Loop]:
    """Those whose iterations may run side by side, whatever the others do."""
    found, facts, loops = accesses(site.stmt), site.facts, _spatial(site)
    if any(facts.prove(loop.extent <= 0) for loop in loops):
        return []
    return [
        loop for loop in loops if isinstance(dependence_between(found, found, [loop.var], facts), Independent)
    ]


def _inner_nests(sch: Schedule, body: Body, taken: set[Var]) -> Iterator[tuple[Var, list[Loop]]]:
    """The outermost loops in `body`, apart from those `taken`, that the threads of a block can share.

    Threads wait for one another between these, so the way to them must be one that all threads go.
    """
    if not all(isinstance(stmt, Loop | Block | If | Let | Store) for stmt in body):
        return
    for stmt in body:
        if isinstance(stmt, Block) and stmt.predicate == TRUE:
            if not stmt.init and all(it.kind != "reduce" for it in stmt.iters):
                yield from _inner_nests(sch, stmt.body, taken)
        elif isinstance(stmt, If):
            yield from _inner_nests(sch, stmt.then, taken)
            yield from _inner_nests(sch, stmt.otherwise, taken)
        elif isinstance(stmt, Loop) and not loads(stmt.extent):
            is_above = any(loop.var in taken for loop in loop_chain(stmt)[0])
            site = find_loop(sch.func, stmt.var)
            loops = [] if is_above else _independent(site)
            if loops and not site.facts.prove(product(loop.extent for loop in loops) <= 1):
                yield stmt.var, loops
            else:
                yield from _inner_nests(sch, stmt.body, taken)


def _fusable(nest: Site[Stmt], loops: list[Loop]) -> list[Loop]:
    """`loops`, or only the last if dividing by a symbolic extent would hide that they are independent."""
    if all(as_int(loop.extent) is not None for loop in loops[1:]):
        return loops
    tiling, (chain, body) = Tiling.of(ranges_of(loops), THREADS, nest.facts), loop_chain(nest.stmt)
    rest = [loop for loop in chain if loop.var not in tiling.values]
    return loops if stays_parallel(wrap(rest, body), [tiling], nest.facts) else loops[-1:]


def _gather(sch: Schedule, nest: Site[Stmt], chosen: list[Loop]) -> LoopRef:
    """Moves the `chosen` loops to the top of `nest`, and makes them one."""
    chain = [LoopRef(loop.var) for loop in loop_chain(nest.stmt)[0]]
    first = [LoopRef(loop.var) for loop in chosen]
    reach = chain[: chain.index(first[-1]) + 1]
    if reach != first:
        sch.reorder(*first, *(loop for loop in reach if loop not in first))
    return sch.fuse(*first)
