"""Keeps an integer's wraparound when a primitive forwards it from a store to a load.

Arithmetic on data wraps, and index arithmetic does not. So `A[k] * c` may differ from `(k + 1) * c`, even
where `A[k]` is `k + 1`.
"""

from __future__ import annotations

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.normal_form import is_index_or_condition
from looprules.tir.build import all_of, within_type
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Binary, Body, Buffer, Cast, Expr, Let
from looprules.tir.visit import buffers_read, statements, subexprs, variables

_UNSIGNED = {DType.BOOL: DType.UINT8, DType.INT32: DType.UINT32, DType.INT64: DType.UINT64}


def as_loaded(value: Expr, buffer: Buffer, readers: Body, facts: Facts) -> Expr:
    """`value`, which is stored to `buffer` under `facts`, in the form in which `readers` may use it instead."""
    if not variables(value) or not is_index_or_condition(value):
        return value
    if not _do_arithmetic_on(buffer, readers) and (value.dtype is DType.BOOL or _fits(value, facts)):
        return value
    # The round trip changes no bit, but only signed types make index arithmetic.
    return Cast(value.dtype, Cast(_UNSIGNED[value.dtype], value))


def _fits(value: Expr, facts: Facts) -> bool:
    typed = (var for var in (*facts.ranges.order, *variables(value)) if var.dtype.is_index)
    return facts.assuming(all_of(within_type(var, var.dtype) for var in typed)).fits(value, value.dtype)


def _do_arithmetic_on(buffer: Buffer, readers: Body) -> bool:
    """A local that holds an element counts, since any later statement may compute with it."""
    results = [e for e in subexprs(readers) if isinstance(e, Binary) and e.op in ("+", "-", "*", "<<")]
    named = [stmt.value for stmt in statements(readers) if isinstance(stmt, Let)]
    return any(e.dtype in _UNSIGNED and buffer in buffers_read(e) for e in (*results, *named))
