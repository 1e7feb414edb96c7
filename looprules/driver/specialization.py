"""Specialisation: sorts calls into a few size classes, so a symbolic function is planned as a constant one is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from looprules.target import VECTOR_BYTES
from looprules.tir.build import eq
from looprules.tir.nodes import Buffer, Expr, PrimFunc, Var
from looprules.tir.signature import buffer_params, sizes
from looprules.tir.visit import blocks, replace_buffers, variables

# A plan hardly depends on how many rows there are, so the classes of such a size are this many doublings apart.
COARSE_DOUBLINGS = 3


@dataclass(frozen=True)
class SizeClass:
    """The values from `low` to `high` that are multiples of `multiple`."""

    low: int
    high: int
    multiple: int = 1

    def assumptions(self, size: Var) -> list[Expr]:
        facts = [size >= self.low] if self.low else []
        facts += [size <= self.high] if self.high < size.dtype.highest else []
        return facts + ([eq(size % self.multiple, 0)] if self.multiple > 1 else [])


@dataclass(frozen=True)
class CallClass:
    """A class for each size, and the positions of the arguments that are not aligned for vectors."""

    sizes: tuple[SizeClass, ...]
    misaligned: frozenset[int] = frozenset()


class Classifier:
    """The length of a row is known to within a factor of two, and by whether it is whole vectors."""

    def __init__(self, func: PrimFunc) -> None:
        self.func, self.sizes = func, sizes(func)
        params = buffer_params(func)
        rank = max((len(param.shape) for param in params), default=0)
        lengths = [param.shape[-1] for param in params if len(param.shape) == rank > 0]
        lengths += [it.extent for block in blocks(func.body) for it in block.iters if it.kind == "reduce"]
        self.vector_lengths: dict[Var, int] = {}
        for size in {var for length in lengths for var in variables(length)}:
            items = (p.dtype.bytes for p in params if any(size in variables(extent) for extent in p.shape))
            self.vector_lengths[size] = VECTOR_BYTES // min(items, default=VECTOR_BYTES)

    def classify(
        self, values: Mapping[Var, int | float], misaligned: frozenset[int] = frozenset()
    ) -> CallClass:
        return CallClass(tuple(self._class_of(size, int(values[size])) for size in self.sizes), misaligned)

    def _class_of(self, size: Var, value: int) -> SizeClass:
        if value == 0:
            return SizeClass(0, int(size.dtype.highest))
        step = 1 if size in self.vector_lengths else COARSE_DOUBLINGS
        power = -(-(value - 1).bit_length() // step) * step
        vector_length = self.vector_lengths.get(size, 1)
        low = 1 if power == 0 else (1 << (power - step)) + 1
        multiple = vector_length if value % vector_length == 0 else 1
        return SizeClass(low + -low % multiple, 1 << power, multiple)

    def specialize(self, key: CallClass) -> PrimFunc:
        """The function, with what `key` says of its arguments written into it."""
        func = self.func
        facts = [
            fact for size, kind in zip(self.sizes, key.sizes, strict=True) for fact in kind.assumptions(size)
        ]
        odd = [
            param for i, param in enumerate(func.params) if i in key.misaligned and isinstance(param, Buffer)
        ]
        moved = {param: replace(param, align=param.dtype.bytes) for param in odd}
        params = tuple(
            moved.get(param, param) if isinstance(param, Buffer) else param for param in func.params
        )
        body = replace_buffers(func.body, moved)
        return replace(func, params=params, body=body, assumptions=(*func.assumptions, *facts))
