"""Lowering passes, one file each, and the printer that turns their result into CUDA."""
