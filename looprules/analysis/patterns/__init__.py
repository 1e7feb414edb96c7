"""Pattern matching on IR: what a block or a nest is, however it was written. In reading order:

- `assignments` reads a body as simultaneous updates.
- `match_reduction` finds a `reducer` in them, with `match_argmax` and `match_statistics`; see `reduction_loops` too.
- `match_scan` finds a `merge` where their order matters.
- A `stage` is a block alone in its nest, which is what most rules take. `match_windows` finds its stencils.
- Each subpackage serves one family of rules or primitives.
"""
