"""Welford's merge for a chunk of terms at once, so that the chunk costs one division rather than one a term.

The terms are summed as distances `d` from the mean so far. With `n` terms in all, the mean then moves by `Σd / n`,
and `M2` grows by `Σd² - (Σd)² / n`. The first chunk measures from one of its own terms, so that this difference
cancels no more bits than the chunk's length has.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from looprules.analysis.numerics.float_terms import is_literal, peel_mask
from looprules.analysis.patterns.reducer import Reducer
from looprules.cuda_emit.reductions.accumulator import Partial, store, with_plain_shares
from looprules.tir.build import all_of, binary, cast, const, eq, select
from looprules.tir.nodes import Alloc, Body, Expr, If, Let, Load, Var


def takes_single_terms(reducer: Reducer, values: tuple[Expr, ...]) -> bool:
    """Whether `reducer` has only moments and sums, and `values` bring it one term or none, not a summary."""
    counts = {slot.partner for slot in reducer.slots if slot.kind == "mean"}
    spreads = [value for slot, value in zip(reducer.slots, values, strict=True) if slot.kind == "comoment"]
    return (
        len(counts) == 1
        and set(reducer.kinds) <= {"sum", "mean", "comoment"}
        and is_literal(peel_mask(values[min(counts)], 0)[1], 1)
        and all(is_literal(peel_mask(value, 0)[1], 0) for value in spreads)
    )


def include_chunk(partial: Partial, values: tuple[Expr, ...], over_chunk: Callable[[Body], Body]) -> Body:
    """Includes the `values` of all the instances that `over_chunk` runs its argument for."""
    slots, totals = partial.reducer.slots, partial.elements
    means = [at for at, slot in enumerate(slots) if slot.kind == "mean"]
    counter = slots[means[0]].partner
    count, has_term = totals[counter], all_of(peel_mask(values[counter], 0)[0])
    sums = [
        Load(replace(e.buffer, name=f"{e.buffer.name.removesuffix('_part')}_chunk"), e.indices)
        for e in totals
    ]

    first = tuple(store(totals[at], select(eq(count, 0), values[at], totals[at])) for at in means)
    distances = {at: Let(Var("distance", totals[at].dtype), values[at] - totals[at]) for at in means}
    moves = {at: Let(Var("move", totals[at].dtype), sums[at] * _inverse(count, totals[at])) for at in means}
    moments: Body = tuple(distances.values())
    plain: Body = ()
    finish: Body = (store(count, count + sums[counter]), *moves.values())
    for at, (slot, total, part) in enumerate(zip(slots, totals, sums, strict=True)):
        if slot.kind == "mean":
            moments += (store(part, part + distances[at].var),)
            finish += (store(total, total + moves[at].var),)
        elif slot.kind == "comoment":
            moments += (store(part, part + distances[slot.partner].var * distances[slot.other].var),)
            # Squares that overflow must not give inf - inf.
            excess = binary(
                "min", moves[slot.partner].var * sums[slot.other], const(slot.dtype.highest, slot.dtype)
            )
            finish += (store(total, total + (part - excess)),)
        else:
            plain += (store(part, part + values[at]),)
            finish += () if at == counter else (store(total, total + part),)
    return (
        *(Alloc(part.buffer) for part in sums),
        *partial.for_each(tuple(store(part, const(0, part.dtype)) for part in sums)),
        *over_chunk((If(has_term, first),)),
        *over_chunk((If(has_term, moments), *plain)),
        *partial.for_each(finish),
    )


def _inverse(count: Expr, like: Expr) -> Expr:
    """A product by this serves all the outputs of a thread that have the same count."""
    whole = cast(like.dtype, binary("max", count, const(1, count.dtype)))
    return with_plain_shares(binary("/", const(1, like.dtype), whole))
