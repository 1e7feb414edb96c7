"""What lets the gradients of a 16-bit product run on tensor cores: its adjoint is 16 bits wide too."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import permutations

from looprules.analysis.numerics.float_terms import uncast
from looprules.autodiff.equations import Equation
from looprules.autodiff.simplify import narrowed
from looprules.tir.build import as_int
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Binary, Buffer, Expr, Load
from looprules.tir.visit import always_computed, operands, swap, variables


def product_operands(equation: Equation) -> tuple[Expr, Expr] | None:
    """The operands of a sum of products, if an element of each serves several results."""
    fold = equation.fold
    if fold is None or fold.kind != "sum" or fold.at:
        return None
    match uncast(fold.term):
        case Binary("*", a, b):
            moving = {axis for axis, extent in equation.ranges.items() if as_int(extent) != 1}
            if all(fold.loops.keys() & variables(x) and moving - set(variables(x)) for x in (a, b)):
                return a, b
    return None


def with_rounded_adjoints(forward: Sequence[Equation]) -> tuple[list[Equation], dict[Buffer, DType]]:
    """The tensors whose adjoints are rounded, each with the type.

    A product plus a bias is made such a tensor, so that all three gradients read one adjoint.
    """
    done: list[Equation] = []
    halves: dict[Buffer, DType] = {}
    for equation in forward:
        if pair := product_operands(equation):
            for half in (DType.FLOAT16, DType.BFLOAT16):
                halves |= {equation.buffer: half} if all(narrowed(x, half) is not None for x in pair) else {}
        elif equation.update is None and (found := _biased_product(equation, halves)):
            part, source = found
            buffer = replace(source, shape=equation.buffer.shape, dtype=part.dtype)
            done.append(replace(equation, buffer=buffer, value=part))
            halves[buffer] = halves[source]
            equation = replace(equation, value=swap(equation.value, {part: Load(buffer, equation.axes)}))
        done.append(equation)
    return done, halves


def _biased_product(equation: Equation, halves: Mapping[Buffer, DType]) -> tuple[Expr, Buffer] | None:
    """A part of its value that adds to a product a smaller array of the operands' type, and that product."""
    moving = {axis for axis, extent in equation.ranges.items() if as_int(extent) != 1}
    for part in always_computed(equation.value):
        for total, bias in (
            permutations(operands(part)) if isinstance(part, Binary) and part.op == "+" else ()
        ):
            if isinstance(total := uncast(total), Load) and (half := halves.get(total.buffer)):
                is_bias = moving <= {*variables(total)} and not moving <= {*variables(bias)}
                if is_bias and narrowed(bias, half) is not None:
                    return part, total.buffer
    return None
