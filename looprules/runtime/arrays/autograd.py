"""What PyTorch's autograd has to learn about a call, which it cannot see."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from looprules.runtime.arrays.array import Array


def needs_gradient(array: Array) -> bool:
    return array.library == "torch" and array.owner.requires_grad and sys.modules["torch"].is_grad_enabled()


def mark_overwritten(arrays: Sequence[Array]) -> None:
    """Bumps each tensor's version counter, so that a backward pass that saved it raises."""
    for array in arrays:
        if array.library == "torch":
            sys.modules["torch"].autograd.graph.increment_version(array.owner)
