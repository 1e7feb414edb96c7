"""Primitives that change where a block is computed: inlining and operator fusion."""
