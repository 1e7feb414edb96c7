"""narrow_factors and round_to_tf32: spell a product's terms in types that tensor cores multiply."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from looprules.analysis.numerics.float_terms import masked, peel_mask
from looprules.analysis.patterns.assignments import assign_together
from looprules.analysis.patterns.contraction.match_quantized import match_quantized
from looprules.analysis.patterns.match_reduction import Reduction, match_reduction
from looprules.primitives.support.refusals import Refusal
from looprules.primitives.support.sites import Site, find_block
from looprules.tir.build import binary
from looprules.tir.dtypes import DType
from looprules.tir.functions import TF32
from looprules.tir.nodes import Binary, Block, Call, Expr, PrimFunc


def narrow_factors(
    func: PrimFunc, block: str, widen_float8: bool = False, round_weights: bool = False
) -> PrimFunc:
    """Rewrites each term of a quantised product as `a * b * scale`, with `a` and `b` in one tensor-core type.

    Legal when that type holds them exactly. With `widen_float8` it is no 8-bit float. Where there are scales,
    which are now multiplied first, it changes roundings. With `round_weights`, a 16-bit scale multiplies the
    integer factor instead, in 16 bits, which rounds each weight and may overflow.
    """
    site = find_block(func, block)
    sums = _sums(site, "narrow the factors of")
    summed = {it.var: it.extent for it in site.stmt.iters if it.kind == "reduce"}
    found = [
        match_quantized(value, summed, site.facts.inside(site.stmt), not widen_float8)
        for value in sums.values
    ]
    if not all(found):
        raise Refusal(
            "narrow the factors of",
            site,
            "Each term must be a product of scales and two narrow factors, one an 8-bit float or a small integer.",
        )
    if round_weights and not all(found := [each and each.with_rounded_weights() for each in found]):
        raise Refusal(
            "round the weights of",
            site,
            "Each term must be a 16-bit float times a small integer and its one scale, of that float's type.",
        )
    return _summing(site, sums, [each.term for each in found if each])


def round_to_tf32(func: PrimFunc, block: str) -> PrimFunc:
    """Cuts both factors of each term of a sum to tf32. Legal when they are float32, of which 11 bits are left."""
    site = find_block(func, block)
    sums, terms = _sums(site, "round to tf32"), []
    for conditions, value in (peel_mask(value, 0) for value in sums.values):
        if not (isinstance(value, Binary) and value.op == "*" and value.dtype is DType.FLOAT32):
            raise Refusal("round to tf32", site, "Each term must be a product of two float32s.")
        a, b = (Call(TF32, (factor,), DType.FLOAT32) for factor in (value.a, value.b))
        terms.append(masked(conditions, binary("*", a, b), 0))
    return _summing(site, sums, terms)


def _sums(site: Site[Block], verb: str) -> Reduction:
    found = match_reduction(site.stmt, site.facts)
    if found is None or set(found.reducer.kinds) != {"sum"} or any(x.dtype.is_half for x in found.targets):
        raise Refusal(verb, site, "It must be a sum, and wider than 16 bits: see widen_accumulator.")
    return found


def _summing(site: Site[Block], sums: Reduction, terms: Sequence[Expr]) -> PrimFunc:
    updates = [binary("+", target, term) for target, term in zip(sums.targets, terms, strict=True)]
    return site.replace(replace(site.stmt, body=assign_together(sums.targets, updates)))
