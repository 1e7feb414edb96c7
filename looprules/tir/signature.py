"""What a function declares: its buffers and outputs, its sizes and scalars."""

from __future__ import annotations

from looprules.tir.nodes import Buffer, PrimFunc, Var
from looprules.tir.visit import buffers_written, variables


def buffer_params(func: PrimFunc) -> list[Buffer]:
    return [param for param in func.params if isinstance(param, Buffer)]


def outputs(func: PrimFunc) -> list[Buffer]:
    """The parameters that `func` stores to."""
    written = set(buffers_written(func.body))
    return [param for param in buffer_params(func) if param in written]


def sizes(func: PrimFunc) -> list[Var]:
    """The symbols in the parameters' shapes and strides, in order of first use. None is ever negative."""
    shapes = (extent for param in buffer_params(func) for extent in (*param.shape, *param.strides))
    return list(dict.fromkeys(var for extent in shapes for var in variables(extent)))


def stride_symbols(func: PrimFunc) -> list[Var]:
    """The sizes that only strides give a value."""
    known = {var for param in buffer_params(func) for extent in param.shape for var in variables(extent)}
    return [size for size in sizes(func) if size not in known and size not in func.params]


def buffers(func: PrimFunc) -> list[Buffer]:
    """The buffer parameters, then the temporaries."""
    return [*buffer_params(func), *func.temps]


def symbols(func: PrimFunc) -> list[Var]:
    """The variables that keep one value throughout a call: the sizes, then the scalar parameters."""
    return list(dict.fromkeys([*sizes(func), *(param for param in func.params if isinstance(param, Var))]))
