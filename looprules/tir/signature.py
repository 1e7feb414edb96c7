"""What a function declares: its buffers and outputs, its sizes and scalars."""

from __future__ import annotations

from functools import lru_cache

from looprules.tir.nodes import Buffer, PrimFunc, Var
from looprules.tir.visit import buffers_written, variables


def buffer_params(func: PrimFunc) -> list[Buffer]:
    return list(_sorted_out(func.params)[0])


@lru_cache(maxsize=32)
def _sorted_out(params: tuple[Buffer | Var, ...]) -> tuple[list[Buffer], list[Var], list[Var]]:
    """The buffers, sizes and symbols, which every primitive asks for."""
    arrays = [param for param in params if isinstance(param, Buffer)]
    shapes = (extent for param in arrays for extent in (*param.shape, *param.strides))
    found = dict.fromkeys(var for extent in shapes for var in variables(extent))
    return (
        arrays,
        list(found),
        list(found | dict.fromkeys(param for param in params if isinstance(param, Var))),
    )


def outputs(func: PrimFunc) -> list[Buffer]:
    """The parameters that `func` stores to."""
    written = set(buffers_written(func.body))
    return [param for param in buffer_params(func) if param in written]


def sizes(func: PrimFunc) -> list[Var]:
    """The symbols in the parameters' shapes and strides, in order of first use. None is ever negative."""
    return list(_sorted_out(func.params)[1])


def stride_symbols(func: PrimFunc) -> list[Var]:
    """The sizes that only strides give a value."""
    known = {var for param in buffer_params(func) for extent in param.shape for var in variables(extent)}
    return [size for size in sizes(func) if size not in known and size not in func.params]


def buffers(func: PrimFunc) -> list[Buffer]:
    """The buffer parameters, then the temporaries."""
    return [*buffer_params(func), *func.temps]


def symbols(func: PrimFunc) -> list[Var]:
    """The variables that keep one value throughout a call: the sizes, then the scalar parameters."""
    return list(_sorted_out(func.params)[2])
