"""Primitives for stores at loaded indices, and for loops with loaded or uneven bounds."""
