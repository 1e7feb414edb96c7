"""looprules inside PyTorch. The `torch.compile` back end, in `compiler/`, is found by its entry point."""

from looprules.torch.explaining import ModelExplanation, explain
from looprules.torch.operators import custom_op
from looprules.torch.tracing import trace

__all__ = ["ModelExplanation", "custom_op", "explain", "trace"]
