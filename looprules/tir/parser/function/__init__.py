"""Reads one prim func, statement by statement."""
