"""The parameters of a backward function, and their names."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from looprules.errors import GradientError
from looprules.tir.arguments import Parameters
from looprules.tir.nodes import Buffer, Expr, PrimFunc, Var
from looprules.tir.visit import variables

Param = Buffer | Var


def gradient_names(name: str) -> tuple[str, ...]:
    return (f"d{name}", f"d_{name}", f"grad_{name}", f"{name}_grad")


def gradient_of(param: Param, func: PrimFunc, taken: set[str]) -> Buffer:
    """A dense buffer whose name can mean the gradient of no other parameter. Adds the name to `taken`."""
    others = {
        name for other in func.params if other.name != param.name for name in gradient_names(other.name)
    }
    name = next(
        (name for name in gradient_names(param.name) if name not in taken and name not in others), None
    )
    if name is None:
        raise GradientError(f"every name for the gradient of `{param.name}` is taken: rename a parameter")
    taken.add(name)
    return Buffer(name, param.shape if isinstance(param, Buffer) else (), param.dtype)


def chosen_inputs(
    func: PrimFunc, wrt: str | Iterable[str] | None, before: Mapping[Buffer, Buffer], read: set[Buffer]
) -> list[Param]:
    """An output counts as an input too if its old contents, in `before`, are `read`."""
    inputs = [p for p in func.params if not isinstance(p, Buffer) or p not in before or before[p] in read]
    floats = {param.name: param for param in inputs if param.dtype.is_float}
    if wrt is None:
        passed = func.params[: Parameters(func).required]
        names = [name for name, param in floats.items() if isinstance(param, Buffer) and param in passed]
    else:
        names = [wrt] if isinstance(wrt, str) or not isinstance(wrt, Iterable) else list(wrt)
    for name in names:
        if not isinstance(name, str) or name not in floats:
            raise GradientError(
                f"`wrt` takes the names of float inputs, and {name!r} is none: "
                f"those of {func.name} are {', '.join(floats) or 'none'}"
            )
    if not names:
        why = "it has no float input array" if wrt is None else "`wrt` is empty"
        raise GradientError(f"cannot differentiate {func.name}: {why}")
    return [floats[name] for name in dict.fromkeys(names)]


def with_sizes(params: Sequence[Param], used: set[Param], seeds: Collection[Buffer]) -> list[Param]:
    """Those of the forward `params` that are `used`, or without which a call could not tell a size."""
    kept = used.intersection(params)
    while True:
        known = {extent for param in (*kept, *seeds) for extent in _extents(param)}
        missing = {var for var in (*used, *(v for n in known for v in variables(n))) if var not in known}
        telling = (
            p
            for p in params
            if p not in kept and any(missing.intersection(variables(n)) for n in _extents(p))
        )
        if (param := next(telling, None)) is None:
            return [param for param in params if param in kept]
        kept.add(param)


def _extents(param: Param) -> tuple[Expr, ...]:
    return (*param.shape, *param.strides) if isinstance(param, Buffer) else (param,)
