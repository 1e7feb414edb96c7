"""The entry points that join the other packages, and the `options` that they share. In reading order:

- `scheduling` applies the rules, and `explaining` says what they decided.
- `building` does so for each class of calls, by `specialization`, through the `program_cache`. It warns of
  `slow_kernels`, and may add an `index_check`. `ahead` builds many functions side by side.
- `tuning` times other plans, and keeps those that agree within a `tolerance`.
"""
