"""What a thread of a direct convolution sums, and the box of each operand that it loads for that."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.patterns.stage import Stage
from looprules.rules.gemm.match import Product, principal_load
from looprules.target import MAX_THREADS, VECTOR_BYTES, Target
from looprules.tir.build import as_int, index
from looprules.tir.nodes import Binary, Expr, Load, Var
from looprules.tir.strides import strides_of
from looprules.tir.visit import variables

# A step is written out in full.
MAX_PRODUCTS = 4096
# The step of an iterator that moves a subscript unevenly: odd, and beyond any cache line.
_ANYWHERE = 1025

# How many values of each iterator a thread takes at a step.
Sides: TypeAlias = Mapping[Var, int]


@dataclass(frozen=True)
class DirectPlan:
    """Each thread sums a tile of outputs by itself. `tile` and `depth` are for the last iterators of their kind."""

    threads: int = 128
    vector: int = 1  # neighbouring outputs
    tile: tuple[int, ...] = ()  # outputs along the spatial iterators before that one
    depth: tuple[int, ...] = ()  # terms along the summed iterators that it takes at a step
    steps: int = 0  # that it takes before another thread takes over, as in split-K; 0 for the whole sum
    resident: int = 0  # occupancy: blocks on one multiprocessor; 0 leaves that to the compiler


@dataclass(frozen=True)
class Subscript:
    """A sum of iterators, each in its `steps`, over a `divisor`. The longest step comes first."""

    steps: Mapping[Var, int]
    divisor: int
    tap: Var | None  # if it slides: the other iterator is then a pixel

    def shares(self, sides: Sides) -> bool:
        """Whether a step's windows overlap, so that its pixels and taps had better share their elements."""
        if self.tap is None:
            return False
        (coarse, far), (fine, near) = self.steps.items()
        return far % near == 0 and sides[coarse] > 1 and sides[fine] > abs(far // near)

    def count(self, sides: Sides) -> int:
        """How many elements a step loads. Those between the pixels of a stride are known to be zeros."""
        if not self.shares(sides):
            return math.prod(sides[var] for var in self.steps)
        (coarse, far), (fine, near) = self.steps.items()
        count = (sides[coarse] - 1) * abs(far // near) + sides[fine]
        return -(-count // self.sparsity(sides))

    def sparsity(self, sides: Sides) -> int:
        """The stride of a transposed convolution, if all threads meet its zeros in the same places. Else 1."""
        pixels = (var for var in self.steps if var is not self.tap)
        return self.divisor if self.tap is not None and sides[next(pixels)] % self.divisor == 0 else 1


@dataclass(frozen=True)
class Box:
    """How a step reads or writes `element`. Its rows start at multiples of `alignment` elements, up to a vector."""

    element: Load
    subscripts: tuple[Subscript, ...]
    alignment: int

    @property
    def item(self) -> int:
        return self.element.dtype.bytes

    def count(self, sides: Sides) -> int:
        return math.prod(subscript.count(sides) for subscript in self.subscripts)

    def vector(self, sides: Sides) -> int:
        """How many elements it moves at a time."""
        last, run = self.subscripts[-1], 1
        if last.divisor > 1 or (last.tap is not None and not last.shares(sides)):
            return 1
        if last.tap is not None:
            pixel = next(var for var in last.steps if var is not last.tap)
            is_dense = 1 in map(abs, last.steps.values())
            return math.gcd(self.alignment, last.steps[pixel] * sides[pixel]) if is_dense else 1
        for var, step in reversed([*last.steps.items()]):
            if step != run:
                return math.gcd(self.alignment, run, step)
            run *= sides[var]
        return math.gcd(self.alignment, run)


def box_of(product: Product, value: Expr) -> Box:
    """That of an operand, or of the result."""
    stage, element = product.stage, principal_load(value)
    axes = zip(element.indices, element.buffer.shape, strides_of(element.buffer), strict=True)
    *outer, last = [axis for axis in axes if as_int(axis[1]) != 1] or [(index(0), index(1), index(1))]
    alignment = VECTOR_BYTES // element.dtype.bytes if as_int(last[2]) == 1 else 1
    while not all(stage.outside.divides(alignment, stride) for _, _, stride in outer):
        alignment //= 2
    sliding = product.sliding.taps if product.sliding else frozenset()
    return Box(element, tuple(_subscript(stage, axis[0], sliding) for axis in (*outer, last)), alignment)


def _subscript(stage: Stage, subscript: Expr, taps: frozenset[Var]) -> Subscript:
    used, divisor = [var for var in variables(subscript) if as_int(stage.ranges.get(var, index(1))) != 1], 1
    terms = stage.facts.terms(subscript)[0] if is_index(subscript) else {}
    match list(terms):
        case [Binary("//", dividend, by)] if as_int(by):
            terms, divisor = stage.facts.terms(dividend)[0], as_int(by) or 1
    steps = {var: terms.get(var, _ANYWHERE) for var in used}
    own = [var for var in used if var in taps]
    tap = own[0] if len(used) == 2 and len(own) == 1 and all(var in terms for var in used) else None
    return Subscript(dict(sorted(steps.items(), key=lambda item: -abs(item[1]))), divisor, tap)


def outputs_of(product: Product) -> list[Var]:
    """The spatial iterators, with the one along which outputs are neighbours last."""
    iterators = (*product.batch, *product.rows, *product.columns)
    return product.stage.in_memory_order(iterators, product.terms[0].target)


def sides_of(plan: DirectPlan, product: Product) -> dict[Var, int]:
    """No side is longer than its iterator, one of a sum or of a group divides it, and several groups are whole."""
    sides = {}
    for iterators, asked in ((outputs_of(product), (*plan.tile, plan.vector)), (product.depth, plan.depth)):
        for var, side in zip(reversed(iterators), (*reversed(asked), *[1] * len(iterators)), strict=False):
            extent = as_int(product.stage.ranges[var])
            sides[var] = (
                min(side, extent or side) if may_be_ragged(product, var) else math.gcd(side, extent or 1)
            )
    for subscript in box_of(product, product.terms[0].target).subscripts:
        for outer, inner in itertools.pairwise(subscript.steps):
            if sides[inner] != as_int(product.stage.ranges[inner]):
                sides[outer] = 1
    return sides


def may_be_ragged(product: Product, var: Var) -> bool:
    """Whether the last tile along `var` may hang over its end, without running into another's outputs."""
    return any(subscript is var for subscript in product.terms[0].target.indices)


def why_unfit(plan: DirectPlan, product: Product, target: Target) -> str | None:
    """Why `plan`, which may be a user's, cannot run."""
    if not (isinstance(plan.tile, Sequence) and isinstance(plan.depth, Sequence)):
        return "its tile and its depth must be tuples"
    if not all(type(n) is int and n > 0 for n in (plan.threads, plan.vector, *plan.tile, *plan.depth)):
        return "its numbers must be positive integers"
    if plan.threads > MAX_THREADS or plan.vector > VECTOR_BYTES:
        return f"it can have up to {MAX_THREADS} threads, and vectors of up to {VECTOR_BYTES}"
    if type(plan.resident) is not int or not 0 <= plan.resident * plan.threads <= target.resident_threads:
        return f"its resident blocks can have up to {target.resident_threads} threads in all"
    if math.prod(sides_of(plan, product).values()) > MAX_PRODUCTS:
        return f"a step can have up to {MAX_PRODUCTS} products"
    if type(plan.steps) is not int or plan.steps < 0 or (plan.steps and not can_split(product)):
        return "its steps must be 0, or a positive integer if there is one sum that is known to have terms"
    return None


def can_split(product: Product) -> bool:
    """Whether threads can share a sum. Its steps are counted through, so only the outermost may be empty."""
    stage = product.stage
    return len(product.terms) == 1 and all(
        stage.outside.prove(stage.ranges[x] > 0) for x in product.depth[1:]
    )
