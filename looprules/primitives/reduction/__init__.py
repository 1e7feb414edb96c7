"""Primitives that restructure reductions, such as rfactor, which is behind split-K."""
