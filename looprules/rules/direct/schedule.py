"""Turns a direct convolution and a plan into a kernel.

At each step a thread loads a box of each operand into registers, in vectors, and multiplies all that it can of them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from looprules.analysis.arith.facts import function_facts
from looprules.primitives.checks import why_not_cache_operands, why_not_skip_zero_steps
from looprules.primitives.handles import BlockRef, LoopRef
from looprules.primitives.schedule import Schedule
from looprules.rules.direct.plan import Box, DirectPlan, Sides, box_of, outputs_of, sides_of
from looprules.rules.direct.planner import lanes_follow_sum
from looprules.rules.engine.loop_helpers import extent, fuse, loops_of, split, unroll
from looprules.rules.gemm.epilogues import clear_the_way, fuse_epilogues
from looprules.rules.gemm.match import Operand, Product
from looprules.tir.annotations import MIN_BLOCKS, UNROLL_FACTOR
from looprules.tir.build import index
from looprules.tir.nodes import Var
from looprules.tir.visit import loads, stores, substitute, variables


def schedule_direct(sch: Schedule, product: Product, plan: DirectPlan) -> list[str]:
    """Returns the epilogues that it fused."""
    sides, block = sides_of(plan, product), sch.get_block(product.stage.name)
    clear_the_way(sch, block.name)
    outputs, follows_sum = outputs_of(product), lanes_follow_sum(product)
    spatial, summed = loops_of(sch, block, outputs, product.depth)
    steps, terms = _cut(sch, summed, product.depth, sides)
    if plan.steps:
        part, step = _share_steps(sch, steps, plan.steps, follows_sum)
        block = sch.rfactor(part, -1 if follows_sum else 0)
    else:
        step = fuse(sch, steps, "step")
    tiles, own = _cut(sch, spatial, outputs, sides)
    if plan.steps:
        tiles.insert(len(tiles) if follows_sum else 0, part)
    inner = terms | own
    sch.reorder(*tiles, step, *inner.values())
    grid, thread = split(sch, fuse(sch, tiles, "tile"), block=None, thread=plan.threads)
    sch.bind(grid, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")

    boxes = [box_of(product, operand.value) for operand in product.operands]
    for shares in (True, False):
        layouts = [
            _layout(x, box, sides, inner, shares) for x, box in zip(product.operands, boxes, strict=True)
        ]
        if why_not_cache_operands(sch, block, step, layouts, "local") is None:
            break
    copies = sch.cache_operands(block, step, layouts, "local")
    clear, store = sch.cache_accumulator(block, step)
    for copy, box in zip(copies, boxes, strict=True):
        _in_vectors(sch, copy, sch.get_loops(copy)[3:], box.vector(sides))
    unroll(sch, *sch.get_loops(clear)[2:], *inner.values())
    sch.annotate(step, UNROLL_FACTOR, 1)
    last = [step, *inner.values()][-1]
    if product.skips and why_not_skip_zero_steps(sch, block, last) is None:
        sch.skip_zero_steps(block, last)
    if plan.resident:
        sch.annotate(grid, MIN_BLOCKS, plan.resident)
    _in_vectors(sch, store, sch.get_loops(store)[2:], _result_vector(product, sides, plan))
    return fuse_epilogues(sch, store)[1]


def _cut(
    sch: Schedule, loops: Sequence[LoopRef], iterators: Sequence[Var], sides: Sides
) -> tuple[list[LoopRef], dict[Var, LoopRef]]:
    """The loops over tiles or steps, and for each iterator that has one, the loop within those."""
    outer, inner = list(loops), {}
    for n, var in enumerate(iterators):
        if sides[var] > 1:
            outer[n], inner[var] = sch.split(loops[n], [None, sides[var]], names=["tile", loops[n].var.name])
    sch.reorder(*outer, *inner.values())
    return outer, inner


def _share_steps(
    sch: Schedule, steps: list[LoopRef], count: int, follows_sum: bool
) -> tuple[LoopRef, LoopRef]:
    """Loops over the parts of a sum, and over the `count` steps of each."""
    across = steps[-1:] if follows_sum and len(steps) > 1 else []
    part, step = split(sch, fuse(sch, steps[: len(steps) - len(across)], "step"), part=None, step=count)
    sch.reorder(part, *across, step)
    return fuse(sch, [part, *across], "part"), step


def _layout(
    operand: Operand, box: Box, sides: Sides, inner: Mapping[Var, LoopRef], shares: bool
) -> list[LoopRef | list[LoopRef]]:
    """As in memory. If it `shares`, the pixels and the taps of overlapping windows have one dimension."""
    left = {var: loop for var, loop in inner.items() if var in variables(operand.value)}
    layout: list[LoopRef | list[LoopRef]] = []
    for subscript in box.subscripts:
        loops = [left.pop(var) for var in subscript.steps if var in left]
        layout += [loops] if shares and len(loops) == 2 and subscript.shares(sides) else loops
    return [*left.values(), *layout]


def _result_vector(product: Product, sides: Sides, plan: DirectPlan) -> int:
    """The sums are wider than what an epilogue stores, so their own vectors may be too short for it."""
    if plan.steps and lanes_follow_sum(product):
        return 1
    last = box_of(product, product.terms[0].target).subscripts[-1]
    return last.count(sides)


def _in_vectors(sch: Schedule, copy: BlockRef, loops: list[LoopRef], vector: int) -> None:
    """Writes out the `loops` of a copy to or from registers, with those along a row in aligned vectors."""
    block = sch.get(copy)
    store = stores(block)[0]
    element = max(
        (store.target, *loads(store.value)), key=lambda x: (x.buffer.scope == "global", len(variables(x)))
    )
    subscripts = [substitute(i, block.bindings) for i in element.indices]
    last = next((i for i in reversed(subscripts) if variables(i)), index(0))
    row = [loop for loop in loops if loop.var in variables(last)]
    if vector == 1 or not row or row != loops[-len(row) :]:
        unroll(sch, *loops)
        return
    # The shift makes vectors start at aligned addresses, whichever element the row starts at.
    start = function_facts(sch.func).terms(last)[1] % vector
    run = fuse(sch, row, "run")
    if start or extent(sch, run) != vector:
        step, run = sch.split(run, [None, vector], start, ["vector", "element"])
        sch.unroll(step)
    unroll(sch, *loops[: -len(row)])
    sch.vectorize(run)
