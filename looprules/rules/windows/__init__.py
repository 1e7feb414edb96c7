"""Stencils, pools and depthwise convolutions: a thread takes a tile of outputs, and loads their inputs once."""
