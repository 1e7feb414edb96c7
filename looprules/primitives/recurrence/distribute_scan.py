"""distribute_scan: loop fission of a recurrence in which some state only follows the rest."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from looprules.analysis.patterns.assignments import assign_together, reads_any
from looprules.analysis.patterns.match_scan import Scan, find_merge
from looprules.analysis.patterns.merge import Merge
from looprules.primitives.recurrence.scan_stage import given_state, scan_at
from looprules.primitives.support.def_use import new_temp
from looprules.primitives.support.names import fresh_nest, new_block_name
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import find_block
from looprules.tir.nodes import Block, Expr, Load, PrimFunc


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
        starts = scan.starts
        if not (layers := layers_of(scan)):
            raise Obstacle("Some of its state has no known associative merge, even if the rest is known.")
        leading = layers[0][0]

    kept: dict[Load, Load] = {}
    for target in leading:
        func, kept[target] = new_temp(func, f"{target.buffer.name}_before", old.iters, target.dtype)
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


def layers_of(scan: Scan) -> list[tuple[dict[Load, Expr], Merge]]:
    """The updates in groups, each with the merge that it has once those before it are known, if all have one."""
    updates = scan.steps
    starts = scan.starts
    layers = []
    while updates:
        closed = sorted(
            (updates, *(_needed_by(target, updates) for target in updates)), key=len, reverse=True
        )
        merges = (
            (layer, find_merge(layer, {target: starts[target] for target in layer})) for layer in closed
        )
        if (found := next(((layer, merge[0]) for layer, merge in merges if merge), None)) is None:
            return []
        layers.append(found)
        updates = {target: new for target, new in updates.items() if target not in found[0]}
    return layers


def _needed_by(target: Load, updates: Mapping[Load, Expr]) -> dict[Load, Expr]:
    needed = [target]
    for reader in needed:
        needed += [other for other in updates if other not in needed and reads_any(updates[reader], [other])]
    return {other: new for other, new in updates.items() if other in needed}
