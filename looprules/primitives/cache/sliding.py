"""Two loops that slide along one subscript, as a pixel and a tap do, can share a dimension of a cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.normal_form import is_index
from looprules.primitives.support.build_nest import new_loop
from looprules.primitives.support.refusals import Obstacle
from looprules.tir.build import as_int, index
from looprules.tir.nodes import Expr, Loop, Var
from looprules.tir.visit import loads, subexprs, substitute, variables


@dataclass(frozen=True)
class Span:
    """`loop` runs over each `position` that a pair of loops reaches. `solved` has one of the pair in its terms."""

    loop: Loop
    position: Expr
    solved: dict[Var, Expr]


def span_of(pair: Sequence[Loop], value: Expr, facts: Facts) -> Span:
    """The span of two loops, from the first sum that has them both in a subscript of `value`."""
    names, sizes = " and ".join(f"`{x.var.name}`" for x in pair), [as_int(x.extent) or 0 for x in pair]
    if len(pair) != 2 or not all(sizes):
        raise Obstacle(f"A dimension can be shared by two loops of constant extent, and not by {names}.")
    parts = (part for load in loads(value) for i in load.indices for part in subexprs(i) if is_index(part))
    sums = ([facts.terms(part)[0].get(x.var, 0) for x in pair] for part in parts)
    steps = next(filter(all, sums), None)
    if steps is None or math.gcd(*steps) not in map(abs, steps):
        raise Obstacle(
            f"{names} must add up in a subscript, one in steps that are a multiple of the other's."
        )
    steps = [step // (math.gcd(*steps) if steps[0] > 0 else -math.gcd(*steps)) for step in steps]
    reaches = [step * (size - 1) for step, size in zip(steps, sizes, strict=True)]
    start, loop = -min(0, reaches[1]), new_loop("span", index(sum(map(abs, reaches)) + 1))
    fine = 1 if abs(steps[1]) == 1 else 0
    rest = pair[1 - fine].var * steps[1 - fine] + start
    return Span(loop, pair[fine].var * steps[fine] + rest, {pair[fine].var: (loop.var - rest) * steps[fine]})


def over_spans(value: Expr, spans: Sequence[Span], facts: Facts) -> Expr:
    """`value` in terms of the spans' loops. It must depend on each pair only through its position."""
    solved = {var: each for span in spans for var, each in span.solved.items()}
    value = facts.simplify(substitute(value, solved))
    for span in spans:
        if left := [var for var in variables(span.position) if var in variables(value)]:
            raise Obstacle(
                f"Its operand depends on `{left[0].name}` otherwise than through `{span.position}`."
            )
    return value
