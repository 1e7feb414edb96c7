"""hoist_factor: takes a factor that is the same for all terms out of a sum."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from looprules.analysis.arith.projection import exists
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.numerics.float_terms import (
    canonical,
    is_literal,
    masked,
    peel_mask,
    uncast,
    under_casts,
    with_safe_loads,
)
from looprules.analysis.patterns.assignments import assign_together
from looprules.analysis.patterns.stage import Stage
from looprules.primitives.chain.new_nests import new_nest, temporary_like
from looprules.primitives.chain.softmax_weights import is_bounded_weight
from looprules.primitives.support.def_use import BufferArg, buffer_of
from looprules.primitives.support.names import new_block_name
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import Site, find_block
from looprules.primitives.support.stages import stage_at
from looprules.tir.build import all_of, as_int, binary, cast, const
from looprules.tir.dtypes import DType
from looprules.tir.nodes import FALSE, Binary, Block, Call, Cast, Expr, PrimFunc, Stmt
from looprules.tir.visit import buffers_read, subexprs, variables


def hoist_factor(func: PrimFunc, block: str, buffer: BufferArg | None = None) -> tuple[PrimFunc, str]:
    """Sums without the factors and conditions that read `buffer`, and applies those in a new block, which it returns.

    With no `buffer` it takes all the factors that stand outside the roundings to 16 bits, such as a literal scale.
    Legal when no reduce iterator changes them, and what is left of a term cannot overflow a float16 that it is
    rounded to. It changes roundings. A sum with no terms stays 0, whatever the factors are.
    """
    site = find_block(func, block)
    with refusing("hoist a factor out of", site):
        return _hoisted(site, buffer)


@dataclass
class _Factors:
    """Takes a term apart. It is the rest times `above` and over `below` where all conditions hold, and else 0."""

    is_hoisted: Callable[[Expr], bool]
    above: list[Expr] = field(default_factory=list)
    below: list[Expr] = field(default_factory=list)
    conditions: list[Expr] = field(default_factory=list)
    # The conditions that stay, and hide the factors. Each float16 that lost a factor, with those around it.
    guards: list[Expr] = field(default_factory=list)
    rounded: list[tuple[Expr, list[Expr]]] = field(default_factory=list)

    def rest(self, term: Expr, holds: Callable[[Expr], bool], guards: list[Expr]) -> Expr:
        if not holds(term):
            return term
        if self.is_hoisted(term):
            self._take(self.above, term, guards)
            return const(1, term.dtype)
        conditions, inner = peel_mask(term, 0)
        if conditions:
            self.conditions += filter(self.is_hoisted, conditions)
            kept = [condition for condition in conditions if not self.is_hoisted(condition)]
            return masked(kept, self.rest(inner, holds, guards + kept), 0)
        match term:
            case Cast() if uncast(term) is not term:
                left = cast(term.dtype, self.rest(term.value, holds, guards))
            case Binary("*", a, b):
                a, b = self.rest(a, holds, guards), self.rest(b, holds, guards)
                left = b if is_literal(a, 1) else a if is_literal(b, 1) else Binary("*", a, b)
            case Binary("/", a, b) if self.is_hoisted(b):
                self._take(self.below, b, guards)
                left = self.rest(a, holds, guards)
            case Binary("/", a, b) if not holds(b):
                left = Binary("/", self.rest(a, holds, guards), b)
            case Call("exp" | "fast_exp", (exponent,)) if found := _less_logarithm(exponent, self.is_hoisted):
                self._take(self.below, Call("exp", found[1:], term.dtype), guards)
                self.rounded.append((left := replace(term, args=found[:1]), guards))
            case _:
                return term
        if term.dtype is DType.FLOAT16 and left != term:
            self.rounded.append((left, guards))
        return left

    def _take(self, factors: list[Expr], factor: Expr, guards: list[Expr]) -> None:
        if (self.above or self.below) and guards != self.guards:
            raise Obstacle("Its factors are hidden by different conditions.")
        factors.append(factor)
        self.guards = guards


def _less_logarithm(exponent: Expr, is_hoisted: Callable[[Expr], bool]) -> tuple[Expr, Expr] | None:
    """`x` and `log(y)` such that `exponent` is `x - log(y)`, as in a softmax that subtracts its log-sum-exp."""
    match exponent:
        case Binary("-", x, Call("log") as logarithm) if is_hoisted(logarithm):
            return x, logarithm
        case Binary("-", x, Binary("+", a, b)):
            for top, other in ((a, b), (b, a)):
                if found := _less_logarithm(Binary("-", Binary("-", x, top), other), is_hoisted):
                    return found
    return None


def _hoisted(site: Site[Block], which: BufferArg | None) -> tuple[PrimFunc, str]:
    func, block, stage = site.func, site.stmt, stage_at(site)
    buffer, reduction = None if which is None else buffer_of(block, which, "read"), stage.reduction
    if reduction is None or reduction.reducer.kinds != ("sum",) or not reduction.targets[0].dtype.is_float:
        raise Obstacle("It is not a lone sum of floats.")
    (target,), dtype = reduction.targets, reduction.targets[0].dtype
    if dtype.is_half:
        raise Obstacle("It is a 16-bit sum. Use widen_accumulator first.")
    if buffer is not None and buffer in footprint(block).writes:
        raise Obstacle(f"It writes `{buffer.name}`.")

    def holds(expr: Expr) -> bool:
        return buffer in buffers_read(expr) if buffer else expr.dtype.is_float and not expr.dtype.is_half

    factors = _Factors(lambda expr: holds(expr) and stage.reduce.keys().isdisjoint(variables(expr)))
    term = canonical(reduction.values[0], stage.facts)
    rest = factors.rest(term, holds, [])
    if rest == term:
        reads = f"reads `{buffer.name}` and " if buffer else ""
        raise Obstacle(f"No factor of its terms {reads}is the same for all of them.")
    for part, guards in factors.rounded:
        if not (_was_half(part, term) or is_bounded_weight(func, stage, guards, part)):
            raise Obstacle(
                f"Without its factor, `{part}` is not proved to stay within the range of {part.dtype}."
            )

    spatial = [it for it in block.iters if it.kind == "spatial"]
    func, total = temporary_like(func, target, "unscaled", spatial, dtype)
    body, init = (
        assign_together([total], [binary("+", total, rest)]),
        assign_together([total], [const(0, dtype)]),
    )
    stmts: list[Stmt] = [new_nest(block.name, (), block.iters, body, init)]
    # The conditions that stay may have kept these from loading what does not exist.
    factors.conditions = [with_safe_loads(part, stage.facts) for part in factors.conditions]
    if factors.above or factors.below:
        func, has_terms = _has_terms(func, stage, factors, stmts)
        factors.conditions.insert(0, has_terms)

    result: Expr = total
    for factor in factors.above:
        result = binary("*", result, cast(dtype, factor))
    for factor in factors.below:
        result = binary("/", result, cast(dtype, factor))
    result = masked(factors.conditions, result, 0)
    start = target if reduction.init is None else reduction.init[0]
    result = result if is_literal(start, 0) else binary("+", start, result)
    name = new_block_name(func, f"{block.name}_scale")
    stmts.append(new_nest(name, (), spatial, assign_together([target], [result])))
    return find_block(func, block.name).nest.replace(*stmts), name


def _was_half(part: Expr, term: Expr) -> bool:
    """Whether `part` has a value that is a float16 in `term` too, so that it rounds nothing anew."""
    halves = (step for step in under_casts(peel_mask(part, 0)[1]) if step.dtype is DType.FLOAT16)
    return is_literal(part, 1) or any(half in subexprs(term) for half in halves)


def _has_terms(func: PrimFunc, stage: Stage, factors: _Factors, stmts: list[Stmt]) -> tuple[PrimFunc, Expr]:
    """Whether any term counts. If that has no closed form, a reduction that finds out is added to `stmts`."""
    counts = all_of(factors.guards)
    found = exists(counts, stage.reduce, stage.outside.with_loops(stage.spatial))
    if found is not None:
        return func, found
    # Trailing iterators that neither the conditions nor the factors use, such as a product's columns, are left out.
    used = {var for expr in (counts, *factors.above, *factors.below) for var in variables(expr)}
    spatial = [it for it in stage.block.iters if it.kind == "spatial"]
    while spatial and spatial[-1].var not in used and as_int(spatial[-1].extent) != 1:
        spatial.pop()
    func, flag = temporary_like(func, stage.writes[0], "any", spatial, DType.BOOL)
    iters = [*spatial, *(it for it in stage.block.iters if it.kind == "reduce")]
    body, init = assign_together([flag], [binary("or", flag, counts)]), assign_together([flag], [FALSE])
    stmts.append(new_nest(new_block_name(func, f"{stage.name}_any"), (), iters, body, init))
    return func, flag
