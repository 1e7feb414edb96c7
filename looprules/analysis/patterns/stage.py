"""Stages: blocks that stand alone in a nest of their own iterators, which is how operators are written."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.inverse import tells_apart
from looprules.analysis.memo import by_identity
from looprules.analysis.memory.accesses import accesses
from looprules.analysis.memory.dependence import Independent, dependence_between
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.assignments import written_out
from looprules.analysis.patterns.match_reduction import Reduction, match_reduction
from looprules.analysis.patterns.match_scan import Scan, match_scan
from looprules.tir.build import as_int, cast, index
from looprules.tir.distinct import without_promise
from looprules.tir.nests import lone_block, ranges_of
from looprules.tir.nodes import TRUE, Block, Body, Expr, If, Let, Load, Loop, Stmt, Store, Var
from looprules.tir.strides import offset_of
from looprules.tir.visit import loads, rewrite, statements, stores, substitute, variables

# Stands for each symbolic size where only the order of strides matters.
_TYPICAL_SIZE = 1 << 10
# A packed word serves up to this many steps of an iterator before its address moves.
_MAX_PACKED = 32


@dataclass(frozen=True, eq=False)
class Stage:
    """A block whose spatial points are independent of one another. `outside` is what the function assumes.

    If it has reduce iterators, it is a `reduction` or a `scan`.
    """

    block: Block
    reduction: Reduction | None
    outside: Facts
    scan: Scan | None = None

    @property
    def name(self) -> str:
        return self.block.name

    @cached_property
    def ranges(self) -> dict[Var, Expr]:
        return self.block.ranges

    @cached_property
    def spatial(self) -> dict[Var, Expr]:
        return {it.var: it.extent for it in self.block.iters if it.kind == "spatial"}

    @cached_property
    def reduce(self) -> dict[Var, Expr]:
        return {it.var: it.extent for it in self.block.iters if it.kind == "reduce"}

    @cached_property
    def facts(self) -> Facts:
        return self.outside.inside(self.block)

    def moving(self, iterators: Iterable[Var]) -> list[Var]:
        """Those of `iterators` that may take more than one value."""
        return [var for var in iterators if not self.outside.prove(self.ranges[var] <= 1)]

    @cached_property
    def writes(self) -> list[Load]:
        return list(dict.fromkeys(store.target for store in stores(self._body)))

    @cached_property
    def reads(self) -> list[Load]:
        """What the block loads, apart from its own running results."""
        own = self.scan.targets if self.scan else self.writes if self.reduction else []
        return [load for load in dict.fromkeys(loads(self._body)) if load not in own]

    @cached_property
    def full_size_loads(self) -> list[Load]:
        """The loads that change with every iterator, widest first. They, not reused data, set the speed."""
        moving = set(self.moving(self.ranges))
        found = [load for load in self.reads if moving <= set(variables(load))]
        return sorted(found, key=lambda load: -load.dtype.bytes)

    @cached_property
    def is_product(self) -> bool:
        """Whether this is a reduction whose operands each serve many outputs, as in a matrix product."""
        operands = [load for load in self.reads if set(self.reduce) & set(variables(load))]
        return not self.full_size_loads and len(operands) > 1

    def runs_across_rows(self, element: Load) -> bool:
        """Whether `element` is closer in memory to that of the next output than to its own next term."""

        def nearest(iterators: dict[Var, Expr]) -> float:
            strides = (
                self.stride(element, var) or self.stride(_unsteered(element, var), var) or math.inf
                for var in self.moving(iterators)
            )
            return min(strides, default=math.inf)

        return nearest(self.spatial) < nearest(self.reduce) < math.inf

    @cached_property
    def _body(self) -> Body:
        return written_out(self.block.init + self.block.body, loaded=True)

    def stride(self, element: Load, var: Var) -> float:
        """About how far `element` moves in memory when `var` goes up by one, if loaded indices stay put."""
        position = offset_of(element)
        position = rewrite(
            without_promise(position), lambda e: index(0) if isinstance(e, Load) and e.dtype.is_index else e
        )
        start = {v: index(0 if v in self.ranges else _TYPICAL_SIZE) for v in variables(position)}
        for step in (1, _MAX_PACKED):
            ends = [Facts().simplify_index(substitute(position, start | {var: index(i)})) for i in (0, step)]
            first, second = map(as_int, ends)
            if first is not None and second is not None and first != second:
                return abs(second - first) / step
        return 0

    def in_memory_order(self, iterators: Iterable[Var], element: Load | None) -> list[Var]:
        """`iterators` with the one that moves fastest through `element` last, if they all move it."""
        order = list(iterators)
        if element is None or len(order) < 2:
            return order
        strides = {var: self.stride(element, var) for var in self.moving(order)}
        units = [var for var in order if var not in strides]
        return units + sorted(strides, key=lambda var: -strides[var]) if all(strides.values()) else order


@by_identity
def is_bound(nest: Stmt) -> bool:
    """Whether `nest` has been given threads."""
    return any(isinstance(stmt, Loop) and stmt.thread for stmt in statements(nest))


def as_stage(nest: Stmt, facts: Facts, *, scans: bool = False) -> Stage | str:
    """The top-level `nest` as a stage, or why it is none. Ask for `scans` only if you keep their order."""
    known = _answers(nest)
    if facts not in known:
        known[facts] = _as_stage(nest, facts)
    stage = known[facts]
    if isinstance(stage, Stage) and stage.scan and not scans:
        return "its result depends on the order of its updates"
    return stage


@by_identity
def _answers(nest: Stmt) -> dict[Facts, Stage | str]:
    """Every rule asks about the same nests, and does so again after each claim."""
    return {}


def _as_stage(nest: Stmt, facts: Facts) -> Stage | str:
    loops, block = lone_block(nest)
    if block is None:
        return "it is not alone in a plain loop nest"
    if not all(isinstance(stmt, Store | Let | If) for stmt in statements(block.init + block.body)):
        return "it has loops, blocks or buffers of its own"
    if block.predicate != TRUE or not _binds_plainly(block, loops, facts):
        return "its iterators are not simply its loops"
    if any(facts.prove(loop.extent <= 0) for loop in loops):
        return "it has a loop with no iterations"
    if any(it.kind == "opaque" for it in block.iters):
        return "it has an iterator that is neither spatial nor a reduction"
    scan = match_scan(block, facts)
    reduction = None if scan else match_reduction(block, facts)
    if not scan and (any(it.kind == "reduce" for it in block.iters) or block.init):
        if reduction is None:
            return "its update is no known reduction"
        if reduction.ordered:
            return "its result depends on the order of its updates"
    stage = Stage(block, reduction, facts, scan)
    names = {s.var for s in statements(block) if isinstance(s, Let) and s.var.dtype.is_index}
    if names and any(names.intersection(variables(element)) for element in (*stage.writes, *stage.reads)):
        return "a subscript is too large to write out"
    for write in stage.writes:
        others = [e for e in (*stage.writes, *stage.reads) if e.buffer is write.buffer and e != write]
        is_own = not others and tells_apart(write.indices, stage.ranges, facts, among=stage.spatial)
        if not is_own and not _points_are_independent(nest, stage, facts):
            return f"two of its points may touch one element of `{write.buffer.name}`"
    return stage if footprint(block).writes else "it stores nothing"


def _binds_plainly(block: Block, loops: list[Loop], facts: Facts) -> bool:
    extents = ranges_of(loops)
    if set(extents) & {var for e in (*extents.values(), block.init, block.body) for var in variables(e)}:
        return False
    if any(loads(extent) for extent in extents.values()):
        return False
    for it in block.iters:
        unit = index(1) if as_int(it.value) == 0 else None
        extent = extents.pop(it.value, None) if isinstance(it.value, Var) else unit
        if extent is None or not facts.equal(extent, it.extent):
            return False
    return all(as_int(extent) == 1 for extent in extents.values())


def _points_are_independent(nest: Stmt, stage: Stage, facts: Facts) -> bool:
    spatial = [it.value for it in stage.block.iters if it.kind == "spatial" and isinstance(it.value, Var)]
    return isinstance(dependence_between(accesses(nest), accesses(nest), spatial, facts), Independent)


def _unsteered(element: Load, var: Var) -> Load:
    """`element` as if the loaded indices that `var` selects went up with it, and the others were 0."""

    def counted(expr: Expr) -> Expr:
        if not isinstance(expr, Load):
            return expr
        return cast(expr.dtype, var if var in variables(expr) else index(0))

    return Load(element.buffer, tuple(rewrite(subscript, counted) for subscript in element.indices))
