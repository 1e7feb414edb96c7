"""Recognises a block as a scan: a recurrence over its reduce iterators, whose steps may also store outputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.inverse import tells_apart
from looprules.analysis.patterns.assignments import net_updates, reads_any
from looprules.analysis.patterns.match_argmax import match_choice
from looprules.analysis.patterns.match_reduction import (
    is_accumulator,
    match_init,
    match_reduction,
    match_updates,
    negative,
)
from looprules.analysis.patterns.merge import Extra, Merge, Role
from looprules.analysis.patterns.reducer import OPERATORS
from looprules.tir.build import all_of, binary, const, negate, select
from looprules.tir.dtypes import DType
from looprules.tir.nodes import FALSE, TRUE, Binary, BinaryOp, Block, Call, Expr, Load, Select, Var
from looprules.tir.visit import always_computed, loads, subexprs, swap


@dataclass(frozen=True, slots=True)
class Scan:
    """Each instance of the block updates the state in `targets`, and stores only its own of the `outputs`.

    If `merge` is known, the update is `targets = merge.apply(targets, values)`.
    """

    targets: tuple[Load, ...]
    outputs: tuple[Load, ...]
    updates: tuple[Expr, ...]
    init: tuple[Expr, ...] | None
    merge: Merge | None = None
    values: tuple[Expr, ...] = ()

    @property
    def steps(self) -> dict[Load, Expr]:
        """Each target with its update."""
        return dict(zip(self.targets, self.updates, strict=True))

    @property
    def starts(self) -> dict[Load, Expr]:
        """Each target with its first value, which without an init is the one in memory."""
        return dict(zip(self.targets, self.init or self.targets, strict=True))


def match_scan(block: Block, facts: Facts) -> Scan | None:
    """The scan that `block` performs. A reduction counts as one if the order of its steps matters."""
    kinds = {it.kind for it in block.iters}
    if "reduce" not in kinds or "opaque" in kinds or not (stored := net_updates(block.body)):
        return None
    if (reduction := match_reduction(block, facts)) and not reduction.ordered:
        return None
    updates = {target: new for target, new in stored.items() if is_accumulator(target, block, facts)}
    targets, outputs = tuple(updates), tuple(target for target in stored if target not in updates)
    init = match_init(block, targets, facts) if block.init else None
    if not targets or (block.init and init is None) or not all(_is_own(e, block, facts) for e in outputs):
        return None
    if any(target.dtype.is_half and not _only_selects(new, targets) for target, new in updates.items()):
        return None  # In a reduction such a sum would be wider than it is in order.
    starts = dict(zip(targets, init or targets, strict=True))
    merge, values = find_merge(updates, starts) or (None, ())
    return Scan(targets, outputs, tuple(updates.values()), init, merge, values)


def _is_own(element: Load, block: Block, facts: Facts) -> bool:
    """Whether no two instances of the block have the same `element`."""
    return len(loads(element)) == 1 and tells_apart(element.indices, block.ranges, facts)


def _only_selects(update: Expr, state: tuple[Load, ...]) -> bool:
    computed = (e for e in subexprs(update) if isinstance(e, Binary | Call) and e.dtype.is_float)
    return all(e.op in ("min", "max") or not reads_any(e, state) for e in computed)


def find_merge(
    updates: Mapping[Load, Expr], starts: Mapping[Load, Expr]
) -> tuple[Merge, tuple[Expr, ...]] | None:
    """The merge under which `updates` are one step, and the summary of that step."""
    # A start that is no literal may be anything, and will not get an init later as a reduction's may.
    unknown = {target: Var("start", target.dtype) for target in updates}
    starts = {target: unknown[target] if loads(start) else start for target, start in starts.items()}
    plain = {target: _Step(new) for target, new in updates.items()}
    return _merge_of(plain, starts) or _merge_of({t: _taken_apart(t, updates) for t in updates}, unknown)


@dataclass(frozen=True, slots=True)
class _Step:
    """An update as `fresh if reset else rest`, where `rest` sees the old value times `scale`."""

    rest: Expr
    reset: Expr = FALSE
    fresh: Expr = FALSE
    scale: Expr | None = None


def _merge_of(
    steps: Mapping[Load, _Step], starts: Mapping[Load, Expr]
) -> tuple[Merge, tuple[Expr, ...]] | None:
    # Any reducer will do for state that is only ever overwritten.
    updates = {t: binary("max", t, const(0, t.dtype)) if s.rest == t else s.rest for t, s in steps.items()}
    if (found := match_updates(updates, starts)) is None:
        return None
    targets, slots, terms = found.targets, found.reducer.slots, list(found.values)
    extras: dict[tuple[Role, Expr, int], list[int]] = {}
    for at, (target, step) in enumerate(steps.items()):
        slot = slots[at]
        if slot.kind == "arg_index":
            choice = match_choice(updates, targets[slot.partner], target)
            if choice and choice.ordered:
                offered = [] if step.reset == FALSE else [negate(step.reset)]
                offered.append(choice.guard)
                if choice.value.dtype.is_float and choice.nan != "wins":
                    offered.append(binary("==", choice.value, choice.value))
                extras["arrival", all_of(offered), at] = [slot.partner, at]
        if step.scale is not None:
            extras["scale", select(step.reset, const(1, target.dtype), step.scale), at] = [at]
    for at, (target, step) in enumerate(steps.items()):
        slot = slots[at]
        if step.reset != FALSE or step.rest == target:
            is_whole = slot.kind.startswith("arg") and steps[targets[slot.partner]].reset == step.reset
            is_followed = any(other.partner == at and other.kind in ("mean", "second") for other in slots)
            if not (is_whole or slot.kind in (*OPERATORS, "nan_min", "nan_max")) or is_followed:
                return None
            terms[at] = select(step.reset, step.fresh, terms[at]) if step.reset != FALSE else terms[at]
            extras.setdefault(("store" if step.rest == target else "reset", step.reset, 0), []).append(at)
    described = (Extra(role, value.dtype, tuple(at)) for (role, value, _), at in extras.items())
    return Merge(found.reducer, tuple(described)), (*terms, *(value for _, value, _ in extras))


def _taken_apart(target: Load, updates: Mapping[Load, Expr]) -> _Step:
    step = _with_resets(updates[target], target, updates)
    if step.rest != target and not match_updates({target: step.rest}, {target: target}):
        match _affine(step.rest, target, updates):
            case (scale, term) if scale is not None:
                term = const(0, target.dtype) if term is None else term
                return replace(step, rest=binary("+", target, term), scale=scale)
    return step


def _with_resets(update: Expr, target: Load, state: Collection[Load]) -> _Step:
    """Finds the conditions under which `update` does not read the state."""
    if not reads_any(update, state):
        return _Step(target, TRUE, update)
    if not isinstance(update, Select):
        # As in `x + (0 if first else total)`. A condition further in might not be safe to test first.
        choices = (e for e in always_computed(update) if isinstance(e, Select) and reads_any(e, state))
        if (choice := next(choices, None)) is None:
            return _Step(update)
        arms = (swap(update, {choice: arm}) for arm in (choice.then, choice.otherwise))
        update, whole = Select(choice.condition, *arms), update
    else:
        whole = update
    if reads_any(update.condition, state):
        return _Step(whole)
    then, otherwise = (_with_resets(arm, target, state) for arm in (update.then, update.otherwise))
    if then.reset == otherwise.reset == FALSE:
        return _Step(whole)

    def either(a: Expr, b: Expr, needs_a: bool, needs_b: bool) -> Expr:
        return b if a == b or not needs_a else select(update.condition, a, b) if needs_b else a

    return _Step(
        either(then.rest, otherwise.rest, then.reset != TRUE, otherwise.reset != TRUE),
        _choose_flag(update.condition, then.reset, otherwise.reset),
        either(then.fresh, otherwise.fresh, then.reset != FALSE, otherwise.reset != FALSE),
    )


def _choose_flag(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if otherwise == FALSE or then == FALSE:
        return all_of((condition, then) if otherwise == FALSE else (negate(condition), otherwise))
    return select(condition, then, otherwise)


def _affine(expr: Expr, target: Load, state: Collection[Load]) -> tuple[Expr | None, Expr | None] | None:
    """`expr` as `scale * target + term`. None for either stands for no such part, which is not `0 *`."""
    if expr == target:
        return const(1, expr.dtype), None
    if not reads_any(expr, state):
        return None, expr
    if expr.dtype is DType.BOOL:
        return None
    match expr:
        case Call(op="fma", args=(a, b, c)):
            return _affine(binary("+", binary("*", a, b), c), target, state)
        case Binary(op="*" | "/", a=a, b=b) if not reads_any(b, state):
            inner = _affine(a, target, state)
            return inner and (_times(expr.op, inner[0], b), _times(expr.op, inner[1], b))
        case Binary(op="*", a=a, b=b) if not reads_any(a, state):
            return _affine(Binary("*", b, a), target, state)
        case Binary(op="+" | "-", a=a, b=b):
            left, right = _affine(a, target, state), _affine(b, target, state)
            return left and right and (_plus(expr.op, left[0], right[0]), _plus(expr.op, left[1], right[1]))
        case Select(condition, a, b) if not reads_any(condition, state):
            left, right, zero = _affine(a, target, state), _affine(b, target, state), const(0, expr.dtype)
            if left is None or right is None or left[0] is None or right[0] is None:
                return None
            terms = (zero if term is None else term for term in (left[1], right[1]))
            return select(condition, left[0], right[0]), select(condition, *terms)
    return None


def _times(op: BinaryOp, part: Expr | None, factor: Expr) -> Expr | None:
    if part is None:
        return None
    return factor if op == "*" and part == const(1, factor.dtype) else binary(op, part, factor)


def _plus(op: BinaryOp, a: Expr | None, b: Expr | None) -> Expr | None:
    if a is None or b is None:
        return a if b is None else b if op == "+" else negative(b)
    return binary(op, a, b)
