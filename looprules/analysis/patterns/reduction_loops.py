"""Which of the loops around a block move its reduction on, and which its spatial point."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from looprules.analysis.arith.facts import Facts
from looprules.tir.build import all_of, conjuncts
from looprules.tir.nests import ranges_of
from looprules.tir.nodes import Block, BlockIter, Expr, Loop, Var
from looprules.tir.visit import variables


@dataclass(frozen=True)
class ReductionLoops:
    """`block` and some of the loops around it, outermost first."""

    block: Block
    loops: tuple[Loop, ...]

    def iters(self, *, reduce: bool) -> list[BlockIter]:
        return [it for it in self.block.iters if (it.kind == "reduce") == reduce]

    @property
    def bindings(self) -> dict[Var, Expr]:
        return self.block.bindings

    @property
    def spatial_loops(self) -> list[Loop]:
        """Those that move the spatial point. A row's loop is one, even if it shifts the columns too."""
        used = {var for it in self.iters(reduce=False) for var in variables(it.value)}
        return [loop for loop in self.loops if loop.var in used]

    @property
    def reduce_loops(self) -> list[Loop]:
        """All the others."""
        spatial = ranges_of(self.spatial_loops)
        return [loop for loop in self.loops if loop.var not in spatial]

    def guard(self, *, reduce: bool) -> Expr:
        """The part of the predicate that does, or does not, depend on the reduce loops."""
        moving = ranges_of(self.reduce_loops).keys()
        parts = conjuncts(self.block.predicate)
        return all_of(part for part in parts if moving.isdisjoint(variables(part)) != reduce)


def reduce_loops(block: Block, loops: Iterable[Var]) -> list[Var]:
    """Those of `loops` that move a reduce iterator of `block` and no other."""
    moving = {var for it in block.iters if it.kind == "reduce" for var in variables(it.value)}
    moving -= {var for it in block.iters if it.kind != "reduce" for var in variables(it.value)}
    return [var for var in loops if var in moving]


def may_be_empty(block: Block, facts: Facts) -> bool:
    """Whether `block` may have to store its init although none of its instances runs."""
    extents = (it.extent for it in block.iters if it.kind == "reduce")
    return bool(block.init) and not all(facts.prove(extent >= 1) for extent in extents)
