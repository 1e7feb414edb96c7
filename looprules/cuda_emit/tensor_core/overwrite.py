"""Dead store elimination for sums that are cleared just before a wgmma, whose first instruction can overwrite."""

from __future__ import annotations

from looprules.analysis.arith.facts import Facts
from looprules.cuda_emit.threads.accesses import touches
from looprules.tir.build import const, product
from looprules.tir.nodes import TRUE, Body, Buffer, Stmt
from looprules.tir.visit import buffers_written, stores, variables


def without_clearing(before: Body, products: Stmt, facts: Facts) -> tuple[Body, list[Buffer]]:
    """`before` without the nests that only zero the sums of `products`, and those sums."""
    fresh = []
    for sums in buffers_written(products):
        users = [s for s in before if any(touch.element.buffer is sums for touch in touches((s,), Facts()))]
        if not users or [store.value for store in stores(users[-1])] != [const(0, sums.dtype)]:
            continue
        if all(_stores_all_of(sums, nest, facts) for nest in (users[-1], products)):
            before = tuple(stmt for stmt in before if stmt is not users[-1])
            fresh.append(sums)
    return before, fresh


def _stores_all_of(buffer: Buffer, nest: Stmt, facts: Facts) -> bool:
    """Whether one store reaches each element, at one point of the loops in its indices, and can overwrite it."""
    writes = [touch for touch in touches((nest,), facts) if touch.writes and touch.element.buffer is buffer]
    if len(writes) != 1 or writes[0].guard != TRUE:
        return False
    write = writes[0]
    moving = [loop for loop in write.loops if loop.var in variables(write.element)]
    return (
        all(facts.prove(loop.extent > 0) for loop in write.loops)
        and len(write.inverse(moving, facts).values) == len(moving)
        and facts.equal(product(loop.extent for loop in moving), product(buffer.shape))
    )
