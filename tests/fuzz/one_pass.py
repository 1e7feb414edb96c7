"""Programs that the rules read in one pass by way of a plan of their own: column sums, variances and stencils.

Each returns its last tensor, and rules that force such a plan at these small sizes.
"""

from __future__ import annotations

from dataclasses import replace

import looprules as lr
from looprules.rules import RowPlan

from . import operators
from .draft import Draft, Tensor, fixed, iterators, volume
from .values import Value, apply, cast, combined, literal, random_dtype, random_float, select, tamed

Made = tuple[Tensor, list[lr.rules.Rule]]


def _sum_along(d: Draft, x: Tensor, axes: list[int]) -> Tensor:
    at = iterators(len(x.shape))
    kept = [axis for axis in range(len(at)) if axis not in axes]
    length = volume([x.shape[axis] for axis in axes])
    term = operators.expression(d, x, at, d.rng.randrange(2))
    start, update, total = operators.fold(d, operators.random_kind(d), term, length)
    result = d.temporary([x.shape[axis] for axis in kept], total)
    here, kinds = result[[at[axis] for axis in kept]].text, "".join("SR"[a in axes] for a in range(len(at)))
    d.nest(x.shape, kinds, [update.replace("@", here)], [f"{here} = {start}"])
    return result


def rows_and_columns(d: Draft) -> Made:
    """Reductions both ways, in any order, with blocks that use them or overwrite what they read."""
    rng = d.rng
    outer = [rng.randint(1, 60)] if rng.random() < 0.6 else [rng.randint(1, 5), rng.randint(2, 12)]
    inner = rng.choice([[8 * rng.randint(1, 30)], [rng.randint(2, 90)], [rng.randint(2, 5), 8]])
    x = last = d.input([d.size(n) for n in (*outer, *inner)], random_dtype(rng))
    down, along = list(range(len(outer))), list(range(len(outer), len(x.shape)))
    steps = ["rows", "columns", *rng.choices(["rows", "columns", "map", "overwrite"], k=rng.randrange(4))]
    for step in rng.sample(steps, len(steps)):
        if step in ("map", "overwrite"):
            last = x = (operators.elementwise if step == "map" else operators.in_place)(d, x)
        else:
            last, kept = (
                _sum_along(d, x, along if step == "rows" else down),
                down if step == "rows" else along,
            )
            if rng.random() < (0.6 if step == "rows" else 0.15):
                x = d.compute(
                    x.shape, lambda at, x=x, r=last, kept=kept: combined(rng, x[at], r[[at[a] for a in kept]])
                )
                x.is_output = True
        last.is_output |= rng.random() < 0.8
    plan = RowPlan(
        rng.choice([4, 8, 32, 64, 96]),
        rng.choice([1, 2, 3, 4]),
        rng.choice([1, 4, 8]),
        repeats=rng.choice([1, 2, 3]),
        blocks=rng.choice([2, 3, 7]),
    )
    return last, [lr.rules.GeneralReduction(plan)]


def variance(d: Draft) -> Made:
    """A mean and the squares about it, along either axis, far from zero at times."""
    rng = d.rng
    length, rows, axis = rng.randint(2, 900), rng.choice([rng.randint(1, 5), 8, 24]), rng.randrange(2)
    shape = [d.size(n) for n in ((length, rows), (rows, length))[axis]]
    x, at, kinds = d.input(shape, random_float(rng)), iterators(2), ("RS", "SR")[axis]
    term = apply("+", cast(x[at], "float32"), literal(rng.choice([0, 0, 100]), "float32"))
    mask = f"{at[axis]} % 3 != 1" if rng.random() < 0.2 else ""

    def total(value: Value) -> Tensor:
        result = d.temporary([shape[1 - axis]], Value("", "float32", value.bound * length, None))
        here, update = result[[at[1 - axis]]].text, f"@ = @ + {value}"
        update = f"if {mask}:\n    {update}" if mask else update
        d.nest(shape, kinds, [update.replace("@", here)], [f"{here} = T.float32({rng.choice([0, 0, 0, 3])})"])
        result.is_output = rng.random() < 0.5
        return result

    sums = total(term)
    count = f'T.Cast("float32", {shape[axis]})'
    mean = d.compute(sums.shape, lambda i: Value(f"({sums[i]} / {count})", "float32", term.bound, None))
    mean.is_output = rng.random() < 0.5
    deviation = apply("-", term, mean[[at[1 - axis]]])
    last = total(apply("*", deviation, deviation))
    if rng.random() < 0.5:
        last.is_output = True
        last = d.compute(shape, lambda _: apply("*", deviation, last[[at[1 - axis]]]))
    plan = RowPlan(
        rng.choice([2, 8, 32]),
        rng.choice([1, 2, 4]),
        rng.choice([1, 4, 8]),
        rng.choice(["shared", "stream", "stream"]),
        steps=rng.choice([1, 2, 4]),
        cluster=rng.choice([1, 1, 2]),
        chunk=rng.choice([0, 64, 256]),
    )
    return last, [lr.rules.Reduction(plan), lr.rules.GeneralReduction(plan)]


def stencil(d: Draft) -> Made:
    """A few neighbours in up to three dimensions: with a halo, padded, or as a reduction over taps."""
    rng, rank = d.rng, d.rng.randint(1, 3)
    extents = [*(rng.randint(1, 9) for _ in range(rank - 1)), rng.choice([rng.randint(1, 40), 8, 16, 48])]
    shape, at, stride = [d.size(n) for n in extents], iterators(rank + 1), rng.choice([1, 1, 1, 2])
    has_halo = rng.random() < 0.4
    x = d.input([n * stride + 4 * has_halo for n in shape], random_dtype(rng))
    x = operators.elementwise(d, x) if rng.random() < 0.2 else x

    def neighbour(offsets: list[object]) -> Value:
        place = [f"{i} * {stride} + {k} - {2 * (not has_halo)}" for i, k in zip(at, offsets, strict=False)]
        inside = " and ".join(f"0 <= {i} and {i} < {n}" for i, n in zip(place, x.shape, strict=True))
        return tamed(x[place] if has_halo else select(inside, x[place], literal(0, x.dtype)))

    if rng.random() < 0.5:
        value = neighbour([2] * rank)
        for _ in range(rng.randint(1, 5)):
            value = combined(rng, value, neighbour([rng.randrange(5) for _ in range(rank)]))
        last = d.compute(shape, lambda _: value)
    else:
        taps, slides = rng.randint(2, 5), rng.randrange(rank)
        term = neighbour([at[rank] if axis == slides else 2 for axis in range(rank)])
        start, update, total = operators.fold(d, operators.random_kind(d), term, taps)
        here = (last := d.temporary(shape, total))[at[:rank]].text
        d.nest([*shape, fixed(taps)], "S" * rank + "R", [update.replace("@", here)], [f"{here} = {start}"])
    for _ in range(rng.randrange(3)):
        last.is_output |= rng.random() < 0.3
        last = rng.choice([operators.elementwise, operators.in_place, operators.transpose])(d, last)
    plan = RowPlan(rows=rng.choice([32, 96]), vector=rng.choice([1, 2, 4, 8]))
    plan = replace(plan, tile=tuple(rng.choice([1, 2, 3]) for _ in range(rng.randint(1, 2))))
    return last, [lr.rules.Reduction(plan), lr.rules.Elementwise(plan)] * (rng.random() < 0.7)


PROGRAMS = (rows_and_columns, variance, stencil)
