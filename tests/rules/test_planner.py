"""The planner is arithmetic: whatever the shape and target, its plan must fit."""

from itertools import product

import pytest

from looprules import Target
from looprules.rules.rows import planner
from looprules.rules.rows.column_planner import plan_columns
from looprules.rules.rows.plan import RowShape, why_not_fit

LENGTHS = [None, 0, 1, 3, 40, 41, 1023, 1024, 1025, 4097, 16385, 50257, 131072, 1_000_003, 1 << 24, 1 << 32]


@pytest.mark.parametrize("target", [Target(f"sm_{sm}") for sm in (75, 80, 89, 90, 120)], ids=str)
@pytest.mark.parametrize(
    ("plan", "across"),
    [(planner.plan_rows, False), (planner.plan_warp_rows, False), (plan_columns, True)],
)
def test_every_plan_fits(plan, across, target):
    for rows, length, item, inputs, held in product(
        [None, 0, 1, 8, 500, 1 << 20], LENGTHS, [1, 2, 4, 8], [1, 3], [0, 1]
    ):
        vector, read = 16 // item, item * inputs
        aligned = across or (length or 1) % vector == 0
        shape = RowShape(rows, length, length, vector, aligned, True, read, read + item, read * held)
        chosen = plan(shape, target)
        assert why_not_fit(chosen, shape, target, across=across) is None, shape
        assert not chosen.chunk or chosen.chunk < length, shape
