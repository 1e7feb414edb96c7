"""Def-use chains of buffers: who uses one, and what happens to it between a producer and its consumers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse
from typing import Literal, TypeAlias, get_args

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memory.accesses import accesses, accesses_to
from looprules.analysis.memory.dependence import Independent, dependence_between, reads_before_writes
from looprules.analysis.memory.ownership import provides
from looprules.analysis.memory.read_write_sets import footprint
from looprules.primitives.support.names import new_buffer_name
from looprules.primitives.support.outline import candidates
from looprules.primitives.support.refusals import Obstacle
from looprules.primitives.support.sites import Site, sites
from looprules.tir.dtypes import DType
from looprules.tir.nodes import (
    Alloc,
    Block,
    BlockIter,
    Body,
    Buffer,
    Expr,
    Let,
    Load,
    Loop,
    PrimFunc,
    Scope,
    Stmt,
    Store,
    While,
)
from looprules.tir.visit import buffers_read, own_exprs, replace_buffers, variables

# A buffer of a block: itself, its name, or its position among those that the block reads or writes.
BufferArg: TypeAlias = Buffer | str | int


def buffer_of(block: Block, buffer: BufferArg, role: Literal["read", "write"]) -> Buffer:
    """As in TVM, a reduction's accumulators do not count among the buffers that it reads."""
    found = accesses(block)
    writes = list(dict.fromkeys(access.buffer for access in found if access.is_write))
    reads = dict.fromkeys(a.buffer for a in found if not (a.is_write or (block.init and a.buffer in writes)))
    choices = writes if role == "write" else list(reads)
    for position, choice in enumerate(choices):
        if buffer in (position, choice.name, choice):
            return choice
    asked = f"`{buffer.name}`" if isinstance(buffer, Buffer) else repr(buffer)
    listed = ", ".join(f"{position}: `{choice.name}`" for position, choice in enumerate(choices)) or "none"
    raise Obstacle(f"It does not {role} a buffer {asked}. The buffers that it {role}s are {listed}.")


def readers(func: PrimFunc, buffer: Buffer) -> list[Site[Stmt]]:
    """The statements that themselves load from `buffer`, in the order of the text."""
    found = sites(func, buffer, lambda stmt: buffer in footprint(stmt).reads)
    return [site for site in found if any(buffer in buffers_read(expr) for expr in own_exprs(site.stmt))]


def writers(func: PrimFunc, buffer: Buffer) -> list[Site[Stmt]]:
    found = sites(func, buffer, lambda stmt: buffer in footprint(stmt).writes)
    return [site for site in found if isinstance(site.stmt, Store)]


def outside(site: Site[Stmt], others: Iterable[Site[Stmt]]) -> list[Site[Stmt]]:
    return [other for other in others if not site.holds(other)]


def block_around(site: Site[Stmt]) -> Site[Stmt]:
    """The innermost block that holds the statement, or the statement itself if there is none."""
    depths = [n for n, stmt in enumerate((*site.parents, site.stmt)) if isinstance(stmt, Block)]
    return site.ancestor(depths[-1]) if depths else site


def name_of(site: Site[Stmt]) -> str:
    around = block_around(site)
    return around.describe() if isinstance(around.stmt, Block) else "a statement outside all blocks"


def require_sole_writer(site: Site[Stmt], buffer: Buffer) -> None:
    if buffer not in site.func.temps:
        raise Obstacle(f"`{buffer.name}` is not a temporary of the function, so it must be stored as it is.")
    for other in outside(site, writers(site.func, buffer)):
        raise Obstacle(f"`{buffer.name}` is also written by {name_of(other)}.")


def drop_unused(func: PrimFunc, buffers: Iterable[Buffer]) -> PrimFunc:
    """Takes those of `buffers` that nothing touches out of the temporaries."""
    unused = {buffer for buffer in buffers if not (readers(func, buffer) or writers(func, buffer))}
    return replace(func, temps=tuple(filterfalse(unused.__contains__, func.temps)))


def shared_depth(first: Site[Stmt], others: Iterable[Site[Stmt]]) -> int:
    """How many statements enclose `first` and all of `others`."""
    depth = len(first.parents)
    for other in others:
        depth = min(depth, len(other.parents))
        while first.route[:depth] != other.route[:depth] or first.route[depth][0] != other.route[depth][0]:
            depth -= 1
    return depth


@dataclass(frozen=True, slots=True)
class Window:
    """The run of sibling statements from the one that holds a producer to the last that holds a consumer."""

    first: Site[Stmt]
    stmts: Body

    @staticmethod
    def between(producer: Site[Stmt], consumers: Sequence[Site[Stmt]]) -> Window:
        depth = shared_depth(producer, consumers)
        first = producer.ancestor(depth)
        positions = [first.position]
        for consumer in consumers:
            positions.append(consumer.route[depth][1])
            if consumer.route < producer.route:
                raise Obstacle(f"It comes after {name_of(consumer)}, which needs its result.")
            if positions[-1] == first.position and not producer.holds(consumer):
                raise Obstacle(f"It and {name_of(consumer)} are in different branches of an `if`.")
        return Window(first, first.siblings[first.position : max(positions) + 1])

    @property
    def facts(self) -> Facts:
        return self.first.facts

    def require_unchanged(self, buffers: Iterable[Buffer], skip: int = 0) -> None:
        """Raises an obstacle unless each load of `buffers` in the window gets the value from its start.

        The last statement may update a buffer in place. The first `skip` statements do not count.
        """
        for buffer in buffers:
            for position, stmt in enumerate(self.stmts[skip:], skip):
                if buffer not in footprint(stmt).writes:
                    continue
                if position + 1 < len(self.stmts) or not reads_before_writes(stmt, buffer, self.facts):
                    writer = next(a.block for a in accesses(stmt) if a.is_write and a.buffer is buffer)
                    by = f" by block `{writer.name}`" if writer else ""
                    raise Obstacle(f"`{buffer.name}` is overwritten{by} while its old value is still needed.")


def require_same_iteration(window: Window, buffers: Sequence[Buffer]) -> None:
    """Under loops that they share, a consumer must not read what another iteration produced."""
    parents = window.first.parents
    if any(isinstance(parent, While) for parent in parents):
        raise Obstacle("It is inside a `while` loop.")
    top = window.first.ancestor(0)
    for buffer in buffers if parents else ():
        found = accesses_to(buffer, top.stmt)
        stores = [access for access in accesses_to(buffer, window.stmts[0]) if access.is_write]
        reads = (access for stmt in window.stmts[1:] for access in accesses_to(buffer, stmt))
        if all(any(provides(store, read, window.facts) for store in stores) for read in reads):
            continue
        verdict = dependence_between(found, found, [p.var for p in parents if isinstance(p, Loop)], top.facts)
        if not isinstance(verdict, Independent):
            raise Obstacle(f"A consumer may read what another iteration produced. {verdict.describe()}")


def require_scope(scope: Scope) -> None:
    if scope not in get_args(Scope):
        raise Obstacle(f"{scope!r} is not a scope: use one of {', '.join(get_args(Scope))}.")


def with_temp(func: PrimFunc, buffer: Buffer) -> PrimFunc:
    return replace(func, temps=(*func.temps, buffer))


def require_no_locals_of(moved: Stmt, passed: Iterable[Stmt]) -> None:
    """Raises an obstacle if `moved`, which is to run before `passed`, needs a local that one of those declares."""
    for stmt in passed:
        if isinstance(stmt, Let) and stmt.var in variables(moved):
            raise Obstacle(f"It uses the local `{stmt.var.name}`, which may not be defined there.")
        if isinstance(stmt, Alloc) and footprint(moved).touches(stmt.buffer):
            raise Obstacle(f"It uses the buffer `{stmt.buffer.name}`, which may not be declared there.")


def new_temp(
    func: PrimFunc, name: str, iters: Sequence[BlockIter], dtype: DType, scope: Scope = "global"
) -> tuple[PrimFunc, Load]:
    """`func` with a temporary that has an element for each point of `iters`, and that element."""
    buffer = Buffer(new_buffer_name(func, name), tuple(it.extent for it in iters), dtype, scope)
    return with_temp(func, buffer), Load(buffer, tuple(it.var for it in iters))


def replace_temp(
    func: PrimFunc, old: Buffer, new: Buffer, place: Callable[[Load], tuple[Expr, ...]] | None = None
) -> PrimFunc:
    """`func` with each element of the temporary `old` in `new`: at its `place`, or else at the same indices."""
    body = list(func.body)
    for position in candidates(func.body, old):
        if footprint(body[position]).touches(old):
            (body[position],) = replace_buffers((body[position],), {old: new}, place)
    return replace(func, body=tuple(body), temps=tuple(new if temp is old else temp for temp in func.temps))
