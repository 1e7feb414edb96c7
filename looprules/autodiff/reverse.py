"""Reverse mode: the adjoint of a tensor is the sum of what each of its readers sends back."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.numerics.float_terms import uncast, unwiden, with_safe_loads
from looprules.analysis.numerics.repair import working_dtype
from looprules.autodiff.activity import active_tensors
from looprules.autodiff.derivatives import Factor, Source, partials, source_of
from looprules.autodiff.equations import (
    Equation,
    Fold,
    Verbatim,
    components,
    instantiate,
    is_recurrence,
    needed,
    new_axes,
    new_tensor,
)
from looprules.autodiff.products import product_operands, with_rounded_adjoints
from looprules.autodiff.shares import Share, Shares, beside, nonzero
from looprules.tir.build import (
    all_of,
    binary,
    cast,
    conjuncts,
    const,
    eq,
    flat_index,
    index,
    or_zero,
    product,
)
from looprules.tir.dtypes import DType
from looprules.tir.nodes import TRUE, Binary, Buffer, Const, Expr, Load, Var
from looprules.tir.visit import loads, variables


@dataclass(frozen=True)
class _Adjoint:
    """A masked gradient stays masked: `element` is zero wherever `support` fails."""

    element: Load
    support: Expr = TRUE

    def at(self, indices: Sequence[Expr]) -> tuple[Expr, Expr]:
        values = {
            axis: i for axis, i in zip(self.element.indices, indices, strict=True) if isinstance(axis, Var)
        }
        return instantiate(self.element, values), instantiate(self.support, values)


def adjoints(
    forward: Sequence[Equation],
    seeds: Mapping[Buffer, Buffer],
    results: Mapping[Source, Buffer],
    saved: Collection[Buffer],
    facts: Facts,
) -> list[Equation]:
    """The equations of `results`, the gradients of their keys, given in `seeds` those of the outputs.

    They may read the outputs that are `saved`.
    """
    given = {equation.buffer for equation in forward}
    forward, halves = with_rounded_adjoints(needed(forward, seeds))
    active = active_tensors(forward, seeds, results)
    folded = {b for b in saved if any(e.update for e in needed(forward, [b]))}
    sweep = _Sweep(active, halves, seeds, facts)
    for component in reversed(components(forward)):
        members = [_with_sign(e) if e.buffer in folded else e for e in component if e.buffer in active]
        sweep.add(members, is_recurrence(component))
    for source, result in results.items():
        axes = new_axes(result.shape)
        total, _ = sweep.shares.total(Equation(result, axes, const(0, result.dtype)), source, result.name)
        sweep.equations.append(Equation(result, axes, cast(result.dtype, total)))
    return [*(equation for equation in forward if equation.buffer not in given), *sweep.equations]


def _with_sign(output: Equation) -> Equation:
    """The result of a ReLU tells where its operand was positive, which spares computing the product under it."""
    match uncast(output.value):
        case Binary("max", operand, Const(value=0)) | Binary("max", Const(value=0), operand):
            result = cast(operand.dtype, output.element) if output.buffer.dtype.bits < 16 else output.element
            return replace(output, value=or_zero(binary(">", result, const(0, result.dtype)), operand))
    return output


class _Sweep:
    def __init__(
        self,
        active: set[Source],
        halves: Mapping[Buffer, DType],
        seeds: Mapping[Buffer, Buffer],
        facts: Facts,
    ) -> None:
        self.equations: list[Equation] = []
        self.shares = Shares(self.equations, seeds, facts)
        self._active, self._halves, self._facts = active, halves, facts

    def add(self, component: Sequence[Equation], is_cyclic: bool) -> None:
        """In a recurrence, each equation sends its shares before any has all of its own."""
        buffers = [
            Buffer(f"d{e.buffer.name}", e.buffer.shape, working_dtype(e.buffer.dtype)) for e in component
        ]
        helpers: dict[Buffer, list[Equation]] = {}
        if is_cyclic:
            members = {equation.buffer for equation in component}
            is_masked = any(
                share.factor.guards for buffer in members for share in self.shares.waiting[buffer]
            )
            for equation, buffer in zip(component, buffers, strict=True):
                element = Load(buffer, equation.axes)
                helpers[buffer] = self._send(
                    equation, _Adjoint(element, nonzero(element) if is_masked else TRUE)
                )
        for equation, buffer in reversed(list(zip(component, buffers, strict=True))):
            cycle = {other.buffer for other in component} if is_cyclic else set()
            total, support = self.shares.total(equation, equation.buffer, buffer.name, cycle)
            self.equations.append(beside(equation, buffer, total))
            if not is_cyclic:
                element = Load(buffer, equation.axes)
                helpers[buffer] = self._send(
                    equation, _Adjoint(element, nonzero(element) if support is None else support)
                )
            self.equations += helpers[buffer]

    def _send(self, equation: Equation, adjoint: _Adjoint) -> list[Equation]:
        """Hands `equation`'s adjoint to what it reads. Returns the equations that this takes."""
        if isinstance(equation.update, Verbatim):
            raise equation.refusal(equation.update.why)
        fold, helpers = equation.fold, []
        seed, support = adjoint.at(equation.axes)
        rounded = adjoint
        if half := self._halves.get(equation.buffer):
            helpers.append(beside(equation, replace(adjoint.element.buffer, dtype=half), cast(half, seed)))
            rounded = replace(adjoint, element=helpers[-1].element)
        if fold is None:
            outer = Factor(guards=tuple(conjuncts(support)))
            self._share(equation, equation.ranges, equation.value, cast(seed.dtype, rounded.element), outer)
            return helpers
        indices = [fold.at.get(axis, axis) for axis in equation.axes]
        starts, guards = conjuncts(support), conjuncts(fold.guard)
        if fold.kind != "sum":
            helpers.append(winner := self._winner(equation, fold))
            assert winner.fold is not None and winner.fold.position is not None
            starts.append(binary("<", winner.element, 0))
            guards.append(eq(Load(winner.buffer, tuple(indices)), winner.fold.position))
        self._share(equation, equation.ranges, equation.value, seed, Factor(guards=tuple(starts)))
        narrow, support = rounded.at(indices)
        seed = cast(seed.dtype, narrow)
        if pair := product_operands(equation):
            for own, other in (pair, pair[::-1]):
                self._share_operand(equation, own, other, seed, Factor(guards=tuple(guards)), support)
        else:
            outer = Factor(guards=(*guards, *conjuncts(support)))
            self._share(equation, equation.iterations, fold.term, seed, outer)
        return helpers

    def _share_operand(
        self, equation: Equation, own: Expr, other: Expr, seed: Expr, outer: Factor, support: Expr
    ) -> None:
        """A product cannot skip single terms. It skips whole rows of its result, or of the other operand."""
        loops = equation.iterations.keys()

        def selects(operand: Expr) -> list[Expr]:
            return [c for c in conjuncts(support) if loops & variables(c) <= set(variables(operand))]

        kept, facts = selects(own), self._facts.with_loops(equation.iterations)
        masks = all_of(with_safe_loads(c, facts) for c in selects(other) if c not in kept)
        guards = (*outer.guards, *(with_safe_loads(c, facts) for c in kept))
        factor = Factor(above=(or_zero(masks, unwiden(other)),), guards=guards)
        self._share(equation, equation.iterations, own, seed, factor, in_product=True)

    def _share(
        self,
        reader: Equation,
        loops: Mapping[Var, Expr],
        expr: Expr,
        seed: Expr,
        outer: Factor,
        *,
        in_product: bool = False,
    ) -> None:
        for leaf, factor in partials(expr, lambda leaf: source_of(leaf) in self._active):
            indices = leaf.indices if isinstance(leaf, Load) else ()
            self.shares.waiting[source_of(leaf)].append(
                Share(reader, loops, indices, seed, outer * factor, in_product)
            )

    def _winner(self, equation: Equation, fold: Fold) -> Equation:
        """For each element, the position of the term that it ends up with."""
        extents = list(fold.loops.values())
        is_box = [not loads(n) and equation.iterations.keys().isdisjoint(variables(n)) for n in extents]
        if is_box[1:].count(False) > 1:
            raise equation.refusal("it chooses among the iterations of several loops of uneven length")
        extents = [n if even else index(1 << 31) for n, even in zip(extents, is_box, strict=True)]
        dtype = DType.INT32 if self._facts.fits(product(extents), DType.INT32) else DType.INT64
        position = flat_index([cast(dtype, var) for var in fold.loops], extents)
        buffer = new_tensor(f"{equation.buffer.name}_at", equation.buffer.shape, dtype, self._facts)
        fold = replace(fold, position=cast(dtype, position))
        if fold.kind is None:
            return beside(equation, buffer, const(-1, dtype), replace(fold, term=const(0, dtype)))
        return beside(equation, buffer, equation.value, fold)
