"""Accesses, regions, dependence analysis and ownership."""
