"""Registers a backward function with autograd, matching its parameters to the forward function's by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from looprules.autodiff.signature import gradient_names
from looprules.errors import Error
from looprules.tir.nodes import Buffer, Var
from looprules.torch.schema import Operator


class Gradients:
    """How a backward function's parameters line up with the forward function's."""

    def __init__(self, forward: Operator, backward: Operator) -> None:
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
        position = _find(self._forward.results, lambda name: param.name in gradient_names(name))
        if position is None:
            raise Error(
                f"the input `{param.name}` of {self.backward.func.name} must be named as a parameter of "
                f"{self._forward.func.name} ({_names(params)}) or as the gradient of one of its outputs "
                f"({_names(self._forward.results, 'd')})"
            )
        return len(self._forward.inputs) + position, True

    def _target(self, result: Buffer) -> int:
        position = _find(self._forward.inputs, lambda name: result.name in gradient_names(name))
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

        outputs = range(input_count, len(params))
        taken = {position for position, is_gradient in self._sources if is_gradient}

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            values = (*inputs, *_as_tuple(output))
            ctx.save_for_backward(*(values[position] for position in tensors))
            ctx.scalars = {position: values[position] for position in needed if position not in tensors}
            # So that None stands for the gradient of an output that nothing used.
            ctx.set_materialize_grads(False)
            ctx.layouts = {i: (values[i].shape, values[i].dtype, values[i].device) for i in taken}

        def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
            saved = {**ctx.scalars, **dict(zip(tensors, ctx.saved_tensors, strict=True))}
            arrived = dict(zip(outputs, gradients, strict=True))
            for position, (shape, dtype, device) in ctx.layouts.items():
                if arrived[position] is None:
                    arrived[position] = torch.zeros(shape, dtype=dtype, device=device)
            args = [arrived[i] if is_gradient else saved[i] for i, is_gradient in self._sources]
            found = dict(zip(self._targets, _as_tuple(backward_operator(*args)), strict=True))
            for position in range(input_count):
                if ctx.needs_input_grad[position] and position not in found:
                    raise Error(
                        f"`{params[position].name}` needs a gradient, but {self.backward.func.name} gives none: "
                        f"add an output `d{params[position].name}`, or detach the tensor"
                    )
            for position, gradient in arrived.items():
                if position not in taken and gradient is not None:
                    output = params[position].name
                    zero = _must_be_zero(
                        gradient,
                        f"a gradient reaches the output `{output}`, but {self.backward.func.name} takes none: "
                        f"add an input `d{output}`, or detach that output",
                    )
                    found = {i: tensor + zero.to(tensor.dtype) for i, tensor in found.items()}
            return tuple(found.get(position) for position in range(input_count))

        operator.register_autograd(backward, setup_context=setup_context)


def _check_zero(gradient: Any, message: str) -> Any:
    if gradient.any():
        raise Error(message)
    return gradient.new_zeros(())


# torch.compile traces a backward pass with a gradient for each output of its graph, used or not. So the check
# is an operator, which sees the real values. Its result is added in, or it would be dropped as dead code.
_must_be_zero = torch.library.custom_op(
    "looprules::must_be_zero", _check_zero, mutates_args=(), schema="(Tensor gradient, str message) -> Tensor"
)
_must_be_zero.register_fake(lambda gradient, message: gradient.new_empty(()))


def _find(params: Sequence[Buffer | Var], fits: Callable[[str], bool]) -> int | None:
    return next((position for position, param in enumerate(params) if fits(param.name)), None)


def _names(params: Sequence[Buffer | Var], prefix: str = "") -> str:
    return ", ".join(prefix + param.name for param in params)


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)
