"""distribute_scan: loop fission of a recurrence in which some state only follows the rest."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from looprules.analysis.patterns.assignments import assign_together, reads_any
from looprules.analysis.patterns.match_scan import find_merge
from looprules.primitives.recurrence.scan_stage import given_state, scan_at
from looprules.primitives.support.names import fresh_nest, new_block_name, new_buffer_name
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import find_block
from looprules.tir.nodes import Block, Buffer, Expr, Load, PrimFunc


def distribute_scan(func: PrimFunc, block: str) -> tuple[PrimFunc, str]:
    """Scans the state that leads in a block of its own, which is returned, and keeps its value at each step.

    So `total += x; count += total < bar` becomes a running sum and a count. Legal for a scan whose update has
    no associative merge as a whole, but has one for each layer of its state.
    """
    site = find_block(func, block)
    old, top = site.stmt, site.ancestor(0)
    with refusing("distribute the scan of", site):
        scan = scan_at(site)
        if scan.merge:
            raise Obstacle("Its update has an associative merge as it is.")
        if not all(top.facts.prove(it.extent >= 0) for it in old.iters):
            raise Obstacle("An extent may be negative, so the values of its steps would have no shape.")
        starts = dict(zip(scan.targets, scan.init or scan.targets, strict=True))
        leading, *_ = _layers(dict(zip(scan.targets, scan.updates, strict=True)), starts)

    kept: dict[Load, Load] = {}
    for target in leading:
        name = new_buffer_name(func, f"{target.buffer.name}_before")
        buffer = Buffer(name, tuple(it.extent for it in old.iters), target.dtype)
        func = replace(func, temps=(*func.temps, buffer))
        kept[target] = Load(buffer, tuple(it.var for it in old.iters))
    keep = assign_together(list(kept.values()), list(leading))

    def init_of(*, leads: bool) -> tuple[list[Load], list[Expr]]:
        chosen = [e for e, start in starts.items() if (e in leading) == leads and start != e]
        return chosen, [starts[target] for target in chosen]

    first = Block(
        new_block_name(func, f"{block}_scan"),
        old.iters,
        (*keep, *assign_together(list(leading), list(leading.values()))),
        assign_together(*init_of(leads=True)),
    )
    second = replace(old, init=assign_together(*init_of(leads=False)), body=given_state(old.body, kept))
    return replace(top, func=func).replace(fresh_nest(first), fresh_nest(second)), first.name


def _layers(updates: Mapping[Load, Expr], starts: Mapping[Load, Expr]) -> list[dict[Load, Expr]]:
    """The updates in groups, each of which has a merge once the groups before it are known."""
    if find_merge(updates, {target: starts[target] for target in updates}):
        return [dict(updates)]
    closures = [_needed_by(target, updates) for target in updates]
    for layer in sorted(closures, key=len, reverse=True):
        if len(layer) < len(updates) and find_merge(layer, {target: starts[target] for target in layer}):
            return [layer, *_layers({t: new for t, new in updates.items() if t not in layer}, starts)]
    names = ", ".join(f"`{target.buffer.name}`" for target in updates)
    raise Obstacle(f"The update of {names} has no known associative merge.")


def _needed_by(target: Load, updates: Mapping[Load, Expr]) -> dict[Load, Expr]:
    needed = [target]
    for reader in needed:
        needed += [other for other in updates if other not in needed and reads_any(updates[reader], [other])]
    return {other: new for other, new in updates.items() if other in needed}
