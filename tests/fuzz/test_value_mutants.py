"""The fuzzer finds the wrong value that comes back when a safeguard is taken out of the compiler."""

import re
from dataclasses import replace
from itertools import count, islice

import pytest

from looprules.analysis.approximation import sensitivity
from looprules.analysis.patterns import match_argmax
from looprules.cuda_emit import emit
from looprules.cuda_emit.memory import async_copies
from looprules.primitives.reduction import online_softmax
from looprules.rules import RowPlan

from . import edges
from .cases import make_case
from .checks import check_batch


def numbers_only(patch):
    read_cases = match_argmax._read_cases
    patch(match_argmax, "_read_cases", lambda *args: read_cases(*args[:-1], True))


def nothing_is_exact(patch):
    patch(sensitivity, "_EXACTLY", replace(sensitivity._EXACTLY, least=sensitivity._Need.ROUNDED))


def no_divisor_is_tiny(patch):
    patch(sensitivity.LowerBounds, "is_never_subnormal", lambda *_: True)


def no_flush_shows(patch):
    patch(sensitivity._Flow, "flush_shows", lambda *_: False)


def no_cast_rounds(patch):
    patch(online_softmax, "holds_exactly", lambda wide, narrow: True)


def waits_come_last(patch):
    patch(async_copies, "statements", lambda code: ())
    patch(async_copies, "buffers_read", lambda code: ())


def in_the_cuda(pattern, replacement):
    with_helpers = emit.with_helpers
    return lambda patch: patch(
        emit, "with_helpers", lambda text: with_helpers(re.sub(pattern, replacement, text))
    )


def planned(case, *holds):
    plan = getattr(case.rules[0], "plan", None)
    return isinstance(plan, RowPlan) and plan.hold in holds and plan.vector > 1


def is_edge(program, text="", fast_math=(None,)):
    return lambda case: case.draft.edge is program and text in case.script and case.fast_math in fast_math


# Each mutant, and the cases to look at first. A long run finds it without that help.
MUTANTS = {
    "a NaN test is dropped": (numbers_only, is_edge(edges.nan_tests)),
    "a compared quotient is approximated": (nothing_is_exact, is_edge(edges.exact_quotients)),
    "a reciprocal overflows": (no_divisor_is_tiny, is_edge(edges.subnormals, " / ")),
    "a flushed exponential is scaled": (no_flush_shows, is_edge(edges.subnormals, " * ")),
    "one pass drops a cast": (
        no_cast_rounds,
        lambda case: is_edge(edges.rounded_terms)(case) and planned(case, "shared", "stream"),
    ),
    "an integer rounds twice": (
        in_the_cuda(r"\b__nv_bfloat16\(", "__nv_bfloat16((float)"),
        is_edge(edges.casts, '= T.Cast("float32", T.Cast("bfloat16"', (None, False)),
    ),
    "async_copy waits too late": (
        waits_come_last,
        lambda case: case.is_annotated and case.draft.edge is edges.rounded_terms and planned(case, "shared"),
    ),
    "the emitter flushes reciprocals": (
        in_the_cuda(r"\blr_rcp\(", "lr_rcp_ftz("),
        is_edge(edges.subnormals, "84.5"),
    ),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_the_fuzzer_finds(name, monkeypatch):
    mutate, is_likely = MUTANTS[name]
    mutate(monkeypatch.setattr)
    likely = filter(is_likely, map(make_case, count()))
    batches = (check_batch(list(islice(likely, 3)), thorough=0) for _ in range(6))
    assert any(
        kind == "run: wrong values" for batch in batches for outcome in batch for kind, _ in outcome.faults
    )
