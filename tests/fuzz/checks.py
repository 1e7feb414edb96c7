"""Takes cases through the compiler, a batch at a time, and says what each reached and what went wrong."""

from __future__ import annotations

import re
import signal
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any
from unittest import mock

import numpy as np

import looprules as lr
from looprules import building
from looprules.cuda_emit.emit import emit_program
from looprules.rules import Context, RowPlan
from looprules.rules.engine.apply import Decision, apply_rules
from looprules.runtime.backends import get_backend
from looprules.runtime.variants import SingleProgram

from . import views
from .cases import Case
from .draft import volume
from .gradients import compare_with_differences
from .tolerance import tolerances

# Seconds of processor time for one stage of one program. Most take a tenth of one.
PATIENCE = 20
# Finite differences evaluate a program many times, and a recurrence step by step.
MAX_DIFFERENCED = 5000
ANNOTATIONS = {
    ("async_copy", 1): 6,
    ("split_interior", 1): 2,
    ("peel_last", 1): 2,
    ("unroll_factor", 2): 1,
    ("pragma_auto_unroll_max_step", 8): 1,
}


class Fault(Exception):
    """The compiler did something wrong without raising."""


@dataclass
class Outcome:
    """`reached` names rules, kinds of plan and checks. `faults` holds (a line to group by, the details)."""

    seed: int
    reached: set[str] = field(default_factory=set)
    faults: list[tuple[str, str]] = field(default_factory=list)

    @contextmanager
    def attempt(self, stage: str) -> Iterator[None]:
        signal.signal(signal.SIGVTALRM, _give_up)
        signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE)
        try:
            yield
        except Fault as fault:
            self.faults.append((f"{stage}: {fault.args[0]}", "\n".join(fault.args[1:])))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            details = str(error) if isinstance(error, lr.Error) else traceback.format_exc(-6)
            self.faults.append((f"{stage}: {type(error).__name__} in {place.name}", details))
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _give_up(*_: object) -> None:
    raise Fault("it does not end", "".join(traceback.format_stack(limit=8)))


class BatchBackend:
    """Puts off compiling, so that the cpu back end can compile all of a batch's programs as one."""

    def __init__(self, name: str) -> None:
        self._backend = get_backend(name)
        self.name, self.on_gpu = name, self._backend.on_gpu
        self._waiting: list[_Deferred] = []

    def compile(self, program: lr.Program) -> Any:
        if self.on_gpu:
            return self._backend.compile(program)
        self._waiting.append(_Deferred(program, self._backend))
        return self._waiting[-1]

    def compile_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        programs = [deferred.program for deferred in waiting]
        includes = sorted(
            {line for p in programs for line in re.findall(r"(?m)^#include <cuda_.*$", p.source)}
        )
        lines = [*includes, '#pragma GCC optimize("O0")']
        lines += [f"namespace program_{i} {{\n{p.source}\n}}" for i, p in enumerate(programs)]
        lines += [f"using namespace program_{i};" for i in range(len(programs))]
        launches = tuple(launch for program in programs for launch in program.launches)
        try:
            together = self._backend.compile(replace(programs[0], source="\n".join(lines), launches=launches))
        except lr.BackendError:
            return  # Each is then compiled alone, and the one at fault shows itself.
        for deferred in waiting:
            deferred.executable = together


@dataclass
class _Deferred:
    program: lr.Program
    backend: Any
    executable: Any = None

    def run(self, *args: Any) -> None:
        """Threads run first to last in one call and last to first in the next, so a race shows in one."""
        self.executable = self.executable or self.backend.compile(self.program)
        self.executable.run(*args)
        self.executable = replace(self.executable, reverse=not self.executable.reverse)


def check_batch(cases: Sequence[Case], backend: str = "cpu", thorough: int = 1) -> list[Outcome]:
    """One case in `thorough` is also verified, replayed, and printed and parsed, which triples its cost."""
    batch = BatchBackend(backend)
    outcomes, kernels = [Outcome(case.seed) for case in cases], {}
    for case, outcome in zip(cases, outcomes, strict=True):
        with outcome.attempt("compile"), warnings.catch_warnings(action="ignore"):
            kernels[case.seed] = _compile(case, batch, outcome, thorough > 0 and case.seed % thorough == 0)
    batch.compile_waiting()
    for case, outcome in zip(cases, outcomes, strict=True):
        for sizes in case.calls() if case.seed in kernels else ():
            with outcome.attempt("run"):
                _compare(case, *kernels[case.seed], sizes)
    return outcomes


def check_gradient(case: Case, backend: str | None) -> Outcome:
    """With a `backend` the backward function is built and run, and with none it is evaluated."""

    def run(backward: lr.PrimFunc, *args: Any) -> None:
        lr.build(backward, target=case.target, backend=backend)(*args)

    outcome = Outcome(case.seed)
    # The data of the first two lie where there is no derivative.
    if case.draft.edge or case.holes or any(volume(t.shape) > MAX_DIFFERENCED for t in case.draft.tensors):
        return outcome
    with outcome.attempt("gradient"), warnings.catch_warnings(action="ignore"):
        func = lr.parse(case.script)
        try:
            backward = lr.grad(func)
        except lr.GradientError as error:
            if "no float" in str(error):
                return outcome
            raise
        args = case.arguments(case.draft.sizes)
        if compare_with_differences(func, args, case.seed, run=run if backend else lr.evaluate):
            outcome.reached.add("check: gradient compared")
        if backend:  # The comparison was in float64.
            lr.emit_cuda(backward, target=case.target)
    return outcome


def _compile(case: Case, backend: Any, outcome: Outcome, is_thorough: bool) -> tuple[lr.PrimFunc, lr.Kernel]:
    func = lr.parse(case.script)
    args = _arguments(case, func, case.draft.sizes)
    outcome.reached |= {"views"} if _has_views(case) else set()
    made = []

    def recorded(func: lr.PrimFunc, *options: Any) -> Any:
        made.append((func, *apply_rules(func, *options)))
        if case.is_annotated:
            _annotate(made[-1][1], Random(case.seed))
        return made[-1][1:]

    if case.by_class:
        # Failing early would schedule for a class of calls that the case never makes.
        with (
            mock.patch.object(building, "apply_rules", recorded),
            mock.patch.object(building._Variants, "fail_early"),
        ):
            kernel = lr.build(func, case.rules, case.target, backend, case.fast_math)
            program = kernel.compile_for(*args)
    else:
        program = emit_program(
            recorded(func, case.rules, Context(case.target, case.fast_math))[0].func, case.target
        )
        kernel = lr.Kernel(program.func, SingleProgram(program), backend)
        kernel.compile_for(*args)
    given, sch, decisions = next(entry for entry in made if entry[1].func is program.func)
    for decision in decisions:
        outcome.reached |= {f"rule {type(decision.rule).__name__}", *_plan_kinds(decision, sch)}
        for rule, reason in decision.declined:
            if "a primitive refused" in reason:
                primitive = " ".join(reason.split()[3:5])
                outcome.faults.append((f"{type(rule).__name__}: a primitive refused: {primitive}", reason))
    if is_thorough:
        _check_schedule(case, given, sch, program, outcome)
    return func, kernel


def _annotate(sch: lr.Schedule, rng: Random) -> None:
    """Annotations change no value, wherever they stand."""
    for loop in dict.fromkeys(loop for block in sch.get_blocks() for loop in sch.get_loops(block)):
        if rng.random() < (0.7 if sch.get(loop).thread == "blockIdx.x" else 0.2):
            sch.annotate(loop, *rng.choices(list(ANNOTATIONS), list(ANNOTATIONS.values()))[0])


def _plan_kinds(decision: Decision, sch: lr.Schedule) -> list[str]:
    plan = decision.claim.plan
    if isinstance(plan, RowPlan) and plan.tile:
        return ["plan windows: tiles"]
    if isinstance(plan, RowPlan) and not isinstance(decision.rule, lr.rules.Elementwise):
        if not decision.launches:
            return ["plan rows: split over two kernels"]
        features = {
            plan.hold: True,
            "cluster": plan.cluster > 1,
            "staged": plan.staged,
            "in turn": plan.blocks > 0,
            "mean and variance": any(step.method == "merge_mean_variance" for step in sch.trace.steps),
            "repeats": plan.repeats > 1,
            "peeled": any(step.options.get("shift") is not None for step in sch.trace.steps),
        }
        return [f"plan rows: {name}" for name, is_there in features.items() if is_there]
    if engine := getattr(plan, "engine", None):
        features = {engine: True, "bulk copies": plan.bulk, "split sum": plan.splits > 1}
        return [f"plan product: {name}" for name, is_there in features.items() if is_there]
    return {"str": [f"plan rows: {plan}"], "DirectPlan": ["plan product: direct"]}.get(
        type(plan).__name__, []
    )


def _check_schedule(
    case: Case, given: lr.PrimFunc, sch: lr.Schedule, program: lr.Program, outcome: Outcome
) -> None:
    # A `T.where` that skips part of an output's declared domain is refuted before scheduling too.
    if not re.search(r"T.where\(.* != ", case.script):
        with outcome.attempt("verify"):
            is_proved = lr.verify(sch.func).proved
            outcome.reached.add("check: proved" if is_proved else "check: not refuted, but unproved")
    with outcome.attempt("print and parse"):
        again = emit_program(lr.parse(sch.func.script()), case.target)
        if again.source != program.source:
            raise Fault("the CUDA differs")
    with outcome.attempt("replay"), warnings.catch_warnings(action="error"):
        if sch.trace.apply_to_schedule(lr.Schedule(given)).func.script() != sch.func.script():
            raise Fault("the IR differs")


def _compare(case: Case, func: lr.PrimFunc, kernel: lr.Kernel, sizes: dict[str, int]) -> None:
    expected = _arguments(case, func, sizes)
    lr.evaluate(func, *expected)
    results = [_arguments(case, func, sizes), _arguments(case, func, sizes)]
    for got in results:
        kernel(*got)
    _require_close(case, func, sizes, results[0], expected)
    if any(np.asarray(a).tobytes() != np.asarray(b).tobytes() for a, b in zip(*results, strict=True)):
        raise Fault("two calls differ")
    if _has_views(case) and not all(map(views.gaps_are_intact, results[0])):
        raise Fault("it writes between the elements of a view")


def _has_views(case: Case) -> bool:
    return case.by_class and views.has_views(case.seed)


def _arguments(case: Case, func: lr.PrimFunc, sizes: dict[str, int]) -> list[Any]:
    args = case.arguments(sizes)
    return views.as_views(case.seed, func, args) if _has_views(case) else args


def _require_close(
    case: Case, func: lr.PrimFunc, sizes: dict[str, int], got: list[Any], expected: list[Any]
) -> None:
    allowed = None
    for position, tensor in enumerate(case.draft.params):
        ours, theirs = got[position], expected[position]
        if ours.tobytes() == theirs.tobytes():
            continue
        if tensor.element.is_float:
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        wrong = (ours != theirs) & ((ours == ours) | (theirs == theirs))
        if wrong.any() and tensor.within:
            limit = tensor.within * abs(theirs) + np.finfo(np.float16).smallest_subnormal * (
                tensor.dtype == "float16"
            )
        elif wrong.any() and not tensor.element.is_exact:
            terms = max([case.draft.longest_sum, *(n.value for t in case.draft.tensors for n in t.shape)])
            given = _arguments(case, func, sizes)  # A broadcast view has values of its own.
            allowed = allowed or tolerances(func, given, terms, fast_math=case.fast_math)
            limit = allowed[position]
        if wrong.any() and not tensor.element.is_exact:
            with np.errstate(invalid="ignore"):  # The bound is lost where a maximum passed over a NaN.
                wrong &= (abs(ours - theirs) > limit) | ~np.isfinite(ours - theirs)
        if wrong.any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            within = "exactly" if tensor.element.is_exact else f"within {limit[at]:.3g}"
            raise Fault(
                "wrong values",
                f"{wrong.sum()} of {wrong.size} with sizes {sizes}: "
                f"{tensor.name}{list(at)} is {ours[at]}, and should be {theirs[at]} {within}",
            )
