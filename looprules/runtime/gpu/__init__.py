"""The GPU back ends, over the CUDA driver API."""
