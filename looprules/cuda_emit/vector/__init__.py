"""Vectorization of loads and stores."""
