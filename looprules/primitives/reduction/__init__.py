"""Primitives that restructure reductions.

Read `decompose`, then `rfactor`, which is behind split-K, and `defer`. `widen_accumulator`, `order_ties` and `relax`
free a reduction to be reordered. `online_softmax` and `mean_variance` each merge two passes into one.
"""
