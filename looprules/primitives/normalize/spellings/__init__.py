"""Other ways to write a nest, for where rules would not know it as it stands.

Read `uneven`, `unflatten`, `counters` and `reroll`, which `as_blocks` tries. `windows` runs before them all.
"""
