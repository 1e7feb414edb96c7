"""An axis that sibling blocks share: which temporaries pass values along it, and how to pad it and cut it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import Facts, function_facts
from looprules.analysis.memory.read_write_sets import joint_footprint
from looprules.errors import ScheduleError
from looprules.primitives.loops.merge import make_way
from looprules.primitives.support.build_nest import loops_below
from looprules.primitives.support.def_use import readers, writers
from looprules.primitives.support.refusals import Obstacle
from looprules.primitives.support.sites import Site, find_block, find_loop
from looprules.tir.build import as_int, or_zero, within_shape
from looprules.tir.nests import loop_chain
from looprules.tir.nodes import (
    TRUE,
    Binary,
    Block,
    BlockIter,
    Body,
    Buffer,
    Expr,
    If,
    Let,
    Load,
    Loop,
    PrimFunc,
    Select,
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import (
    blocks,
    divisors,
    loads,
    map_operands,
    own_exprs,
    statements,
    stores,
    variables,
)


@dataclass(frozen=True)
class Member:
    """A block that is alone in a nest with one loop for each of its `own` iterators, one of which is `axis`.

    Its `outer` iterators are bound to the loops around the nest.
    """

    site: Site[Block]
    outer: tuple[BlockIter, ...]
    own: tuple[BlockIter, ...]
    axis: BlockIter

    @property
    def block(self) -> Block:
        return self.site.stmt

    @property
    def nest(self) -> Site[Stmt]:
        return self.site.ancestor(len(self.site.parents) - len(self.own))

    @property
    def accesses(self) -> list[Load]:
        body = self.block.init + self.block.body
        return [*loads(body), *(store.target for store in stores(body))]

    @property
    def facts(self) -> Facts:
        return function_facts(self.site.func).with_loops(self.block.ranges)


def members_of(func: PrimFunc, loops: Sequence[Var]) -> list[Member]:
    """The block under each of `loops`, in the order of the text. They must be siblings, with equal extents."""
    members = sorted(
        (_member(find_loop(func, var)) for var in dict.fromkeys(loops)), key=lambda x: x.site.route
    )
    first = members[0]
    for member in members[1:]:
        names = f"Blocks `{first.block.name}` and `{member.block.name}`"
        if member.nest.route[:-1] != first.nest.route[:-1] or member.nest.siblings is not first.nest.siblings:
            raise Obstacle(f"{names} are not in sibling nests.")
        if [it.value for it in member.outer] != [it.value for it in first.outer]:
            raise Obstacle(f"{names} do not bind the loops around them alike.")
        if not function_facts(func).equal(member.axis.extent, first.axis.extent):
            raise Obstacle(f"{names} have loops of {first.axis.extent} and {member.axis.extent} iterations.")
    if len({member.block.name for member in members}) < len(members):
        raise Obstacle("Two of the loops belong to one block.")
    return members


def first_loop(func: PrimFunc, loops: Sequence[Var]) -> Site[Loop]:
    """Where a refusal points."""
    if not isinstance(loops, list | tuple) or not loops:
        raise ScheduleError("expected a list of loops, one for each block")
    return find_loop(func, loops[0])


def _member(loop: Site[Loop]) -> Member:
    _, body = loop_chain(loop.stmt)
    if len(body) != 1 or not isinstance(block := body[0], Block) or len(blocks(block)) > 1:
        raise Obstacle(f"{loop.describe().capitalize()} does not hold one block alone.")
    site = find_block(loop.func, block.name)
    chain = loops_below(site, site.nest)
    count = len(block.iters) - len(chain)
    outer, own = block.iters[:count], block.iters[count:]
    facts, bound = function_facts(loop.func), {each.var for each in site.loops}
    plain = count >= 0 and all(
        it.value is each.var and each.kind == "serial" and facts.equal(it.extent, each.extent)
        for it, each in zip(own, chain, strict=True)
    )
    extents = tuple(it.extent for it in own)
    if (
        not plain
        or any(loads(n) or bound & {*variables(n)} for n in extents)
        or bound & {*variables(block.body)}
    ):
        raise Obstacle(
            f"Block `{block.name}` does not have one plain loop for each iterator, in their order. "
            "Use transform_block_layout."
        )
    inside = statements(block.init + block.body)
    if any(it.kind == "opaque" for it in block.iters) or not all(
        isinstance(s, Store | Let | If) for s in inside
    ):
        raise Obstacle(f"Block `{block.name}` has opaque iterators, loops or buffers of its own.")
    return Member(site, outer, own, next(it for it in own if it.value is loop.stmt.var))


def private_buffers(
    members: Sequence[Member], iterators: Callable[[Member], Sequence[BlockIter]], but: Iterable[Buffer] = ()
) -> dict[Buffer, int]:
    """The buffers that `members` write and then read, each with the first of the dimensions that `iterators` index.

    Raises an obstacle unless each is a temporary of theirs alone, which every access indexes in that way.
    """
    func, found = members[0].site.func, {}
    touched = joint_footprint(member.block for member in members)
    for buffer in sorted((touched.writes & touched.reads).difference(but), key=lambda buffer: buffer.name):
        uses = [(member, e) for member in members for e in member.accesses if e.buffer is buffer]
        places = (n for n in range(len(buffer.shape)) if all(_indexes(e, n, iterators(x)) for x, e in uses))
        others = (*readers(func, buffer), *writers(func, buffer))
        if (place := next(places, None)) is None:
            raise Obstacle(
                f"The blocks pass values through `{buffer.name}`, but do not all index it by those iterators. "
                "Use reindex_cache_write."
            )
        if buffer not in func.temps or not all(any(x.site.holds(use) for x in members) for use in others):
            raise Obstacle(f"`{buffer.name}` is also used outside the blocks. Use reindex_cache_write.")
        found[buffer] = place
    return found


def _indexes(element: Load, place: int, iterators: Sequence[BlockIter]) -> bool:
    own, others = element.indices[place:][: len(iterators)], list(element.indices)
    del others[place : place + len(iterators)]
    return (
        len(own) == len(iterators)
        and all(
            i is it.var or (as_int(i), as_int(it.extent)) == (0, 1)
            for i, it in zip(own, iterators, strict=True)
        )
        and not any(it.var in variables(other) for it in iterators for other in others)
    )


def require_paddable(member: Member) -> None:
    """Padding computes with zeros, by which no integer may be divided."""
    for expr in (
        expr for stmt in statements(member.block.init + member.block.body) for expr in own_exprs(stmt)
    ):
        for divisor in divisors(expr):
            if loads(divisor) or not member.facts.prove(divisor > 0) or member.axis.var in variables(divisor):
                raise Obstacle(
                    f"Block `{member.block.name}` divides by `{divisor}`, which padding may make 0."
                )


def guard_loads(expr: Expr, member: Member, inside: Expr, private: Iterable[Buffer]) -> Expr:
    """`expr` with zeros for what it loads from other buffers where `inside` fails, past the end of the axis."""
    var, own = member.axis.var, set(private)
    named = {stmt.var for stmt in statements(member.block.body) if isinstance(stmt, Let)}

    def moves(part: Expr) -> bool:
        return not {var, *named}.isdisjoint(variables(part)) or any(e.buffer in own for e in loads(part))

    def guard(part: Expr, steered: bool) -> Expr:
        if isinstance(part, Load) and part.buffer not in own:
            # A condition that the axis steers may hold only in the padding, and there admit any load.
            if moves(part) or (steered and not member.facts.prove(within_shape(part))):
                return or_zero(inside, part)
            return part
        if isinstance(part, Select):
            arms = (guard(arm, steered or moves(part.condition)) for arm in (part.then, part.otherwise))
            return Select(guard(part.condition, steered), *arms)
        if isinstance(part, Binary) and part.op in ("and", "or"):
            return Binary(part.op, guard(part.a, steered), guard(part.b, steered or moves(part.a)))
        return map_operands(part, lambda operand: guard(operand, steered))

    branches = (stmt.condition for stmt in statements(member.block.body) if isinstance(stmt, If))
    return expr if inside == TRUE else guard(expr, any(map(moves, branches)))


def reshaped(buffer: Buffer, place: int, count: int, extents: Sequence[Expr]) -> Buffer:
    """`buffer`, dense, with `extents` for `count` dimensions from `place` on."""
    return replace(
        buffer, shape=(*buffer.shape[:place], *extents, *buffer.shape[place + count :]), strides=()
    )


def with_buffers(func: PrimFunc, moved: Mapping[Buffer, Buffer]) -> PrimFunc:
    return replace(func, temps=tuple(moved.get(buffer, buffer) for buffer in func.temps))


def gather(members: Sequence[Member], stmts: Body) -> PrimFunc:
    """The function with `stmts` for the nests of `members`. What stood between those goes before or after."""
    before, after = make_way([member.nest for member in members])
    return members[0].nest.with_siblings((*before, *stmts, *after))
