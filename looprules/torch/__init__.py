"""looprules inside PyTorch."""

from looprules.torch.operators import custom_op

__all__ = ["custom_op"]
