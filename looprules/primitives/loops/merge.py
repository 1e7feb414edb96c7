"""Loop fusion (`merge`) and code motion (`move_before`), on sibling statements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

from looprules.analysis.arith.sympy_bridge import same_extent
from looprules.analysis.memory.accesses import Access, accesses, by_buffer
from looprules.analysis.memory.dependence import Independent, dependence_between
from looprules.analysis.memory.ownership import owned_loops
from looprules.analysis.memory.read_write_sets import footprint
from looprules.errors import ScheduleError
from looprules.primitives.support.build_nest import rebind
from looprules.primitives.support.def_use import shared_depth
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import Site, find_block, find_loop
from looprules.tir.nodes import TRUE, Alloc, Assert, Buffer, Let, Loop, PrimFunc, Stmt, Var
from looprules.tir.visit import blocks, loads, variables


def merge(func: PrimFunc, *loops: Var) -> tuple[PrimFunc, Var]:
    """Makes sibling loops of equal extents into one, which is the first of them, with their bodies in order.

    Legal when no iteration of a later body depends on another iteration of an earlier one, and the
    statements between the loops can move to before or after them all.
    """
    found = _in_order(func, loops)
    with refusing("merge", found[0]):
        return _merged(found), found[0].stmt.var


def _in_order(func: PrimFunc, loops: Sequence[Var]) -> list[Site[Loop]]:
    if not loops:
        raise ScheduleError("merge needs at least one loop")
    return sorted((find_loop(func, var) for var in dict.fromkeys(loops)), key=lambda site: site.route)


def _merged(found: list[Site[Loop]]) -> PrimFunc:
    site, first = found[0], found[0].stmt
    parts = [first]
    for other in found[1:]:
        _require_alike(site, other)
        parts.append(
            replace(first, body=rebind(site, [first], other.stmt.body, {other.stmt.var: first.var}, TRUE))
        )
    before, after = make_way(found)
    _require_independent(parts, site)
    merged = replace(first, body=tuple(stmt for part in parts for stmt in part.body))
    return site.with_siblings((*before, merged, *after))


def _require_alike(site: Site[Loop], other: Site[Loop]) -> None:
    a, b = site.stmt, other.stmt
    names = f"`{a.var.name}` and {other.describe()}"
    if site.route[:-1] != other.route[:-1] or site.route[-1][0] != other.route[-1][0]:
        raise Obstacle(f"{names} are not siblings. Merge the loops around them first.")
    if (a.kind, a.thread, a.annotations) != (b.kind, b.thread, b.annotations):
        raise Obstacle(f"{names} are bound, marked or annotated differently.")
    facts = site.facts
    if loads(a.extent) or not (facts.equal(a.extent, b.extent) or same_extent(a.extent, b.extent, facts)):
        raise Obstacle(f"The extents of {names}, {a.extent} and {b.extent}, are not proved equal.")


def make_way(found: Sequence[Site[Stmt]]) -> tuple[list[Stmt], list[Stmt]]:
    """Sorts the other siblings of statements that are to come together into those before and those after."""
    body, positions = found[0].siblings, {site.position for site in found}
    merging: list[Stmt] = []
    before, after = list(body[: min(positions)]), list[Stmt]()
    for position in range(min(positions), max(positions) + 1):
        stmt = body[position]
        if position in positions:
            for blocker in after:
                if (why := _must_follow(blocker, stmt)) is not None:
                    raise Obstacle(
                        f"{why} It also depends on an earlier one of the loops, so it cannot make way."
                    )
            merging.append(stmt)
        else:
            stays = any(_must_follow(earlier, stmt) is not None for earlier in (*merging, *after))
            (after if stays else before).append(stmt)
    return before, [*after, *body[max(positions) + 1 :]]


def _must_follow(earlier: Stmt, later: Stmt) -> str | None:
    """Why two siblings cannot change places, if they cannot."""
    if isinstance(earlier, Let) and earlier.var in variables(later):
        cause = f"defines `{earlier.var.name}`"
    elif isinstance(earlier, Alloc) and footprint(later).touches(earlier.buffer):
        cause = f"allocates `{earlier.buffer.name}`"
    elif isinstance(earlier, Assert):
        cause = "is an assertion"
    elif shared := footprint(earlier).clashes(footprint(later)):
        cause = f"uses `{shared[0].name}` too, and one of them writes it"
    else:
        return None
    return f"The nest of {_name(earlier)} must come before {_name(later)}: it {cause}."


def _name(stmt: Stmt) -> str:
    return next((f"block `{block.name}`" for block in blocks(stmt)), "a statement")


def _require_independent(parts: list[Loop], site: Site[Loop]) -> None:
    var, facts = parts[0].var, site.facts
    users: dict[Buffer, list[tuple[Loop, list[Access]]]] = {}
    for part in parts:
        for buffer, group in by_buffer(accesses(part)).items():
            users.setdefault(buffer, []).append((part, group))
    for groups in users.values():
        every = [access for _, group in groups for access in group]
        if (
            len(groups) == 1
            or not any(access.is_write for access in every)
            or owned_loops(every, [var], facts)
        ):
            continue
        for (a, earlier), (b, later) in combinations(groups, 2):
            verdict = dependence_between(earlier, later, [var], facts)
            if not isinstance(verdict, Independent):
                raise Obstacle(
                    f"An iteration of {_name(b)} depends on another iteration of {_name(a)}. {verdict.describe()}"
                )


def move_before(func: PrimFunc, block: str, other: str) -> PrimFunc:
    """Moves the nest of `block` to just before the sibling nest that holds `other`.

    Legal when it shares no buffer that is written with the statements that it passes.
    """
    with refusing("move", find_block(func, block)):
        return _moved(func, block, other)


def _moved(func: PrimFunc, block: str, other: str) -> PrimFunc:
    inner, goal = find_block(func, block), find_block(func, other)
    depth = shared_depth(inner, [goal])
    site, target = inner.ancestor(depth), goal.ancestor(depth).position
    if site.position == target:
        raise Obstacle(f"It is not in a sibling nest of block `{other}`.")
    body = list(site.siblings)
    pairs = [(passed, site.stmt) for passed in body[target : site.position]]
    pairs += [(site.stmt, passed) for passed in body[site.position + 1 : target]]
    for earlier, later in pairs:
        if (why := _must_follow(earlier, later)) is not None:
            raise Obstacle(why)
    body.insert(target - (site.position < target), body.pop(site.position))
    return site.with_siblings(tuple(body))
