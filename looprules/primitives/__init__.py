"""Schedule primitives. `schedule.py` has a method for each, and `checks.py` a way to ask whether it is legal."""
