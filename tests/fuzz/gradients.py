"""Checks `lr.grad` of a function against finite differences, in float64."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import looprules as lr
from looprules.autodiff.signature import gradient_names
from looprules.tir.nodes import Buffer
from looprules.tir.signature import outputs

STEP = 1e-6


def in_float64(func: lr.PrimFunc) -> lr.PrimFunc:
    return lr.parse(re.sub(r"\bb?float(16|32)\b", "float64", func.script()))


def backward_arguments(
    func: lr.PrimFunc, backward: lr.PrimFunc, args: Sequence[Any], rng: np.random.Generator
) -> tuple[list[Any], dict[int, Any], dict[int, Any]]:
    """Random gradients for the outputs. Also gives those, and the arrays for the results, by position in `func`."""
    after = [np.copy(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
    lr.evaluate(func, *after)
    names, results = [param.name for param in func.params], outputs(backward)
    given, seeds, gradients = [], {}, {}
    for param in backward.params:
        if param.name in names:  # An output is the function's own buffer, and its old contents are another.
            position = names.index(param.name)
            given.append((after if param is func.params[position] else args)[position])
            continue
        position = next(n for n, name in enumerate(names) if param.name in gradient_names(name))
        shape = np.shape(args[position])
        values = np.full(shape, np.nan) if param in results else rng.standard_normal(shape)
        given.append(np.asarray(values).astype(param.dtype.numpy))
        (gradients if param in results else seeds)[position] = given[-1]
    return given, seeds, gradients


def compare_with_differences(
    func: lr.PrimFunc,
    args: Sequence[Any],
    seed: int = 0,
    wrt: Any = None,
    run: Callable[..., Any] = lr.evaluate,
) -> int:
    """Asserts that they agree along a random direction for each input, and returns how many could be compared.

    The float arguments are first moved off their ties. One along which the function still bends or jumps is left out.
    """
    rng, func = np.random.default_rng(seed), in_float64(func)
    args = [
        np.asarray(arg.astype(np.float64) + rng.uniform(0.01, 0.2, arg.shape))
        if isinstance(param, Buffer) and param.dtype.is_float
        else arg
        for param, arg in zip(func.params, args, strict=True)
    ]
    backward = lr.grad(func, wrt)
    given, seeds, gradients = backward_arguments(func, backward, args, rng)
    run(lr.parse(backward.script()), *given)

    def results(position: int, change: Any) -> Any:
        moved = [np.copy(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
        moved[position] += change
        lr.evaluate(func, *moved)
        return np.concatenate([(moved[n] * weights).ravel() for n, weights in seeds.items()])

    compared = 0
    for position, gradient in gradients.items():
        direction = rng.standard_normal(gradient.shape)[()]
        low, middle, high = (results(position, direction * STEP * sign) for sign in (-1, 0, 1))
        if not np.isfinite([low, middle, high]).all():
            continue
        noise = 1e-9 + 1e-14 * np.abs(middle[low != high]).sum() / STEP
        allowed = 1e-5 * np.abs(high - low).sum() / STEP + noise
        if np.abs((high - middle) - (middle - low)).sum() / STEP > 2 * allowed:
            continue
        ours, theirs = (gradient * direction).sum(), (high - low).sum() / (2 * STEP)
        name = func.params[position].name
        assert abs(ours - theirs) <= 2 * allowed, (
            f"by `{name}` the slope is {theirs}, and not {ours}\n{backward}"
        )
        compared += 1
    return compared
