"""Integer arithmetic on indices: a polynomial normal form and its prover, and the bridges to sympy and isl."""
