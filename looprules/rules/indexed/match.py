"""The nest that a rule for loaded indices starts from."""

from __future__ import annotations

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.memory.read_write_sets import footprint
from looprules.primitives.support.sites import find_block
from looprules.primitives.support.stages import last_fill
from looprules.tir.nodes import PrimFunc, Stmt


def past_fill(func: PrimFunc, anchor: str) -> Stmt:
    """The nest of `anchor`; or if that only fills a buffer, the next to use it, which may make the fill needless."""
    site = find_block(func, anchor).ancestor(0)
    for buffer in footprint(site.stmt).writes:
        if last_fill(buffer, (site.stmt,), function_facts(func)):
            users = (nest for nest in func.body[site.position + 1 :] if footprint(nest).touches(buffer))
            return next(users, site.stmt)
    return site.stmt
