"""Writing the several stages that take the place of one nest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.index_maps.iter_map import covers
from looprules.primitives.normalize.as_blocks import as_blocks
from looprules.primitives.normalize.recurrences import expose_scans
from looprules.primitives.normalize.reduction_init import fold_starts
from looprules.primitives.normalize.single_assignment import fill_whole
from looprules.primitives.support.build_nest import new_loop
from looprules.primitives.support.names import fresh_copy, unique_name
from looprules.primitives.support.sites import Site, block_names
from looprules.primitives.support.stages import last_fill
from looprules.tir.build import cast, index
from looprules.tir.dtypes import DType
from looprules.tir.nests import unflatten, wrap
from looprules.tir.nodes import (
    TRUE,
    Alloc,
    Block,
    BlockIter,
    Body,
    Buffer,
    Expr,
    IterKind,
    Load,
    Loop,
    PrimFunc,
    Scope,
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import (
    blocks,
    replace_buffers,
    rewrite_stmts,
    statements,
    substitute,
    substitute_body,
)


class NewStages:
    """Collects temporaries and nests to go where the nest at `site` is."""

    def __init__(self, site: Site[Stmt]) -> None:
        self._site, self._func = site, site.func
        self._nests: list[Stmt] = []
        self._temps: list[Buffer] = []
        self._gone: set[int] = set()
        self._blocks = set(block_names(site.replace()))
        self.facts = function_facts(site.func)

    def temp(self, name: str, shape: Sequence[Expr], dtype: DType, scope: Scope = "global") -> Buffer:
        taken = {known.name for known in (*self._func.params, *self._func.temps, *self._temps)}
        self._temps.append(
            Buffer(unique_name(name, taken), tuple(map(self.facts.simplify_index, shape)), dtype, scope)
        )
        return self._temps[-1]

    def add(
        self,
        name: str,
        points: Mapping[Var, Expr],
        body: Body,
        steps: Mapping[Var, Expr] | None = None,
        init: Body = (),
        step_kind: IterKind = "reduce",
        where: Expr = TRUE,
    ) -> str:
        """A block with an iterator and a loop for each variable. The extents of `steps` may use `points`."""
        name = unique_name(name, self._blocks)
        self._blocks.add(name)
        self._nests.append(nest_of(name, points, body, steps, init, step_kind, where))
        return name

    def keep(self, nest: Stmt) -> None:
        """Adds a nest as it is, with the names of its blocks."""
        self._nests.append(nest)
        self._blocks.update(block.name for block in blocks(nest))

    def loose(self, nest: Stmt) -> None:
        """Adds the stages that a nest of any shape comes to. Its loops and blocks become new ones."""

        def renamed(stmt: Stmt) -> Body:
            if isinstance(stmt, Block):
                self._blocks.add((stmt := replace(stmt, name=unique_name(stmt.name, self._blocks))).name)
            return (stmt,)

        local = {s.buffer: replace(s.buffer) for s in statements(nest) if isinstance(s, Alloc)}
        body, made = fresh_copy(replace_buffers(rewrite_stmts((nest,), renamed), local)), list[Buffer]()
        nests = tuple(as_blocks(body, made, self._blocks, self.facts))
        nests = expose_scans(
            fill_whole(nests, [*self._temps, *made], self.facts), made, self._blocks, self.facts
        )
        self._temps += made
        self._nests += fold_starts(nests, (), self.facts)

    def take_fills(self, targets: Sequence[Load], points: Mapping[Var, Expr]) -> tuple[Expr, ...] | None:
        """The values that earlier nests set all of `targets` to. Those nests go, so the caller must store all."""
        earlier = self._func.body[: self._site.position]
        fills = [fill for target in targets if (fill := last_fill(target.buffer, earlier, self.facts))]
        if len(fills) < len(targets) or not all(
            covers(e.indices, points, e.buffer.shape, self.facts) for e in targets
        ):
            return None
        self._gone.update(position for position, _ in fills)
        return tuple(value for _, value in fills)

    def done(self) -> PrimFunc:
        func = self._site.replace(*self._nests)
        body = tuple(nest for position, nest in enumerate(func.body) if position not in self._gone)
        return replace(func, body=body, temps=(*func.temps, *self._temps))


def nest_of(
    name: str,
    points: Mapping[Var, Expr],
    body: Body,
    steps: Mapping[Var, Expr] | None = None,
    init: Body = (),
    step_kind: IterKind = "reduce",
    where: Expr = TRUE,
) -> Stmt:
    loops: dict[Var, Loop] = {}
    for var, extent in {**points, **(steps or {})}.items():
        loops[var] = new_loop(var.name, substitute(extent, {old: loop.var for old, loop in loops.items()}))
    iters = {
        var: BlockIter(
            Var(f"v{var.name}", loop.var.dtype),
            "spatial" if var in points else step_kind,
            loop.extent,
            loop.var,
        )
        for var, loop in loops.items()
    }
    values = {var: it.var for var, it in iters.items()}
    block = Block(name, tuple(iters.values()), substitute_body(body, values), substitute_body(init, values))
    predicate = substitute(where, {var: loop.var for var, loop in loops.items()})
    return wrap(list(loops.values()), (replace(block, predicate=predicate),))[0]


def store(target: Load, value: Expr | int) -> Store:
    return Store(target.buffer, target.indices, cast(target.dtype, index(value)))


def iteration(ranges: Mapping[Var, Expr], position: Expr) -> dict[Var, Expr]:
    """The values of nested loops in the iteration that runs at `position`."""
    return dict(zip(ranges, unflatten(position, list(ranges.values())), strict=True))
