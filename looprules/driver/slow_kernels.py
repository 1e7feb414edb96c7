"""What `build` says of kernels that are right but slow. The messages are cached with the program."""

from __future__ import annotations

from collections.abc import Iterator

from looprules.analysis.arith.facts import function_facts
from looprules.primitives.support.sites import find_block
from looprules.rules.engine.apply import Decision
from looprules.rules.fallback import Fallback
from looprules.tir.build import product
from looprules.tir.nests import loop_chain
from looprules.tir.nodes import PrimFunc
from looprules.tir.visit import blocks

# One thread takes tens of microseconds over this many terms, which is longer than a whole good kernel.
LARGE_REDUCTION = 1024


def slow_kernel_warnings(func: PrimFunc, decisions: list[Decision]) -> Iterator[str]:
    facts = function_facts(func)
    for decision in decisions:
        if not isinstance(decision.rule, Fallback):
            continue
        nest = find_block(func, decision.launches[0]).ancestor(0).stmt
        serial = product(loop.extent for loop in loop_chain(nest)[0] if not loop.thread)
        for block in blocks(nest):
            moving = [it.extent for it in block.iters if it.kind != "spatial"]
            if moving and any(
                (facts.bounds(n)[1] or 0) >= LARGE_REDUCTION for n in (serial, product(moving))
            ):
                reasons = "".join(f"\n  {type(rule).__name__}: {why}" for rule, why in decision.declined)
                yield (
                    f"block `{block.name}` of `{func.name}` is a large reduction, and Fallback gives each of its "
                    f"results to one thread, which is slow{reasons}"
                )
