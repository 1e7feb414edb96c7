"""The default list of rules, and dlight's way of applying a list to a module."""

from __future__ import annotations

from collections.abc import Iterable

from looprules.errors import Error
from looprules.rules.attention.rule import Attention
from looprules.rules.combine_matmul import CombineParallelBatchMatmul
from looprules.rules.conv2d import Conv2d
from looprules.rules.elementwise import Elementwise
from looprules.rules.engine.apply import NoRuleError, apply_rules
from looprules.rules.engine.rule import Context, Rule
from looprules.rules.fallback import Fallback
from looprules.rules.gemv import GEMV
from looprules.rules.general_reduction import GeneralReduction
from looprules.rules.indexed.grouped import Grouped
from looprules.rules.indexed.scatter import Scatter
from looprules.rules.indexed.segmented import Segmented
from looprules.rules.matmul import Matmul
from looprules.rules.reduction import Reduction
from looprules.rules.scan.rule import Scan
from looprules.rules.top_k import TopK
from looprules.rules.transpose import Transpose
from looprules.rules.warp_softmax import WarpSoftmax
from looprules.target import DEFAULT_TARGET, Target
from looprules.tir.nodes import IRModule, PrimFunc
from looprules.tir.parser import Script, parse


def default_rules() -> list[Rule]:
    """From the most particular to `Fallback`, which takes anything."""
    products: list[Rule] = [Attention(), CombineParallelBatchMatmul(), Matmul(), Conv2d(), GEMV()]
    return [
        *products,
        TopK(),
        Scan(),
        Reduction(),
        WarpSoftmax(),
        GeneralReduction(),
        Scatter(),
        Segmented(),
        Grouped(),
        Transpose(),
        Elementwise(),
        Fallback(),
    ]


def rule_list(rules: Iterable[Rule] | Rule | None) -> list[Rule]:
    """What a user gave as `rules`, checked."""
    if rules is None:
        return default_rules()
    listed = list(rules) if isinstance(rules, Iterable) and not isinstance(rules, str) else [rules]
    for rule in listed:
        if not isinstance(rule, Rule):
            raise Error(f"rules must be rule objects, as in [GeneralReduction()], but one is {rule!r}")
    return [rule for rule in listed if isinstance(rule, Rule)]


class ApplyDefaultSchedule:
    """Schedules each function of a module that `rules` can take whole, and leaves the others as they are.

    It plans for the enclosing `with Target(...)`, or else for sm_90.
    """

    def __init__(self, *rules: Rule | Iterable[Rule]) -> None:
        self.rules = [rule for some in rules for rule in rule_list(some)] if rules else default_rules()

    def __call__(self, module: Script) -> PrimFunc | IRModule:
        parsed = parse(module)
        if isinstance(parsed, PrimFunc):
            return self._schedule(parsed)
        return IRModule({name: self._schedule(func) for name, func in parsed.items()})

    def _schedule(self, func: PrimFunc) -> PrimFunc:
        if is_for_the_host(func):
            return func
        try:
            return apply_rules(func, self.rules, Context(Target.current() or DEFAULT_TARGET))[0].func
        except NoRuleError:
            return func


def is_for_the_host(func: PrimFunc) -> bool:
    """Whether the function's "target" attribute names a CPU."""
    return "llvm" in str(func.attrs.get("target", ""))
