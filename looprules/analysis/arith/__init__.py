"""Integer arithmetic on indices: a polynomial normal form and its prover, and the bridges to sympy and isl.

`facts` is the way in. Beneath it, read `polynomial`, `ranges`, `prover` (with `upper_bounds` and `sample_points`),
`division`, `assume`, `comparisons` and `normal_form`. What they cannot decide goes to `isl_bridge` and
`projection`, or to `sympy_bridge` and `real_identity`.
"""
