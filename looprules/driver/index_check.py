"""`check_indices=True`: runs a function's index checker before each call, and raises what it finds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from looprules.analysis.index_checker import index_of
from looprules.errors import EvaluationError
from looprules.runtime.kernel import Kernel
from looprules.tir.nodes import Buffer


@dataclass(frozen=True)
class IndexCheck:
    """`checker` is the built `IndexChecker` of the function `name`."""

    name: str
    checker: Kernel
    axes: tuple[tuple[Buffer, int], ...]

    def __call__(self, args: Sequence[Any]) -> None:
        # Host arrays, so the call waits for them.
        codes = [np.zeros((), np.int64) for _ in self.axes]
        self.checker(*(arg.detach() if getattr(arg, "requires_grad", False) else arg for arg in args), *codes)
        shapes = {
            param: getattr(arg, "shape", None)
            for param, arg in zip(self.checker.func.params, args, strict=False)
        }
        for (buffer, axis), code in zip(self.axes, codes, strict=True):
            if code:
                extent = (shapes.get(buffer) or buffer.shape)[axis]
                raise EvaluationError(
                    f"{self.name}: the data leads to the index {index_of(int(code))} on axis {axis} of "
                    f"`{buffer.name}`, which is out of bounds: its extent is {extent}. Nothing was written"
                )
