"""Indices as maps from loops to elements: injective, surjective, and their inverses.

Read `mixed_radix`, `iter_map` and `inverse`, in that order. `merge_dimensions` stands alone.
"""
