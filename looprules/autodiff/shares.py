"""Adds up the shares that a tensor gets from its readers, as gathers where it can."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import reduce

from looprules.analysis.arith.facts import Facts
from looprules.analysis.numerics.float_terms import unwiden, with_safe_loads
from looprules.analysis.numerics.repair import working_dtype
from looprules.autodiff.derivatives import Factor, Source, plus
from looprules.autodiff.equations import Equation, Fold, instantiate, new_tensor
from looprules.autodiff.preimage import Preimage, Windows, preimage
from looprules.autodiff.simplify import tidy
from looprules.tir.build import all_of, binary, cast, conjuncts, const, negate, or_zero, within_shape
from looprules.tir.nodes import FALSE, TRUE, Binary, Buffer, Expr, Load, Select, Var
from looprules.tir.visit import loads, operands, variables

# A larger condition for where an adjoint is not zero costs more than comparing it with zero.
MAX_SUPPORT_NODES = 60
# A sum of more shares would nest deeper than a script may.
MAX_TERMS = 32


@dataclass(frozen=True)
class Share:
    """In each iteration of `loops`, `seed * factor` is added to the adjoint at `indices`."""

    reader: Equation
    loops: Mapping[Var, Expr]
    indices: tuple[Expr, ...]
    seed: Expr
    factor: Factor
    in_product: bool = False


class Shares:
    """Those that are `waiting`, by tensor. The sums and scatters that they need are added to `equations`."""

    def __init__(self, equations: list[Equation], seeds: Mapping[Buffer, Buffer], facts: Facts) -> None:
        self.waiting: dict[Source, list[Share]] = defaultdict(list)
        self.equations, self._seeds, self._facts = equations, seeds, facts
        self._windows = Windows(equations, facts)

    def total(
        self, target: Equation, source: Source, name: str, cycle: Collection[Buffer] = ()
    ) -> tuple[Expr, Expr | None]:
        """The adjoint of `source` at the axes of `target`, and its support if that has a short formula."""
        dtype = working_dtype(target.buffer.dtype)
        parts: list[tuple[Expr, Expr | None]] = []
        if isinstance(source, Buffer) and source in self._seeds:
            parts.append((cast(dtype, Load(self._seeds[source], target.axes)), TRUE))
        scatters = []
        for share in self.waiting.pop(source, []):
            value, fold, support = self._gathered(share, target, name, share.reader.buffer in cycle)
            scatters += [fold] if fold else []
            parts.append((value, support))
        values = [value for value, _ in parts if value != const(0, dtype)]
        while len(values) > MAX_TERMS:
            values[:MAX_TERMS] = [self._define(target, name, reduce(plus, values[:MAX_TERMS]), None)]
        total = reduce(plus, values) if values else const(0, dtype)
        for fold in scatters:
            total = self._define(target, name, total, fold)
        supports = [support for _, support in parts if support is not None]
        if TRUE in supports:
            return total, TRUE
        either: Expr = FALSE
        for support in dict.fromkeys(supports):
            either = Binary("or", either, support)
        either = tidy(either, self._facts.with_loops(target.ranges))
        is_short = len(supports) == len(parts) and either.summary.size <= MAX_SUPPORT_NODES
        return total, either if is_short else None

    def _define(self, target: Equation, name: str, start: Expr, fold: Fold | None) -> Load:
        buffer = Buffer(name, target.buffer.shape, start.dtype)
        self.equations.append(beside(target, buffer, start, fold))
        return Load(buffer, target.axes)

    def _gathered(
        self, share: Share, target: Equation, name: str, is_cyclic: bool
    ) -> tuple[Expr, Fold | None, Expr | None]:
        """A share as a term of the adjoint, or else as a scatter onto it; and its support."""
        dtype, facts = working_dtype(target.buffer.dtype), self._facts.with_loops(target.ranges)
        # A recurrence reads itself, so the reader's loops may be the target's axes.
        loops = {var: Var(var.name, var.dtype) for var in share.loops}
        at = {axis: instantiate(i, loops) for axis, i in zip(target.axes, share.indices, strict=True)}
        extents = {loops[var]: instantiate(extent, loops) for var, extent in share.loops.items()}
        found = preimage(at, target.ranges, extents, self._facts, gather=is_cyclic)
        found = self._windows.gathered(found, target.ranges)
        inside, exists = facts.with_loops(found.loops), conjuncts(found.exists)

        def moved(expr: Expr) -> Expr:
            return tidy(instantiate(instantiate(expr, loops), found.values), inside, exists)

        # A test of its own state would make a linear recurrence one that must run in order.
        own = tuple(g for g in share.factor.guards if not is_cyclic or g != nonzero(share.seed))
        seed, factor, zero = moved(share.seed), replace(share.factor, guards=own).map(moved), const(0, dtype)
        guards = [part for guard in (*factor.guards, found.matches) for part in conjuncts(guard)]
        if FALSE in (*exists, *guards):
            return zero, None, FALSE

        whole = replace(factor, above=(seed, *factor.above))
        if found.at:
            fold = Fold("sum", found.loops, all_of(exists + guards), whole.value(dtype), found.at)
            return zero, self._summed_first(fold, target, name) if share.in_product else fold, None
        if not found.loops:
            return or_zero(all_of(exists + guards), whole.value(dtype)), None, all_of(exists + guards)

        term, support = self._summed(whole, found, guards, share.in_product, target, name)
        return term, None, support

    def _summed(
        self, term: Factor, found: Preimage, guards: list[Expr], in_product: bool, target: Equation, name: str
    ) -> tuple[Expr, Expr | None]:
        """The sum of `term`, whose first factor is the seed, with what does not change taken out; and its support."""
        dtype, facts = working_dtype(target.buffer.dtype), self._facts.with_loops(target.ranges)

        def varies(expr: Expr) -> bool:
            return not found.loops.keys().isdisjoint(variables(expr))

        seed, conditions = term.above[0], [*conjuncts(found.exists), *guards]
        steady = all_of(with_safe_loads(c, facts) for c in conditions if not varies(c))
        outer, guard, is_masked = Factor(term.scale), all_of(conditions), any(map(varies, guards))
        if not is_masked and any(map(varies, term.above)):
            above, below = (tuple(x for x in part if not varies(x)) for part in (term.above, term.below))
            outer = Factor(term.scale, above, below).map(lambda x: with_safe_loads(x, facts.assuming(steady)))
            term = Factor(1.0, tuple(filter(varies, term.above)), tuple(filter(varies, term.below)))
        term, inside = replace(term, scale=1.0), facts.with_loops(found.loops)
        if in_product and not is_masked and not term.below and term.above[0] is seed:
            # The rules like a product best with padding in one operand, and its masks after it.
            factors = (or_zero(found.exists, unwiden(seed)), *term.above[1:])
            if all(_is_in_bounds(factor, inside) for factor in factors):
                term, guard = replace(term, above=factors), TRUE
        fold = Fold("sum", _in_memory_order(found.loops, seed), guard, term.value(dtype))
        value = (Factor(above=(self._define(target, name, const(0, dtype), fold),)) * outer).value(dtype)
        is_zero_anyway = guard != TRUE and not outer.above + outer.below
        return value if is_zero_anyway else or_zero(steady, value), None if is_masked else steady

    def _summed_first(self, scatter: Fold, target: Equation, name: str) -> Fold:
        """A product is computed whole, and then its results are scattered, not its terms."""
        placed = {var for expr in (*scatter.at.values(), scatter.guard) for var in variables(expr)}
        summed = {var: extent for var, extent in scatter.loops.items() if var not in placed}
        items = {var: extent for var, extent in scatter.loops.items() if var in placed}
        ranges = {**{axis: n for axis, n in target.ranges.items() if axis not in scatter.at}, **items}
        ranges = dict(sorted(ranges.items(), key=lambda pair: pair[0] is target.axes[-1]))
        if not summed or any(loads(n) or ranges.keys() & variables(n) for n in scatter.loops.values()):
            return scatter
        buffer = new_tensor(name, ranges.values(), scatter.term.dtype, self._facts)
        fold = Fold("sum", summed, scatter.guard, scatter.term)
        self.equations.append(Equation(buffer, tuple(ranges), const(0, buffer.dtype), fold, is_adjoint=True))
        return replace(scatter, loops=items, term=Load(buffer, tuple(ranges)))


def beside(equation: Equation, buffer: Buffer, value: Expr, fold: Fold | None = None) -> Equation:
    """An equation of the backward pass, with the axes and the place of `equation`."""
    return replace(equation, buffer=buffer, value=value, update=fold, is_adjoint=True)


def _is_in_bounds(expr: Expr, facts: Facts) -> bool:
    if isinstance(expr, Select):
        arms = zip((expr.then, expr.otherwise), (expr.condition, negate(expr.condition)), strict=True)
        return _is_in_bounds(expr.condition, facts) and all(
            _is_in_bounds(arm, facts.assuming(c)) for arm, c in arms
        )
    if isinstance(expr, Load) and not facts.prove(within_shape(expr)):
        return False
    return all(_is_in_bounds(operand, facts) for operand in operands(expr))


def _in_memory_order(loops: Mapping[Var, Expr], seed: Expr) -> Mapping[Var, Expr]:
    """In the order of the subscripts of `seed`, so that a convolution's channels come last."""
    if any(loops.keys() & variables(extent) for extent in loops.values()):
        return loops
    order = {var: n for load in loads(seed)[:1] for n, i in enumerate(load.indices) for var in variables(i)}
    return {var: loops[var] for var in sorted(loops, key=lambda var: order.get(var, -1))}


def nonzero(element: Expr) -> Expr:
    return binary("!=", element, const(0, element.dtype))
