"""An argmax breaks ties by index. A thread that meets its indices in rising order need not compare them."""

from __future__ import annotations

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memory.ownership import as_number
from looprules.analysis.patterns.match_reduction import Reduction
from looprules.cuda_emit.reductions.accumulator import Partial
from looprules.cuda_emit.reductions.site import BlockSite
from looprules.tir.build import as_int
from looprules.tir.nodes import Body, Expr, Select


def first_stays(site: BlockSite, reduction: Reduction, values: tuple[Expr, ...], facts: Facts) -> bool:
    """Whether a thread can keep what it has unless a value is strictly better.

    It then finds no index among values that equal the identity, so the init must win such a tie anyway.
    """
    if sorted(reduction.reducer.kinds) != ["arg_index", "arg_value"] or not reduction.init:
        return False
    at = reduction.reducer.kinds.index("arg_index")
    slot, position = reduction.reducer.slots[at], values[at]
    while isinstance(position, Select) and position.otherwise == slot.identity:
        position = position.then
    own = {
        loop.var: loop.extent for loop in site.reduce_loops if not loop.thread and as_int(loop.extent) != 1
    }
    number = None if slot.largest else as_number(position, own, facts)
    # The digits come by rising weight, and the loops from the outermost.
    is_rising = number is not None and list(number.digits) == list(own)[::-1]
    return (
        is_rising and as_int(reduction.init[at]) is not None and facts.prove(reduction.init[at] <= position)
    )


def include_if_better(partial: Partial, values: tuple[Expr, ...]) -> Body:
    at = partial.reducer.kinds.index("arg_value")
    better = partial.reducer.slots[at].beats(values[at], partial.elements[at])
    return partial.assign(tuple(Select(better, *pair) for pair in zip(values, partial.elements, strict=True)))
