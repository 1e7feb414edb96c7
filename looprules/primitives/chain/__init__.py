"""Primitives on a chain of stages over the same rows, which derive FlashAttention from its definition.

In the order of docs/attention.md:

1. `hoist`, `scores`, `unmask_product` and `gather_by_sum` simplify the terms, with the help of `softmax_weights`.
2. `tile_rows` tiles the blocks of a `shared_axis`. `roll` fuses their reductions: `roll_match` is its check, `cut`
   makes its steps, `stand_ins` are its running values, and `alignment` moves its steps to a loaded length.
3. `bound` skips the steps that a mask hides.
4. `rfactor_chain` splits the keys.

`split_passes` is the inverse of `roll`. `new_nests` writes the blocks for all of these.
"""
