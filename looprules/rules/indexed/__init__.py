"""The rules for scatters, segments and groups of rows: `scatter`, `segmented` and `grouped`.

Each finds its nest by `match`, and gives threads by `schedule`. The first two ask the `planner` for a `plan`.
"""
