"""Caches. `cache.py` is the one mechanism, and each primitive chooses a layout for it:

| File | A dimension for each | Primitives |
| --- | --- | --- |
| `read_write.py` | dimension of the buffer | `cache_read`, `cache_write` |
| `reindex.py` | iterator of the block | `reindex_cache_read`, `reindex_cache_write` |
| `unfold.py` | dimension that it keeps, and iterator of the others | `unfold`, with `pad_einsum` |
| `at_loop.py`, `product.py` | loop around the block | `cache_loads`, `cache_operands`, `cache_accumulator` |
| `stores.py`, `partial_sums.py` | loop around the block | `cache_stores`, `sum_in_parts` |
| `invariants.py` | loop around the tile, and one for a row or column | `cache_invariants` |

`layout.py` has `set_layout`, which permutes and pads a cache in global memory. `zero_steps.py` has
`skip_zero_steps`, which leaves out the steps whose cache holds only zeros. `merge_batches.py` gives a
product a larger temporary, and `sliding.py` lets two loops share a dimension.
"""
