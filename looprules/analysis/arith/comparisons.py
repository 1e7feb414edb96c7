"""Comparisons of integers in normal form: proving them, learning from them, and shortening them."""

from __future__ import annotations

from looprules.analysis.arith.assume import learn_nonnegative, learn_zero
from looprules.analysis.arith.division import digit_splits, recombine
from looprules.analysis.arith.polynomial import ONE, Compound, Poly
from looprules.analysis.arith.prover import at_least, is_zero
from looprules.analysis.arith.ranges import Ranges
from looprules.tir.nodes import BinaryOp

OPPOSITE: dict[str, BinaryOp] = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}


def slack(op: str, a: Poly, b: Poly) -> Poly:
    """What is >= 0 exactly where the inequality `a op b` holds."""
    return (b - a if op in ("<", "<=") else a - b) - (op in ("<", ">"))


def prove_comparison(ranges: Ranges, op: BinaryOp, a: Poly, b: Poly) -> bool:
    if op not in ("==", "!="):
        if at_least(ranges, slack(op, a, b)):
            return True
        # A condition that was simplified is known only in this form.
        cleared = clear_division(ranges, op, a, b)
        return cleared != (op, a, b) and at_least(ranges, slack(*cleared))
    gap = recombine(ranges, a - b)
    if op == "==":
        return is_zero(ranges, gap)
    if gap.terms and gap.constant % ranges.stride(gap):
        return True
    return at_least(ranges, gap, 1) or at_least(ranges, -gap, 1)


def learn_comparison(ranges: Ranges, op: str, a: Poly, b: Poly) -> None:
    if op == "==":
        learn_zero(ranges, a - b)
    elif op != "!=":
        learn_nonnegative(ranges, slack(op, a, b))
    elif at_least(ranges, a - b):
        learn_nonnegative(ranges, a - b - 1)
    elif at_least(ranges, b - a):
        learn_nonnegative(ranges, b - a - 1)


def clear_division(ranges: Ranges, op: BinaryOp, a: Poly, b: Poly) -> tuple[BinaryOp, Poly, Poly]:
    """`r + x // m < n` as `x < (n - r) * m`: dividing by a size is slow, and hides the digits of `x`."""
    if op in ("==", "!="):
        return op, a, b
    margin = slack(op, a, b)
    digits = [x for x in margin.atoms if isinstance(x, Compound) and ranges.varies(x) and x.b.terms]
    if len(digits) == 1 and digits[0].op == "//" and at_least(ranges, digits[0].b, 1):
        factor, rest = margin.split(digits[0])
        if factor == ONE:
            return ">=", digits[0].a, -rest * digits[0].b
        if factor == -ONE:
            return "<", digits[0].a, (rest + 1) * digits[0].b
    return op, a, b


def shorten_comparison(ranges: Ranges, op: str, a: Poly, b: Poly) -> tuple[Poly, Poly]:
    """Sides that compare as `a` and `b` do, without the terms that cannot change the outcome.

    `t * 8 + v < m` becomes `t * 8 < m` if `v < 8` and 8 divides `m`. Terms stay on their side.
    """
    gap = a - b
    if op not in ("==", "!="):
        # `x < 0` and `x >= 0` do not change when x is rounded down to a multiple of anything.
        sign = 1 if op in ("<", ">=") else -1
        for high, low, _ in digit_splits(ranges, gap * sign):
            if low.terms or (a.terms and a.constant):
                gap = high * sign
                break
    if gap == a - b and a.terms.keys().isdisjoint(b.terms):
        return a, b
    left = Poly({monomial: c for monomial, c in gap.terms.items() if monomial in a.terms})
    if not left.terms:
        left += gap.constant
    return left, left - gap
