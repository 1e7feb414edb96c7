"""Any nest at all, correctly if slowly."""

from __future__ import annotations

from dataclasses import dataclass

from looprules.analysis.accesses import accesses
from looprules.analysis.dependence import Independent, dependence_between
from looprules.analysis.stages import loop_chain
from looprules.primitives.schedule import Schedule
from looprules.primitives.tree import find_block
from looprules.rules.base import Claim, Context, Declined, Rule
from looprules.tir.visit import blocks, loads, variables

THREADS = 256


@dataclass(frozen=True)
class Fallback(Rule):
    """One launch for a nest: a thread for each iteration of its independent loops, which runs the rest in order."""

    def claim(self, sch: Schedule, anchor: str, context: Context) -> Claim | Declined:
        site = find_block(sch.func, anchor).ancestor(0)
        loops, _ = loop_chain(site.stmt)
        found, own = accesses(site.stmt), {loop.var for loop in loops}
        handles = sch.get_loops(anchor)
        independent = [
            handle
            for loop, handle in zip(loops, handles, strict=False)
            if not (loads(loop.extent) or own & set(variables(loop.extent)))
            and isinstance(dependence_between(found, found, [loop.var], site.facts), Independent)
        ]
        if not independent:
            sch.bind(sch.add_unit_loop(handles[0] if handles else sch.get_block(anchor)), "blockIdx.x")
        else:
            reach = handles[: handles.index(independent[-1]) + 1]
            if reach != independent:
                sch.reorder(*independent, *(handle for handle in reach if handle not in independent))
            grid, thread = sch.split(sch.fuse(*independent), [None, THREADS], names=["tile", "thread"])
            sch.bind(grid, "blockIdx.x")
            sch.bind(thread, "threadIdx.x")
        return Claim(tuple(block.name for block in blocks(site.stmt)))
