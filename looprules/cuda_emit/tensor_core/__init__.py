"""Lowering for tensor cores: mma.sync and wgmma, TMA, software pipelines, swizzles and persistent kernels."""
