"""Helpers for caches that have one dimension for each enclosing loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from looprules.analysis.index_maps.iter_map import covers
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.match_contraction import Term, match_product, peel_zeros
from looprules.primitives.support.refusals import refusal
from looprules.primitives.support.sites import Site, find_block
from looprules.tir.build import all_of, binary, conjuncts, flat_index, index, product, select
from looprules.tir.nodes import (
    TRUE,
    Block,
    BlockIter,
    Body,
    Buffer,
    Expr,
    Load,
    Loop,
    PrimFunc,
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import loads, substitute, substitute_body, swap, variables


class Visit:
    """A block seen from `loop`, one of the loops around it."""

    def __init__(self, action: str, func: PrimFunc, block: str, loop: Var) -> None:
        self.action, self.site = action, find_block(func, block)
        self.block, self.loops = self.site.stmt, self.site.loops
        self.vars = [each.var for each in self.loops]
        if loop not in self.vars or len(self.loops) != len(self.site.parents):
            raise self.refuse(f"Loop `{loop.name}` must lie around it, with nothing but loops around both.")
        if any(set(self.vars) & set(variables(each.extent)) or loads(each.extent) for each in self.loops):
            raise self.refuse("The extents of the loops around it must depend on sizes alone.")
        self.depth = self.vars.index(loop)
        self.at: Site[Stmt] = self.site.ancestor(self.depth)
        self.changing = footprint(self.site.ancestor(self.depth + 1).stmt).writes
        self.facts = self.site.facts
        self.bindings = {it.var: it.value for it in self.block.iters}

    def refuse(self, why: str) -> Exception:
        return refusal(self.action, self.site, why)

    def resolve(self, expr: Expr) -> Expr:
        """`expr` in terms of the loops."""
        return self.facts.simplify(substitute(expr, self.bindings))

    def resolve_term(self, expr: Expr, operands: Mapping[Expr, Expr]) -> Expr:
        """Like `resolve`, with `operands` replaced. They learn nothing from conditions, which they may outlive."""
        holes: dict[Expr, Expr] = {x: Load(Buffer("operand", (), x.dtype), ()) for x in operands}
        return swap(self.resolve(swap(expr, holes)), {holes[x]: self.resolve(operands[x]) for x in operands})

    def inner(self, expr: Expr) -> set[Var]:
        return set(variables(expr)) & set(self.vars[self.depth + 1 :])

    def terms(self) -> tuple[Term, ...]:
        # An iterator that the predicate holds at 0 need not show in the subscripts.
        inside = self.facts.assuming(self.block.predicate)
        iters = (
            replace(it, extent=index(1)) if inside.prove(it.value <= 0) else it for it in self.block.iters
        )
        terms = match_product(replace(self.block, iters=tuple(iters)), self.facts)
        if isinstance(terms, str):
            raise self.refuse(f"It must be a sum of products, but {terms}.")
        return terms

    def split_predicate(self) -> tuple[set[Var], list[Expr], list[Expr]]:
        """The reduce loops, and the parts of the predicate that do not depend on them and that do."""
        moved = {
            kind: {v for it in self.block.iters if it.kind == kind for v in variables(it.value)}
            for kind in ("spatial", "reduce")
        }
        summed = {loop.var for loop in self.loops if loop.var not in moved["spatial"]} & moved["reduce"]
        parts = conjuncts(self.block.predicate)
        tail = [part for part in parts if summed & set(variables(part))]
        idle = [var for var in self.vars if var not in moved["spatial"] | moved["reduce"]]
        repeats = not all(self.facts.assuming(self.block.predicate).prove(var <= 0) for var in idle)
        if moved["spatial"] & moved["reduce"] & set(self.vars) or repeats:
            raise self.refuse("Each loop must move either its spatial or its reduce iterators.")
        iters = [it for it in self.block.iters if it.kind == "reduce"]
        ranges = {loop.var: loop.extent for loop in self.loops if loop.var in summed}
        start = dict.fromkeys(summed, index(0))
        first = [*(substitute(it.value, start) <= 0 for it in iters), *(substitute(p, start) for p in tail)]
        values, extents = [it.value for it in iters], [it.extent for it in iters]
        # Simplifying may have cut fused digits at unlike places, which only their sum puts right.
        forms = [(values, extents), ([flat_index(values, extents)], [product(extents)])]
        if self.block.init and not (
            all(map(self.facts.prove, first))
            and any(covers(indices, ranges, box, self.facts, all_of(tail)) for indices, box in forms)
        ):
            raise self.refuse("Its init might not run first, exactly once.")
        return summed, [part for part in parts if part not in tail], tail


def block_on_loops(
    name: str,
    loops: Sequence[Loop],
    body: Body,
    predicate: Expr = TRUE,
    init: Body = (),
    summed: Sequence[Var] = (),
) -> Block:
    """A block with an iterator for each of `loops`. `body` and `init` come in terms of the loops."""
    iters = tuple(
        BlockIter(Var(f"v{loop.var.name}", loop.var.dtype), kind, loop.extent, loop.var)
        for loop in loops
        for kind in (("reduce",) if loop.var in summed else ("spatial",))
    )
    inside: dict[Var, Expr] = {loop.var: it.var for loop, it in zip(loops, iters, strict=True)}
    return Block(name, iters, substitute_body(body, inside), substitute_body(init, inside), predicate)


def nest_like(loops: Sequence[Loop], block: Block) -> Stmt:
    """`block`, whose iterations must be independent, under fresh loops that are bound and marked alike."""
    fresh: dict[Var, Expr] = {}
    stmt: Stmt = block
    for loop in reversed(loops):
        fresh[loop.var] = var = Var(loop.var.name, loop.var.dtype)
        stmt = Loop(var, loop.extent, (stmt,), loop.kind, loop.thread)
    return substitute_body((stmt,), fresh)[0]


def add_to(total: Load, value: Expr) -> Store:
    """`total += value`, with the conditions outside the addition so that it can be contracted."""
    conditions, value = peel_zeros(value)
    return Store(total.buffer, total.indices, select(all_of(conditions), binary("+", total, value), total))
