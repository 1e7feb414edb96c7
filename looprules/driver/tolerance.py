"""Whether two runs of one function agree, up to the rounding that its types allow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from looprules.tir.dtypes import DType
from looprules.tir.nodes import Binary, Buffer, Call, Cast, PrimFunc
from looprules.tir.signature import outputs
from looprules.tir.visit import loads, stores, subexprs

# A few roundings of each type. A wide one is allowed more of them, since its sums are not kept any wider.
TOLERANCES = {
    DType.FLOAT8_E5M2: 0.25,
    DType.FLOAT8_E4M3FN: 0.125,
    DType.BFLOAT16: 4e-2,
    DType.FLOAT16: 5e-3,
    DType.FLOAT32: 5e-5,
    DType.FLOAT64: 1e-12,
}
# The share of integers made from floats that may round to the other side.
STRAYS = 0.1
# Arrays are compared in float64, this many elements at a time.
_PIECE = 1 << 20


@dataclass(frozen=True)
class Agreement:
    """How one output compares. `error` is the largest, and is at `index`, where the two values were found."""

    name: str
    ok: bool
    error: float
    tolerance: float
    index: tuple[int, ...] = ()
    got: float = 0
    expected: float = 0

    def __str__(self) -> str:
        summary = f"error {self.error:.1e}, tolerance {self.tolerance:.1e}" if self.error else "equal"
        if self.ok:
            return f"{self.name}: ok, {summary}"
        where = f"{self.name}[{', '.join(map(str, self.index))}]"
        return f"{self.name}: wrong, {summary}: {where} is {self.got}, not {self.expected}"


def compare_outputs(
    func: PrimFunc, got: Sequence[Any], expected: Sequence[Any], tolerance: float
) -> list[Agreement]:
    """Compares the outputs in two full lists of arguments, after a call on each.

    A float's error is relative to its own size plus that of a typical element, since a sum whose terms cancel
    is no more exact than they are. Integers must be equal, but a few may be off by one if they come from floats.
    """
    casts = (e for e in subexprs(func.body) if isinstance(e, Cast) and loads(e))
    quantizes = any(cast.dtype.is_integer and cast.value.dtype.is_float for cast in casts)
    written = outputs(func)
    return [
        _compare(param, ours, theirs, tolerance if param.dtype.is_float else int(quantizes))
        for param, ours, theirs in zip(func.params, got, expected, strict=True)
        if isinstance(param, Buffer) and param in written
    ]


def tolerance_for(func: PrimFunc, args: Sequence[Any], fast_math: bool | None, tf32: bool = False) -> float:
    """That of the coarsest float that `func` rounds to, and more where its sums may be very long."""
    dtypes = {store.buffer.dtype for store in stores(func.body)}
    dtypes |= {e.dtype for e in subexprs(func.body) if isinstance(e, Binary | Cast | Call)}
    if fast_math or tf32:
        dtypes.add(DType.FLOAT16)  # The GPU's tanh has about as many bits, and so has tf32.
    if fast_math is not False and any(e.dtype.is_float8 for e in subexprs(func.body)):
        dtypes.add(DType.BFLOAT16 if fast_math else DType.FLOAT16)  # Tensor cores sum those in few bits.
    coarsest = max((TOLERANCES[dtype] for dtype in dtypes if dtype.is_float), default=0.0)
    summed_in = np.float64 if coarsest <= TOLERANCES[DType.FLOAT64] else np.float32
    terms = max((np.size(arg) for arg in args), default=0)
    return max(coarsest, 2 * float(np.finfo(summed_in).eps) * math.sqrt(terms))


def _compare(buffer: Buffer, got: Any, expected: Any, tolerance: float) -> Agreement:
    ours, theirs = got.reshape(-1), expected.reshape(-1)
    typical = _typical_size(theirs, buffer.dtype) if buffer.dtype.is_float else 0.0
    worst, worst_at, unequal = 0.0, 0, 0
    for start in range(0, ours.size, _PIECE):
        a, b = ours[start : start + _PIECE], theirs[start : start + _PIECE]
        if a.tobytes() == b.tobytes():
            continue
        errors = _float_errors(a, b, typical) if buffer.dtype.is_float else _integer_errors(a, b)
        unequal += int(np.count_nonzero(errors))
        if errors.max() > worst:
            worst, worst_at = float(errors.max()), start + int(errors.argmax())
    if not worst:
        return Agreement(buffer.name, True, 0.0, tolerance)
    ok = worst <= tolerance and (buffer.dtype.is_float or unequal <= STRAYS * ours.size + 1)
    index = tuple(map(int, np.unravel_index(worst_at, got.shape)))
    return Agreement(buffer.name, ok, worst, tolerance, index, ours[worst_at].item(), theirs[worst_at].item())


def _typical_size(values: Any, dtype: DType) -> float:
    """The median size in a sample, without zeros and masks. Below the least normal, rounding is absolute."""
    sizes = np.abs(values[:: values.size // _PIECE | 1].astype(np.float64))
    sizes = sizes[(sizes > 0) & (sizes < dtype.highest / 2)]
    return max(float(np.median(sizes)) if sizes.size else 0.0, dtype.least_normal)


def _float_errors(got: Any, expected: Any, typical: float) -> Any:
    a, b = got.astype(np.float64), expected.astype(np.float64)
    with np.errstate(all="ignore"):
        errors = np.abs(a - b) / (np.abs(b) + typical)
    errors[np.isnan(errors)] = np.inf
    errors[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
    return errors


def _integer_errors(got: Any, expected: Any) -> Any:
    # Subtracted before any conversion, since float64 cannot tell large neighbours apart.
    return np.maximum(got, expected).astype(np.uint64) - np.minimum(got, expected).astype(np.uint64)
