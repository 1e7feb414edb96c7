"""Benchmarks. They need PyTorch and a GPU; `--device cpu` rehearses one at tiny sizes."""
