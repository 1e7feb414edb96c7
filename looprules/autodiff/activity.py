"""Activity analysis: which tensors need an adjoint."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from looprules.autodiff.derivatives import Source, partials, source_of
from looprules.autodiff.equations import Equation, Verbatim
from looprules.autodiff.shifts import is_only_a_shift
from looprules.tir.nodes import Buffer, Call
from looprules.tir.visit import operands, subexprs, variables


def active_tensors(
    forward: Sequence[Equation], seeds: Collection[Buffer], sources: Collection[Source]
) -> set[Source]:
    """What lies between `sources` and the outputs, along paths that have a derivative."""
    shifts = {
        equation.buffer
        for equation in forward
        if equation.fold
        and equation.fold.kind in ("max", "nan_max")
        and is_only_a_shift(equation, forward, seeds)
    }
    uses = {e.buffer: () if e.buffer in shifts else _differentiable_uses(e) for e in forward}
    varied = set(sources)
    while new := {
        buffer for buffer, used in uses.items() if buffer not in varied and varied.intersection(used)
    }:
        varied |= new
    for equation in forward:
        _check_bits(equation, varied)
    useful: set[Source] = set(seeds)
    while more := {used for b in useful if isinstance(b, Buffer) for used in uses.get(b, ())} - useful:
        useful |= more
    return varied & useful


def _check_bits(equation: Equation, varied: set[Source]) -> None:
    for part in (part for expr in equation.exprs for part in subexprs(expr)):
        is_bits = isinstance(part, Call) and part.op == "reinterpret"
        if is_bits and partials(operands(part)[0], lambda leaf: source_of(leaf) in varied):
            raise equation.refusal("`T.reinterpret` takes the bits of a float, and those have no derivative")


def _differentiable_uses(equation: Equation) -> list[Source]:
    if not equation.buffer.dtype.is_float:
        return []
    if isinstance(equation.update, Verbatim):
        found: list[Source] = [*equation.reads, *variables(equation.update.body)]
        return [source for source in found if source.dtype.is_float]
    exprs = (equation.value, equation.fold.term) if equation.fold else (equation.value,)
    return [source_of(leaf) for expr in exprs for leaf, _ in partials(expr, lambda _: True)]
