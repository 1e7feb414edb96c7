"""The GPU back ends, over the CUDA driver API.

Read `cuda_driver`, `launcher`, `streams` and `backend`, whose compiler is `nvrtc` or `pycuda`. A call that is like
an earlier one takes the `fast_path`.
"""
