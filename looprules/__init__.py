"""Loop-level schedule rules that turn TVMScript into readable, fast CUDA."""
