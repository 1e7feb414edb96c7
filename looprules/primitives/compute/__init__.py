"""Primitives that change where a block is computed: inlining and operator fusion.

Read `inline` and `compute_at`, which move a producer, then `reverse_inline` and `reverse_compute_at`, which move a
consumer. `fuse_epilogue` and `horizontal_fusion` serve matrix products.
"""
