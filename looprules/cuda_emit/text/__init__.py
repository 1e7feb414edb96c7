"""From lowered IR to CUDA C++ text."""
