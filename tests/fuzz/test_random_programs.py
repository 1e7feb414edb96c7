"""A short, seeded run of the fuzzer, and proof that it can fail."""

from dataclasses import replace

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from looprules.cuda_emit import emit

from .cases import make_case
from .checks import check_batch, check_gradient


def failures(cases, outcomes):
    return "\n".join(f"{case}{o.faults}" for case, o in zip(cases, outcomes, strict=True) if o.faults)


@pytest.mark.parametrize("shard", range(4))
@settings(
    max_examples=2,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(start=st.integers(0, 10**7))
def test_random_programs_give_the_values_of_the_evaluator(shard, start):
    # A batch shares one compile. `python -m tests.fuzz --only SEED` repeats a program alone.
    cases = [make_case((start * 4 + shard) * 8 + i) for i in range(8)]
    assert not failures(cases, check_batch(cases, thorough=4))


def test_gradients_agree_with_finite_differences():
    cases = [make_case(seed) for seed in range(20)]
    outcomes = [check_gradient(case, None) for case in cases]
    assert not failures(cases, outcomes)
    assert sum(bool(outcome.reached) for outcome in outcomes) >= 3


def test_a_seed_always_gives_the_same_case():
    assert [str(make_case(seed)) for seed in range(200)] == [str(make_case(seed)) for seed in range(200)]


@pytest.mark.parametrize(("right", "wrong"), [("fmaxf(", "fminf("), ("expf(", "1.001f * expf(")])
def test_a_wrong_kernel_is_noticed(right, wrong, monkeypatch):
    """One fault that changes exact results, and one that only a tight tolerance sees."""
    cases = [case for case in map(make_case, range(400)) if _is_plain_softmax(case)][:6]
    assert not failures(cases, check_batch(cases, thorough=0))
    with_helpers = emit.with_helpers
    monkeypatch.setattr(emit, "with_helpers", lambda source: with_helpers(source.replace(right, wrong)))
    outcomes = check_batch([replace(case, fast_math=False) for case in cases], thorough=0)
    assert {kind for outcome in outcomes for kind, _ in outcome.faults} == {"run: wrong values"}


def _is_plain_softmax(case):
    return (
        "T.log(" in case.script
        and " - " in case.script
        and "16" not in case.script
        and "T.exp(" in case.script
    )


def test_programs_for_which_a_rule_must_know_better_than_to_ask():
    """Windows on an array smaller than their box, a rolled row of symbolic size, and a chain with no pipeline."""
    cases = [make_case(seed) for seed in (2040563, 2041588, 2040570, 2041088)]
    assert not failures(cases, check_batch(cases, thorough=0))
