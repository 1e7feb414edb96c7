"""`explain`: what the rules decided, and why."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.memory.traffic import bytes_moved
from looprules.cuda_emit.program import Size, as_size
from looprules.driver.options import Rules, TargetName, context_for
from looprules.driver.slow_kernels import launches_of, why_slow
from looprules.primitives.trace.trace import Trace
from looprules.rules.defaults import rule_list
from looprules.rules.engine.apply import Decision, apply_rules
from looprules.rules.engine.rule import Rule
from looprules.target import Target
from looprules.tir.nodes import PrimFunc
from looprules.tir.parser import Script, one_function


@dataclass(frozen=True)
class KernelExplanation:
    """One launch. `rule` is None if it came already scheduled; `declined` pairs earlier rules with reasons.

    `notes` are the rule's own, such as which iterators it lined up. `slow` is set if it leaves most of the GPU
    idle, to the reason and a way out.
    """

    blocks: tuple[str, ...]
    rule: Rule | None
    plan: object
    declined: tuple[tuple[Rule, str], ...]
    bytes_read: Size
    bytes_written: Size
    notes: tuple[str, ...] = ()
    slow: str | None = None


@dataclass(frozen=True, repr=False)
class Explanation:
    """`func` is the scheduled function, and `trace` the primitives that made it.

    `splits` are the decisions that made no kernel themselves, but cut blocks into ones that did.
    """

    func: PrimFunc
    target: Target
    trace: Trace
    kernels: tuple[KernelExplanation, ...]
    splits: tuple[Decision, ...]

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        count = len(self.kernels)
        yield f"{self.func.name} on {self.target.arch}: {count} kernel{'s' * (count != 1)}"
        for split in self.splits:
            yield f"first, {type(split.rule).__name__} splits {', '.join(split.claim.blocks)}: {split.claim.plan!r}"
            yield from (f"  {note}" for note in split.claim.notes)
        for i, kernel in enumerate(self.kernels):
            yield f"kernel {i}: {'already scheduled' if kernel.rule is None else type(kernel.rule).__name__}"
            yield f"  blocks: {', '.join(kernel.blocks)}"
            if kernel.plan is not None:
                yield f"  plan: {kernel.plan!r}"
            yield f"  bytes: {_amount(kernel.bytes_read)} read, {_amount(kernel.bytes_written)} written"
            if kernel.slow:
                yield f"  SLOW: it {kernel.slow}"
            yield from (f"  {note}" for note in kernel.notes)
            for rule, reason in kernel.declined:
                yield f"  not {type(rule).__name__}: {reason}"


def explain(
    func: Script,
    rules: Rules = None,
    target: TargetName = None,
    fast_math: bool | None = None,
    *,
    tf32: bool = False,
) -> Explanation:
    """For each kernel: its blocks, its rule and plan, the bytes it must move, and why earlier rules declined."""
    context = context_for(target, fast_math, tf32)
    sch, decisions = apply_rules(one_function(func), rule_list(rules), context)
    kernels, facts = [], function_facts(sch.func)
    for nest, names, decision in launches_of(sch.func, decisions):
        read, written = map(as_size, bytes_moved(nest, facts))
        slow = why_slow(nest, decision, facts, context.target, any_size=True)
        if decision:
            claim = decision.claim
            claimed = claim.blocks if len(decision.launches) == 1 else names
            kernels.append(
                KernelExplanation(
                    claimed, decision.rule, claim.plan, decision.declined, read, written, claim.notes, slow
                )
            )
        else:
            kernels.append(KernelExplanation(names, None, None, (), read, written, slow=slow))
    splits = tuple(decision for decision in decisions if not decision.launches)
    return Explanation(sch.func, context.target, sch.trace, tuple(kernels), splits)


def _amount(size: Size) -> str:
    return f"{size} ({size / 2**20:.1f} MiB)" if isinstance(size, int) and size >= 2**20 else str(size)
