"""Tiling and padding the loops of several blocks together, with the temporaries between them.

Where `split` leaves a predicate on every block, these compute the padding too, from zeros, and guard only what
is loaded from outside the blocks or stored there. Tensor cores need whole tiles.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.stage import as_stage
from looprules.primitives.chain.new_nests import iterator, tidy_nest
from looprules.primitives.chain.shared_axis import (
    Member,
    first_loop,
    gather,
    guard_loads,
    members_of,
    private_buffers,
    require_paddable,
    reshaped,
    with_buffers,
)
from looprules.primitives.support.build_nest import new_loop
from looprules.primitives.support.refusals import Obstacle, refusing, require_positive
from looprules.tir.build import all_of, ceildiv, index, product
from looprules.tir.nodes import TRUE, BlockIter, Body, Buffer, Expr, Load, PrimFunc, Stmt, Var
from looprules.tir.visit import map_accesses, map_exprs, substitute, substitute_body


def tile_rows(func: PrimFunc, loops: Sequence[Var], rows: int, reverse: bool = False) -> tuple[PrimFunc, Var]:
    """Runs sibling blocks together, `rows` iterations of each one's loop at a time. Returns the loop over tiles.

    The loops outside those are a batch, and become part of the tile's number. With `reverse` the last rows of
    each batch come first. Legal when the blocks pass values only within a row, through temporaries of their
    own that they index by batch and row.
    """
    with refusing("tile", first_loop(func, loops)):
        return _tiled(members_of(func, loops), rows, reverse)


def _leading(member: Member) -> Sequence[BlockIter]:
    return member.own[: member.own.index(member.axis) + 1]


def _tiled(members: list[Member], rows: int, reverse: bool) -> tuple[PrimFunc, Var]:
    require_positive(rows=rows)
    facts = function_facts(members[0].site.func)
    *batch, length = (it.extent for it in _leading(members[0]))
    for member in members:
        own = _leading(member)
        if member.outer or any(it.kind != "spatial" for it in own) or member.block.predicate != TRUE:
            raise Obstacle(f"Block `{member.block.name}` is tiled already, or reduces over its rows.")
        if len(own) != len(batch) + 1 or not all(map(facts.equal, (it.extent for it in own), batch)):
            raise Obstacle(f"Block `{member.block.name}` has other loops outside its rows than the first.")
        if isinstance(why := as_stage(member.nest.stmt, facts), str):
            raise Obstacle(f"The rows of block `{member.block.name}` cannot be reordered: {why}.")
    private = private_buffers(members, _leading)
    results = [b for member in members for b in footprint(member.block).writes if b not in private]
    if len(set(results)) < len(results):
        raise Obstacle("Two of the blocks store to one buffer, perhaps in different rows.")
    per_batch = facts.simplify_index(ceildiv(length, rows))
    loop = new_loop("tile", facts.simplify_index(product([*batch, per_batch])))
    tile, row = iterator("vtile", loop.extent, loop.var), iterator("vi", rows)
    inside = facts.with_loops({tile.var: tile.extent, row.var: row.extent})

    digits: list[Expr] = []
    rest: Expr = tile.var
    for n, extent in reversed(list(enumerate((*batch, per_batch)))):
        digits.insert(0, inside.simplify_index(rest % extent if n else rest))
        rest = rest // extent
    digits[-1] = (per_batch - 1 - digits[-1] if reverse else digits[-1]) * rows + row.var
    moved = {b: reshaped(b, at, len(digits), (tile.extent, row.extent)) for b, at in private.items()}

    def place(element: Load) -> tuple[Expr, ...]:
        at = private[element.buffer]
        return (*element.indices[:at], tile.var, row.var, *element.indices[at + len(digits) :])

    exact = facts.divides(rows, length)
    nests = []
    for member in members:
        values = dict(zip((it.var for it in _leading(member)), digits, strict=True))
        own = (row, *member.own[len(digits) :])
        nests.append(_padded(member, (tile,), own, values, exact, moved, place))
    return with_buffers(gather(members, (replace(loop, body=tuple(nests)),)), moved), loop.var


def pad_axis(func: PrimFunc, loops: Sequence[Var], extent: int) -> PrimFunc:
    """Extends one spatial loop of each of some sibling blocks to `extent` iterations.

    Legal when the blocks pass values only within an iteration, through temporaries of their own.
    """
    with refusing("pad", first_loop(func, loops)):
        return _extended(members_of(func, loops), extent)


def _extended(members: list[Member], extent: int) -> PrimFunc:
    require_positive(extent=extent)
    func, length = members[0].site.func, members[0].axis.extent
    if any(member.axis.kind != "spatial" for member in members):
        raise Obstacle("One of the blocks reduces over its loop.")
    if not function_facts(func).prove(length <= extent):
        raise Obstacle(f"The loops have {length} iterations, which is not proved to be at most {extent}.")
    private = private_buffers(members, lambda member: [member.axis])
    moved = {buffer: reshaped(buffer, at, 1, [index(extent)]) for buffer, at in private.items()}
    exact, body = function_facts(func).equal(length, extent), list(members[0].nest.siblings)
    for member in members:
        wide = iterator(member.axis.var.name, extent)
        own = [wide if it is member.axis else it for it in member.own]
        body[member.nest.position] = _padded(
            member, member.outer, own, {member.axis.var: wide.var}, exact, moved, lambda e: e.indices
        )
    return with_buffers(members[0].nest.with_siblings(tuple(body)), moved)


def _padded(
    member: Member,
    outer: Sequence[BlockIter],
    own: Sequence[BlockIter],
    values: Mapping[Var, Expr],
    exact: bool,
    moved: Mapping[Buffer, Buffer],
    place: Callable[[Load], tuple[Expr, ...]],
) -> Stmt:
    """The block over new iterators, of which its old ones are `values`. Unless `exact`, they pass the end."""
    block, writes = member.block, footprint(member.block).writes
    inside = TRUE if exact else member.axis.var < member.axis.extent
    stores_outside = writes.isdisjoint(moved)
    if not stores_outside and not writes <= moved.keys():
        raise Obstacle(f"Block `{block.name}` stores both for the other blocks and for later ones.")
    if not (stores_outside or exact):
        require_paddable(member)
    if not stores_outside and block.predicate != TRUE:
        raise Obstacle(f"Block `{block.name}` has a predicate.")

    def convert(body: Body) -> Body:
        if not stores_outside:
            body = map_exprs(body, lambda expr: guard_loads(expr, member, inside, moved))
        body = map_accesses(body, lambda e: Load(moved[e.buffer], place(e)) if e.buffer in moved else e)
        return substitute_body(body, values)

    old = {it.value: it.var for it in member.own if isinstance(it.value, Var)}
    where = all_of([substitute(block.predicate, old), inside]) if stores_outside else TRUE
    body, init = convert(block.body), convert(block.init)
    return tidy_nest(member.site.func, block.name, outer, own, body, init, substitute(where, values))
