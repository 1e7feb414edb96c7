"""flatten_groups: an inspector and an executor for a loop over groups of rows, as in a grouped matrix product."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from looprules.analysis.arith.facts import Facts, function_facts
from looprules.analysis.index_maps.iter_map import covers
from looprules.analysis.memory.accesses import accesses_to
from looprules.analysis.memory.read_write_sets import joint_footprint
from looprules.analysis.patterns.indexed.match_groups import Groups, as_groups
from looprules.primitives.indexed.binary_search import count_leading
from looprules.primitives.indexed.new_stages import NewStages, iteration, store
from looprules.primitives.support.refusals import Obstacle, refusing, require_positive
from looprules.primitives.support.sites import find_block
from looprules.tir.build import (
    all_of,
    as_int,
    binary,
    cast,
    ceildiv,
    eq,
    flat_index,
    index,
    negate,
    or_zero,
    product,
    select,
    within_shape,
)
from looprules.tir.distinct import distinct
from looprules.tir.dtypes import DType
from looprules.tir.nests import guarded, loop_chain, ranges_of, wrap
from looprules.tir.nodes import (
    TRUE,
    Alloc,
    Assert,
    Block,
    Body,
    Buffer,
    Expr,
    If,
    Let,
    Load,
    Loop,
    PrimFunc,
    Stmt,
    Var,
    While,
)
from looprules.tir.visit import (
    divisors,
    loads,
    map_accesses,
    map_bodies,
    map_operands,
    map_own_exprs,
    own_exprs,
    statements,
    substitute,
    substitute_body,
    variables,
)


def flatten_groups(func: PrimFunc, block: str, tile: int = 1) -> tuple[PrimFunc, str]:
    """Runs over all rows, and looks up the group of each; or over tiles of `tile` rows, once for each group in them.

    That holds if the groups are in order and do not overlap, which a first stage finds out. The nest as it was
    stays, and runs only if they are not. Returns the block that looks groups up.
    """
    site = find_block(func, block)
    top, facts = site.ancestor(0), function_facts(func)
    with refusing("flatten the groups of", site):
        if isinstance(groups := as_groups(top.stmt, facts), str):
            raise Obstacle(f"It has no groups of rows: {groups}.")
        require_positive(tile=tile)
        if tile > 1 and (why := why_not_tiles(groups, facts)):
            raise Obstacle(why)
    new = NewStages(top)
    flat = _Flattener(new, groups, block)
    loops, body = loop_chain(top.stmt)
    unless = (
        replace(loop, extent=select(flat.in_order, index(0), loop.extent))
        if loop.var in groups.groups
        else loop
        for loop in loops
    )
    kept = wrap(list(unless), body) if groups.groups else guarded(negate(flat.in_order), (top.stmt,))
    is_summed = tile > 1 and groups.term is not None
    if not is_summed:  # Either may go first, and a sum's fill can then start the tiles' total.
        new.keep(*kept)
    live = {*func.params, *joint_footprint(func.body[top.position + 1 :]).reads}
    search = flat.by_rows(live) if tile == 1 else flat.by_tiles(tile)
    if is_summed:
        new.keep(*kept)
    return new.done(), search


def why_not_tiles(groups: Groups, facts: Facts) -> str | None:
    """A tile computes all its rows, whichever group they belong to, and stores only its own."""
    if not groups.axes and groups.term is None:
        return "It touches what it writes elsewhere than at the row of its step."
    if not facts.prove(product(groups.groups.values()) >= 1):
        return "There may be no group at all."
    for stmt in statements(groups.body):
        is_uneven = isinstance(stmt, Loop | Alloc) and any(
            loads(n) or not set(variables(n)) <= set(facts.ranges.order) for n in own_exprs(stmt)
        )
        divides = any(not as_int(divisor) for expr in own_exprs(stmt) for divisor in divisors(expr))
        if is_uneven or divides or isinstance(stmt, While | Assert):
            return "It could fail, or not end, in the rows of a tile that belong to another group."
    return None


class _Flattener:
    def __init__(self, new: NewStages, groups: Groups, name: str) -> None:
        self.new, self.groups, self.name = new, groups, name
        self.count = new.facts.simplify_index(product(groups.groups.values()))
        self.dtype = new.facts.index_type(self.count + groups.size)
        self.in_order = Load(new.temp(f"{name}_in_order", [], DType.BOOL), ())
        group = Var("group", self.count.dtype)
        start, end = self.start(group), self.end(group)
        limit = select(group + 1 < self.count, self.start(group + 1), groups.size)
        check = store(self.in_order, all_of((self.in_order, start >= 0, start <= end, end <= limit)))
        new.add(f"{name}_in_order", {}, (check,), {group: self.count}, (store(self.in_order, TRUE),))

    def start(self, group: Expr) -> Expr:
        return cast(DType.INT64, substitute(self.groups.start, iteration(self.groups.groups, group)))

    def end(self, group: Expr) -> Expr:
        return self.start(group) + substitute(self.groups.length, iteration(self.groups.groups, group))

    def _at(self, group: Expr, row: Expr) -> dict[Var, Expr]:
        groups = self.groups
        return iteration(groups.groups, group) | {groups.row: row, groups.step: row - self.start(group)}

    def _of(self, group: Expr, row: Expr, body: Body) -> Body:
        return substitute_body(body, self._at(group, row))

    def by_rows(self, live: Collection[Buffer | Var]) -> str:
        new, row, size = self.new, self.groups.row, self.groups.size
        group = Load(new.temp(f"{self.name}_group", [size], self.dtype), (row,))
        search, found = count_leading(self.count, lambda number: self.start(number) <= row, new.facts)
        last = Let(Var("last", found.dtype), found - 1)
        has_it = all_of((self.in_order, last.var >= 0, row < self.end(last.var)))
        name = new.add(
            f"{self.name}_search",
            {row: size},
            (*search, last, store(group, select(has_it, last.var, index(-1)))),
        )
        body, after = self._with_carried_state(live)
        loops, body = (
            loop_chain(Loop(row, size, body)) if self.groups.state else ([Loop(row, size, ())], body)
        )
        new.loose(*wrap(loops, guarded(group >= 0, self._of(group, row, body))))
        for state, left in after.items():
            points = {var: n for var, n in (self.groups.groups | ranges_of(loops)).items() if var is not row}
            end = cast(DType.INT64, self.groups.start) + self.groups.length
            has_rows = all_of((self.in_order, self.groups.length > 0))
            new.add(
                f"{self.name}_end",
                points,
                guarded(has_rows, (store(state, substitute(left, {row: end - 1})),)),
            )
        return name

    def _with_carried_state(self, live: Collection[Buffer | Var]) -> tuple[Body, dict[Load, Load]]:
        """All groups share one state, which each resets: a segmented scan. Also where each row leaves it."""
        groups, after = self.groups, {}
        (_, *loops), body = loop_chain(Loop(groups.row, groups.size, groups.body))
        for state in groups.state:
            columns = {loop.var: loop.extent for loop in loops if loop.var in state.indices}
            name, shape = state.buffer.name, list(columns.values())
            now = Load(self.new.temp(f"{name}_now", shape, state.dtype), tuple(columns))
            self.new.add(f"{name}_now", columns, (store(now, 0),))
            body = map_accesses(body, partial(_moved, state, now))
            body = (If(eq(groups.step, 0), (store(now, state),)), *body)
            if state.buffer in live:
                kept = self.new.temp(f"{name}_after", [groups.size, *shape], state.dtype)
                after[state] = Load(kept, (groups.row, *columns))
                body = (*body, store(after[state], now))
        return wrap(loops, body), after

    def by_tiles(self, tile: int) -> str:
        """Group `g` has the slots from `start // tile + g` on, one for each aligned tile that it reaches into."""
        new, size = self.new, self.groups.size
        tiles = ceildiv(size, tile)
        slots = new.facts.simplify_index(tiles + self.count - 1)
        slot, offset = Var("slot", slots.dtype), Var("row")
        group, corner, low, high = (
            Load(new.temp(f"{self.name}_{role}", [slots], self.dtype), (slot,))
            for role in ("group", "tile", "low", "high")
        )
        search, found = count_leading(self.count, lambda g: self.start(g) // tile + g <= slot, new.facts)
        last = Let(Var("last", found.dtype), binary("max", found - 1, 0))
        wanted = cast(DType.INT64, slot) - last.var
        at = Let(Var("at", DType.INT64), binary("max", binary("min", wanted, tiles - 1), 0))
        first = wanted * tile
        ends = (
            binary("min", binary("max", edge - first, 0), tile)
            for edge in (self.start(last.var), self.end(last.var))
        )
        stores = map(
            store,
            (group, corner, low, high),
            (last.var, at.var, *(or_zero(self.in_order, end) for end in ends)),
        )
        name = new.add(f"{self.name}_search", {slot: slots}, (*search, last, at, *stores))

        row, is_own = corner * tile + offset, all_of((low <= offset, offset < high))
        if self.groups.term is not None:
            term = substitute(self.groups.term, self._at(group, row))
            self._sum_tiles({slot: slots}, {offset: index(tile)}, is_own, term)
            return name
        exists = TRUE if new.facts.divides(tile, size) and new.facts.prove(size >= 1) else row < size
        copies = {
            buffer: new.temp(
                f"{buffer.name}_tiles", [slots, index(tile), *_without(buffer.shape, axis)], buffer.dtype
            )
            for buffer, axis in self.groups.axes.items()
        }
        points: dict[Var, Expr] = {slot: slots, offset: index(tile)}

        def in_tile(element: Load) -> Load:
            if element.buffer not in copies:
                return element
            return Load(
                copies[element.buffer],
                (slot, offset, *_without(element.indices, self.groups.axes[element.buffer])),
            )

        def copy(buffer: Buffer, at: Expr) -> tuple[dict[Var, Expr], Load, Load]:
            rest = {Var(f"i{n}", extent.dtype): extent for n, extent in enumerate(copies[buffer].shape[2:])}
            axis, others = self.groups.axes[buffer], tuple(rest)
            return (
                points | rest,
                Load(buffer, (*others[:axis], at, *others[axis:])),
                Load(copies[buffer], (slot, offset, *rest)),
            )

        for buffer in (each for each in copies if not self._is_overwritten(each)):
            domain, whole, part = copy(buffer, row)
            new.add(f"{self.name}_load", domain, (store(part, or_zero(is_own, whole)),))
        known = new.facts.with_loops(self.groups.groups | {self.groups.row: size})
        body = _with_safe_loads(self.groups.body, self.groups, known, exists, is_own)
        new.loose(
            *wrap(
                [Loop(var, n, ()) for var, n in points.items()],
                self._of(group, row, map_accesses(body, in_tile)),
            )
        )
        for buffer in copies:
            domain, whole, part = copy(buffer, distinct(row))
            new.add(f"{self.name}_store", domain, guarded(is_own, (store(whole, part),)))
        return name

    def _sum_tiles(self, slots: dict[Var, Expr], offsets: dict[Var, Expr], is_own: Expr, term: Expr) -> None:
        """Each slot adds up its group's rows of its tile, and then each group its slots."""
        groups, (state,), (slot,), (tile,) = self.groups, self.groups.state, slots, offsets.values()
        lanes = ranges_of(loop_chain(Loop(groups.row, groups.size, groups.body))[0][1:])
        points = slots | lanes
        part = Load(
            self.new.temp(f"{state.buffer.name}_tiles", list(points.values()), state.dtype), tuple(points)
        )
        adding = guarded(is_own, (store(part, binary("+", part, term)),))
        self.new.add(f"{self.name}_tiles", points, adding, offsets, (store(part, 0),))
        group, step = flat_index(list(groups.groups), list(groups.groups.values())), Var("step", DType.INT64)
        first = cast(DType.INT64, groups.start) // tile
        last = (cast(DType.INT64, groups.start) + groups.length - 1) // tile
        count = or_zero(all_of((self.in_order, groups.length > 0)), last - first + 1)
        total = store(state, binary("+", state, substitute(part, {slot: first + group + step})))
        self.new.add(f"{self.name}_total", groups.groups | lanes, (total,), {step: count})

    def _is_overwritten(self, buffer: Buffer) -> bool:
        """Whether a step stores each element of its row of `buffer` before it loads that."""
        first, *others = accesses_to(buffer, Loop(Var("once"), index(1), self.groups.body))
        axis, scope = self.groups.axes[buffer], first.context
        used = {var: n for var, n in first.ranges.items() if any(var in variables(i) for i in first.indices)}
        runs = all(var in used or self.new.facts.prove(n >= 1) for var, n in first.ranges.items())
        is_sure = (
            scope.exact
            and runs
            and (
                not scope.guards
                or (scope.in_init and first.block is not None and len(scope.guards) == len(first.block.iters))
            )
        )
        comes_first = all(
            other.indices == first.indices or used.keys().isdisjoint(other.ranges) for other in others
        )
        whole = covers(_without(first.indices, axis), used, _without(buffer.shape, axis), self.new.facts)
        return first.is_write and is_sure and comes_first and whole


def _moved(old: Load, new: Load, element: Load) -> Load:
    return new if element == old else element


def _without(items: tuple[Expr, ...], axis: int) -> tuple[Expr, ...]:
    return items[:axis] + items[axis + 1 :]


def _with_safe_loads(body: Body, groups: Groups, facts: Facts, exists: Expr, is_own: Expr) -> Body:
    """`body` with 0 for a load past the last row, and for one that may stray in a row of another group."""

    def safe(expr: Expr) -> Expr:
        if not isinstance(expr, Load):
            return map_operands(expr, safe)
        if expr.buffer in groups.axes or expr.buffer.scope == "local":
            return map_operands(expr, safe)
        if len(loads(expr)) > 1 or not facts.prove(within_shape(expr)):
            return or_zero(is_own, expr)
        return or_zero(exists, expr) if groups.row in variables(expr) else expr

    def inside(stmt: Stmt) -> Stmt:
        known = facts.inside(stmt) if isinstance(stmt, Loop | Block) else facts
        return map_bodies(
            map_own_exprs(stmt, safe), lambda inner: _with_safe_loads(inner, groups, known, exists, is_own)
        )

    return tuple(map(inside, body))
