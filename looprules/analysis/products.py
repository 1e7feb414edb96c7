"""Recognises a block as a sum of products, and reads the operands that zeros surround."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from looprules.analysis.facts import Facts
from looprules.analysis.reducers import match_reduction
from looprules.tir.build import all_of, conjuncts, const, negate, select
from looprules.tir.nodes import Binary, Block, Call, Cast, Expr, Load, Select
from looprules.tir.visit import buffers_read, loads, map_operands, subexprs, variables


@dataclass(frozen=True, slots=True)
class Term:
    """`target += value`, where `value` is `a * b` but for casts, and so is zero when both are.

    `init` is what the sum starts from: the target itself if the block has no init.
    """

    target: Load
    init: Expr
    value: Expr
    a: Expr
    b: Expr


def match_product(block: Block, facts: Facts) -> tuple[Term, ...] | str:
    """The sums that `block` computes, or why it is no product."""
    reduction = match_reduction(block, facts)
    if reduction is None or set(reduction.reducer.kinds) != {"sum"}:
        return "it is no sum"
    terms = []
    for target, init, value in zip(
        reduction.targets, reduction.init or reduction.targets, reduction.values, strict=True
    ):
        conditions, value = peel_zeros(value)
        product = value
        while isinstance(product, Cast):
            product = product.value
        if not (isinstance(product, Binary) and product.op == "*" and loads(product.a) and loads(product.b)):
            return "what it sums is no product of two tensors"
        if {other.buffer for other in reduction.targets} & set(buffers_read(value)):
            return "its operands read its result"
        # A term that is left out is the product of two zeros.
        a, b = _as_stored(product.a), _as_stored(product.b)
        masked = {x: select(all_of(conditions), x, const(0, x.dtype)) for x in (a, b)}
        terms.append(Term(target, init, swap(value, masked), masked[a], masked[b]))
    return tuple(terms)


def swap(expr: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """`expr` with its outermost parts that are keys of `replacements` replaced."""
    if expr in replacements:
        return replacements[expr]
    return map_operands(expr, lambda operand: swap(operand, replacements))


def operands_of(terms: tuple[Term, ...]) -> list[Expr]:
    """Each operand once, in the order of the text."""
    return list(dict.fromkeys(operand for term in terms for operand in (term.a, term.b)))


def _as_stored(factor: Expr) -> Expr:
    """`factor` without the casts that widen it, which cost least when they come last."""
    while isinstance(factor, Cast) and factor.dtype.bits > factor.value.dtype.bits:
        if factor.dtype.is_float != factor.value.dtype.is_float:
            break
        factor = factor.value
    return factor


def peel_zeros(value: Expr) -> tuple[list[Expr], Expr]:
    """Conditions and an expression such that `value` is that expression where all hold, and else zero."""
    zero = const(0, value.dtype)
    if not isinstance(value, Select) or zero not in (value.then, value.otherwise):
        return [], value
    kept = value.otherwise == zero
    conditions, inner = peel_zeros(value.then if kept else value.otherwise)
    return (conjuncts(value.condition) if kept else _refutation(value.condition)) + conditions, inner


def _refutation(condition: Expr) -> list[Expr]:
    if isinstance(condition, Binary) and condition.op == "or":
        return _refutation(condition.a) + _refutation(condition.b)
    if isinstance(condition, Call) and condition.op == "not":
        return conjuncts(condition.args[0])
    return [negate(condition)]


@dataclass(frozen=True, slots=True)
class Dimension:
    """One or more neighbouring dimensions of a buffer, taken as one."""

    index: Expr
    extent: Expr

    def around(self, inner: Dimension, facts: Facts) -> Dimension:
        position = facts.simplify_index(self.index * inner.extent + inner.index)
        return Dimension(position, facts.simplify_index(self.extent * inner.extent))

    @property
    def bounds(self) -> list[Expr]:
        return [self.index >= 0, self.index < self.extent]


def dimensions(load: Load, facts: Facts, constant: bool = True) -> list[Dimension]:
    """The dimensions of `load`, outermost first, with `[f // n, f % n]` joined into `[f]` again.

    Unless `constant` is set, that is only done for a symbolic `n`, where proofs need it.
    """
    result: list[Dimension] = []
    for position, extent in reversed(list(zip(load.indices, load.buffer.shape, strict=True))):
        outer = Dimension(facts.simplify_index(position), extent)
        if result and (constant or variables(result[0].extent)) and _is_remainder(result[0], facts):
            joined = outer.around(result[0], facts)
            if _divisions(joined.index) < _divisions(outer.index) + _divisions(result[0].index):
                result[0] = joined
                continue
        result.insert(0, outer)
    return result


def _is_remainder(dimension: Dimension, facts: Facts) -> bool:
    return _divisions(dimension.index) > 0 and all(map(facts.prove, dimension.bounds))


def _divisions(expr: Expr) -> int:
    return sum(isinstance(part, Binary) and part.op in ("//", "%") for part in subexprs(expr))
