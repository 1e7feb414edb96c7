"""An argmax that takes its first element whatever that is. Without NaN, it may as well start from the worst value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import permutations

from looprules.analysis.arith.facts import Facts
from looprules.analysis.patterns.assignments import net_updates
from looprules.analysis.patterns.match_argmax import Choice, bare, match_choice
from looprules.analysis.patterns.reducer import Slot
from looprules.analysis.patterns.top_k.partial_evaluation import Machine
from looprules.tir.build import cast, conjuncts, const, index, negate
from looprules.tir.dtypes import DType
from looprules.tir.nodes import COMPARISONS, FALSE, TRUE, Binary, Body, Const, Expr, Load, Loop, Store, Var
from looprules.tir.visit import buffers_written, loads, map_exprs, subexprs, substitute, substitute_body, swap


def worst(choice: Choice) -> Const:
    return Slot("arg_value", choice.value.dtype, 1, choice.largest).identity


def without_seed(before: Body, search: Loop, facts: Facts) -> tuple[Body, Loop] | None:
    """For `best = x[0]` and a search of the rest: the start from the worst value, and a search of all."""
    seeds = [stmt for stmt in before if isinstance(stmt, Store) and loads(stmt.value)]
    if len(seeds) != 1 or not facts.prove(search.extent >= 0):
        return None
    longer = replace(search, extent=facts.simplify(search.extent + 1))
    body = substitute_body(search.body, {search.var: search.var - 1})
    longer = replace(longer, body=map_exprs(body, facts.inside(longer).simplify))
    updates, last = net_updates(longer.body) or {}, before.index(seeds[0])
    stores = {stmt.target: stmt.value for stmt in before if isinstance(stmt, Store)}
    if not 1 <= len(updates) <= 2 or any(
        not isinstance(stmt, Store) or stmt.target not in updates
        for stmt in before[last:]
        if buffers_written(stmt)
    ):
        return None
    for order in permutations(updates):
        choice = match_choice(updates, *order)
        if choice is None or choice.guard != TRUE or order[0] != seeds[0].target:
            continue
        offers = (
            substitute(e, {search.var: index(0)}) for e in (choice.value, choice.index) if e is not None
        )
        if all(
            target in stores and bare(facts.simplify(stores[target])) == bare(facts.simplify(offer))
            for target, offer in zip(order, offers, strict=True)
        ):
            return (*before[:last], replace(seeds[0], value=worst(choice)), *before[last + 1 :]), longer
    return None


def first_and_later(
    updates: Mapping[Load, Expr], starts: Mapping[Load, Expr], step: Var, facts: Facts
) -> tuple[dict[Load, Expr], dict[Load, Expr]]:
    """`updates` before and after they have taken an element, if they test the position, as in `at < 0 or ...`."""
    first: dict[Expr, Expr] = {}
    later: dict[Expr, Expr] = {}
    for test in (part for update in updates.values() for part in subexprs(update)):
        if not (isinstance(test, Binary) and test.op in COMPARISONS and isinstance(test.b, Const)):
            continue
        if isinstance(at := bare(test.a), Load) and at in updates and at.dtype.is_index:
            truths = [facts.simplify(swap(test, {at: value})) for value in (starts[at], cast(at.dtype, step))]
            if set(truths) == {TRUE, FALSE}:
                first[test], later[test] = truths
    if not first:
        return dict(updates), dict(updates)
    return _given(updates, first, facts), _given(updates, later, facts)


def takes_any(
    choice: Choice, targets: Sequence[Load], updates: Mapping[Load, Expr], step: Var, facts: Facts
) -> bool:
    """Whether `updates` take the offer of `choice`, with `step` as its position, just where its guard holds."""

    def outcome(truths: Mapping[Expr, bool]) -> list[Expr]:
        known: dict[Expr, Expr] = {}
        for condition, truth in truths.items():
            known |= {condition: const(truth, DType.BOOL), negate(condition): const(not truth, DType.BOOL)}
        return [bare(value) for value in map(_given(updates, known, facts).__getitem__, targets)]

    guards = conjuncts(choice.guard)
    takes = outcome(dict.fromkeys(guards, True)) == [bare(choice.value), step]
    return takes and all(outcome({guard: False}) == list(targets) for guard in guards)


def _given(updates: Mapping[Load, Expr], known: Mapping[Expr, Expr], facts: Facts) -> dict[Load, Expr]:
    return {target: Machine(facts, ()).value(swap(new, known)) for target, new in updates.items()}
