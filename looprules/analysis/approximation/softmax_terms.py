"""Recognises a softmax's weights, `exp(x - max(x))`. The largest is 1, so the smallest do not count."""

from __future__ import annotations

from looprules.analysis.approximation.definitions import Definitions, iterators_at
from looprules.analysis.numerics.float_terms import kept_finite, unwiden
from looprules.analysis.patterns.match_reduction import EXPONENTIALS
from looprules.tir.build import const, index
from looprules.tir.nodes import Binary, Buffer, Call, Const, Expr, Load, Select
from looprules.tir.visit import buffers_read, substitute

# Below this, floats lie so far apart that the exponential of a difference is 1 or exactly 0.
_FAR_BELOW = -(2.0**31)


def is_weight(exp: Expr, definitions: Definitions) -> bool:
    """Whether `exp` is the exponential of the distance to a maximum."""
    if (gap := _gap(exp, definitions)) is None:
        return False
    top = _top(definitions.source(gap.b), definitions)
    return _maximum_at(top, definitions) is not None or (isinstance(top, Binary) and top.op == "max")


def is_lowest(start: Expr, x: Expr) -> bool:
    """Whether `start` is a constant that leaves a maximum over `x` as good as unchanged."""
    return isinstance(start, Const) and start.value <= max(_FAR_BELOW, unwiden(x).dtype.lowest)


def has_unit_term(total: Buffer, term: Expr, definitions: Definitions) -> bool:
    """Whether the sum `total` has a weight for each `x` of the maximum. Then one is 1, or all are 0."""
    masks = []
    while isinstance(term := definitions.source(term, total), Select):
        masks.append((term.condition, is_shown := term.otherwise == const(0, term.dtype)))
        term = term.then if is_shown else term.otherwise
    gap = _gap(term, definitions, total)
    top = None if gap is None else _top(gap.b, definitions)
    if gap is None or not isinstance(top, Load) or (x := _operand(top, total, definitions)) is None:
        return False

    def same(a: Expr, b: Expr) -> bool:
        simplify = definitions.stages[total].facts.simplify
        first, second = ({simplify(form) for form in definitions.forms(e, total)} for e in (a, b))
        return not first.isdisjoint(second)

    ours = gap.a
    for condition, is_shown in masks:
        mask = definitions.forms(x, total)[-1]
        if not isinstance(mask, Select) or not same(mask.condition, condition):
            return False
        shown, hidden = (mask.then, mask.otherwise) if is_shown else (mask.otherwise, mask.then)
        if not is_lowest(definitions.forms(hidden)[-1], shown):
            return False
        x, ours = shown, shown if same(ours, x) else ours
    return same(ours, x)


def _top(shift: Expr, definitions: Definitions) -> Expr:
    """`shift` without what stands in for the maximum of a row that is all masked."""
    kept = kept_finite(shift := definitions.forms(shift)[-1])
    return definitions.forms(kept[0])[-1] if kept and kept[1] <= _FAR_BELOW else shift


def _gap(exp: Expr, definitions: Definitions, reader: Buffer | None = None) -> Binary | None:
    """The difference in `exp((x - top) * scale)`."""
    if not (isinstance(exp, Call) and exp.op in EXPONENTIALS):
        return None
    parts = [definitions.source(exp.args[0], reader)]
    if isinstance(scaled := parts[0], Binary) and scaled.op in ("*", "/"):
        parts = [definitions.source(part, reader) for part in (scaled.a, scaled.b)[: 1 + (scaled.op == "*")]]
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
    at = _maximum_at(top, definitions)
    stage, other = definitions.stages.get(top.buffer), definitions.stages[total]
    if at is None or stage is None or stage.reduction is None or stage.reduction.init is None:
        return None
    x, start = stage.reduction.values[at], stage.reduction.init[at]
    if not (
        is_lowest(start, definitions.forms(x)[-1])
        or stage.facts.equal(start, substitute(x, dict.fromkeys(stage.reduce, index(0))))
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
