"""Recognises chains of reductions that one pass can compute, as online softmax does."""
