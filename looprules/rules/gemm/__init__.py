"""What Matmul, Conv2d and CombineParallelBatchMatmul share."""
