"""Stencils and pools: a thread takes a tile of outputs, and loads their inputs once."""
