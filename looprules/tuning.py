"""`tune`: times the plans near those that the rules chose."""

from __future__ import annotations

from collections.abc import Mapping

from looprules.rules.base import Rule
from looprules.rules.defaults import rule_list
from looprules.rules.driver import apply_rules
from looprules.scheduling import TargetName, context_for
from looprules.size_classes import Classifier
from looprules.tir.nodes import PrimFunc


def candidates(func: PrimFunc, sizes: Mapping[str, int], target: TargetName = None) -> list[list[Rule]]:
    """Lists of rules that each give one of the function's kernels another plan, at these sizes."""
    classifier, rules, context = Classifier(func), rule_list(None), context_for(target, None)
    key = classifier.classify({size: sizes[size.name] for size in classifier.sizes})
    decisions = apply_rules(classifier.specialize(key), rules, context)[1]
    firsts = {decision.rule: decision for decision in reversed(decisions)}
    return [
        [*rules[: rules.index(rule)], planned, *rules[rules.index(rule) :]]
        for rule, decision in firsts.items()
        for planned in rule.candidates(decision.claim.plan, context)
    ]
