"""Convolutions with too few channels in a group for tensor cores: each thread sums a tile in its registers."""
