"""Scalar optimisations: simplification, common subexpression elimination and index narrowing."""
