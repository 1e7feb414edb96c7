"""relax: gives up a reduction's NaN tests and the roundings of its exponentials, so that it can be reordered."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.numerics.float_terms import uncast
from looprules.analysis.patterns.assignments import assign_together, net_updates
from looprules.analysis.patterns.match_argmax import Choice, is_nan, match_choice
from looprules.analysis.patterns.match_reduction import EXPONENTIALS, match_reduction
from looprules.analysis.patterns.reducer import Slot
from looprules.primitives.support.refusals import Refusal
from looprules.primitives.support.sites import Site, find_block
from looprules.tir.build import all_of, binary, cast, select
from looprules.tir.dtypes import DType, promote
from looprules.tir.nodes import Binary, Block, Call, Expr, Load, PrimFunc, Select


def relax(func: PrimFunc, block: str) -> PrimFunc:
    """Changes values, on purpose: no rule calls it.

    A maximum, minimum or argmax passes over NaN, and no longer starts from one. A sum of `exp(x - y)` computes
    its terms in float32 at least. Legal when the block is one of these.
    """
    site = find_block(func, block)
    relaxed = _without_nan(site.stmt) or _without_roundings(site)
    if relaxed is None:
        raise Refusal("relax", site, "It neither chooses among floats nor sums exponentials.")
    return site.replace(relaxed)


def _without_nan(block: Block) -> Block | None:
    updates, starts = net_updates(block.body) or {}, net_updates(block.init) or {}
    new: dict[Load, Expr] = {}
    for best in (target for target in updates if target.dtype.is_float):
        for at in (*(target for target in updates if target.dtype.is_integer), None):
            if best not in new and (choice := match_choice(updates, best, at, numbers_only=True)):
                new |= _plain_updates(choice, best, at)
                if best in starts and is_nan(starts[best]):
                    starts[best] = Slot("arg_value", best.dtype, largest=choice.largest).identity
    if not new or bool(starts) != bool(block.init):
        return None
    body, init = (assign_together(list(each), list(each.values())) for each in (updates | new, starts))
    return replace(block, body=body, init=init)


def _plain_updates(choice: Choice, best: Load, at: Load | None) -> dict[Load, Expr]:
    x = choice.value
    if at is None or choice.index is None:
        return {best: select(choice.guard, binary("max" if choice.largest else "min", best, x), best)}
    takes: Expr = binary(">" if choice.largest else "<", x, best)
    if choice.last or not choice.ordered:
        by_index = [] if choice.ordered else [binary(">" if choice.last else "<", choice.index, at)]
        takes = Binary("or", takes, all_of([binary("==", x, best), *by_index]))
    takes = all_of([choice.guard, takes])
    return {best: Select(takes, x, best), at: Select(takes, choice.index, at)}


def _without_roundings(site: Site[Block]) -> Block | None:
    found = match_reduction(site.stmt, site.facts)
    if found is None or found.reducer.kinds != ("sum",) or not found.targets[0].dtype.is_float:
        return None
    (total,), dtype = found.targets, promote(found.targets[0].dtype, DType.FLOAT32)

    def unrounded(term: Expr) -> Expr:
        match uncast(term):
            case Select(condition, a, b):
                return Select(condition, unrounded(a), unrounded(b))
            case Call(op, (x,)) if (
                op in EXPONENTIALS and isinstance(gap := uncast(x), Binary) and gap.op == "-"
            ):
                return Call(op, (Binary("-", cast(dtype, gap.a), cast(dtype, gap.b)),), dtype)
        return cast(dtype, term)

    if (term := unrounded(found.values[0])) == cast(dtype, found.values[0]):
        return None
    return replace(site.stmt, body=assign_together([total], [binary("+", total, term)]))
