"""Recognises a block as a reduction, from what its body does to its accumulators."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.inverse import tells_apart
from looprules.analysis.patterns.assignments import net_updates, reads_any
from looprules.analysis.patterns.match_argmax import Choice, is_nan, match_choice
from looprules.analysis.patterns.match_statistics import match_best_two, match_moments
from looprules.analysis.patterns.reducer import OPERATORS, Kind, Reducer, Slot
from looprules.tir.build import binary, cast, const, index, select
from looprules.tir.dtypes import DType, holds_exactly
from looprules.tir.nodes import FALSE, TRUE, Binary, Block, Call, Cast, Const, Expr, Load, Select, Var
from looprules.tir.visit import buffers_read, loads, substitute, variables

EXPONENTIALS = ("exp", "fast_exp")
_EXTREMES: tuple[Kind, ...] = ("min", "max", "nan_min", "nan_max")

_Assignments: TypeAlias = tuple[tuple[Load, Expr], ...]


@dataclass(frozen=True, slots=True)
class Reduction:
    """Each instance of the block does `targets = reducer.combine(targets, values)`.

    Without `init` it accumulates onto what the targets hold. An `ordered` block breaks ties by order of
    arrival, so `reducer` describes it only once `order_ties` has succeeded.
    """

    reducer: Reducer
    targets: tuple[Load, ...]
    values: tuple[Expr, ...]
    init: tuple[Expr, ...] | None
    ordered: bool = False


def match_reduction(block: Block, facts: Facts | None = None) -> Reduction | None:
    """The reduction that `block` performs, if it has reduce iterators and does nothing else."""
    kinds = {it.kind for it in block.iters}
    if "reduce" not in kinds or "opaque" in kinds:
        return None
    updates = net_updates(block.body)
    facts = Facts() if facts is None else facts
    if not updates or not all(is_accumulator(target, block, facts) for target in updates):
        return None
    init = match_init(block, tuple(updates), facts) if block.init else None
    if block.init and init is None:
        return None
    found = match_updates(updates, dict(zip(updates, init or updates, strict=True)))
    return found and Reduction(found.reducer, found.targets, found.values, init, found.ordered)


def match_updates(updates: Mapping[Load, Expr], starts: Mapping[Load, Expr]) -> Reduction | None:
    """`updates` as a step of a reduction. An accumulator that has no init `starts` from itself."""
    return _match_updates(tuple(updates.items()), tuple(starts.items()))


@lru_cache(maxsize=256)
def _match_updates(steps: _Assignments, starts: _Assignments) -> Reduction | None:
    """Every rule and most primitives ask again, while only the loops around the block change."""
    matcher = _Matcher(updates := dict(steps), dict(starts))
    # 8-bit floats have no arithmetic to merge with, and one of them has no infinity to start from.
    if any(target.dtype.is_float8 for target in updates) or not matcher.match_all():
        return None
    slots, values = zip(*(matcher.found[target] for target in updates), strict=True)
    return Reduction(Reducer(slots, matcher.exp), tuple(updates), values, None, matcher.ordered)


def _reduce_variables(block: Block) -> set[Var]:
    """The reduce iterators, and the loops that move them alone."""
    moving = {var for it in block.iters if it.kind == "reduce" for var in (it.var, *variables(it.value))}
    fixed = (
        e for it in block.iters for e in ((it.extent,) if it.kind == "reduce" else (it.extent, it.value))
    )
    return moving - {var for expr in fixed for var in variables(expr)}


def is_accumulator(target: Load, block: Block, facts: Facts) -> bool:
    """Whether each spatial point has an element of its own, the same throughout the reduction."""
    used = {var for subscript in target.indices for var in variables(subscript)}
    sizes = {var for extent in target.buffer.shape for var in variables(extent)}
    if len(loads(target)) > 1 or (used - sizes) & _reduce_variables(block):
        return False
    spatial = {it.var: it.extent for it in block.iters if it.kind == "spatial"}
    return tells_apart(target.indices, spatial, facts)


def match_init(block: Block, targets: tuple[Load, ...], facts: Facts) -> tuple[Expr, ...] | None:
    updates = net_updates(block.init)
    if updates is None or not set(updates) <= set(targets):
        return None
    moving = _reduce_variables(block)
    reduce_iters = [it for it in block.iters if it.kind == "reduce"]
    for it in reduce_iters:
        terms = {} if isinstance(it.value, Var) else facts.terms(it.value)[0]
        # Counting down, the init would run last and wipe out the result.
        if any(term in moving and coefficient < 0 for term, coefficient in terms.items()):
            return None
    at_start = {it.var: index(0) for it in reduce_iters}
    init = tuple(substitute(updates.get(target, target), at_start) for target in targets)
    for target, value in zip(targets, init, strict=True):
        if {other.buffer for other in targets if other is not target} & set(buffers_read(value)):
            return None
    return init


class _Matcher:
    """Finds a slot and a contribution for each accumulator."""

    def __init__(self, updates: Mapping[Load, Expr], starts: Mapping[Load, Expr]) -> None:
        self.updates, self.starts = updates, starts
        self.positions = {target: position for position, target in enumerate(updates)}
        self.found: dict[Load, tuple[Slot, Expr]] = {}
        self.exp = "exp"
        self.ordered = False

    def match_all(self) -> bool:
        """An update that reads a second accumulator is an index, a sum or a runner-up that follows it."""
        for target, update in self.updates.items():
            for other in self.updates:
                if target in self.found or other is target or other not in loads(update):
                    continue
                if not self._match_exp_sum(other, target):
                    self._match_arg(other, target)
                    self._match_second(other, target)
        alone = [target in self.found or self._match_alone(target) for target in self.updates]
        if not all(alone):
            self.found |= match_moments(self.updates, self.found)
        return len(self.found) == len(self.updates)

    def _is_free(self, expr: Expr) -> bool:
        return not reads_any(expr, self.updates)

    def _may_start_as_nan(self, target: Load) -> bool:
        start = self.starts[target]
        return target.dtype.is_float and (is_nan(start) or not isinstance(start, Const))

    def _match_alone(self, target: Load) -> bool:
        update = self.updates[target]
        for kind in dict.fromkeys((*OPERATORS, *_EXTREMES)):
            slot = Slot(kind, target.dtype)
            if _applies(kind, target.dtype) and update != target:
                value = self._contribution(update, target, slot)
                if value is not None:
                    self.found[target] = slot, value
                    return True
        return False

    def _contribution(self, expr: Expr, target: Load | Cast, slot: Slot) -> Expr | None:
        """The `value` for which `expr` is `target op value`, where `op` is the operator of `slot`."""
        skipped = slot.neutral(self.starts[target]) if isinstance(target, Load) else slot.identity
        if expr == target:
            return skipped
        op = OPERATORS.get(slot.kind)
        match expr:
            case Binary(op="-", a=rest, b=term) if op == "+" and self._is_free(term):
                return self._extend(rest, negative(term), target, slot)
            case Binary() if expr.op == op:
                rest, term = (expr.a, expr.b) if self._is_free(expr.b) else (expr.b, expr.a)
                return self._extend(rest, term, target, slot)
            case Call(op="fma", args=(a, b, rest)) if op == "+":
                return self._extend(rest, binary("*", a, b), target, slot)
            case Select() if self._is_free(expr.condition):
                then, otherwise = (self._contribution(e, target, slot) for e in (expr.then, expr.otherwise))
                if then is not None and otherwise is not None:
                    return select(expr.condition, then, otherwise)
            case Const() if (op, expr) in (("or", TRUE), ("and", FALSE)):
                return expr  # as in `if x < 0: any_negative = True`
            case Cast(value=inner) if slot.is_half_sum and inner.dtype is DType.FLOAT32:
                # A float32 term makes the addition float32, which a 16-bit sum's accumulator is anyway.
                return self._contribution(inner, Cast(DType.FLOAT32, target), Slot("sum", DType.FLOAT32))
            case Cast(value=Binary() as wide) if _commutes_with_cast(wide.op, wide.dtype, expr.dtype):
                a, b = (_narrow(operand, expr.dtype) for operand in (wide.a, wide.b))
                return self._contribution(Binary(wide.op, a, b), target, slot)
        if slot.kind in _EXTREMES and isinstance(target, Load):
            choice = match_choice({**self.updates, target: expr}, target)
            if choice is not None and choice.largest == slot.kind.endswith("max"):
                value = self._offer(choice, target, slot)
                return None if value is None else select(choice.guard, value, skipped)
        return None

    def _offer(self, choice: Choice, target: Load, slot: Slot) -> Expr | None:
        """The value that makes the minimum or maximum of `slot` treat a NaN as `choice` does."""
        if slot.kind in OPERATORS:
            keeps_nan = choice.nan == "wins" or (choice.nan == "stays" and self._may_start_as_nan(target))
            return None if keeps_nan else choice.value
        if choice.nan == "stays":
            return binary("max" if choice.largest else "min", choice.value, slot.identity)
        return choice.value if choice.nan == "wins" else None

    def _extend(self, rest: Expr, term: Expr, target: Load | Cast, slot: Slot) -> Expr | None:
        value = self._contribution(rest, target, slot) if self._is_free(term) else None
        if value is None:
            return None
        return term if rest == target else binary(OPERATORS[slot.kind], value, term)

    def _match_arg(self, best: Load, at: Load) -> None:
        if best in self.found or not at.dtype.is_integer:
            return
        choice = match_choice(self.updates, best, at)
        if choice is None or choice.index is None:
            return
        start = self.starts[best]
        # The reducer would keep a NaN that it starts from, where these updates give it up.
        if choice.nan == "loses" and start == best:
            self.ordered = True  # until it gets an init that is a number
        elif (choice.nan == "loses" and self._may_start_as_nan(best)) or (
            choice.nan == "forgets" and is_nan(start)
        ):
            return
        value = Slot("arg_value", best.dtype, self.positions[at], choice.largest, choice.nan == "wins")
        position = Slot("arg_index", at.dtype, self.positions[best], choice.last)
        self.found[best] = value, select(choice.guard, choice.value, value.identity)
        self.found[at] = position, select(choice.guard, choice.index, position.identity)
        self.ordered |= choice.ordered

    def _match_second(self, best: Load, second: Load) -> None:
        two = None if {best, second} & self.found.keys() else match_best_two(self.updates, best, second)
        if two is None:
            return
        starts = self.starts[best], self.starts[second]
        if two.needs_order and starts == (best, second):
            self.ordered = True  # until it gets an init
        elif two.needs_order and not two.are_in_order(*starts):
            return
        self.found[best] = Slot("max" if two.largest else "min", best.dtype), two.values[0]
        self.found[second] = Slot("second", best.dtype, self.positions[best], two.largest), two.values[1]

    def _match_exp_sum(self, top: Load, total: Load) -> bool:
        """Matches `total * exp(top - new_top) + weight * exp(x - new_top)`, with `new_top = max(top, x)`."""
        if not top.dtype.is_float or total.dtype is not top.dtype:
            return False
        top_slot, total_slot = Slot("exp_max", top.dtype), Slot("exp_sum", top.dtype, self.positions[top])
        guards = []
        new_top, new_total = self.updates[top], self.updates[total]
        while isinstance(new_top, Select) and isinstance(new_total, Select):
            guard = new_top.condition
            if (new_total.condition, new_top.otherwise, new_total.otherwise) != (guard, top, total):
                return False
            guards.append(guard)
            new_top, new_total = new_top.then, new_total.then
        x = self._contribution(new_top, top, Slot("max", top.dtype))
        if x is None or not (isinstance(new_total, Binary) and new_total.op == "+"):
            return False
        shifts = (new_top, binary("max", new_top, const(top.dtype.lowest, top.dtype)))
        for old, new in ((new_total.a, new_total.b), (new_total.b, new_total.a)):
            for weight, exp in _weights(new, x, shifts):
                if (total, exp) not in _weights(old, top, shifts):
                    continue
                if not all(map(self._is_free, (weight, *guards))):
                    return False
                for guard in reversed(guards):
                    x, weight = (
                        select(guard, x, top_slot.identity),
                        select(guard, weight, total_slot.identity),
                    )
                if self.found.setdefault(top, (top_slot, x)) != (top_slot, x):
                    return False
                self.found[total], self.exp = (total_slot, weight), exp
                return True
        return False


def _weights(term: Expr, x: Expr, shifts: tuple[Expr, ...]) -> Iterator[tuple[Expr, str]]:
    """Each way to read `term` as `weight * exp(x - shift)`: the weight, and the name of the exponential."""
    readings: list[tuple[Expr, Expr]] = [(const(1, term.dtype), term)]
    if isinstance(term, Binary) and term.op == "*":
        readings += [(term.a, term.b), (term.b, term.a)]
    exponents = [(binary("-", x, shift),) for shift in shifts]
    for weight, scale in readings:
        if isinstance(scale, Call) and scale.op in EXPONENTIALS and scale.args in exponents:
            yield weight, scale.op


def _applies(kind: Kind, dtype: DType) -> bool:
    if kind in ("and", "or"):
        return dtype is DType.BOOL
    if kind.startswith("bitwise"):
        return not dtype.is_float
    if kind.startswith("nan"):
        return dtype.is_float
    return kind in ("min", "max") or dtype is not DType.BOOL


def negative(term: Expr) -> Expr:
    if term.dtype.is_float:
        return binary("*", term, const(-1, term.dtype))
    return binary("-", const(0, term.dtype), term)


def _commutes_with_cast(op: str, wide: DType, narrow: DType) -> bool:
    """Whether narrowing the operands of `op` gives exactly what narrowing its result does."""
    if not holds_exactly(wide, narrow):
        return False
    return op in (("min", "max") if wide.is_float else ("+", "-", "*", "&", "|", "^"))


def _narrow(expr: Expr, dtype: DType) -> Expr:
    if isinstance(expr, Cast) and expr.value.dtype is dtype:
        return expr.value
    return cast(dtype, expr)
