"""Scalar types and how they combine."""

from __future__ import annotations

import math
from enum import StrEnum
from functools import cached_property
from typing import Any

import numpy as np

from looprules.errors import Error


class DType(StrEnum):
    """A scalar type. It compares equal to its TVMScript name."""

    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT8_E4M3FN = "float8_e4m3fn"
    FLOAT8_E5M2 = "float8_e5m2"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    @staticmethod
    def named(name: object) -> DType:
        if isinstance(name, str) and name in tuple(DType):
            return DType(name)
        raise Error(f"unsupported dtype {name!r}: use one of {', '.join(DType)}")

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        kind: Any = self.value
        if self in _BEYOND_NUMPY:
            # It takes longer to import than all of looprules, and compiling never needs it.
            import ml_dtypes

            kind = getattr(ml_dtypes, kind)
        dtype: np.dtype[Any] = np.dtype(kind)
        return dtype

    @cached_property
    def bytes(self) -> int:
        return _BEYOND_NUMPY[self][0] if self in _BEYOND_NUMPY else self.numpy.itemsize

    @cached_property
    def bits(self) -> int:
        return 1 if self is DType.BOOL else 8 * self.bytes

    @cached_property
    def is_float(self) -> bool:
        return "float" in self.value

    @cached_property
    def is_half(self) -> bool:
        """Whether this is one of the two 16-bit floats."""
        return self.is_float and self.bits == 16

    @cached_property
    def is_float8(self) -> bool:
        """The two 8-bit floats are only stored, chosen and cast: their arithmetic is a wider type's."""
        return self.is_float and self.bits == 8

    @cached_property
    def is_integer(self) -> bool:
        return "int" in self.value

    @cached_property
    def is_unsigned(self) -> bool:
        return self.value.startswith("uint")

    @cached_property
    def is_index(self) -> bool:
        """Whether loop variables and sizes can have this type."""
        return self in (DType.INT32, DType.INT64)

    @cached_property
    def lowest(self) -> int | float:
        """The lowest finite value."""
        if self.is_float:
            return -self.highest
        return int(np.iinfo(self.numpy).min) if self.is_integer else 0

    @cached_property
    def highest(self) -> int | float:
        """The highest finite value."""
        if self.is_float:
            return _BEYOND_NUMPY[self][1] if self in _BEYOND_NUMPY else float(np.finfo(self.numpy).max)
        return int(np.iinfo(self.numpy).max) if self.is_integer else 1

    @cached_property
    def least_normal(self) -> float:
        """The lowest positive float that has all the type's digits."""
        return math.ldexp(0.5, _PRECISIONS[self][1])

    def rounded(self, value: float) -> float:
        """The nearest value of a float type, with ties to even. With no infinity, an overflow gives NaN."""
        nearest = self._nearest(value)
        return math.nan if self is DType.FLOAT8_E4M3FN and math.isinf(nearest) else nearest

    def _nearest(self, value: float) -> float:
        if self is DType.FLOAT64 or not math.isfinite(value):
            return float(value)
        if isinstance(value, int) and (lost := abs(value).bit_length() - 53) > 0:
            # A double would round first. The bits that it cannot hold become one sticky bit.
            value = (value >> lost | bool(value % (1 << lost))) << lost
        digits, least_exponent = _PRECISIONS[self]
        last_place = math.ldexp(1, max(math.frexp(value)[1], least_exponent) - digits)
        size = round(abs(value) / last_place) * last_place
        return math.copysign(size if size <= self.highest else math.inf, value)


# The significand's bits, and the exponent that `frexp` gives the least normal number.
_PRECISIONS = {
    DType.FLOAT8_E4M3FN: (4, -5),
    DType.FLOAT8_E5M2: (3, -13),
    DType.FLOAT16: (11, -13),
    DType.BFLOAT16: (8, -125),
    DType.FLOAT32: (24, -125),
    DType.FLOAT64: (53, -1021),
}
# The types that come from ml_dtypes, with their bytes and their highest values.
_BEYOND_NUMPY = {
    DType.FLOAT8_E4M3FN: (1, 448.0),
    DType.FLOAT8_E5M2: (1, 57344.0),
    DType.BFLOAT16: (2, float.fromhex("0x1.fep127")),
}


def promote(a: DType, b: DType) -> DType:
    """The type of an operation on an `a` and a `b`: floats beat integers, then width, then unsigned."""
    if a is b:
        return a
    widest = max(a, b, key=lambda dtype: (dtype.is_float, dtype.bits, dtype.is_unsigned))
    return DType.FLOAT32 if widest.is_float8 or (a.is_half and b.is_half) else widest


def holds_exactly(wide: DType, narrow: DType) -> bool:
    """Whether every value of the type `narrow` is one of the type `wide`."""
    if wide.is_float and narrow.is_float:
        return wide is narrow or wide.bits > narrow.bits
    both_integers = wide.is_integer and narrow.is_integer
    return both_integers and wide.lowest <= narrow.lowest and narrow.highest <= wide.highest
