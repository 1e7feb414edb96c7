"""Conv2d: a convolution as an implicit GEMM, in which one operand is read through a sliding window."""

from __future__ import annotations

from dataclasses import dataclass

from looprules.analysis.patterns.match_windows import windows_of
from looprules.primitives.schedule import Schedule
from looprules.rules.engine.loop_helpers import lay_out, loops_of, split, unroll
from looprules.rules.engine.rule import Claim, Context, Declined, Poorly, Rule, check_plan
from looprules.rules.gemm.epilogues import fuse_epilogues
from looprules.rules.gemm.match import Product, as_product, principal_load, product_again
from looprules.rules.gemm.plan import ProductPlan
from looprules.rules.gemm.planner import nearby_plans
from looprules.rules.gemm.regroup import split_groups, with_own_sums
from looprules.rules.gemm.rule import claim_product
from looprules.rules.reduction import Reduction
from looprules.rules.windows.planner import MAX_HELD
from looprules.rules.windows.tables import line_up_tables
from looprules.target import MAX_THREADS, VECTOR_BYTES
from looprules.tir.nodes import Var
from looprules.tir.visit import loads

# Terms of a sum that are written out, at most: a 7 x 7 window.
MAX_UNROLLED = 49
# A window that is too large for registers is loaded a line at a time, if a line has up to this many taps.
MAX_LINE = 11
# Sums that one thread of a weight gradient holds, at most; and the lines of pixels that it takes to fill a GPU.
MAX_SUMS, MIN_LINES = 50, 256


@dataclass(frozen=True)
class DirectPlan:
    """Each thread sums `vector` neighbouring outputs by itself."""

    threads: int = 128
    vector: int = 1


@dataclass(frozen=True, repr=False)
class Conv2d(Rule):
    """An implicit GEMM on Matmul's machinery. Grouped and depthwise ones get a thread for each output."""

    plan: ProductPlan | DirectPlan | None = None

    def __post_init__(self) -> None:
        check_plan(self, self.plan, ProductPlan, DirectPlan)

    def claim(self, sch: Schedule, anchor: str, context: Context) -> Claim | Declined:
        product = as_product(sch.func, anchor)
        if isinstance(product, str):
            return Declined(product)
        # A window of one pixel does not slide, and leaves only the ranks to go by.
        ranks = (len(load.indices) for operand in product.operands for load in loads(operand.value))
        if not product.slides and not len(product.terms[0].target.indices) == max(ranks) == 4:
            return Declined("it reads no image through a window")
        if not isinstance(self.plan, DirectPlan):
            product = split_groups(sch, product)
        if not product.rows and not product.columns:
            return Declined("neither operand is used more than once")
        is_direct = not (product.rows and product.columns)
        if is_direct and self.plan is None and not context.last_resort and (plan := _line_plan(product)):
            return _claim_by_lines(sch, product, plan)
        outputs, terms = product.size(_spatial(product)), product.size(product.depth)
        if not (product.rows and product.columns) and outputs < terms and not context.last_resort:
            return Poorly("it has few outputs, whose long sums should be shared among threads")
        if is_direct and not (self.plan or context.last_resort) and _shares_windows(product):
            return Poorly("its windows overlap, so a tile of outputs can share its loads", (Reduction,))
        if isinstance(self.plan, DirectPlan) or (self.plan is None and is_direct):
            if line_up_tables(sch, product.stage, context):
                product = product_again(sch.func, anchor)
            return _claim_directly(sch, product, self.plan or _direct_plan(product))
        return claim_product(sch, product, self.plan, context)

    def candidates(self, plan: object, context: Context) -> list[Rule]:
        if isinstance(plan, DirectPlan):
            return [
                Conv2d(DirectPlan(threads, vector)) for threads in (128, 256) for vector in {1, plan.vector}
            ]
        return [Conv2d(other) for other in nearby_plans(plan, context.target)]


def _spatial(product: Product) -> list[Var]:
    iterators = (*product.batch, *product.rows, *product.columns)
    return product.stage.in_memory_order(iterators, product.terms[0].target)


def _direct_plan(product: Product) -> DirectPlan:
    """Vectors pay where the channels come last, since then no edge of the image cuts through one."""
    stage, widest = product.stage, VECTOR_BYTES // product.terms[0].a.dtype.bytes
    last = _spatial(product)[-1:]
    if not last or last[0] not in product.batch:
        return DirectPlan()
    return DirectPlan(
        vector=next(n for n in (widest, 2, 1) if stage.outside.divides(n, stage.ranges[last[0]]))
    )


def _shares_windows(product: Product) -> bool:
    """Unless a window of whole vectors is too large to hold even for one output."""
    held = product.size(product.depth) * _direct_plan(product).vector
    return bool(windows_of(product.stage)) and not (
        _has_lines(product) and held > max(MAX_HELD, product.size(product.depth))
    )


def _has_lines(product: Product) -> bool:
    """Whether the sum is over the taps alone, in short lines."""
    is_taps = (
        product.sliding is not None and {*product.depth} == product.sliding.taps and len(product.depth) > 1
    )
    return is_taps and product.is_constant(product.depth) and product.size(product.depth[1:]) <= MAX_LINE


def _channel(product: Product) -> list[Var]:
    """The iterator of a depthwise convolution along which its images are contiguous, if there is one."""
    images = [principal_load(operand.value) for operand in product.operands]
    return [var for var in product.batch if all(product.stage.stride(x, var) <= 1 for x in images)]


def _line_plan(product: Product) -> DirectPlan | None:
    """For a weight gradient with channels last, whose thread can hold the sums of all its channels' taps."""
    stage, channel = product.stage, _channel(product)
    if not (product.sliding and product.sliding.sums_pixels and len(channel) == len(product.terms) == 1):
        return None
    if (
        not product.is_constant((*stage.spatial, product.depth[-1]))
        or product.size(product.depth[:-1]) < MIN_LINES
    ):
        return None
    taps, widest = (
        product.size(stage.spatial) // product.size(channel),
        VECTOR_BYTES // product.terms[0].a.dtype.bytes,
    )
    fitting = (
        n for n in (8, 4, 2, 1) if n <= widest and n * taps <= MAX_SUMS and product.size(channel) % n == 0
    )
    return next((DirectPlan(vector=n) for n in fitting), None)


def _claim_by_lines(sch: Schedule, product: Product, plan: DirectPlan) -> Claim:
    """A thread walks a line of pixels, so its taps share their loads. A later kernel adds up the lines."""
    name, channel = product.stage.name, _channel(product)
    lay_out(
        sch,
        product.stage,
        [*(var for var in product.stage.spatial if var not in channel), *channel, *product.depth],
    )
    product = with_own_sums(sch, product_again(sch.func, name))
    *outer, across = loops_of(sch, sch.get_block(name), [*product.stage.spatial], product.depth)[1]
    lines = sch.fuse(*outer) if len(outer) > 1 else outer[0]
    block = sch.rfactor(lines, 0)
    *taps, last = sch.get_loops(block)[:-2]
    last, vector = split(sch, last, vector=None, element=plan.vector)
    sch.reorder(lines, last, across, *taps, vector)
    group, thread = split(sch, sch.fuse(lines, last), block=None, thread=plan.threads)
    sch.bind(group, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    ends = sch.cache_accumulator(block, across)
    # A pixel's loads all start before its first product, rather than each behind a test of its own.
    layouts = [
        [*taps, vector] if x.value == product.sliding.image else [vector]
        for x in product.operands
        if product.sliding
    ]
    for each in (*ends, *sch.cache_operands(block, across, layouts, "local"), block):
        *own, element = (loop for loop in sch.get_loops(each)[2:] if loop != across)
        unroll(sch, *own)
        sch.vectorize(element)
    return Claim((name,), plan)


def _claim_directly(sch: Schedule, product: Product, plan: DirectPlan) -> Claim | Declined:
    if not all(
        type(n) is int and 0 < n <= most for n, most in ((plan.threads, MAX_THREADS), (plan.vector, 16))
    ):
        return Declined(
            f"the plan does not fit: it can have 1 to {MAX_THREADS} threads, and vectors of 1 to 16"
        )
    block = sch.get_block(product.stage.name)
    spatial, depth = loops_of(sch, block, _spatial(product), product.depth)
    last, vector = split(sch, spatial[-1], vector=None, element=plan.vector)
    group, thread = split(sch, sch.fuse(*spatial[:-1], last), block=None, thread=plan.threads)
    sch.reorder(*depth, vector)
    sch.bind(group, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    sch.vectorize(vector)
    _, store = sch.cache_accumulator(block, depth[0])
    by_lines = (
        plan.vector > 1 and _has_lines(product) and product.size(product.depth) * plan.vector > MAX_HELD
    )
    layouts = [[*depth[1:], vector]] * len(product.operands)
    for copy in sch.cache_operands(block, depth[0], layouts, "local") if by_lines else ():
        *line, element = sch.get_loops(copy)[-len(depth) :]
        unroll(sch, *line)
        sch.vectorize(element)
    for n, loop in list(enumerate(depth))[by_lines:]:
        if product.is_constant(product.depth[n:]) and product.size(product.depth[n:]) <= MAX_UNROLLED:
            sch.unroll(loop)
    return Claim((block.name, *fuse_epilogues(sch, store)[1]), plan)
