"""Primitives on a chain of stages over the same rows: hoist, tile, roll, bound and split."""
