"""Indices as maps from loops to elements: injective, surjective, and their inverses."""
