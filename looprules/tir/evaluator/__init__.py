"""The meaning of a function, computed with NumPy. Every other part of the compiler is tested against it.

Start at `call`. `empty_inits`, `half_sums`, `promises` and `widen` first spell out what the IR leaves implicit.
`machine` then runs many iterations of a loop at once, as arrays over their `instances`, while `memory` checks that
nothing can tell the difference. A `recurrence`, which would fail that check, runs in `chains`.
None of it uses `analysis`, so that a mistake there cannot hide itself.
"""

from looprules.tir.evaluator.call import evaluate

__all__ = ["evaluate"]
