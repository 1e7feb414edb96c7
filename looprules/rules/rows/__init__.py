"""The machinery that the memory-bound rules share: find the blocks over the same rows, plan, and schedule."""
