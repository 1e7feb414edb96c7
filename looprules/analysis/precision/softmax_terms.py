"""Recognises a softmax's weights, `exp(x - max(x))`. The largest is 1, so the smallest do not count."""

from __future__ import annotations

from looprules.analysis.numerics.float_terms import kept_finite, uncast, unwiden
from looprules.analysis.patterns.match_reduction import EXPONENTIALS
from looprules.analysis.precision.definitions import Definitions, iterators_at
from looprules.tir.build import const, index
from looprules.tir.nodes import Binary, Buffer, Call, Const, Expr, Load, Select
from looprules.tir.visit import buffers_read, substitute

# Below this, floats lie so far apart that the exponential of a difference is 1 or exactly 0.
_FAR_BELOW = -(2.0**31)


def is_weight(exp: Expr, definitions: Definitions) -> bool:
    """Whether `exp` is the exponential of the distance to a maximum."""
    if (gap := _gap(exp, definitions)) is None:
        return False
    top = _top(definitions.of_local(uncast(gap.b)))
    return _maximum_at(top, definitions) is not None or (isinstance(top, Binary) and top.op == "max")


def is_lowest(start: Expr, x: Expr) -> bool:
    """Whether `start` is a constant that leaves a maximum over `x` as good as unchanged."""
    return isinstance(start, Const) and start.value <= max(_FAR_BELOW, unwiden(x).dtype.lowest)


def has_unit_term(total: Buffer, term: Expr, definitions: Definitions) -> bool:
    """Whether the sum `total` has a weight for each `x` of the maximum. Then one is 1, or all are 0."""
    masks = []
    while isinstance(term := uncast(definitions.of_element(uncast(term), total)), Select):
        masks.append((term.condition, is_shown := term.otherwise == const(0, term.dtype)))
        term = term.then if is_shown else term.otherwise
    gap = _gap(term, definitions)
    top = None if gap is None else _top(unwiden(gap.b))
    if gap is None or not isinstance(top, Load) or (x := _operand(top, total, definitions)) is None:
        return False

    simplify, ours = definitions.stages[total].facts.simplify, gap.a
    for condition, is_shown in masks:
        mask = unwiden(definitions.of_element(unwiden(x), total))
        if not isinstance(mask, Select) or simplify(mask.condition) != simplify(condition):
            return False
        shown, hidden = (mask.then, mask.otherwise) if is_shown else (mask.otherwise, mask.then)
        if not is_lowest(hidden, shown):
            return False
        x, ours = shown, shown if simplify(unwiden(ours)) == simplify(unwiden(x)) else ours
    return simplify(unwiden(ours)) == simplify(unwiden(x))


def _top(shift: Expr) -> Expr:
    """`shift` without what stands in for the maximum of a row that is all masked."""
    kept = kept_finite(shift)
    return kept[0] if kept and kept[1] <= _FAR_BELOW else shift


def _gap(exp: Expr, definitions: Definitions) -> Binary | None:
    """The difference in `exp((x - top) * scale)`."""
    if not (isinstance(exp, Call) and exp.op in EXPONENTIALS):
        return None
    parts = [definitions.of_local(uncast(exp.args[0]))]
    if isinstance(scaled := parts[0], Binary) and scaled.op in ("*", "/"):
        parts = [scaled.a, scaled.b] if scaled.op == "*" else [scaled.a]
    return next((part for part in parts if isinstance(part, Binary) and part.op == "-"), None)


def _maximum_at(top: Expr, definitions: Definitions) -> int | None:
    """The place of `top` among the results of its reduction, if it is a maximum."""
    if isinstance(top, Load) and (stage := definitions.stages.get(top.buffer)) and stage.reduction:
        at = [target.buffer for target in stage.reduction.targets].index(top.buffer)
        if stage.reduction.reducer.kinds[at] in ("max", "nan_max", "exp_max"):
            return at
    return None


def _operand(top: Load, total: Buffer, definitions: Definitions) -> Expr | None:
    """What `top` is the maximum of, over the iterators of the sum `total`, if both take the same steps."""
    at, stage, other = (
        _maximum_at(top, definitions),
        definitions.stages.get(top.buffer),
        definitions.stages[total],
    )
    if at is None or stage is None or stage.reduction is None or stage.reduction.init is None:
        return None
    x, start = stage.reduction.values[at], stage.reduction.init[at]
    if not (
        is_lowest(start, x) or stage.facts.equal(start, substitute(x, dict.fromkeys(stage.reduce, index(0))))
    ):
        return None
    ours, theirs = stage.moving(stage.reduce), other.moving(other.reduce)
    renaming = iterators_at(stage, stage.reduction.targets[at], top)
    if (
        renaming is None
        or len(ours) != len(theirs)
        or not definitions.stay(buffers_read(x), top.buffer, total)
    ):
        return None
    steps = dict(zip(ours, theirs, strict=True))
    if not all(definitions.facts.equal(stage.ranges[a], other.ranges[b]) for a, b in steps.items()):
        return None
    return substitute(x, renaming | steps)
