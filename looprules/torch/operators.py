"""Prim funcs as PyTorch operators."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from looprules.driver.building import build
from looprules.errors import Error
from looprules.runtime.kernel import Kernel
from looprules.tir.arguments import ArrayType, Parameters
from looprules.tir.dtypes import DType
from looprules.tir.host import shape_of
from looprules.tir.nodes import Buffer, PrimFunc, Var

_BUILD_OPTIONS = ("rules", "target", "backend", "fast_math")
# PyTorch has one table of operators for the process, so the same request gives the same operator.
_operators: dict[str, tuple[str, Any]] = {}


def custom_op(
    func: PrimFunc | Kernel,
    backward: PrimFunc | Kernel | None = None,
    name: str | None = None,
    **options: Any,
) -> Any:
    """A `torch.library` operator that takes `func`'s parameters but for the trailing outputs, and returns those.

    `backward`'s parameters are matched by name. It may take any parameter of `func`, input or output, and
    the gradient of an output `y` as `dy`, `d_y`, `grad_y` or `y_grad`. Its trailing outputs, named in the same
    way, are the gradients of inputs. `name` is "namespace::name"; `options` go to `looprules.build`.
    """
    is_built = isinstance(func, Kernel) and isinstance(backward, Kernel | None)
    for option in options:
        if is_built or option not in _BUILD_OPTIONS:
            way_out = "a kernel is built already" if is_built else f"use {', '.join(_BUILD_OPTIONS)}"
            raise Error(f"custom_op cannot take `{option}=`: {way_out}")
    forward = _Operator(func, options)
    gradients = None if backward is None else _Gradients(forward, _Operator(backward, options))
    recipe = repr((forward.recipe, gradients and gradients.backward.recipe))
    if name is None:
        # PyTorch's compiler caches by name, so different functions must have different names.
        digest = hashlib.sha256(recipe.encode()).hexdigest()[:8]
        name = f"looprules::{_identifier(forward.func.name)}_{digest}"
    elif not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII):
        raise Error(f"an operator's name must have the form 'namespace::name', got {name!r}")
    if name not in _operators:
        operator = forward.register(name)
        if gradients:
            gradients.register(operator, f"{name}_backward")
        _operators[name] = (recipe, operator)
    if _operators[name][0] != recipe:
        raise Error(f"the operator {name} is already another function: choose another name, or leave it out")
    return _operators[name][1]


class _Operator:
    """A kernel in the form that PyTorch wants: inputs, some perhaps updated in place, and results."""

    def __init__(self, func: PrimFunc | Kernel, options: dict[str, Any]) -> None:
        self.kernel = func if isinstance(func, Kernel) else build(func, **options)
        self.func = self.kernel.func
        self.recipe = (self.func.script(), id(func) if isinstance(func, Kernel) else sorted(options.items()))
        self._parameters = Parameters(self.func)
        count = self._parameters.required
        self.inputs = self.func.params[:count]
        self.results = [param for param in self.func.params[count:] if isinstance(param, Buffer)]
        self.mutated = [position for position in range(count) if position in self._parameters.written]
        if not any(isinstance(param, Buffer) for param in self.inputs):
            raise Error(f"{self.func.name} has no input array to take a device from: give it one")

    def register(self, name: str) -> Any:
        names = [_identifier(param.name) for param in self.inputs]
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


class _Gradients:
    """How a backward function's parameters line up with the forward function's."""

    def __init__(self, forward: _Operator, backward: _Operator) -> None:
        self.backward = backward
        self._forward = forward
        if forward.mutated or backward.mutated:
            culprit = forward if forward.mutated else backward
            raise Error(
                f"{culprit.func.name} writes `{culprit.inputs[culprit.mutated[0]].name}` in place or before an "
                "input, and PyTorch differentiates only pure functions: put the outputs last and set all of them"
            )
        # For each input of the backward function: a position among the forward parameters, and whether it is
        # the gradient of that parameter that is wanted.
        self._sources = [self._source(param) for param in backward.inputs]
        self._targets = [self._target(result) for result in backward.results]

    def _source(self, param: Buffer | Var) -> tuple[int, bool]:
        params = self._forward.func.params
        if (position := _find(params, lambda name: name == param.name)) is not None:
            return position, False
        position = _find(self._forward.results, lambda name: param.name in _gradient_names(name))
        if position is None:
            raise Error(
                f"the input `{param.name}` of {self.backward.func.name} must be named as a parameter of "
                f"{self._forward.func.name} ({_names(params)}) or as the gradient of one of its outputs "
                f"({_names(self._forward.results, 'd')})"
            )
        return len(self._forward.inputs) + position, True

    def _target(self, result: Buffer) -> int:
        position = _find(self._forward.inputs, lambda name: result.name in _gradient_names(name))
        if position is None or not isinstance(self._forward.inputs[position], Buffer):
            arrays = [param for param in self._forward.inputs if isinstance(param, Buffer)]
            raise Error(
                f"the output `{result.name}` of {self.backward.func.name} must be named as the gradient of an "
                f"input of {self._forward.func.name} ({_names(arrays, 'd')})"
            )
        return position

    def register(self, operator: Any, name: str) -> None:
        backward_operator = self.backward.register(name)
        params, input_count = self._forward.func.params, len(self._forward.inputs)
        needed = [position for position, is_gradient in self._sources if not is_gradient]
        tensors = [position for position in needed if isinstance(params[position], Buffer)]

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            values = (*inputs, *_as_tuple(output))
            ctx.save_for_backward(*(values[position] for position in tensors))
            ctx.scalars = {position: values[position] for position in needed if position not in tensors}

        def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
            saved = {**ctx.scalars, **dict(zip(tensors, ctx.saved_tensors, strict=True))}
            args = [
                gradients[i - input_count] if is_gradient else saved[i] for i, is_gradient in self._sources
            ]
            found = dict(zip(self._targets, _as_tuple(backward_operator(*args)), strict=True))
            for position in range(input_count):
                if ctx.needs_input_grad[position] and position not in found:
                    raise Error(
                        f"`{params[position].name}` needs a gradient, but {self.backward.func.name} gives none: "
                        f"add an output `d{params[position].name}`, or detach the tensor"
                    )
            return tuple(found.get(position) for position in range(input_count))

        operator.register_autograd(backward, setup_context=setup_context)


def _gradient_names(name: str) -> tuple[str, ...]:
    return (f"d{name}", f"d_{name}", f"grad_{name}", f"{name}_grad")


def _find(params: Sequence[Buffer | Var], fits: Callable[[str], bool]) -> int | None:
    return next((position for position, param in enumerate(params) if fits(param.name)), None)


def _names(params: Sequence[Buffer | Var], prefix: str = "") -> str:
    return ", ".join(prefix + param.name for param in params)


def _identifier(name: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)
