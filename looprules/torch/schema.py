"""A kernel in the form that `torch.library` wants: a schema, an implementation and a fake for tracing."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from looprules.driver.building import build
from looprules.errors import Error
from looprules.runtime.arrays.layouts import LayoutError
from looprules.runtime.kernel import Kernel
from looprules.runtime.memo import Memo
from looprules.tir.arguments import ArrayType, Parameters
from looprules.tir.dtypes import DType
from looprules.tir.host import shape_of
from looprules.tir.nodes import Buffer, PrimFunc, Var
from looprules.tir.parser import one_function
from looprules.tir.signature import outputs


class Operator:
    """Takes inputs, some perhaps written in place, and returns results."""

    def __init__(self, func: PrimFunc | Kernel, options: dict[str, Any], mutates: Sequence[str] = ()) -> None:
        written = func.func if isinstance(func, Kernel) else one_function(func)
        self.func, count = _results_last(written, mutates)
        if isinstance(func, Kernel) and self.func.params != written.params:
            raise Error(
                f"a built kernel makes only its last outputs, so it cannot make `{self.func.params[count].name}`: "
                "name that in `mutates` too, or pass the function in place of the kernel"
            )
        self.kernel = func if isinstance(func, Kernel) else build(self.func, **options)
        self.meaning = (self.func.script(), count)
        self.origin = id(func) if isinstance(func, Kernel) else sorted(options.items())
        self._parameters = Parameters(self.func)
        self._copied: Memo[Hashable, None] = Memo()
        self.inputs = self.func.params[:count]
        self.results = [param for param in self.func.params[count:] if isinstance(param, Buffer)]
        self.mutated = [position for position in range(count) if position in self._parameters.written]
        if not any(isinstance(param, Buffer) for param in self.inputs):
            raise Error(f"{self.func.name} has no input array to take a device from: give it one")

    def register(self, name: str) -> Any:
        names = [identifier(param.name) for param in self.inputs]
        if len(set(names)) < len(names):
            names = [f"{param_name}_{position}" for position, param_name in enumerate(names)]
        params = ", ".join(f"{self._schema_type(i)} {param_name}" for i, param_name in enumerate(names))
        results = "Tensor" if len(self.results) == 1 else f"({', '.join(['Tensor'] * len(self.results))})"
        mutated = [names[position] for position in self.mutated]
        operator = torch.library.custom_op(
            name, self._run, mutates_args=mutated, schema=f"({params}) -> {results}"
        )
        operator.register_fake(self._make_results)
        return operator

    def _schema_type(self, position: int) -> str:
        param = self.inputs[position]
        if isinstance(param, Buffer):
            return f"Tensor(a{position}!)" if position in self.mutated else "Tensor"
        return "bool" if param.dtype is DType.BOOL else "float" if param.dtype.is_float else "SymInt"

    def _run(self, *args: Any) -> Any:
        if not self._copied or _layouts(args) not in self._copied:
            try:
                return self.kernel(*args)
            except LayoutError:  # The user's own schedule or rules need dense arrays.
                self._copied.remember(_layouts(args), None)
        dense = [arg.contiguous() if isinstance(arg, torch.Tensor) else arg for arg in args]
        results = self.kernel(*dense)
        for position in self.mutated:
            if dense[position] is not args[position]:
                args[position].copy_(dense[position])
        return results

    def _make_results(self, *args: Any) -> Any:
        """The results' types alone, for tracing. Sizes may be symbolic, and the real call checks them."""
        arrays: dict[Buffer, ArrayType] = {}
        values: dict[Var, Any] = {}
        for param, arg in zip(self.inputs, args, strict=True):
            if isinstance(param, Buffer):
                array = ArrayType(tuple(arg.shape), str(arg.dtype).removeprefix("torch."))
                arrays[param], model = self._parameters.check_array(param, array), arg
            else:
                values[param] = arg
        self._parameters.solve_sizes(arrays, values)
        made = tuple(
            model.new_empty(shape_of(result, values), dtype=getattr(torch, result.dtype))
            for result in self.results
        )
        return made[0] if len(made) == 1 else made or None


def _results_last(func: PrimFunc, mutates: Sequence[str]) -> tuple[PrimFunc, int]:
    """`func` with the outputs that a call makes at the end, and how many parameters come before those."""
    names = [output.name for output in outputs(func)]
    for name in mutates:
        if name not in names:
            raise Error(f"`mutates` names {name!r}, but the outputs of {func.name} are {', '.join(names)}")
    made = [param for param in func.params[Parameters(func).required :] if param.name not in mutates]
    passed = [param for param in func.params if param not in made]
    params = (*passed, *made)
    return func if params == func.params else replace(func, params=params), len(passed)


def _layouts(args: Sequence[Any]) -> Hashable:
    return tuple((arg.shape, arg.stride()) for arg in args if isinstance(arg, torch.Tensor))


def identifier(name: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
