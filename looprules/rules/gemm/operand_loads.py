"""Brings an operand's tile to shared memory: by TMA, by cp.async or through registers, whichever fits."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from looprules.analysis.patterns.contraction.match_contraction import peel_zeros
from looprules.analysis.patterns.intrinsics.match_intrinsic import ASYNC_COPY, BULK_COPY, match_intrinsic
from looprules.primitives.cache.product import padded
from looprules.primitives.handles import BlockRef, LoopRef
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import find_block, find_loop
from looprules.rules.engine.loop_helpers import Tiling, bind_warps, extent, split
from looprules.rules.gemm.match import Product
from looprules.rules.gemm.plan import ProductPlan
from looprules.target import VECTOR_BYTES, WARP, Target
from looprules.tir.annotations import UNROLL_FACTOR
from looprules.tir.build import all_of, flat_index
from looprules.tir.build import product as product_of
from looprules.tir.dtypes import DType
from looprules.tir.nests import ranges_of, wrap
from looprules.tir.nodes import Binary, Buffer, Load, Store, Var
from looprules.tir.strides import offset_of
from looprules.tir.visit import stores, subexprs, substitute, substitute_body, variables


def why_not_tma(product: Product, plan: ProductPlan) -> str | None:
    """Why TMA cannot load the operands in the tiles of `plan`, if it cannot."""
    if plan.engine != "fma" and not (product.can_transpose or all(x.along_sum for x in product.operands)):
        return "tensor cores take this type only in rows that run along the sum"
    product = product.tiled_by(plan)
    ranges = product.stage.ranges

    def tiled(iterators: Sequence[Var], side: int) -> Tiling:
        return Tiling.of({var: ranges[var] for var in iterators}, side, product.stage.outside)

    rows = [tiled([var], side) for var, side in zip(product.rows, plan.patch or (), strict=False)]
    sides = {True: rows or [tiled(product.rows, plan.rows)], False: [tiled(product.columns, plan.columns)]}
    step = tiled(product.depth[plan.fixed(len(product.depth)) :], plan.depth)
    for operand in (x for x in product.operands if not (x.is_left and product.codes)):
        side = sides[operand.is_left]
        dimensions = [side, [step]] if operand.along_sum else [[step], side]
        tilings = [*dimensions[0], *dimensions[1]]
        values = {var: value for tiling in tilings for var, value in tiling.values.items()}
        facts = product.stage.outside.with_loops(
            {var: n for var, n in ranges.items() if var not in values} | ranges_of(t.tile for t in tilings)
        )
        if product.skips:  # The steps in which these fail are left out.
            tests = peel_zeros(operand.value)[0]
            facts = facts.assuming(
                all_of(test for test in tests if values.keys().isdisjoint(variables(test)))
            )
        loops = [tiling.within for tiling in tilings]
        inside = facts.with_loops(ranges_of(loops))
        edge = [part for tiling in side if not inside.prove(part := tiling.inside)]
        value = padded(inside.simplify(substitute(operand.value, values)), edge, [step.inside], inside)
        extents = [[tiling.within.extent for tiling in each] for each in dimensions]
        tile = Buffer("tile", tuple(map(product_of, extents)), value.dtype, "shared")
        at = (
            flat_index([t.within.var for t in each], n) for each, n in zip(dimensions, extents, strict=True)
        )
        copy = replace(loops[0], body=wrap(loops[1:], (Store(tile, tuple(at), value),)))
        if isinstance(why := match_intrinsic(BULK_COPY, copy, facts, {}), str):
            return why
    return None


def box_loop(sch: Schedule, copy: BlockRef, patch: tuple[int, ...] | None) -> LoopRef:
    """The outermost of the loops that copy a tile, after giving each side of `patch` a loop of its own."""
    row = sch.get_loops(copy)[-2]
    return sch.split(row, patch)[0] if patch and extent(sch, row) == math.prod(patch) else row


def copy_by_threads(
    sch: Schedule,
    copy: BlockRef,
    step: LoopRef | None,
    warps: int,
    target: Target,
    bind: Callable[[Schedule, LoopRef, LoopRef], None] = bind_warps,
) -> None:
    """Asynchronously where the operand is stored as it is used, and else by way of registers.

    `step` is the loop that is to be pipelined, if the copy lies in one.
    """
    item = stores(sch.get(copy))[0].buffer.dtype.bytes
    row, column = sch.get_loops(copy)[-2:]
    widest = math.gcd(VECTOR_BYTES // item, extent(sch, column) or 1)
    counts = [
        count for count in (widest, widest // 2, widest // 4) if count * item >= 4 and target.has_async_copy
    ]
    count = next((count for count in counts if _can_be_async(sch, column, count)), None)
    scattered = not count and _is_scattered(sch, copy, column)
    # Dozens of 64-bit divisions, written out, take NVRTC half a minute.
    is_rolled = scattered and _divides_by_unbounded(sch, copy)
    column, vector = split(sch, column, column=None, element=1 if scattered else count or widest)
    turn, warp, lane = split(sch, sch.fuse(row, column), turn=None, warp=warps, lane=WARP)
    sch.reorder(warp, lane, turn)
    bind(sch, warp, lane)
    if is_rolled:
        sch.annotate(turn, UNROLL_FACTOR, 1)
        return
    sch.unroll(turn)
    if count:
        sch.tensorize(vector, ASYNC_COPY)
    else:
        sch.vectorize(vector)
        if step:
            sch.cache_loads(copy, step, "global", "local")


def _is_scattered(sch: Schedule, copy: BlockRef, column: LoopRef) -> bool:
    """Whether a plain copy jumps about along a row. A lane for each column then works out each jump once."""
    site = find_block(sch.func, copy.name)
    value = peel_zeros(stores(site.stmt)[0].value)[1]
    if not isinstance(value, Load):
        return False
    address = substitute(offset_of(value), site.stmt.bindings)
    return any(
        term is not column.var and column.var in variables(term) for term in site.facts.terms(address)[0]
    )


def _divides_by_unbounded(sch: Schedule, copy: BlockRef) -> bool:
    site = find_block(sch.func, copy.name)
    parts = subexprs(substitute(stores(site.stmt)[0].value, site.stmt.bindings))
    divisors = {part.b for part in parts if isinstance(part, Binary) and part.op in ("//", "%")}
    return not all(site.facts.fits(n, DType.INT32) for n in divisors if site.facts.is_index(n))


def _can_be_async(sch: Schedule, column: LoopRef, count: int) -> bool:
    """Whether each `count` iterations of `column` are one cp.async."""
    site = find_loop(sch.func, column.var)
    vectors = Tiling.of({column.var: site.stmt.extent}, count, site.facts)
    vector = replace(vectors.within, body=substitute_body(site.stmt.body, vectors.values))
    return not isinstance(match_intrinsic(ASYNC_COPY, vector, site.facts.inside(vectors.tile), {}), str)
