"""merge_max_sum: takes a maximum and the sum of exponentials below it in one pass, as online softmax does."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.sympy_bridge import same_extent
from looprules.analysis.index_maps.iter_map import covers
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.assignments import assign_together
from looprules.analysis.patterns.match_reduction import EXPONENTIALS, Reduction, match_reduction
from looprules.analysis.patterns.reducer import Reducer, Slot
from looprules.primitives.support.def_use import with_temp
from looprules.primitives.support.names import new_block_name, new_buffer_name
from looprules.primitives.support.reduction_nest import ReductionNest, accumulate
from looprules.primitives.support.refusals import refusal
from looprules.primitives.support.sites import Site, find_block
from looprules.tir.build import all_of, binary, cast, const, index, negate, select
from looprules.tir.dtypes import DType, holds_exactly
from looprules.tir.nests import ranges_of, wrap
from looprules.tir.nodes import (
    TRUE,
    Binary,
    Block,
    Buffer,
    Call,
    Cast,
    Const,
    Expr,
    Load,
    PrimFunc,
    Select,
    Store,
)
from looprules.tir.visit import buffers_read, rewrite, substitute, variables


@dataclass(frozen=True, slots=True)
class _Pair:
    """`top = max(start, x...)` and `total = sum of exp(x - top) where guard`, over the maximum's iterators.

    The sum reads `top` as a `read_as`. `hides_all` says that `x` is -inf where the guard fails.
    """

    nest: ReductionNest
    top: Load
    total: Load
    start: Expr
    x: Expr
    guard: Expr
    exp: str
    read_as: DType
    hides_all: bool


def why_not_merge_max_sum(func: PrimFunc, max_block: str, sum_block: str) -> str | None:
    pair = _match(find_block(func, max_block), find_block(func, sum_block))
    return pair if isinstance(pair, str) else None


def merge_max_sum(func: PrimFunc, max_block: str, sum_block: str) -> tuple[PrimFunc, str]:
    """Replaces `M = max(M, x)` and `S += exp(x - M)` by one block, whose name it returns.

    That block rescales the sum whenever the maximum grows, in float32 at least. Blocks after it round into
    16-bit targets, and restore the NaN of `exp(-inf + inf)` if the maximum can stay at -inf.
    Legal when both blocks run over the same domain, nothing between them needs to come before the sum,
    and no term is rounded to a narrower type on its way there.
    """
    site = find_block(func, sum_block)
    pair = _match(find_block(func, max_block), site)
    if isinstance(pair, str):
        raise refusal(f"merge block `{max_block}` with", site, pair)
    nest, dtype = pair.nest, _working_dtype(pair.top)
    func = site.nest.replace()

    def temporary(like: Load, suffix: str, dtype: DType) -> Load:
        nonlocal func
        buffer = Buffer(new_buffer_name(func, like.buffer.name + suffix), like.buffer.shape, dtype)
        func = with_temp(func, buffer)
        return Load(buffer, like.indices)

    may_be_nan = not isinstance(pair.start, Const) or const(pair.start.value, pair.read_as).value == -math.inf
    top = pair.top if pair.top.dtype is dtype else temporary(pair.top, "_acc", dtype)
    total = (
        pair.total if pair.total.dtype is dtype and not may_be_nan else temporary(pair.total, "_acc", dtype)
    )
    slots, targets = [Slot("exp_max", dtype), Slot("exp_sum", dtype)], [top, total]
    values = [cast(dtype, pair.x), select(pair.guard, const(1, dtype), const(0, dtype))]
    init = [pair.start, const(0, dtype)]

    result: Expr = total
    if may_be_nan:
        has_terms = all_of(it.extent > 0 for it in nest.iters(reduce=True))
        if pair.hides_all:  # the maximum cannot tell a row of -inf from a row that the guard hides
            has_terms = seen = temporary(pair.total, "_any", DType.BOOL)
            slots.append(Slot("or", DType.BOOL))
            targets.append(seen)
            values.append(pair.guard)
            init.append(slots[-1].identity)
        stuck = binary("==", cast(pair.read_as, top), const(-math.inf, pair.read_as))
        result = Select(all_of([stuck, has_terms]), const(math.nan, dtype), total)

    name = new_block_name(func, f"{max_block}_{sum_block}")
    body = accumulate(Reducer(tuple(slots), pair.exp), targets, values)
    stmts = list(
        wrap(nest.loops, (replace(nest.block, name=name, body=body, init=assign_together(targets, init)),))
    )
    for old_name, target, value in ((max_block, pair.top, top), (sum_block, pair.total, result)):
        if value != target:
            store = Store(target.buffer, target.indices, cast(target.dtype, value))
            stmts.append(nest.for_each_point(old_name, (store,)))
    return find_block(func, max_block).nest.replace(*stmts), name


def _match(first: Site[Block], second: Site[Block]) -> _Pair | str:
    maximum, total = (match_reduction(site.stmt, site.facts) for site in (first, second))
    if maximum is None or maximum.reducer.kinds != ("max",) or not maximum.targets[0].dtype.is_float:
        return f"Block `{first.stmt.name}` is not a lone maximum of floats."
    if total is None or total.reducer.kinds != ("sum",) or not total.targets[0].dtype.is_float:
        return f"Block `{second.stmt.name}` is not a lone sum of floats."
    if total.init is None or not _is_zero(total.init[0]):
        return "The sum does not start from 0, and the rescaling would change any other init."
    if why := _why_apart(first, second) or _why_partial(first, maximum) or _why_partial(second, total):
        return why

    renaming = {
        theirs.var: ours.var for ours, theirs in zip(first.stmt.iters, second.stmt.iters, strict=True)
    }
    target = Load(total.targets[0].buffer, tuple(substitute(i, renaming) for i in total.targets[0].indices))
    term = substitute(total.values[0], renaming)
    if ranges_of(ReductionNest.around(second).loops).keys() & {*variables(term), *variables(target)}:
        return "The sum uses a loop variable directly. Use the block's iterators."
    return _match_terms(first, maximum, target, term)


def _why_apart(first: Site[Block], second: Site[Block]) -> str | None:
    """Why the second block cannot run in the loops of the first."""
    ours, theirs = first.nest, second.nest
    if ours.route[:-1] != theirs.route[:-1] or ours.siblings is not theirs.siblings:
        return "The two blocks must each be alone in a nest, side by side."
    if ours.position > theirs.position:
        return "The sum comes before the maximum."
    a, b = first.stmt.iters, second.stmt.iters
    if len(a) != len(b) or not all(
        x.kind == y.kind and same_extent(x.extent, y.extent, ours.facts) for x, y in zip(a, b, strict=True)
    ):
        return "Their iterators do not match one for one. Use transform_block_layout to line them up."
    moved = footprint(theirs.stmt)
    clashes = [buffer for buffer in moved.writes if footprint(ours.stmt).touches(buffer)]
    for stmt in ours.siblings[ours.position + 1 : theirs.position]:
        clashes += moved.clashes(footprint(stmt))
    if clashes:
        return f"The sum cannot move up past code that uses `{clashes[0].name}`. Inline that code first."
    return None


def _why_partial(site: Site[Block], reduction: Reduction) -> str | None:
    nest, iters = ReductionNest.around(site), site.stmt.iters
    values, extents = [it.value for it in iters], [it.extent for it in iters]
    if nest.is_alone and covers(values, ranges_of(nest.loops), extents, nest.top.facts, site.stmt.predicate):
        return nest.why_irregular(reduction)
    return f"Block `{site.stmt.name}` is not alone in a nest that covers its domain. Merge before scheduling."


def _match_terms(site: Site[Block], maximum: Reduction, total: Load, term: Expr) -> _Pair | str:
    facts, top = site.facts.inside(site.stmt), maximum.targets[0]
    x, term = facts.simplify(maximum.values[0]), _unwiden(facts.simplify(term))
    condition: Expr = TRUE
    if isinstance(term, Select) and _is_zero(term.otherwise):
        condition, term = term.condition, _unwiden(term.then)
    elif isinstance(term, Select) and _is_zero(term.then):
        condition, term = negate(term.condition), _unwiden(term.otherwise)
    mismatch = f"The sum does not add up `exp(x - {top})`, where `x` is `{x}`, the operand of the maximum."
    exp = _uncast(term)
    if not (isinstance(exp, Call) and exp.op in EXPONENTIALS):
        return mismatch
    gap = _uncast(exp.args[0])
    if not (isinstance(gap, Binary) and gap.op == "-") or top.buffer in buffers_read(condition):
        return mismatch
    shift = _unwiden(gap.b)
    for found, wanted in ((gap.a, x), (_uncast(shift), top)):
        if _given(found, condition, facts) != _given(wanted, condition, facts):
            return mismatch
    if (top.dtype is DType.FLOAT64) != (total.dtype is DType.FLOAT64):
        return "Only one of the two is in float64."
    working = _working_dtype(top)
    for step in (*_under_casts(term), *_under_casts(exp.args[0])):
        if not holds_exactly(step.dtype, working):
            return (
                f"`{step}` is rounded to {step.dtype}, and a sum that is rescaled cannot keep that rounding. "
                f"Compute the terms in {working}."
            )

    hidden = None if condition == TRUE else _given(x, negate(condition), facts)
    if hidden is not None and not (isinstance(hidden, Const) and hidden.value < math.inf):
        return f"Where `{condition}` fails, the operand of the maximum must be a finite constant or -inf."
    start = _start(site, maximum)
    if start is None:
        return "The maximum must start from a finite constant, from -inf, or from its first element."
    if isinstance(shift, Cast) and not _survives(shift, x, start):
        return f"The sum reads the maximum rounded to {shift.dtype}, which may change it."
    hides_all = isinstance(hidden, Const) and hidden.value == -math.inf
    nest = ReductionNest.around(site)
    return _Pair(nest, top, total, start, maximum.values[0], condition, exp.op, shift.dtype, hides_all)


def _start(site: Site[Block], maximum: Reduction) -> Expr | None:
    """The maximum's init, unless it could bring in a NaN or +inf that the sum would not have seen."""
    if maximum.init is None:
        return None
    start = maximum.init[0]
    if isinstance(start, Const):
        return start if start.value < math.inf else None
    first = substitute(maximum.values[0], {it.var: index(0) for it in site.stmt.iters if it.kind == "reduce"})
    return start if site.facts.equal(start, first) else None


def _survives(narrowed: Cast, x: Expr, start: Expr) -> bool:
    """Whether rounding a maximum over `x` leaves it as it is, or else turns its init into -inf."""
    if not isinstance(narrowed.value, Load) or not holds_exactly(narrowed.dtype, _unwiden(x).dtype):
        return False
    return not isinstance(start, Const) or const(start.value, narrowed.dtype).value in (
        start.value,
        -math.inf,
    )


def _given(expr: Expr, condition: Expr, facts: Facts) -> Expr:
    """`expr` where `condition` holds, even one that reads memory, and without its widening casts."""

    def choose(part: Expr) -> Expr:
        if isinstance(part, Select) and part.condition in (condition, negate(condition)):
            return part.then if part.condition == condition else part.otherwise
        return part

    return _unwiden(facts.assuming(condition).simplify(rewrite(expr, choose)))


def _working_dtype(top: Load) -> DType:
    return max(top.dtype, DType.FLOAT32, key=lambda dtype: dtype.bits)


def _under_casts(expr: Expr) -> list[Expr]:
    """`expr`, and the operand of each cast between floats that it starts with."""
    if isinstance(expr, Cast) and expr.dtype.is_float and expr.value.dtype.is_float:
        return [expr, *_under_casts(expr.value)]
    return [expr]


def _uncast(expr: Expr) -> Expr:
    return _under_casts(expr)[-1]


def _unwiden(expr: Expr) -> Expr:
    while isinstance(expr, Cast) and holds_exactly(expr.dtype, expr.value.dtype):
        expr = expr.value
    return expr


def _is_zero(expr: Expr) -> bool:
    return isinstance(expr, Const) and expr.value == 0
