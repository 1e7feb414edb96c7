"""Primitives that reshape loops: split, fuse, reorder and add_unit_loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, takewhile
from numbers import Integral

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.memory.dependence import Independent, reversed_dependence
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.reduction_loops import may_be_empty, reduce_loops
from looprules.errors import ScheduleError
from looprules.primitives.support.build_nest import new_loop, outer_variables, rebind
from looprules.primitives.support.privatization import accumulators, atomic_targets, scratch
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.reorder_checks import has_init_first
from looprules.primitives.support.sites import Site, find_block, find_loop
from looprules.tir.build import all_of, binary, ceildiv, const, index, product
from looprules.tir.nests import unflatten, wrap
from looprules.tir.nodes import TRUE, Block, Expr, Loop, PrimFunc, Stmt, Var
from looprules.tir.operators import Operators
from looprules.tir.signature import symbols
from looprules.tir.visit import blocks, buffers_read, variables


def split(
    func: PrimFunc,
    loop: Var,
    factors: Sequence[Expr | int | None],
    shift: Expr | int | None = None,
    names: Sequence[str] = (),
    disable_predication: bool = False,
) -> tuple[PrimFunc, list[Var]]:
    """Replaces a loop by a nest with the extents `factors`, of which one may be None: as many as needed.

    The old variable is the position in that nest less `shift`, which lies between 0 and a constant. Positions
    outside the old range are skipped by a predicate. Legal when the nest is proved to be large enough.
    """
    site = find_loop(func, loop)
    old, facts = site.stmt, site.facts
    with refusing("split", site):
        _require_plain(old, old)
        if isinstance(shift, bool):
            raise Obstacle("The third argument is `shift`. Give `preserve_unit_iters` by keyword.")
        if isinstance(names, str) or not isinstance(names, Sequence) or not all(map(_is_name, names)):
            raise Obstacle(f"`names` must be a list of strings, one for each factor, not {names!r}.")
        offset = _argument(site, 0 if shift is None else shift, "shift")
        least, room = facts.bounds(offset)
        if least is None or least < 0 or room is None:
            raise Obstacle(f"The shift `{offset}` must be proved to lie between 0 and a constant.")
        extents = _extents(site, factors, old.extent + room, facts)
        names = names or [f"{old.var.name}_{n}" for n in range(len(extents))]
        if len(names) != len(extents):
            raise Obstacle("Give a name for each factor, or none.")
        fits = facts.equal(product(extents), old.extent)
        if disable_predication and not fits:
            raise Obstacle(
                f"It needs a predicate: {product(extents)} iterations are not proved to be {old.extent}. "
                "Leave out disable_predication, or assume that the factors divide the size."
            )
    loops = [new_loop(name, extent) for name, extent in zip(names, extents, strict=True)]
    value = sum((new.var * product(extents[n + 1 :]) for n, new in enumerate(loops)), index(0)) - offset
    guard = all_of((value >= 0 if room else TRUE, TRUE if fits else value < old.extent))
    body = rebind(site, loops, old.body, {old.var: value}, guard)
    return site.replace(*wrap(loops, body)), [new.var for new in loops]


def _is_name(name: object) -> bool:
    return isinstance(name, str) and bool(name)


def _extents(
    site: Site[Loop], factors: Sequence[Expr | int | None], needed: Expr, facts: Facts
) -> list[Expr]:
    if not isinstance(factors, Sequence) or not factors or sum(factor is None for factor in factors) > 1:
        raise Obstacle("Give a list of factors, of which at most one is None.")
    given = [None if factor is None else _argument(site, factor, "factor") for factor in factors]
    known = [factor for factor in given if factor is not None]
    inferred = len(known) < len(given)
    for factor in known:
        # A symbolic factor may be 0, as an extent may, unless it has to be divided by.
        if not facts.prove(factor >= (1 if inferred or not variables(factor) else 0)):
            raise Obstacle(f"The factor `{factor}` is not proved to be positive.")
    if not inferred and not facts.prove(product(known) >= needed):
        raise Obstacle(
            f"The factors make {product(known)} iterations, which is not proved to cover {needed}. "
            "Leave one factor as None, or assume a bound on the size."
        )
    return [facts.simplify_index(ceildiv(needed, product(known))) if f is None else f for f in given]


def _argument(site: Site[Loop], value: Expr | int, role: str) -> Expr:
    expr = index(int(value)) if isinstance(value, Integral) else value
    if isinstance(expr, int) or not isinstance(expr, Operators) or not is_index(expr):
        raise Obstacle(f"The {role} `{value}` is not an integer or an index expression.")
    visible = {*symbols(site.func), *outer_variables(site), *variables(site.stmt.extent)}
    for var in variables(expr):
        if var not in visible:
            raise Obstacle(
                f"The {role} uses `{var.name}`, which is neither a size nor an outer loop's variable."
            )
    return expr


def _require_plain(loop: Loop, outermost: Loop) -> None:
    if loop.kind != "serial" or loop.annotations:
        raise Obstacle(f"Loop `{loop.var.name}` is bound, marked or annotated. Do that after reshaping it.")
    _require_steady(loop, outermost)


def _require_steady(loop: Loop, outermost: Loop) -> None:
    for buffer in buffers_read(loop.extent):
        if buffer in footprint(outermost).writes:
            raise Obstacle(f"The extent of `{loop.var.name}` reads `{buffer.name}`, which the nest changes.")


def fuse(func: PrimFunc, *loops: Var, name: str | None = None) -> tuple[PrimFunc, Var]:
    """Replaces directly nested loops, given outermost first, by one that visits the same points in order."""
    if not loops:
        raise ScheduleError("fuse needs at least one loop; add_unit_loop makes one for a block that has none")
    site = find_loop(func, loops[0])
    chain, facts = [find_loop(func, var).stmt for var in loops], site.facts
    with refusing("fuse", site):
        if name is not None and not _is_name(name):
            raise Obstacle(f"`name` must be a string that is not empty, not {name!r}.")
        for outer, inner in pairwise(chain):
            if len(outer.body) != 1 or outer.body[0] is not inner:
                raise Obstacle(
                    f"`{inner.var.name}` is not the only statement directly in `{outer.var.name}`."
                )
            if not set(loops).isdisjoint(variables(inner.extent)) or buffers_read(inner.extent):
                raise Obstacle(f"The extent of `{inner.var.name}` may change from one iteration to the next.")
        for loop in chain:
            _require_plain(loop, chain[0])
        for block in blocks(chain[-1].body):
            if may_be_empty(block, facts) and 0 < len(reduce_loops(block, loops)) < len(_bound(block, loops)):
                raise Obstacle(
                    f"Block `{block.name}` must store its init even if its reduction is empty, "
                    "so its spatial and reduce loops have to stay apart."
                )
    extents = [loop.extent for loop in chain]
    doubtful = [extent for extent in extents if not facts.prove(extent >= 0)]
    if len(doubtful) > 1:  # Two negative extents would make a positive one.
        extents = [binary("max", extent, 0) if extent in doubtful else extent for extent in extents]
    name = name or "_".join([*(var.name for var in loops), "fused"])
    fused = new_loop(name, facts.simplify_index(product(extents)))
    var = fused.var
    # The leading digit needs no remainder, and with one the digits would not tell padded iterations apart.
    units = len(list(takewhile(lambda extent: facts.prove(extent <= 1), extents[:-1])))
    digits = [*(const(0, loop.dtype) for loop in loops[:units]), *unflatten(var, extents[units:])]
    values = dict(zip(loops, digits, strict=True))
    return site.replace(replace(fused, body=rebind(site, [fused], chain[-1].body, values, TRUE))), var


def _bound(block: Block, loops: Sequence[Var]) -> set[Var]:
    """Those of `loops` that the bindings of `block` use."""
    return {var for it in block.iters for var in variables(it.value) if var in loops}


def reorder(func: PrimFunc, *loops: Var) -> PrimFunc:
    """Puts `loops` in the order given, in the places that they hold now. Loops between them stay.

    Legal when they lie on a chain of loops that hold nothing else, and no two accesses to an element, one of
    them a write, change places, other than the updates of a reduction whose order does not matter.
    """
    found = sorted((find_loop(func, var) for var in loops), key=lambda site: len(site.parents))
    if not found:
        return func
    top, bottom = found[0], found[-1]
    with refusing("reorder", top):
        if len(set(loops)) < len(loops):
            raise Obstacle("A loop is given twice.")
        if not all(site.holds(bottom) for site in found):
            raise Obstacle("The loops are not nested in one another.")
        old: list[Loop] = []
        for stmt in bottom.parents[len(top.parents) :]:
            if not isinstance(stmt, Loop) or len(stmt.body) > 1:
                raise Obstacle(
                    "Other statements stand between the loops. Only a single chain can be reordered."
                )
            old.append(stmt)
        old.append(bottom.stmt)
        by_var, wanted = {loop.var: loop for loop in old}, iter(loops)
        new = [by_var[next(wanted)] if loop.var in loops else loop for loop in old]
        if all(a is b for a, b in zip(old, new, strict=True)):
            return func
        for n, loop in enumerate(new):
            _require_steady(loop, top.stmt)
            for inner in new[n + 1 :]:
                if inner.var in variables(loop.extent):
                    raise Obstacle(f"The extent of `{loop.var.name}` depends on `{inner.var.name}`.")
            passed = (
                [x for x in old[: old.index(loop)] if x not in new[:n]] if buffers_read(loop.extent) else []
            )
            if not all(top.facts.prove(x.extent >= 1) for x in passed):
                raise Obstacle(
                    f"The extent of `{loop.var.name}` is loaded, so it cannot leave a loop that may be empty."
                )
        (nest,) = wrap(new, bottom.stmt.body)
        _require_same_result(top, nest, [loop.var for loop in old], [loop.var for loop in new])
    return top.replace(nest)


def _require_same_result(top: Site[Loop], nest: Stmt, old: list[Var], new: list[Var]) -> None:
    facts = top.facts
    swapped = [var for n, var in enumerate(new) if set(old[: old.index(var)]) != set(new[:n])]
    free, doubt = accumulators(top, lambda block: len(reduce_loops(block, swapped)) > 1)
    for block in {block.name: block for block in free.values()}.values():
        if not has_init_first(find_block(top.replace(nest), block.name)):
            raise Obstacle(f"In this order block `{block.name}` could make an update before its init.")
    any_order = {*free, *atomic_targets(top.stmt)}
    verdict = reversed_dependence(top.stmt, old, new, facts, ignore=any_order)
    if not isinstance(verdict, Independent):
        verdict = reversed_dependence(top.stmt, old, new, facts, ignore={*any_order, *scratch(top, old[-1])})
    if not isinstance(verdict, Independent):
        raise Obstacle(f"Two accesses to one element could change places. {verdict.describe()}{doubt}")


def add_unit_loop(func: PrimFunc, target: str | Var) -> tuple[PrimFunc, Var]:
    """Wraps a block or a loop in a loop of one iteration."""
    site: Site[Stmt] = find_loop(func, target) if isinstance(target, Var) else find_block(func, target)
    var = Var("u")
    return site.replace(Loop(var, index(1), (site.stmt,))), var
