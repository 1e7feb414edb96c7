"""TMA takes as long for a row of 32 bytes as for one of 128, so a tile has several narrow groups side by side.

Each group's channels are multiplied by its own filters only, so no zeros are added and no NaN can spread.
"""

from __future__ import annotations

from dataclasses import replace

from looprules.rules.gemm.match import Operand, Product, principal_load
from looprules.rules.gemm.operand_loads import why_not_tma
from looprules.rules.gemm.plan import ProductPlan, Shape
from looprules.rules.gemm.planner import candidate_plans
from looprules.target import CACHE_LINE, Target
from looprules.tir.nodes import Var

# What a group's channels and filters must be multiples of, for wgmma.
GRAIN = 16


def within_group(product: Product, operand: Operand) -> Var | None:
    """The iterator that runs on from one group to the next in `operand`: its channels, or its filters."""
    subscripts = (product.stage.facts.terms(i) for i in principal_load(operand.value).indices)
    own = (product.depth[-1], *(() if operand.is_left else product.columns))
    runs = {var: ({product.batch[-1]: product.size([var]), var: 1}, 0) for var in own}
    return next((var for terms in subscripts for var, run in runs.items() if terms == run), None)


def with_groups(shape: Shape, groups: int) -> Shape:
    """As if that many groups were one."""
    return replace(
        shape, batch=-(-shape.batch // groups), columns=shape.columns * groups, depth=shape.depth * groups
    )


def plan_groups(product: Product, shape: Shape, target: Target) -> ProductPlan | None:
    """One whose rows of the image are as long as a cache line allows, if that is several groups."""
    if not (shape.pixels and shape.bulk and product.batch):
        return None
    channels = product.size(product.depth[-1:])
    most, count = CACHE_LINE // (channels * shape.item_bytes), product.size(product.batch[-1:])
    for groups in (n for n in (4, 2) if n <= most and n < 2 * count):
        for plan in candidate_plans(with_groups(shape, groups), target):
            if why_no_groups(product, plan := replace(plan, groups=groups)) is None:
                return plan
    return None


def why_no_groups(product: Product, plan: ProductPlan) -> str | None:
    """Why a tile of `plan` cannot hold its `groups`."""
    if not (plan.bulk and plan.engine == "wgmma" and plan.warps[1] == plan.splits == 1 and not plan.patch):
        return "groups need wgmma and TMA, one warp across, no patch and no split-K"
    sizes = (*product.batch[-1:], *product.columns, *product.depth[-1:])
    is_plain = product.multiplies and all(x.value.dtype.is_half for x in product.operands)
    if not (is_plain and product.sliding and len(product.columns) == 1 and len(sizes) == 3):
        return "only a grouped convolution of 16-bit floats has groups"
    filters, channels = (product.size([var]) for var in sizes[1:])
    if not product.is_constant(sizes) or filters % GRAIN or channels % GRAIN:
        return f"the groups must be constant, and their widths multiples of {GRAIN}"
    if (plan.columns, plan.depth) != (plan.groups * filters, plan.groups * channels):
        return "its columns and its depth must be those of its groups together"
    if not all(within_group(product, operand) is not None for operand in product.operands):
        return "its groups must lie side by side in both operands"
    return why_not_tma(product, replace(plan, columns=filters, depth=channels))
