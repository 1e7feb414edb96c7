"""Narrows a rule to one kernel of a function."""

from __future__ import annotations

from dataclasses import dataclass

from looprules.errors import Error
from looprules.primitives.schedule import Schedule
from looprules.rules.engine.rule import Claim, Context, Declined, Rule


@dataclass(frozen=True, repr=False)
class ForBlock(Rule):
    """`rule`, but only for the kernel that holds `block`. So two kernels of one rule can have different plans."""

    block: str
    rule: Rule

    def __post_init__(self) -> None:
        if not isinstance(self.block, str) or not isinstance(self.rule, Rule):
            raise Error(f"ForBlock takes a block's name and a rule, got {self.block!r} and {self.rule!r}")

    def __repr__(self) -> str:
        return f"ForBlock({self.block!r}, {self.rule!r})"

    @property
    def approximates_unasked(self) -> bool:
        return self.rule.approximates_unasked

    def claim(self, sch: Schedule, anchor: str, context: Context) -> Claim | Declined:
        answer = self.rule.claim(sch, anchor, context)
        if isinstance(answer, Claim) and self.block not in answer.blocks:
            return Declined(f"it is only for the kernel of `{self.block}`")
        return answer

    def candidates(self, plan: object, context: Context) -> list[Rule]:
        return [ForBlock(self.block, rule) for rule in self.rule.candidates(plan, context)]
