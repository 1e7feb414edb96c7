"""What the reduction primitives share: a reduction's nest, when it is regular, and new nests like it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.sympy_bridge import same_extent
from looprules.analysis.index_maps.iter_map import covers, invert
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.assignments import assign_together
from looprules.analysis.patterns.match_reduction import Reduction
from looprules.analysis.patterns.reducer import OPERATORS, Reducer
from looprules.analysis.patterns.reduction_loops import ReductionLoops, reduce_loops
from looprules.primitives.support.build_nest import loops_below
from looprules.primitives.support.refusals import Obstacle
from looprules.primitives.support.reorder_checks import visits_domain
from looprules.primitives.support.sites import Site
from looprules.tir.build import index
from looprules.tir.nests import ranges_of, wrap
from looprules.tir.nodes import Block, BlockIter, Body, Expr, Let, Load, Loop, Stmt, Var
from looprules.tir.visit import buffers_read, loads, substitute, substitute_body, variables

NOT_A_REDUCTION = (
    "It is not a reduction that can be recognised: it needs reduce iterators, one element of each target for "
    "each spatial point, and an update such as a sum, a maximum or an argmax."
)


@dataclass(frozen=True)
class ReductionNest(ReductionLoops):
    """A block and its enclosing statements from `top` down, which include all its reduce loops."""

    site: Site[Block]
    top: Site[Stmt]

    @staticmethod
    def under(top: Site[Stmt], site: Site[Block]) -> ReductionNest:
        return ReductionNest(site.stmt, tuple(loops_below(site, top)), site, top)

    @staticmethod
    def around(site: Site[Block]) -> ReductionNest:
        """From the block's own nest, or from its outermost reduce loop if that is further out."""
        depths = {stmt.var: n for n, stmt in enumerate(site.parents) if isinstance(stmt, Loop)}
        depth = min([len(site.nest.parents), *(depths[var] for var in reduce_loops(site.stmt, depths))])
        return ReductionNest.under(site.ancestor(depth), site)

    @property
    def path(self) -> tuple[Stmt, ...]:
        return self.site.parents[len(self.top.parents) :]

    @property
    def is_alone(self) -> bool:
        return all(isinstance(stmt, Loop) and len(stmt.body) == 1 for stmt in self.path)

    @property
    def point_facts(self) -> Facts:
        """What is known at a spatial point, even if its reduction is empty."""
        return self.top.facts.with_loops(ranges_of(self.spatial_loops)).assuming(self.guard(reduce=False))

    def require_regular(self, reduction: Reduction) -> None:
        """Each spatial point must come once, start with its init, and take each step once, undisturbed."""
        if len(self.loops) != len(self.path):
            raise Obstacle(
                "Something other than loops stands between the block and its outermost reduce loop."
            )
        spatial, steps = ranges_of(self.spatial_loops), ranges_of(self.reduce_loops)
        if any(steps.keys() & set(variables(extent)) for extent in spatial.values()):
            raise Obstacle("The extent of a spatial loop depends on a reduce loop.")
        points = [it.value for it in self.iters(reduce=False)]
        results = [it.var for it in self.iters(reduce=False)]
        if len(invert(points, spatial, results, self.top.facts, self.guard(reduce=False))) != len(spatial):
            raise Obstacle(
                "Its spatial loops are not proved to reach each spatial point only once. "
                "If a loop drives both a spatial and a reduce iterator, split it first."
            )
        facts, iters = self.point_facts, self.iters(reduce=True)
        values, extents = [it.value for it in iters], [substitute(it.extent, self.bindings) for it in iters]
        if not covers(values, steps, extents, facts, self.guard(reduce=True)):
            raise Obstacle("Its reduce loops are not proved to take each step of the reduction exactly once.")
        start = dict.fromkeys(steps, index(0))
        if self.block.init and not all(facts.prove(substitute(value, start) <= 0) for value in values):
            raise Obstacle(
                "Its reduce iterators are not proved to start at 0, so its init might not run first."
            )
        self._require_undisturbed(reduction)

    def _require_undisturbed(self, reduction: Reduction) -> None:
        targets, init_reads = {t.buffer for t in reduction.targets}, set(buffers_read(self.block.init))
        for loop, inner in zip(self.loops, (*self.path[1:], self.block), strict=False):
            for stmt in loop.body:
                if isinstance(stmt, Let) and stmt.var in variables(self.block):
                    raise Obstacle(
                        f"It uses `{stmt.var.name}`, which is defined inside loop `{loop.var.name}`."
                    )
                other = footprint(stmt)
                shared = (targets & (other.reads | other.writes)) | (init_reads & other.writes)
                if stmt is not inner and shared:
                    name = min(buffer.name for buffer in shared)
                    raise Obstacle(
                        f"Other code in loop `{loop.var.name}` uses `{name}` while the reduction runs."
                    )

    def for_each_point(
        self, name: str, body: Body, init: Body = (), steps: Sequence[tuple[Loop, BlockIter]] = ()
    ) -> Stmt:
        """A new nest over the same spatial points, and then over `steps`, whose loops must be new.

        `body` and `init` are written over this block's iterators.
        """
        old_iters = self.iters(reduce=False)
        old = [*(loop.var for loop in self.spatial_loops), *(it.var for it in old_iters)]
        fresh = {var: Var(var.name, var.dtype) for var in old}
        # The steps come first, as in TVM, so that moving the block gives its loops in the order that TVM does.
        iters = (*(it for _, it in steps), *(replace(it, var=fresh[it.var]) for it in old_iters))
        block = Block(name, iters, body, init, self.guard(reduce=False))
        loops = [replace(loop, var=fresh[loop.var]) for loop in self.spatial_loops]
        (nest,) = substitute_body(wrap([*loops, *(loop for loop, _ in steps)], (block,)), fresh)
        return nest


def require_side_by_side(first: Site[Block], ours: Reduction, second: Site[Block], theirs: Reduction) -> None:
    """Two reductions must come in this order, in sibling nests of their own that cover the same domain."""
    earlier, later = first.nest, second.nest
    if earlier.route[:-1] != later.route[:-1] or earlier.siblings is not later.siblings:
        raise Obstacle("The two blocks must each be alone in a nest, side by side.")
    if earlier.position >= later.position:
        raise Obstacle(f"It does not come after block `{first.stmt.name}`.")
    a, b = first.stmt.iters, second.stmt.iters
    if len(a) != len(b) or not all(
        x.kind == y.kind and same_extent(x.extent, y.extent, earlier.facts) for x, y in zip(a, b, strict=True)
    ):
        raise Obstacle(
            "Their iterators do not match one for one. Use transform_block_layout to line them up."
        )
    for site, reduction in ((first, ours), (second, theirs)):
        nest, block = ReductionNest.around(site), site.stmt
        if not (nest.is_alone and visits_domain(block.iters, nest.loops, block.predicate, nest.top.facts)):
            raise Obstacle(
                f"Block `{block.name}` is not alone in a nest that covers its domain. Merge before scheduling."
            )
        nest.require_regular(reduction)


def accumulate(reducer: Reducer, targets: Sequence[Load], values: Sequence[Expr]) -> Body:
    """The update `targets = combine(targets, values)`. A value that it needs twice gets a local."""
    lets, operands = [], []
    for slot, value in zip(reducer.slots, values, strict=True):
        if slot.kind not in OPERATORS and slot.kind != "exp_sum" and loads(value) not in ([], [value]):
            lets.append(Let(Var("x", value.dtype), value))
            value = lets[-1].var
        operands.append(value)
    return (*lets, *assign_together(targets, reducer.combine(targets, operands)))
