"""Primitives that choose instructions.

`tensorize` has the checked annotations for tensor cores, TMA and software pipelines, `narrow` the types that tensor
cores multiply, and `approximate` the fast functions.
"""
