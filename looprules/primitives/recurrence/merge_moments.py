"""merge_moments: turns Welford's running mean and variance into a reduction that threads can share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement

from looprules.analysis.arith.real_identity import same_in_reals
from looprules.analysis.patterns.assignments import assign_together, common_guard, reads_any
from looprules.analysis.patterns.match_scan import Scan
from looprules.analysis.patterns.reducer import Reducer, Slot
from looprules.primitives.recurrence.scan_stage import given_state, scan_at
from looprules.primitives.support.def_use import new_temp
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import find_block
from looprules.tir.build import binary, cast, const, flat_index, select
from looprules.tir.nodes import TRUE, Binary, Block, Call, Const, Expr, Let, Load, PrimFunc, Var
from looprules.tir.visit import loads, subexprs, variables


def merge_moments(func: PrimFunc, block: str) -> PrimFunc:
    """Writes running means, and their sums of squares or products, as merges of one term into a summary.

    Legal when each update equals Welford's in real arithmetic, with a count that is the step's number or is
    kept beside them. It changes how results round, and adds the count if there is none.
    """
    site = find_block(func, block)
    old = site.stmt
    with refusing("merge the moments of", site):
        scan = scan_at(site)
        updates = scan.steps
        found = ((count, _means(updates, count)) for count in _counts(old, scan))
        count, means = next(((count, means) for count, means in found if means), (None, {}))
        if count is None:
            raise Obstacle("None of its updates is that of a running mean, `mean + (x - mean) / count`.")

    init, counter = old.init, count.before
    if not isinstance(counter, Load):
        rows = [it for it in old.iters if it.kind != "reduce"]
        func, counter = new_temp(func, "count", rows, counter.dtype)
        init += assign_together([counter], [const(0, counter.dtype)])
    zeros = {target: const(0, target.dtype) for target in (counter, *means)}
    terms = [Let(Var("x", x.dtype), select(count.guard, x, zeros[mean])) for mean, x in means.items()]
    slots = {counter: Slot("sum", counter.dtype), **{mean: Slot("mean", mean.dtype) for mean in means}}
    values = [select(count.guard, const(1, counter.dtype), zeros[counter]), *(let.var for let in terms)]
    for target, pair in _comoments(updates, count, means):
        first, second = (list(slots).index(mean) for mean in pair)
        slots[target] = Slot("comoment", target.dtype, first, other=second)
        values.append(const(0, target.dtype))
    merged = assign_together(list(slots), Reducer(tuple(slots.values())).combine(list(slots), values))
    rest = given_state(old.body, {target: target for target in slots if target in updates})
    return replace(site, func=func).replace(replace(old, init=init, body=(*terms, *rest, *merged)))


@dataclass(frozen=True)
class _Count:
    """How many terms came `before` this one. There is a term where `guard` holds."""

    before: Expr
    guard: Expr = TRUE


def _counts(block: Block, scan: Scan) -> Iterator[_Count]:
    for target, update, start in zip(scan.targets, scan.updates, scan.init or scan.targets, strict=True):
        guard, inner = common_guard({target: update}, scan.targets)
        one = const(1, target.dtype)
        is_count = inner[target] in (Binary("+", target, one), Binary("+", one, target))
        if is_count and isinstance(start, Const) and start.value >= 0:
            yield _Count(target, guard)
    steps = [it for it in block.iters if it.kind == "reduce"]
    yield _Count(flat_index([it.var for it in steps], [it.extent for it in steps]))


def _guarded(updates: Mapping[Load, Expr], count: _Count) -> Iterator[tuple[Load, Expr]]:
    """The float state that changes just when the count does, with its update then."""
    for target, update in updates.items():
        guard, inner = common_guard({target: update}, updates)
        if guard == count.guard and target.dtype.is_float and target != count.before:
            yield target, inner[target]


def _means(updates: Mapping[Load, Expr], count: _Count) -> dict[Load, Expr]:
    """Each running mean, with its term."""
    counted = {*variables(count.before), *loads(count.before)}
    found = {}
    for mean, update in _guarded(updates, count):
        divisors = [e.b for e in subexprs(update) if isinstance(e, Binary) and e.op == "/"]
        divisors += [e for e in subexprs(update) if isinstance(e, Call) and "reciprocal" in e.op]
        if any(counted.intersection(subexprs(divisor)) for divisor in divisors):
            parts = (e for e in subexprs(update) if e.dtype is mean.dtype and not reads_any(e, updates))
            for x in dict.fromkeys(parts):
                if same_in_reals(update, mean + binary("/", x - mean, cast(mean.dtype, count.before) + 1)):
                    found[mean] = x
                    break
    return found


def _comoments(
    updates: Mapping[Load, Expr], count: _Count, means: Mapping[Load, Expr]
) -> Iterator[tuple[Load, tuple[Load, Load]]]:
    for target, update in _guarded(updates, count):
        before = cast(target.dtype, count.before)
        for a, b in combinations_with_replacement([mean for mean in means if mean.dtype is target.dtype], 2):
            wanted = target + binary("/", (means[a] - a) * (means[b] - b) * before, before + 1)
            if target not in means and same_in_reals(update, wanted):
                yield target, (a, b)
                break
