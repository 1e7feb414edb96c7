"""Answers about IR, which it never schedules. In reading order:

- `arith/` proves facts about integers, and `index_maps/` inverts indices with them.
- `memory/` finds accesses and dependences, and `numerics/` what rounding and overflow allow.
- `patterns/` says what a nest is, and `approximation/` where fast math is harmless.
- `verify/`, `structural_equal` and `index_checker` serve users directly.
"""
