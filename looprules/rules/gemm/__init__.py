"""GEMM: what Matmul, Conv2d and CombineParallelBatchMatmul share, from split-K to TMA operand loads."""
