"""Recognises nests in which loaded values decide where a store goes, or how long a loop is.

For the first read `match_atomic` and `match_scatter`, and for the second `match_segments` and `match_groups`.
"""
