"""Makes uneven nests rectangular: loops are padded to a bound under a mask, and conditions sink through loops."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product as combinations

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.analysis.patterns.assignments import local_values
from looprules.primitives.support.names import fresh_copy
from looprules.primitives.support.speculation import certain_subscripts, is_total
from looprules.tir.build import all_of, as_int, index, negate, or_zero, summands
from looprules.tir.dtypes import DType
from looprules.tir.host import host_int
from looprules.tir.nests import guarded, loop_chain, wrap
from looprules.tir.nodes import Alloc, Block, Body, Buffer, Expr, If, Let, Loop, Stmt, Store, Var
from looprules.tir.visit import (
    blocks,
    buffers_read,
    loads,
    map_bodies,
    own_exprs,
    statements,
    substitute,
    substitute_body,
    variables,
)

# A local of up to this many nodes may be written out in each of its uses.
MAX_WRITTEN_OUT = 48
# The extent of a loop is tried for up to this many iterations of those around it.
MAX_TRIED = 4096


class _Stuck(Exception):
    """Something stands in the way of a condition."""


def with_bounds_written_out(body: Body) -> Body:
    """Writes out the locals that give a loop its extent, or that stand in a loop whose extent is loaded."""
    return _written_out(body, every=False)


def _written_out(body: Body, every: bool) -> Body:
    done: list[Stmt] = []
    small = local_values(body, lambda let: let.value.summary.size <= MAX_WRITTEN_OUT)
    for stmt in reversed(body):
        rest = tuple(done)
        if isinstance(stmt, Let) and (loops := [s for s in statements(rest) if isinstance(s, Loop)]):
            is_wanted = every or any(stmt.var in variables(loop.extent) for loop in loops)
            if is_wanted and stmt.var in small and _is_steady(stmt.value, rest):
                done = list(substitute_body(rest, {stmt.var: stmt.value}))
                continue
        done.insert(0, stmt)
    return tuple(map_bodies(stmt, partial(_written_out, every=every or _is_loaded(stmt))) for stmt in done)


def _is_loaded(stmt: Stmt) -> bool:
    return isinstance(stmt, Loop) and bool(loads(stmt.extent))


def _is_steady(expr: Expr, body: Body) -> bool:
    return joint_footprint(body).writes.isdisjoint(buffers_read(expr))


def rectangular(nest: Stmt, facts: Facts, *, apart: bool) -> Body:
    """`nest` with its masks and conditions around straight-line code alone, or if `apart` around each statement.

    A loop with a loaded extent and no bound stays, and is distributed over statements that share nothing.
    """
    try:
        return _Place(facts, facts, {}, apart).body(_written_out((nest,), every=True))
    except _Stuck:
        return (nest,)


def padded(nest: Stmt, facts: Facts) -> Stmt:
    """`nest` with its outer loops at their longest, as far as they have a bound, and one mask inside them all."""
    loops, body = loop_chain(nest)
    place, done = _Place(facts, facts, {}, apart=False), []
    for loop in loops:
        if (inside := place.within(loop)) is None:
            return nest
        place = inside
        done.append(replace(loop, extent=place.ranges[loop.var]))
    return wrap(done, guarded(place.guard, body))[0]


@dataclass(frozen=True)
class _Place:
    """Within the loops of `ranges`, where code is to run only if all `guards` hold.

    Each guard is paired with the loop that it masks, if any. `own` gives for each local buffer how many guards
    stand around its declaration.
    """

    outside: Facts
    facts: Facts
    ranges: dict[Var, Expr]
    apart: bool
    guards: tuple[tuple[Expr, Loop | None], ...] = ()
    own: tuple[tuple[Buffer, int], ...] = ()

    @property
    def guard(self) -> Expr:
        return all_of(guard for guard, _ in self.guards)

    def body(self, body: Body) -> Body:
        done: list[Stmt] = []
        place = self
        for position, stmt in enumerate(body):
            if not self.apart and not _has_loops(body[position:]):
                return (*done, *guarded(self.guard, body[position:]))
            if isinstance(stmt, Alloc):
                place = replace(place, own=(*place.own, (stmt.buffer, len(self.guards))))
            done += place._stmt(stmt)
        return tuple(done)

    def _stmt(self, stmt: Stmt) -> Body:
        match stmt:
            case Alloc() if all(as_int(extent) is not None for extent in stmt.buffer.shape):
                return (stmt,)
            case Let():
                return (
                    replace(
                        stmt, value=stmt.value if is_total(stmt.value) else or_zero(self.guard, stmt.value)
                    ),
                )
            case Store() if (
                (stmt.buffer, len(self.guards)) in self.own and not stmt.indices and is_total(stmt.value)
            ):
                return (stmt,)  # Nothing reads this local where the guards fail.
            case Loop():
                return self._loop(stmt)
            case Block():
                return self._block(stmt)
            case If() if _has_loops((stmt,)) or (self.apart and not stmt.otherwise):
                if _is_steady(stmt.condition, (stmt,)):
                    arms = ((stmt.condition, stmt.then), (negate(stmt.condition), stmt.otherwise))
                    return tuple(s for test, arm in arms if arm for s in self._under(test, None).body(arm))
            case Alloc() if self.guards:
                raise _Stuck
        return guarded(self.guard, (stmt,))

    def _under(self, condition: Expr, masked: Loop | None) -> _Place:
        return replace(self, guards=(*self.guards, (condition, masked)))

    def within(self, loop: Loop) -> _Place | None:
        """The place in the body of `loop`, padded if it is uneven. None if it has no bound."""
        is_uneven = loads(loop.extent) or self.ranges.keys() & set(variables(loop.extent))
        bound = self._bound(loop) if is_uneven else loop.extent
        if bound is None or not _is_steady(loop.extent, loop.body):
            return None
        inside = replace(
            self, facts=self.facts.with_loop(loop.var, bound), ranges=self.ranges | {loop.var: bound}
        )
        return inside._under(loop.var < loop.extent, loop) if is_uneven else inside

    def _loop(self, loop: Loop) -> Body:
        if inside := self.within(loop):
            # A scalar that is no size may be huge where the guards fail.
            bound = inside.ranges[loop.var]
            if self.guards and not (
                is_total(bound) and all(self.outside.prove(v >= 0) for v in variables(bound))
            ):
                raise _Stuck
            return (replace(loop, extent=bound, body=inside.body(loop.body)),)
        if not _is_steady(loop.extent, loop.body) or (
            self.guards and any(block.init for block in blocks(loop))
        ):
            raise _Stuck
        # With no steps where the guards fail, it needs none inside.
        inside = replace(self, ranges=self.ranges | {loop.var: loop.extent}, guards=(), own=())
        return _distributed(
            replace(loop, extent=or_zero(self.guard, loop.extent), body=inside.body(loop.body))
        )

    def _block(self, block: Block) -> Body:
        reducing = {var for it in block.iters if it.kind == "reduce" for var in variables(it.value)}
        if not (block.init or reducing or any(map(loads, own_exprs(block)))) and _has_loops(block.body):
            opened = substitute_body(block.body, block.bindings)
            return self.body(_written_out(guarded(block.predicate, opened), every=True))
        if not self.guards:
            return (block,)
        if _has_loops(block.init + block.body) or not all(map(is_total, own_exprs(block))):
            raise _Stuck
        # The init runs before the first step, and also where a padded loop had none.
        for guard, masked in self.guards if block.init else ():
            if reducing.intersection(variables(guard)) and not (
                masked and self._may_mask_steps(masked, block)
            ):
                raise _Stuck
        first = all_of(guard for guard, _ in self.guards if reducing.isdisjoint(variables(guard)))
        padded: dict[Expr, Expr] = {loop.var: self.ranges[loop.var] for _, loop in self.guards if loop}
        iters = tuple(replace(it, extent=padded.get(it.value, it.extent)) for it in block.iters)
        return (
            replace(
                block,
                iters=iters,
                init=block.init and guarded(first, block.init),
                body=guarded(self.guard, block.body),
            ),
        )

    def _may_mask_steps(self, loop: Loop, block: Block) -> bool:
        """Whether `loop` is a reduce axis of `block`, which then stores its init whether or not it has steps."""
        bindings = block.bindings
        extents = [
            substitute(it.extent, bindings)
            for it in block.iters
            if it.kind == "reduce" and it.value is loop.var
        ]
        return len(extents) == 1 and (
            self.facts.equal(extents[0], loop.extent) or self.facts.prove(loop.extent >= 1)
        )

    def _bound(self, loop: Loop) -> Expr | None:
        """The least extent found that no iteration of the loops around exceeds, in terms of the sizes."""
        outer = [var for var in variables(loop.extent) if var in self.ranges]
        if any(loads(self.ranges[var]) for var in outer):
            return None
        found = [*self._by_arithmetic(loop.extent, outer), *self._by_accesses(loop)]
        found = [
            n
            for n in found
            if loop.var.dtype is DType.INT64 or n.dtype is DType.INT32 or self.outside.fits(n, DType.INT32)
        ]
        sized = [
            n
            for n in found
            if is_total(n) and self.ranges.keys().isdisjoint(variables(n)) and self.outside.prove(n >= 0)
        ]
        return next(
            (n for n in sized if all(self.outside.prove(n <= other) for other in sized)),
            sized[0] if sized else None,
        )

    def _by_arithmetic(self, extent: Expr, outer: list[Var]) -> Iterator[Expr]:
        counts = [as_int(self.ranges[var]) or math.inf for var in outer]
        if is_total(extent) and set(variables(extent)) == set(outer) and math.prod(counts) <= MAX_TRIED:
            points = combinations(*(range(int(count)) for count in counts))
            yield index(max(0, *(host_int(extent, dict(zip(outer, point, strict=True))) for point in points)))
            return
        if not loads(extent):
            ends = ({var: self.ranges[var] - 1 for var in outer}, dict.fromkeys(outer, index(0)))
            # Windows that round outwards differ by up to two.
            tries = (
                self.outside.simplify_index(substitute(extent, end) + more)
                for more in range(3)
                for end in ends
            )
            yield from (n for n in tries if self.facts.prove(extent <= n))
        if (most := self.facts.bounds(extent)[1]) is not None and most < extent.dtype.highest // 2:
            yield index(max(most, 0))

    def _by_accesses(self, loop: Loop) -> Iterator[Expr]:
        """The extents of the axes that each iteration indexes with at least its number, so that they bound it."""
        for subscript, extent, facts in certain_subscripts(loop.body, self.facts):
            if (
                loop.var in summands(subscript)
                and facts.is_index(subscript)
                and facts.prove(subscript >= loop.var)
            ):
                yield extent


def _has_loops(body: Body) -> bool:
    return any(isinstance(stmt, Loop | Block) for stmt in statements(body))


def _distributed(loop: Loop) -> Body:
    """A loop for each statement of `loop`, if none touches what another writes."""
    parts = [footprint(stmt) for stmt in loop.body]
    if not _has_loops(loop.body) or any(isinstance(stmt, Let | Alloc) for stmt in loop.body):
        return (loop,)
    if any(a.clashes(b) for n, a in enumerate(parts) for b in parts[:n]):
        return (loop,)
    return tuple(new for stmt in loop.body for new in fresh_copy((Loop(loop.var, loop.extent, (stmt,)),)))
