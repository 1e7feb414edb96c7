"""`tune`: times the plans near those that the rules chose."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from looprules.cuda_emit.emit import emit_program
from looprules.driver.building import build
from looprules.driver.options import Rules, TargetName, context_for
from looprules.driver.specialization import Classifier
from looprules.driver.tolerance import compare_outputs, tolerance_for
from looprules.errors import BackendError, EmitError, Error, EvaluationError, ScheduleError
from looprules.rules.defaults import rule_list
from looprules.rules.engine.apply import Decision, apply_rules
from looprules.rules.engine.for_block import ForBlock
from looprules.rules.engine.rule import Context, Rule
from looprules.runtime.arrays.layouts import all_dense, with_layouts
from looprules.runtime.arrays.view import view
from looprules.runtime.backends import Backend
from looprules.runtime.gpu.cuda_driver import CudaContext
from looprules.runtime.gpu.streams import call_context
from looprules.runtime.host_copies import host_copy
from looprules.runtime.kernel import Kernel
from looprules.runtime.variants import SingleProgram
from looprules.tir.arguments import ArrayType, Parameters
from looprules.tir.host import shape_of
from looprules.tir.nodes import PrimFunc
from looprules.tir.parser import Script, one_function

# A plan must take less than this share of the best time so far. Closer than that is noise.
MARGIN = 0.99


def tune(
    func: Script,
    *args: Any,
    rules: Rules = None,
    target: TargetName = None,
    backend: Backend | str | None = None,
    fast_math: bool | None = None,
    progress: bool = True,
    tf32: bool = False,
) -> list[Rule]:
    """`rules`, with the fastest plan of each kernel for these arguments put in. Pass the result to `build`.

    The arguments are those of a call, and are only read. A plan counts only if its outputs agree with those
    of the untuned kernel. The result's `repr` is code, after `from looprules.rules import *`.
    """
    one, listed = one_function(func), rule_list(rules)
    one = with_layouts(one, all_dense(one))[0]  # Plans are timed on dense copies.
    if one.is_scheduled:
        raise Error(f"`{one.name}` is already scheduled, so it has no plans to choose: tune its plain loops")
    untuned = build(one, listed, target, backend, fast_math, tf32=tf32)
    # Bad arguments are refused here, as a call would refuse them.
    context = context_for(untuned.compile_for(*args).target, fast_math, tf32)
    arrays = [array for array in map(view, args) if array]
    # Calls on host copies go to the current GPU.
    gpu = call_context(one, arrays) if untuned.backend.on_gpu else None
    with gpu or nullcontext():
        return _search(_Bench(untuned, args, context, gpu), listed, progress)


def _search(bench: _Bench, rules: list[Rule], progress: bool) -> list[Rule]:
    from tqdm import tqdm  # It is slow to import, and only needed here.

    best = bench.schedule(rules)
    bench.times[best.source] = untuned = bench.untuned.time(*bench.args)
    done: set[str] = set()
    with tqdm(desc=f"tuning {bench.untuned.func.name}", total=0, unit="plan", disable=not progress) as bar:
        # One kernel at a time, with the winners so far in place. A new plan may split off another kernel.
        while decision := next((d for d in best.decisions if _subject(d) not in done), None):
            done.add(_subject(decision))
            trials = bench.prepare(best, decision)
            bar.total = bar.n + len(trials)
            for trial in trials:
                # The best plan so far may be among the candidates, and then the result spells it out.
                if trial.source == best.source or bench.time(trial) < MARGIN * bench.time(best):
                    best = trial
                bar.set_postfix_str(f"{untuned * 1e6:.1f} -> {bench.time(best) * 1e6:.1f} us", refresh=False)
                bar.update()
    return best.rules


def candidates(func: PrimFunc, sizes: Mapping[str, int], target: TargetName = None) -> list[list[Rule]]:
    """Lists of rules that each give one of the function's kernels another plan, at these sizes."""
    classifier, rules, context = Classifier(func), rule_list(None), context_for(target, None)
    key = classifier.classify({size: sizes[size.name] for size in classifier.sizes})
    decisions = apply_rules(classifier.specialize(key), rules, context)[1]
    firsts = {_subject(decision): decision for decision in reversed(decisions)}
    return [
        _inserted(planned, rules, decision)
        for decision in reversed(firsts.values())
        for planned in _planned_rules(decision, decisions, context)
    ]


def _subject(decision: Decision) -> str:
    return decision.claim.blocks[0] if decision.claim.blocks else ""


def _planned_rules(decision: Decision, decisions: Sequence[Decision], context: Context) -> list[Rule]:
    """The candidates for one decision. If its rule made others too, they are kept away from those."""
    planned = decision.rule.candidates(decision.claim.plan, context)
    if isinstance(decision.rule, ForBlock) or sum(d.rule is decision.rule for d in decisions) == 1:
        return planned
    return [ForBlock(_subject(decision), rule) for rule in planned]


def _inserted(planned: Rule, rules: list[Rule], decision: Decision) -> list[Rule]:
    """The rule that made `decision` stays behind the planned one, for the sizes that the plan does not fit."""
    at = rules.index(decision.rule)
    return [*rules[:at], planned, *rules[at:]]


@dataclass(frozen=True)
class _Trial:
    rules: list[Rule]
    decisions: list[Decision]
    source: str
    kernel: Kernel


class _Bench:
    """Runs one function under many lists of rules, always on host copies of one call's arguments."""

    def __init__(
        self, untuned: Kernel, args: Sequence[Any], context: Context, gpu: CudaContext | None
    ) -> None:
        self.untuned, self.context, self._gpu = untuned, context, gpu
        self.times: dict[str, float] = {}  # by CUDA source; infinite for one that failed
        func, parameters = untuned.func, Parameters(untuned.func)
        given = [host_copy(array) if (array := view(arg)) else arg for arg in args]
        match = parameters.match(
            [ArrayType(a.shape, str(a.dtype)) if isinstance(a, np.ndarray) else a for a in given]
        )
        self.args = given + [np.zeros(shape_of(b, match.values), b.dtype.numpy) for b in match.missing]
        self._written = parameters.written
        classifier = Classifier(func)
        self._specialized = classifier.specialize(classifier.classify(match.values))
        self._expected = self._run(untuned)
        self._tolerance = tolerance_for(func, self.args, context.fast_math, context.tf32)

    def schedule(self, rules: list[Rule]) -> _Trial:
        sch, decisions = apply_rules(self._specialized, rules, self.context)
        program = emit_program(sch.func, self.context.target)
        kernel = Kernel(self.untuned.func, SingleProgram(program), self.untuned.backend)
        return _Trial(rules, decisions, program.source, kernel)

    def prepare(self, best: _Trial, decision: Decision) -> list[_Trial]:
        """The candidates that fit and differ, compiled side by side, and all before the first is timed."""
        trials: dict[str, _Trial] = {}
        with ThreadPoolExecutor(
            os.cpu_count(), initializer=self._gpu.__enter__ if self._gpu else None
        ) as pool:
            for planned in _planned_rules(decision, best.decisions, self.context):
                try:
                    trial = self.schedule(_inserted(planned, best.rules, decision))
                except (ScheduleError, EmitError):
                    continue
                if trial.source not in trials and any(d.rule is planned for d in trial.decisions):
                    trials[trial.source] = trial
                    if trial.source not in self.times:
                        # If this fails, so does the run, which reports it.
                        pool.submit(trial.kernel.compile_for, *self.args)
        return list(trials.values())

    def time(self, trial: _Trial) -> float:
        if trial.source not in self.times:
            if fault := self._fault(trial.kernel):
                chosen = [decision.rule for decision in trial.decisions]
                warnings.warn(f"tune leaves out {chosen}: {fault}", stacklevel=3)
            self.times[trial.source] = math.inf if fault else trial.kernel.time(*self.args)
        return self.times[trial.source]

    def _fault(self, kernel: Kernel) -> str | None:
        try:
            got = self._run(kernel)
        except (BackendError, EvaluationError) as error:
            return str(error)
        agreements = compare_outputs(kernel.func, got, self._expected, self._tolerance)
        return next((str(agreement) for agreement in agreements if not agreement.ok), None)

    def _run(self, kernel: Kernel) -> list[Any]:
        args = [arg.copy() if i in self._written else arg for i, arg in enumerate(self.args)]
        kernel(*args)
        return args
