"""Recognises matrix products and their kin. Read `match_contraction`, `operand_types` and `match_quantized`."""
