"""Chains of a product, stages over its rows, and perhaps a second product.

`rule` calls the rest in this order: `match`, `line_up`, `planner` (for a `plan`), `derive` and `schedule`. That gives
threads their `fragments`, and loads `score_arrays` ahead. With split keys, `combine` schedules the second kernel.
"""
