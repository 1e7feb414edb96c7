"""Primitives that choose instructions: tensor cores, TMA, software pipelines and approximations."""
