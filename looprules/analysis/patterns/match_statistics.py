"""Recognises the reducers whose accumulators depend on one another: means and comoments, and the best two."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import permutations, product

from looprules.analysis.patterns.assignments import common_guard, reads_any
from looprules.analysis.patterns.match_argmax import NotAChoice, free_parts, run_on_stand_ins
from looprules.analysis.patterns.reducer import Reducer, Slot
from looprules.tir.build import binary, cast, select
from looprules.tir.dtypes import holds_exactly
from looprules.tir.nodes import Binary, Const, Expr, Load

# Enough stand-ins for any order of two old values and two new ones.
_RANKS = (11, 12, 13, 14)


def match_moments(
    updates: Mapping[Load, Expr], known: Mapping[Load, tuple[Slot, Expr]]
) -> dict[Load, tuple[Slot, Expr]]:
    """The slots and values of the means and comoments among `updates`, given the `known` counts.

    They must be written as `Reducer.combine` writes them. Welford's own update rounds differently, and so
    waits for `merge_moments`.
    """
    targets, found = list(updates), dict(known)
    for kind, target in product(("mean", "comoment"), targets):
        update = updates[target]
        partners = [targets.index(t) for t, (slot, _) in found.items() if slot.kind in ("sum", "mean")]
        match kind, update:
            case "mean", Binary("+", _, Binary("*", Binary("-", value))):
                slots = [Slot("mean", target.dtype, at) for at in partners]
            case "comoment", Binary("+", Binary("+", _, value)):
                slots = [Slot("comoment", target.dtype, a, other=b) for a, b in product(partners, repeat=2)]
            case _:
                continue
        for slot in slots if target not in found and not reads_any(value, updates) else ():
            # The accumulators that are still unknown take no part in this one's update.
            parts = [({**found, target: (slot, value)}).get(t, (Slot("max", t.dtype), t)) for t in targets]
            kinds = {parts[at][0].kind for at in (slot.partner, slot.other)[: 1 + (kind != "mean")]}
            if kinds == {"sum" if kind == "mean" else "mean"}:
                reducer, values = Reducer(tuple(s for s, _ in parts)), [v for _, v in parts]
                wanted = reducer.combine(targets, values)[targets.index(target)]
                if wanted == update:
                    found[target] = slot, value
    return found


@dataclass(frozen=True, slots=True)
class BestTwo:
    """An instance offers `values`. If `needs_order`, the best must not start worse than the second."""

    values: tuple[Expr, Expr]
    largest: bool
    needs_order: bool

    def are_in_order(self, best: Expr, second: Expr) -> bool:
        if not (isinstance(best, Const) and isinstance(second, Const)):
            return False
        return best.value >= second.value if self.largest else best.value <= second.value


def match_best_two(updates: Mapping[Load, Expr], best: Load, second: Load) -> BestTwo | None:
    """Runs the two updates on every order of their operands, as `match_choice` does."""
    guard, ours = common_guard({target: updates[target] for target in (best, second)}, updates)
    offers = list(dict.fromkeys(part for update in ours.values() for part in free_parts(update, updates)))
    if best.dtype is not second.dtype or not 1 <= len(offers) <= 2:
        return None
    if not all(holds_exactly(best.dtype, offer.dtype) for offer in offers):
        return None
    for order, largest in product(permutations(offers), (True, False)):
        try:
            wrong = [case for case in _cases(len(order)) if not _keeps_two(ours, order, case, largest)]
        except NotAChoice:
            return None
        if all(a < b if largest else a > b for a, b, *_ in wrong):
            worst = Slot("max" if largest else "min", best.dtype).identity
            values = [cast(best.dtype, offer) for offer in order]
            if best.dtype.is_float:  # A NaN is passed over.
                values[0] = binary("max" if largest else "min", values[0], worst)
            first, *rest = (select(guard, value, worst) for value in values)
            return BestTwo((first, rest[0] if rest else worst), largest, bool(wrong))
    return None


def _cases(offers: int) -> list[tuple[int, ...]]:
    return list(product(_RANKS[: 2 + offers], repeat=2 + offers))


def _keeps_two(
    updates: Mapping[Load, Expr], offers: tuple[Expr, ...], case: tuple[int, ...], largest: bool
) -> bool:
    known: dict[Expr, int] = dict(zip((*updates, *offers), case, strict=True))
    results = [run_on_stand_ins(new, known, {1: target.dtype}) for target, new in updates.items()]
    better, worse = (max, min) if largest else (min, max)
    best, second, offer, *runner_up = case
    return results == [better(best, offer), better(second, worse(best, offer), *runner_up)]
