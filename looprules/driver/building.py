"""`build`: from a function to something that can be called."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.index_checker import index_checker
from looprules.analysis.patterns.stage import is_bound
from looprules.analysis.verify import why_partly_written
from looprules.analysis.verify.call_bounds import SizeCheck
from looprules.cuda_emit.emit import emit_program
from looprules.cuda_emit.program import Program
from looprules.driver.index_check import IndexCheck
from looprules.driver.options import Rules, TargetName, chosen_target, context_for
from looprules.driver.program_cache import ProgramCache
from looprules.driver.scheduling import check_hand_schedule, collector_paused
from looprules.driver.slow_kernels import slow_kernel_warnings
from looprules.driver.specialization import CallClass, Classifier
from looprules.errors import Error
from looprules.primitives.normalize.as_blocks import is_partly_bound
from looprules.rules.defaults import rule_list
from looprules.rules.engine.apply import NoRuleError, apply_rules
from looprules.rules.engine.rule import Context, Rule
from looprules.runtime.arrays.layouts import Layouts, all_dense, with_layouts
from looprules.runtime.backends import Backend, get_backend
from looprules.runtime.kernel import Kernel
from looprules.runtime.variants import Variants
from looprules.target import Target
from looprules.tir.nodes import PrimFunc, Var
from looprules.tir.parser import Script, one_function
from looprules.tir.signature import stride_symbols

# Sizes at which an explicit list of rules is tried before it is found to take nothing.
_TYPICAL_SIZES = (1024, 8)


def build(
    func: Script,
    rules: Rules = None,
    target: TargetName = None,
    backend: Backend | str | None = None,
    fast_math: bool | None = None,
    *,
    check_indices: bool = False,
    tf32: bool = False,
) -> Kernel:
    """A kernel that takes arrays in parameter order. It compiles a variant for each class of sizes it meets.

    With `check_indices`, a call whose data would lead to an index out of bounds raises before it runs.
    With `tf32`, float32 products may use tensor cores, which keep 11 bits of each factor.
    """
    if not isinstance(check_indices, bool):
        raise Error(f"check_indices must be True or False, got {check_indices!r}")
    one = one_function(func)
    check_hand_schedule(one)
    backend = get_backend(backend)  # A GPU's initialises CUDA, which makes the device quick to ask about.
    runs, check = one, None
    if check_indices and (checker := index_checker(one)):
        runs = checker.guarded
        check = IndexCheck(
            one.name, build(checker.func, None, target, backend, fast_math=False), checker.axes
        )
    variants = _Variants(
        runs, rule_list(rules), context_for(target, fast_math, tf32), not chosen_target(target)
    )
    # Strides that are left open are for the arguments to decide, and most are dense.
    usual = variants.for_views(all_dense(runs))[0] if stride_symbols(runs) else variants
    usual.fail_early(typical=rules is not None)
    return Kernel(one, variants, backend, check)


class _Variants(Variants):
    def __init__(self, func: PrimFunc, rules: list[Rule], context: Context, any_gpu: bool = False) -> None:
        """With `any_gpu`, the context's target is only a guess at the GPU that will hold the arguments."""
        self._func, self._rules, self._context, self._any_gpu = func, rules, context, any_gpu
        self._on: dict[Target, _Variants] = {}
        self._classifier = Classifier(func)
        self._is_scheduled = func.is_scheduled or all(
            is_bound(nest) and not is_partly_bound(nest, function_facts(func)) for nest in func.body
        )
        self._programs: dict[CallClass | None, Program] = {}
        self._checks: dict[CallClass | None, SizeCheck | None] = {}
        self._warned: set[str] = set()  # The slow blocks, each of which is reported for one variant only.
        self._cache = ProgramCache(func)

    def __reduce__(self) -> tuple[object, ...]:
        return _Variants, (self._func, self._rules, self._context, self._any_gpu)

    def on(self, target: Target) -> _Variants:
        if not self._any_gpu or target == self._context.target:
            return self
        if target not in self._on:
            self._on[target] = _Variants(self._func, self._rules, replace(self._context, target=target))
        return self._on[target]

    def for_views(self, layouts: Layouts) -> tuple[_Variants, list[Var]]:
        func, strides = with_layouts(self._func, layouts)
        return _Variants(func, self._rules, self._context, self._any_gpu), strides

    def fail_early(self, *, typical: bool) -> None:
        """Raises now what would be raised by every call."""
        if self._is_scheduled or not self._classifier.sizes:
            self.program(self.classify({}, frozenset()))
        elif typical:
            self._cache.get(("typical", self._rules, self._context), self._schedule_typical)

    def _schedule_typical(self) -> None:
        for size in _TYPICAL_SIZES:
            key = self._classifier.classify(dict.fromkeys(self._classifier.sizes, size))
            with suppress(NoRuleError):
                apply_rules(self._classifier.specialize(key), self._rules, self._context)
                return
        apply_rules(self._func, self._rules, self._context)

    def classify(self, values: Mapping[Var, int | float], misaligned: frozenset[int]) -> CallClass | None:
        return None if self._is_scheduled else self._classifier.classify(values, misaligned)

    @collector_paused()
    def program(self, key: CallClass | None) -> Program:
        if key not in self._programs:
            question = ("program", key, self._rules, self._context)
            program, messages = self._cache.get(question, lambda: self._compile(key))
            for name in (name for name in messages if name not in self._warned):
                warnings.warn(messages[name], stacklevel=6)
            self._warned.update(messages)
            self._programs[key] = program
        return self._programs[key]

    def _compile(self, key: CallClass | None) -> tuple[Program, dict[str, str]]:
        try:
            sch, decisions = apply_rules(self._specialized(key), self._rules, self._context)
        except NoRuleError as declined:
            # A rule may not know its pattern at a degenerate size, but its schedule for all sizes holds there too.
            try:
                sch, decisions = apply_rules(self._func, self._rules, self._context)
            except NoRuleError:
                raise declined from None
        target = self._context.target
        return emit_program(sch.func, target), dict(slow_kernel_warnings(sch.func, decisions, target))

    def check(self, key: CallClass | None, values: Mapping[Var, int | float]) -> None:
        if key not in self._checks:
            make = cache(lambda: SizeCheck(self._specialized(key)))
            self._checks[key] = make() if self._cache.get(("bounds", key), lambda: make().is_needed) else None
        if check := self._checks[key]:
            check.check(values)

    def why_partly_written(self, key: CallClass | None, position: int) -> str | None:
        question = ("partly written", key, position)
        return self._cache.get(question, lambda: why_partly_written(self._specialized(key), position))

    def _specialized(self, key: CallClass | None) -> PrimFunc:
        return self._func if key is None else self._classifier.specialize(key)
