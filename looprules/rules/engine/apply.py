"""Offers each unscheduled block to the rules in turn, until every nest is a launch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse

from looprules.analysis.memo import by_identity
from looprules.analysis.patterns.stage import is_bound
from looprules.errors import ScheduleError
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.outline import changed
from looprules.primitives.support.sites import declaration
from looprules.rules.engine.prepare import prepare
from looprules.rules.engine.rule import Claim, Context, Declined, Poorly, Rule
from looprules.tir.nodes import Body, PrimFunc, Stmt
from looprules.tir.visit import blocks


@dataclass(frozen=True)
class Decision:
    """`rule` made `claim` after the rules in `declined` gave their reasons. It bound the blocks in `launches`."""

    rule: Rule
    claim: Claim
    declined: tuple[tuple[Rule, str], ...]
    launches: tuple[str, ...]


class NoRuleError(ScheduleError):
    """Every rule declined a block."""


def apply_rules(func: PrimFunc, rules: Sequence[Rule], context: Context) -> tuple[Schedule, list[Decision]]:
    sch = Schedule(func)
    decisions: list[Decision] = []
    if func.is_scheduled:
        return sch, decisions
    exact = context.fast_math is None and not all(rule.approximates_unasked for rule in rules)
    prepare(sch, False if exact else context.fast_math)
    while free := next(filterfalse(is_bound, sch.func.body), None):
        sch, decision = _offer(sch, _first_block(free), rules, context)
        decisions.append(decision)
    sch.mark_scheduled()
    return sch, decisions


def _offer(sch: Schedule, anchor: str, rules: Sequence[Rule], context: Context) -> tuple[Schedule, Decision]:
    """The first rule that claims the block wins. One that would do poorly waits for the better ones after it."""
    turns = [(i, i == len(rules) - 1) for i in range(len(rules))]
    declined: dict[int, tuple[Rule, str]] = {}
    own = sch.copy()
    while turns:
        i, last_resort = turns.pop(0)
        rule, own = rules[i], own if own.func is sch.func else sch.copy()
        answer = _ask(
            rule, own, anchor, replace(context, later=tuple(rules[i + 1 :]), last_resort=last_resort)
        )
        if isinstance(answer, Poorly) and not last_resort:
            better = [n for n, (j, _) in enumerate(turns) if isinstance(rules[j], answer.better or Rule)]
            turns.insert(better[-1] + 1 if better else 0, (i, True))
        if isinstance(answer, Declined):
            declined[i] = rule, answer.reason
        elif not isinstance(answer, Claim) or own.func is sch.func:
            raise ScheduleError(f"{rule!r} must schedule `{anchor}` and return a Claim, or return Declined")
        else:
            _check_blocks(rule, answer, (own.func, sch.func))
            old, new = changed(sch.func.body, own.func.body)
            before = set(_launches(sch.func.body[old]))
            made = tuple(name for name in _launches(own.func.body[new]) if name not in before)
            return own, Decision(rule, answer, tuple(why for j, why in declined.items() if j != i), made)
    reasons = "".join(f"\n  {type(rule).__name__}: {reason}" for rule, reason in declined.values())
    raise NoRuleError(
        f"no rule takes block `{anchor}` of `{sch.func.name}`{reasons}\n"
        "Add Fallback() to the rules, or leave them out to get the default list."
    )


def _ask(rule: Rule, sch: Schedule, anchor: str, context: Context) -> Claim | Declined:
    try:
        return rule.claim(sch, anchor, context)
    except ScheduleError as refusal:
        # A rule should know that its primitives will succeed. If it was wrong, the next rule is still right.
        lines = str(refusal).splitlines()
        return Declined(": ".join(["a primitive refused", lines[0], *lines[1:][-1:]]))


def _check_blocks(rule: Rule, claim: Claim, funcs: Sequence[PrimFunc]) -> None:
    def is_block(name: object) -> bool:
        return isinstance(name, str) and any(declaration(func, name) for func in funcs)

    if not isinstance(claim.blocks, tuple | list) or not all(map(is_block, claim.blocks)):
        raise ScheduleError(f"{rule!r} must claim a tuple of its blocks' names, not {claim.blocks!r}")


def _launches(nests: Body) -> list[str]:
    """Each nest that has threads, by its first block."""
    return list(map(_first_block, filter(is_bound, nests)))


@by_identity
def _first_block(nest: Stmt) -> str:
    return next((block.name for block in blocks(nest)), "")
