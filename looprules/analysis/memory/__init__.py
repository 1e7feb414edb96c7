"""Accesses, regions, dependence analysis and ownership.

`read_write_sets` goes by whole buffers, and `accesses` by elements. `ownership`, then `dependence`, build on those,
and so do `regions` and `traffic`.
"""
