"""Primitives that remove a block: inlining it into its consumers, or dropping a dead one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from looprules.analysis.index_maps.inverse import inverse_of
from looprules.analysis.memory.accesses import accesses
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.numerics.integer_overflow import as_loaded
from looprules.analysis.patterns.assignments import net_updates
from looprules.primitives.support.cleanup import block_facts, replace_loads
from looprules.primitives.support.def_use import (
    Window,
    drop_unused,
    name_of,
    outside,
    readers,
    require_same_iteration,
    require_sole_writer,
)
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import Site, find_block
from looprules.tir.build import as_int, index
from looprules.tir.nodes import Assert, Block, Expr, Load, PrimFunc
from looprules.tir.visit import buffers_read, declared_variables, statements, substitute, variables


def compute_inline(func: PrimFunc, block: str) -> PrimFunc:
    """Computes what `block` stores wherever it is loaded, and removes the block and its temporaries.

    Legal when the block is the only writer of those temporaries, each value is a function of the element's
    indices, and nothing that it reads changes before the last consumer has run.
    """
    site = find_block(func, block)
    with refusing("inline", site):
        return _inlined(site)


def _inlined(site: Site[Block]) -> PrimFunc:
    func, updates = site.func, elementwise_updates(site.stmt)
    buffers = [target.buffer for target in updates]
    inputs = list(dict.fromkeys(buffer for value in updates.values() for buffer in buffers_read(value)))
    for buffer in buffers:
        require_sole_writer(site, buffer)
        if buffer in inputs:
            raise Obstacle(f"What it leaves in `{buffer.name}` depends on what was there before.")
    window = Window.between(site, outside(site, (r for buffer in buffers for r in readers(func, buffer))))
    require_same_iteration(window, buffers)
    facts = block_facts(site.stmt, func)
    formulas = {
        target.buffer: _formula(
            site, window, target, as_loaded(value, target.buffer, window.stmts[1:], facts)
        )
        for target, value in updates.items()
    }

    def inline(load: Load) -> Expr:
        return formulas[load.buffer](load.indices)

    stmts = tuple(replace_loads(stmt, buffers, inline, func) for stmt in window.stmts[1:])
    Window(window.first, (window.stmts[0], *stmts)).require_unchanged(inputs)
    body, start = window.first.siblings, window.first.position + 1
    func = window.first.with_siblings(body[:start] + stmts + body[start + len(stmts) :])
    return drop_unused(find_block(func, site.stmt.name).replace(), buffers)


def elementwise_updates(block: Block) -> Mapping[Load, Expr]:
    """The value that one instance of `block` leaves in each element that it stores."""
    if any(it.kind == "reduce" and as_int(it.extent) != 1 for it in block.iters):
        raise Obstacle("It is a reduction: an element's value takes many instances to make.")
    updates = net_updates(block.init + block.body)
    if not updates:
        raise Obstacle(
            "Its body is not a plain sequence of stores: it must store one element of each buffer, with no loop."
        )
    return updates


def _formula(
    site: Site[Block], window: Window, target: Load, value: Expr
) -> Callable[[Sequence[Expr]], Expr]:
    """The value of the element at any indices, in terms of variables that its consumers can see."""
    block = site.stmt
    hidden = set(declared_variables(window.stmts[:1]))
    ranges = block.ranges
    inverse = inverse_of(target.indices, ranges, window.facts, varying=hidden - ranges.keys())
    units = {var: index(0) for var, extent in ranges.items() if as_int(extent) == 1}
    for var in variables(value):
        if var in hidden and var not in inverse.values and var not in units:
            raise Obstacle(
                f"Its value depends on `{var.name}`, which the indices of `{target}` do not determine."
            )
    return lambda indices: substitute(value, {**inverse.at(indices), **units})


def remove_dead(func: PrimFunc, block: str) -> PrimFunc:
    """Removes a block that writes only temporaries that nothing else reads."""
    site = find_block(func, block)
    with refusing("remove", site):
        _require_dead(site)
    return drop_unused(site.replace(), footprint(site.stmt).writes)


def _require_dead(site: Site[Block]) -> None:
    if any(isinstance(stmt, Assert) for stmt in statements(site.stmt)):
        raise Obstacle("It holds an assertion.")
    for buffer in dict.fromkeys(access.buffer for access in accesses(site.stmt) if access.is_write):
        if buffer in site.func.params:
            raise Obstacle(f"It writes the parameter `{buffer.name}`.")
        for other in outside(site, readers(site.func, buffer)):
            raise Obstacle(f"`{buffer.name}` is read by {name_of(other)}.")
