"""Where the hardware's approximations cannot be told from the exact functions.

`sensitivity` decides, from `lower_bounds` and `softmax_terms`, which follow values by their `definitions`.
"""
