"""Chooses a thread's tile and step: those with the fewest instructions that still fill the GPU."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from looprules.rules.direct.plan import Box, DirectPlan, Sides, box_of, may_be_ragged, outputs_of
from looprules.rules.gemm.match import Product
from looprules.target import CACHE_LINE, QUARTER_REGISTERS, QUARTERS, WARP, Target
from looprules.tir.nodes import Var

# A warp for each quarter of a multiprocessor.
BLOCK = QUARTERS * WARP
# A thread's sums, and its registers for sums and operands together. More would leave too few threads resident.
MAX_SUMS, MAX_HELD = 64, 140
# Longer steps gain nothing, and take long to compile.
MAX_PRODUCTS = 1600
# A step's longest run of pixels, its most lines, and its most taps along a side.
MAX_RUN, MAX_LINES, MAX_TAPS = 16, 4, 32
# In rows this long, few warps have a vector that hangs over the end.
LONG_ROW = 128

# The model counts a quarter's cycles. Its numbers are fitted to timed plans on an H100.
_WIDEN, _LOAD, _STEP, _THREAD = 2, 4, 8, 40  # for a 16-bit element, a load, a step and a thread
_OUTPUT, _PARTIAL = 3, 10  # for a result, and for a part of one
_WAVEFRONT = 1.5  # for each cache line that a warp's load touches
_LATENCY = 1000  # of a step's loads
_BYTES, _PARTIAL_BYTES = 3, 4  # that pass in a cycle: of the tensors, and of the parts of their sums
_WORKING_REGISTERS, _MAX_RESIDENT = 28, 8
_SHARES = (0.5, 1, 2)  # of the steps for each thread that would just fill the GPU


def plan_direct(product: Product, target: Target, may_split: bool) -> DirectPlan:
    return candidate_plans(product, target, may_split)[0][1]


def candidate_plans(product: Product, target: Target, may_split: bool) -> list[tuple[float, DirectPlan]]:
    """With their cycles, the likeliest first. Only if it `may_split` do several threads share a sum."""
    model, outputs, found = _Model(product, target, may_split), outputs_of(product), []
    for sides in _tiles(product, model.boxes):
        held = model.held(sides)
        if held <= MAX_HELD or max(sides.values()) == 1:
            *tile, vector = [sides[var] for var in outputs] or [1]
            depth = [sides[var] for var in product.depth]
            for steps in (0, *(model.splits(sides, held) if may_split else ())):
                plan = DirectPlan(BLOCK, vector, _trimmed(tile), _trimmed(depth), steps, _resident(held))
                found.append((model.cycles(sides, held, steps), plan))
    return sorted(found, key=lambda pair: pair[0])


def lanes_follow_sum(product: Product) -> bool:
    """Whether it sums the pixels of planar images, so that neighbouring lanes should take neighbouring parts."""
    image = box_of(product, product.sliding.image if product.sliding else product.operands[0].value)
    sums_pixels = product.sliding is None or product.sliding.sums_pixels
    return sums_pixels and product.depth[-1] in image.subscripts[-1].steps


def _trimmed(sides: Sequence[int]) -> tuple[int, ...]:
    return tuple(itertools.dropwhile(lambda side: side == 1, sides))


def _tiles(product: Product, boxes: Sequence[Box]) -> Iterator[Sides]:
    iterators, summed = [*outputs_of(product), *product.depth], len(product.depth)
    # A run along a row takes all of one iterator before it goes on with the next.
    rows = [box.subscripts[-1] for box in boxes if box.subscripts[-1].tap is None]
    rows += box_of(product, product.terms[0].target).subscripts
    runs = [(*pair, product.size(pair[1:])) for row in rows for pair in itertools.pairwise(row.steps)]
    for choice in itertools.product(*(_choices(product, var, boxes) for var in iterators)):
        if math.prod(choice) <= MAX_PRODUCTS and math.prod(choice[:-summed]) * len(product.terms) <= MAX_SUMS:
            sides = dict(zip(iterators, choice, strict=True))
            if all(sides[outer] == 1 or sides[inner] == size for outer, inner, size in runs):
                yield sides


def _choices(product: Product, var: Var, boxes: Sequence[Box]) -> list[int]:
    size, is_constant, sliding = product.size([var]), product.is_constant([var]), product.sliding
    divisors = [n for n in range(1, MAX_RUN + 1) if is_constant and size % n == 0] or [1]
    is_contiguous = any(var in box.subscripts[-1].steps for box in boxes)
    if sliding and var in sliding.taps:
        return sorted({1, size if is_constant and size <= MAX_TAPS else divisors[-1]})
    if sliding and var in sliding.pixels:
        is_last = var is [x for x in (*outputs_of(product), *product.depth) if x in sliding.pixels][-1]
        # A vector that hangs over the end of a short row would send each warp down the slow path.
        is_cut = is_contiguous and is_constant and size < LONG_ROW
        ragged = (2, 4, 8) if may_be_ragged(product, var) and not is_cut else ()
        return sorted(n for n in {*divisors, *ragged} if n <= min(size, MAX_RUN if is_last else MAX_LINES))
    is_reused = var in (*product.rows, *product.columns) and (not sliding or size <= MAX_RUN)
    return (
        [n for n in divisors if n in (1, 2, 3, 4, 8, size)]
        if is_contiguous or is_reused or var is product.depth[-1]
        else [1]
    )


def _resident(held: int) -> int:
    """Warps in a quarter."""
    return max(1, min(_MAX_RESIDENT, int(QUARTER_REGISTERS // (held + _WORKING_REGISTERS))))


class _Model:
    def __init__(self, product: Product, target: Target, may_split: bool) -> None:
        self.sizes = {var: product.size([var]) for var in product.stage.ranges}
        self.outputs, self.depth, self.terms = outputs_of(product), product.depth, len(product.terms)
        self.boxes = [box_of(product, operand.value) for operand in product.operands]
        self.result = box_of(product, product.terms[0].target)
        self.skips = product.skips
        self.quarters = target.multiprocessors * QUARTERS
        self.follows_sum = may_split and lanes_follow_sum(product)
        self.bytes = sum(box.count(self.sizes) for box in (*self.boxes, self.result)) * self.boxes[0].item
        # The iterators through whose tiles a warp's lanes count, the last of them fastest.
        self.lanes = [*self.outputs, *(self.depth if self.follows_sum else ())]

    def held(self, sides: Sides) -> int:
        """Registers. The smallest operand is held as floats, while the others are widened piece by piece."""
        counts = [(box.count(sides), min(box.vector(sides), 4 // box.item) or 1) for box in self.boxes]
        (smallest, _), *others = sorted(counts)
        values = (
            self._count(self.outputs, sides) * self.terms
            + smallest
            + sum(n // packed for n, packed in others)
        )
        return values * max(1, self.result.item // 4)

    def splits(self, sides: Sides, held: int) -> set[int]:
        """Steps for each thread that leave about a round of threads."""
        tiles, steps = self._tiles(self.outputs, sides), self._tiles(self.depth, sides)
        filling = tiles * steps / (WARP * self.quarters * _resident(held))
        return {n for share in _SHARES if (n := math.ceil(filling * share)) < steps}

    def cycles(self, sides: Sides, held: int, steps: int) -> float:
        tiles, sums = self._tiles(self.outputs, sides), self._count(self.outputs, sides) * self.terms
        whole = self._tiles(self.depth, sides)
        across = self._tiles(self.depth[1:][-1:], sides) if self.follows_sum and steps else 1
        steps = steps or whole
        parts = -(-whole // across // steps) * across
        sparsity = math.prod(x.sparsity(sides) for box in self.boxes for x in box.subscripts if self.skips)
        step = math.prod(sides.values()) * self.terms / sparsity + _STEP
        step += sum(
            box.count(sides) * _WIDEN * (box.item < 4) + self._moving(box, sides) for box in self.boxes
        )
        storing = sums * _PARTIAL if parts > 1 else self._moving(self.result, sides) + sums * _OUTPUT
        warps = math.ceil(tiles * parts / WARP / self.quarters)
        issuing = warps * (steps * step + storing + _THREAD)
        # Each round of warps waits for its loads, unless the others have enough to do meanwhile.
        waiting = math.ceil(warps / _resident(held)) * steps * _LATENCY
        adding = tiles * sums * parts * 4 / (_PARTIAL_BYTES * self.quarters) if parts > 1 else 0
        return math.hypot(issuing, waiting, self.bytes / (_BYTES * self.quarters)) + adding

    def _moving(self, box: Box, sides: Sides) -> float:
        """What a warp pays to load or store `box`."""
        last, vector = box.subscripts[-1], box.vector(sides)
        moves = box.count(sides) // (row := last.count(sides)) * (row // vector + row % vector)
        left, width, rows = float(WARP), float(vector * box.item), 1.0
        for var in reversed(self.lanes):
            taken = min(left, self._tiles([var], sides))
            reach = abs(last.steps.get(var, CACHE_LINE + 1)) * sides[var] * box.item
            if reach <= CACHE_LINE:
                width += reach * (taken - 1)
            elif any(var in subscript.steps for subscript in box.subscripts):
                rows *= taken
            left /= taken
        return moves * (_LOAD + _WAVEFRONT * rows * max(1, width / CACHE_LINE))

    def _count(self, iterators: Sequence[Var], sides: Sides) -> int:
        return math.prod(sides[var] for var in iterators)

    def _tiles(self, iterators: Sequence[Var], sides: Sides) -> int:
        return math.prod(-(-self.sizes[var] // sides[var]) for var in iterators)
