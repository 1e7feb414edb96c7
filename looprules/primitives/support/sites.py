"""Finding a statement in a function, and replacing it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar, cast

from looprules.analysis.arith.facts import Facts, facts_in_body, function_facts
from looprules.errors import ScheduleError
from looprules.primitives.support.outline import candidates, declared, names_of_blocks
from looprules.tir.nodes import Block, Body, Buffer, Let, Loop, PrimFunc, Stmt, Var
from looprules.tir.visit import blocks, bodies, map_bodies

S_co = TypeVar("S_co", bound=Stmt, covariant=True)

# For each level from the top: which of the parent's bodies to enter, and the position in it.
Route: TypeAlias = tuple[tuple[int, int], ...]


@dataclass(slots=True)
class Site(Generic[S_co]):
    """A statement of `func` and the statements around it, outermost first."""

    func: PrimFunc
    stmt: S_co
    parents: tuple[Stmt, ...]
    route: Route

    @property
    def position(self) -> int:
        return self.route[-1][1]

    @property
    def siblings(self) -> Body:
        """The body that holds the statement."""
        return bodies(self.parents[-1])[self.route[-1][0]] if self.parents else self.func.body

    @property
    def loops(self) -> list[Loop]:
        """The enclosing loops inside the nearest enclosing block, outermost first."""
        start = max((n + 1 for n, parent in enumerate(self.parents) if isinstance(parent, Block)), default=0)
        return [parent for parent in self.parents[start:] if isinstance(parent, Loop)]

    @property
    def facts(self) -> Facts:
        """What is known just outside the statement."""
        facts, body = function_facts(self.func), self.func.body
        for at in candidates(body, Let):
            if at < self.route[0][1] and isinstance(body[at], Let):
                facts = facts.inside(body[at])
        for parent, (which, position) in zip(self.parents, self.route[1:], strict=True):
            facts = facts_in_body(facts, parent, which)
            for stmt in bodies(parent)[which][:position] if position else ():
                if isinstance(stmt, Let):
                    facts = facts.inside(stmt)
        return facts

    @property
    def nest(self) -> Site[Stmt]:
        """The outermost enclosing loop that holds nothing else, or the statement itself."""
        depth = len(self.parents)
        while depth and isinstance(parent := self.parents[depth - 1], Loop) and len(parent.body) == 1:
            depth -= 1
        return self.ancestor(depth)

    def ancestor(self, depth: int) -> Site[Stmt]:
        """The site `depth` levels below the top on the way to this one."""
        stmt: Stmt = self.parents[depth] if depth < len(self.parents) else self.stmt
        return Site(self.func, stmt, self.parents[:depth], self.route[: depth + 1])

    def holds(self, other: Site[Stmt]) -> bool:
        """Whether `other` is this statement or lies inside it."""
        return other.route[: len(self.route)] == self.route

    def replace(self, *stmts: Stmt) -> PrimFunc:
        """The function with `stmts` in place of this statement. With none, emptied loops go too."""
        return self.with_siblings(self.siblings[: self.position] + stmts + self.siblings[self.position + 1 :])

    def with_siblings(self, body: Body) -> PrimFunc:
        """The function with `body` in place of the body that holds this statement."""
        if not self.parents:
            func = self.func
            return PrimFunc(func.name, func.params, body, func.temps, func.assumptions, func.attrs)
        parent = self.ancestor(len(self.parents) - 1)
        if not body and isinstance(parent.stmt, Loop):
            return parent.replace()
        new = list(bodies(parent.stmt))
        new[self.route[-1][0]] = body
        return parent.replace(map_bodies(parent.stmt, lambda _: new.pop(0)))

    def describe(self) -> str:
        """How a message names the statement: "loop `k` of block `sum`"."""
        stmt: Stmt = self.stmt
        if isinstance(stmt, Block):
            return f"block `{stmt.name}`"
        if not isinstance(stmt, Loop):
            return "this statement"
        inside = blocks(stmt)
        return f"loop `{stmt.var.name}`" + (f" of block `{inside[0].name}`" if len(inside) == 1 else "")


def sites(func: PrimFunc, buffer: Buffer, enter: Callable[[Stmt], bool]) -> Iterator[Site[Stmt]]:
    """The statements around and at uses of `buffer` that `enter` accepts, in the order of the text."""

    def walk(stmt: Stmt, parents: tuple[Stmt, ...], route: Route) -> Iterator[Site[Stmt]]:
        yield Site(func, stmt, parents, route)
        for which, body in enumerate(bodies(stmt)):
            for position, inner in enumerate(body):
                if enter(inner):
                    yield from walk(inner, (*parents, stmt), (*route, (which, position)))

    for position in candidates(func.body, buffer):
        if enter(func.body[position]):
            yield from walk(func.body[position], (), ((0, position),))


def declaration(func: PrimFunc, key: str | Var) -> Site[Stmt] | None:
    """The block with this name or this iterator, or the loop with this variable."""
    for position in candidates(func.body, key):
        if key in declared(stmt := func.body[position]):
            break
    else:
        return None
    parents, route = [], [(0, position)]
    while not (stmt.var is key if isinstance(stmt, Loop) else _is_block_of(stmt, key)):
        parents.append(stmt)
        which, position, stmt = _holder(stmt, key)
        route.append((which, position))
    return Site(func, stmt, tuple(parents), tuple(route))


def _is_block_of(stmt: Stmt, key: str | Var) -> bool:
    return isinstance(stmt, Block) and (stmt.name == key or any(it.var is key for it in stmt.iters))


def _holder(parent: Stmt, key: str | Var) -> tuple[int, int, Stmt]:
    if isinstance(parent, Loop) and len(parent.body) == 1:
        return 0, 0, parent.body[0]
    inside = ((which, *entry) for which, body in enumerate(bodies(parent)) for entry in enumerate(body))
    return next(entry for entry in inside if key in declared(entry[2]))


def find_block(func: PrimFunc, name: str) -> Site[Block]:
    if not isinstance(name, str):
        raise ScheduleError(f"expected a block, from get_block or by name, but got {type(name).__name__}")
    site = declaration(func, name)
    if site is None or not isinstance(site.stmt, Block):
        known = ", ".join(f"`{name}`" for name in block_names(func)) or "none"
        raise ScheduleError(f"`{func.name}` has no block `{name}`; its blocks are: {known}")
    return cast("Site[Block]", site)


def find_loop(func: PrimFunc, var: Var) -> Site[Loop]:
    if not isinstance(var, Var):
        got = "a list: give its loops one by one" if isinstance(var, list) else repr(var)
        raise ScheduleError(f"expected a loop, such as get_loops returns, but got {got}")
    site = declaration(func, var)
    if site is None or not isinstance(site.stmt, Loop):
        raise ScheduleError(
            f"`{func.name}` has no loop `{var.name}`: an earlier primitive may have replaced it. "
            "Use the loops that it returned, or ask get_loops again."
        )
    return cast("Site[Loop]", site)


def block_names(func: PrimFunc) -> list[str]:
    """The names of all blocks, in the order of the text."""
    return names_of_blocks(func.body)
