"""Steps that write only a part of a temporary, or that build on what their targets already hold."""

from __future__ import annotations

from dataclasses import replace

from .draft import Draft, Tensor, fixed, indented, iterators
from .operators import Rows, elementwise, expression, fold, random_kind
from .values import apply, cast, computed, literal, select


def masked_temporary(d: Draft, x: Tensor) -> Tensor:
    """A temporary that is written and read under one mask, which is data or an index; perhaps in two launches."""
    rng, at = d.rng, iterators(len(x.shape))
    mask = rng.choice([f"{at[-1]} % 3 != 1", f"{at[-1]} <= {at[0]} + 2", d.input(x.shape, "bool")[at].text])
    value = expression(d, x, at, 1)
    (part := d.temporary(x.shape, value)).is_last = True
    d.nest(x.shape, "S" * len(at), [f"if {mask}:", f"    {part[at]} = {value}"])
    picked = select(mask, part[at], literal(1, part.dtype))
    if rng.random() < 0.5:
        return d.compute(x.shape, lambda _: picked)
    # Read backwards, it cannot share a kernel with its writer.
    mirrored = picked.text.replace(at[-1], f"({x.shape[-1]} - 1 - {at[-1]})")
    return d.compute(x.shape, lambda _: replace(picked, text=mirrored))


def repeats(d: Draft, x: Tensor) -> Tensor:
    """An update under a loop whose variable it does not use."""
    at, count = iterators(len(x.shape)), d.rng.randint(2, 3)
    term = cast(x[at], "float32" if x.element.is_float else "int32")
    state = d.compute(x.shape, lambda _: term)
    state.element = computed("", term.dtype, term.bound * 2 ** (count + 1), term.grain)
    update = d.rng.choice([f"{state[at]} + {state[at]} - {term}", f"{state[at]} + {term}", term.text])
    place = d.rng.randint(0, len(at))
    names, shape = [*at[:place], "again", *at[place:]], [*x.shape[:place], fixed(count), *x.shape[place:]]
    d.longest_sum = max(d.longest_sum, count + 1)
    d.lines += d.loops(names, shape, [f"{state[at]} = {update}"])
    return state


def onto_memory(d: Draft, x: Tensor) -> Tensor:
    """Two reductions with no init in one block, onto an input and a temporary, and a pass that uses one."""
    rng, rows = d.rng, Rows(d, x.shape)
    if not x.element.is_exact or x.dtype == "bool":
        return elementwise(d, x)
    term, body, totals = cast(x[rows.at], "float32" if x.element.is_float else "int32"), [], []
    for is_input in (True, False):
        _, update, total = fold(d, random_kind(d), term, rows.length)
        target = d.input(rows.result, total.dtype)
        target.is_output = is_input
        if not is_input:
            target = d.compute(rows.result, lambda at, t=target: apply("+", t[at], literal(1, t.dtype)))
        grain = None if total.grain is None else max(total.grain, target.element.grain or 0)
        target.element = computed("", total.dtype, (total.bound + 1) * (target.element.bound + 1), grain)
        lines = [update.replace("@", target[rows.row].text)]
        body += ["if v0 % 2 == 0:", *indented(lines)] if rng.random() < 0.5 else lines
        totals.append(target)
    rows.nest([], body)
    return d.compute(x.shape, lambda at: apply("+", x[at], rows.of(rng.choice(totals), at)))
