"""From integer expressions to polynomials, and back to expressions that read well."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import reduce

from looprules.analysis.arith.division import atom_value, floor_divmod, recombine
from looprules.analysis.arith.polynomial import Atom, Leaf, Monomial, Poly, compound, leaf
from looprules.analysis.arith.prover import at_least
from looprules.analysis.arith.ranges import Ranges, Rank
from looprules.tir.build import binary, cast, index
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Binary, Cast, Const, Expr, Select, Var


def is_index(expr: Expr, data: Collection[Var] = ()) -> bool:
    """Whether `expr` is index arithmetic, which never wraps. `data` are variables that hold loaded values."""
    summary = expr.summary
    return (
        summary.is_pure and expr.dtype.is_index and not (data and any(v in data for v in summary.variables))
    )


def is_index_or_condition(expr: Expr, data: Collection[Var] = ()) -> bool:
    """Whether `expr` is index arithmetic, or a condition made of it."""
    return is_index(cast(DType.INT32, expr) if expr.dtype is DType.BOOL else expr, data)


def to_poly(expr: Expr, ranges: Ranges, data: Collection[Var], opaque: Callable[[Expr], Expr]) -> Poly:
    """The value of an integer expression. `opaque` simplifies the parts that have no normal form."""

    def convert(node: Expr, exact: bool) -> Poly:
        """`exact` says that `node` is already known not to wrap."""
        if isinstance(node, Binary):
            if node.op in ("+", "-", "*") and (exact or is_index(node, data)):
                a, b = convert(node.a, True), convert(node.b, True)
                return a + b if node.op == "+" else a - b if node.op == "-" else a * b
            if node.op in ("//", "%", "min", "max", "truncdiv", "truncmod", ">>", "&"):
                a, b = recombine(ranges, convert(node.a, whole)), recombine(ranges, convert(node.b, whole))
                # Of these only a division by -1 can wrap.
                safe = exact or node.op in ("min", "max") or at_least(ranges, b) or is_index(node, data)
                if safe and (result := _apply(ranges, node.op, a, b)) is not None:
                    return result
        elif isinstance(node, Const):
            return Poly({}, int(node.value))
        elif isinstance(node, Var):
            return atom_value(ranges, leaf(node))
        elif isinstance(node, Cast) and node.value.dtype.is_index:
            if node.dtype is DType.INT64:
                return convert(node.value, exact)
            if is_index(node, data):
                return convert(node.value, True)
        simpler = opaque(node)
        if simpler == node or not (isinstance(node, Select) or isinstance(simpler, Const)):
            return atom_value(ranges, leaf(simpler))
        return Poly.of(leaf(simpler)) if isinstance(simpler, Select) else convert(simpler, exact)

    whole = is_index(expr, data)
    return recombine(ranges, convert(expr, whole))


def _apply(ranges: Ranges, op: str, a: Poly, b: Poly) -> Poly | None:
    if op in ("min", "max"):
        if at_least(ranges, b - a):
            return a if op == "min" else b
        if at_least(ranges, a - b):
            return b if op == "min" else a
        return Poly.of(compound("min" if op == "min" else "max", a, b))
    if op in ("//", "%") or (op.startswith("trunc") and at_least(ranges, a) and at_least(ranges, b, 1)):
        return floor_divmod(ranges, a, b)[op in ("%", "truncmod")]
    if op == ">>" and not b.terms and 0 <= b.constant < 31:
        return floor_divmod(ranges, a, Poly.of(1 << b.constant))[0]
    if op == "&" and not b.terms and (b.constant + 1).bit_count() == 1 and 0 <= b.constant < 2**30:
        return floor_divmod(ranges, a, b + 1)[1]
    return None


def to_expr(poly: Poly, ranges: Ranges, dtype: DType = DType.INT32) -> Expr:
    """`poly` computed in `dtype`, or in int64 where an operand needs that."""
    total: Expr | None = None
    terms = ordered_terms(poly, ranges)
    constant = poly.constant
    if not terms or (constant > 0 and terms[0][1] < 0):
        total, constant = _literal(constant, dtype), 0
    for monomial, coefficient in terms:
        term = monomial_expr(monomial, ranges, dtype)
        scale = coefficient if total is None else abs(coefficient)
        if scale != 1:
            term = binary("*", term, scale)
        total = term if total is None else binary("+" if coefficient > 0 else "-", total, term)
    if total is None or not constant:
        return _literal(constant, dtype) if total is None else total
    return binary("+" if constant > 0 else "-", total, abs(constant))


def ordered_terms(poly: Poly, ranges: Ranges) -> list[tuple[Monomial, int]]:
    """As one writes a position: what is added before what is subtracted, long strides before short."""

    def key(term: tuple[Monomial, int]) -> Rank:
        monomial, coefficient = term
        is_fixed = not any(map(ranges.varies, monomial))
        return coefficient < 0, is_fixed, -len(monomial), -abs(coefficient), ranges.monomial_rank(monomial)

    return sorted(poly.terms.items(), key=key) if len(poly.terms) > 1 else list(poly.terms.items())


def monomial_expr(monomial: Monomial, ranges: Ranges, dtype: DType = DType.INT32) -> Expr:
    if len(monomial) == 1:
        return _atom_expr(monomial[0], ranges, dtype)

    def key(atom: Atom) -> Rank:
        return not ranges.varies(atom), isinstance(atom, Leaf), ranges.rank(atom)

    factors = [_atom_expr(atom, ranges, dtype) for atom in sorted(monomial, key=key)]
    return reduce(lambda a, b: binary("*", a, b), factors)


def _atom_expr(atom: Atom, ranges: Ranges, dtype: DType) -> Expr:
    if isinstance(atom, Leaf):
        return cast(dtype, atom.expr) if dtype is DType.INT64 else atom.expr
    sides = [atom.a, atom.b]
    if atom.op in ("min", "max"):
        sides.sort(key=ranges.poly_rank, reverse=True)
    return binary(atom.op, *(to_expr(side, ranges, dtype) for side in sides))


def _literal(value: int, dtype: DType) -> Expr:
    return index(value) if dtype is DType.INT32 else Const(value, dtype)
