"""A short, seeded run of the fuzzer of scans and top-k."""

import pytest

from .recurrences import check_recurrence


@pytest.mark.parametrize("seed", range(2, 5))
def test_random_recurrences_give_the_values_of_the_evaluator(seed):
    assert check_recurrence(seed) != set()
