"""Recognises a block as a sum of products."""

from __future__ import annotations

from dataclasses import dataclass

from looprules.analysis.facts import Facts
from looprules.analysis.reducers import match_reduction
from looprules.tir.build import all_of, conjuncts, const, negate, select
from looprules.tir.nodes import Binary, Block, Call, Cast, Expr, Load, Select
from looprules.tir.visit import buffers_read, loads, swap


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
