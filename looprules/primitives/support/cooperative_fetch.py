"""Cooperative fetches: the threads of a block fill a shared tile together, from inside their own loops.

Read in sequence, every iteration of the outer thread loop fills the whole tile. If they all fill it alike, once
is enough, and an inner loop on the same axis shares that work out among them.
"""

from __future__ import annotations

from collections.abc import Iterable

from looprules.analysis.memory.read_write_sets import footprint
from looprules.primitives.support.privatization import scratch
from looprules.primitives.support.refusals import Obstacle
from looprules.primitives.support.sites import Site, find_loop
from looprules.tir.nodes import BLOCK_AXES, Block, Buffer, Expr, If, Let, Loop, Stmt, Store, Var, While
from looprules.tir.visit import bodies, buffers_allocated, buffers_read, own_exprs, statements, variables


def sharing_loops(producer: Block, target: Site[Loop]) -> list[Loop]:
    """The thread loops at or around `target` whose threads can compute `producer` there together."""
    touched = footprint(producer)
    if any(b.scope != "shared" for b in touched.writes) or any(b.scope == "local" for b in touched.reads):
        return []
    path = (*target.parents, target.stmt)
    return [
        loop
        for depth, loop in enumerate(path)
        if isinstance(loop, Loop)
        and loop.thread in BLOCK_AXES
        and footprint(loop).writes.isdisjoint(touched.reads - touched.writes)
        and _Varying(loop, footprint(loop).writes).first_branch(path[depth + 1 :]) is None
    ]


def require_cooperative(site: Site[Loop], outer: Loop) -> None:
    """Raises an obstacle unless the threads of `outer` may share the iterations of a loop inside it."""
    loop, name = site.stmt, outer.var.name
    taken = f"Loop `{name}`, around it, is already bound to {outer.thread}"
    if outer.thread not in BLOCK_AXES:
        raise Obstacle(f"{taken}.")
    taken += ", so its threads would have to share this loop."
    own = buffers_allocated(loop)
    filled = sorted(footprint(loop).writes - own, key=lambda buffer: buffer.name)
    for buffer in filled:
        if buffer.scope != "shared":
            raise Obstacle(
                f"{taken} They can only fill shared memory, but `{buffer.name}` is {buffer.scope}."
            )
    if not site.facts.prove(loop.extent <= outer.extent):
        raise Obstacle(
            f"{taken} They are {outer.extent}, for {loop.extent} iterations. Split it, and bind the inner loop."
        )

    around = find_loop(site.func, outer.var)
    # Other than in scratch buffers, an iteration may see what an earlier one stored.
    carried = footprint(outer).writes - own - set(scratch(around, outer.var))
    registers = {buffer for buffer in footprint(outer).reads - own if buffer.scope == "local"}
    varying = _Varying(outer, carried | registers)
    if (branch := varying.first_branch(site.parents[len(around.parents) + 1 :])) is not None:
        raise Obstacle(f"{taken} They may not all reach it: `{branch}` can differ among them.")
    for expr in (expr for stmt in statements(loop) for expr in own_exprs(stmt)):
        if (cause := varying.cause(expr)) is not None:
            raise Obstacle(
                f"{taken} It uses `{cause.name}`, which can differ from one `{name}` to the next. "
                f"Bind `{name}` before compute_at, which then makes one tile for all its threads."
            )
    for buffer in filled:
        if buffer in carried:
            raise Obstacle(
                f"{taken} `{buffer.name}` is not proved to be read only where the same `{name}` has filled it."
            )
        if buffer in varying.found:
            raise Obstacle(f"{taken} Each of them also makes stores of its own to `{buffer.name}`.")


class _Varying:
    """The variables and buffers that may differ between the iterations of a loop, given that `buffers` do."""

    def __init__(self, loop: Loop, buffers: Iterable[Buffer]) -> None:
        self.found: set[Var | Buffer] = {loop.var, *buffers}
        count = 0
        while count < len(self.found):
            count = len(self.found)
            self._spread(loop.body, in_branch=False)

    def cause(self, expr: Expr) -> Var | Buffer | None:
        used: list[Var | Buffer] = [*variables(expr), *buffers_read(expr)]
        return next((item for item in used if item in self.found), None)

    def differs(self, expr: Expr) -> bool:
        return self.cause(expr) is not None

    def first_branch(self, path: Iterable[Stmt]) -> Expr | None:
        """The first condition or extent on `path` that may differ."""
        return next((expr for stmt in path for expr in _controls(stmt) if self.differs(expr)), None)

    def _spread(self, body: Iterable[Stmt], in_branch: bool) -> None:
        for stmt in body:
            if isinstance(stmt, Store) and (in_branch or any(map(self.differs, own_exprs(stmt)))):
                self.found.add(stmt.buffer)
            elif isinstance(stmt, Let) and self.differs(stmt.value):
                self.found.add(stmt.var)
            elif isinstance(stmt, Block):
                self.found.update([it.var for it in stmt.iters if self.differs(it.value)])
            for inner in bodies(stmt):
                self._spread(inner, in_branch or self.first_branch([stmt]) is not None)


def _controls(stmt: Stmt) -> list[Expr]:
    """What decides whether, and how often, the bodies of `stmt` run."""
    if isinstance(stmt, Block):
        return [stmt.predicate, *(it.var for it in stmt.iters if stmt.init and it.kind == "reduce")]
    if isinstance(stmt, If | While):
        return [stmt.condition]
    return [stmt.extent] if isinstance(stmt, Loop) else []
