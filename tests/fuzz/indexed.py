"""Steps with loaded indices and with loaded or uneven bounds, and random plans for their rules."""

from __future__ import annotations

from dataclasses import replace
from random import Random

import numpy as np

from looprules import rules

from .draft import Draft, Size, Tensor, fixed, indented, iterators, volume
from .operators import fold, random_kind
from .values import Value, cast, clamped, computed, literal


def planned_rules(rng: Random) -> list[rules.Rule]:
    """Rules to go before the others. Where a plan does not fit, the default one is next."""
    scatter = rules.ScatterPlan(
        rng.choice(["shared", "table", "pairwise", "sort", "sort"]),
        blocks=rng.choice([1, 3]),
        digit_bits=rng.choice([0, 3, 8]),
        sparse=rng.random() < 0.4,
    )
    threads, chunk = rng.choice([1, 1, 2, 8, 32, 64]), rng.choice([0, 1, 4, 16])
    segments = rules.RowPlan(threads, rng.choice([1, 4, 12]), rng.choice([1, 1, 2]), "stream", chunk=chunk)
    chosen = [rules.Scatter(scatter), rules.Segmented(segments), rules.Grouped(rng.choice([1, 4, 16]))]
    return [rule for rule in chosen if rng.random() < 0.5]


def _term(d: Draft, x: Tensor, at: list[str]) -> Value:
    term = cast(x[at], d.rng.choice(["float32", "float32", "int32", "int64"]))
    return clamped(term) if term.bound > 100 else term


def _loaded(d: Draft, shape: list[Size], draw) -> Tensor:
    tensor = d.temporary(shape, Value("", d.rng.choice(["int32", "int64"]), 2**20))
    tensor.data, tensor.is_last = draw, True
    return tensor


def _offsets(d: Draft, length: Size) -> tuple[Tensor, Size]:
    """Even, with one long segment, or out of order. Only its own shape tells an input a symbolic length."""
    count = fixed(d.rng.choice([1, 3, 9])) if length.is_fixed else length
    is_sorted = d.rng.random() < 0.85 or length.value > 200

    def draw(rng, shape):
        most = length.value if length.is_fixed else shape[0] - 1
        ends = rng.integers(0, most + 1, shape)
        ends = np.where(ends < most // 2, ends // 16, most - ends // 16 % 3) if rng.random() < 0.5 else ends
        return np.sort(ends.clip(0)) if is_sorted else ends.clip(0)

    return _loaded(d, [count + 1], draw), count


def scatter(d: Draft, x: Tensor) -> Tensor:
    """Along any axis: a store, a reduction or an update whose order matters, perhaps under a condition."""
    rng, at = d.rng, iterators(len(x.shape))
    axis, bins = rng.randrange(len(at)), rng.choice([1, 5, 16, 70])
    steering = sorted({axis, *(a for a in range(len(at)) if rng.random() < 0.2)})
    skips = rng.random() < 0.3

    def draw(rng, shape):
        keys = rng.integers(-skips, bins, shape)
        return np.where(rng.random(shape) < rng.choice([0, 0.8]), bins // 2, keys)

    key = _loaded(d, [x.shape[a] for a in steering], draw)[[at[a] for a in steering]].text
    term, length = _term(d, x, at), x.shape[axis].value
    start, update, total = fold(d, random_kind(d), term, length, wide=False)
    match rng.randrange(6):
        case 0 | 1:
            start, update, total = (
                literal(0, term.dtype).text,
                f"@ = {rng.choice([term, literal(1, term.dtype)])}",
                replace(term, bound=max(term.bound, 1)),
            )
        case 2:
            start, update, total = (
                literal(0, term.dtype).text,
                f"@ = {term} - @",
                computed("", term.dtype, term.bound * length, term.grain),
            )
    shape = [fixed(bins) if a == axis else size for a, size in enumerate(x.shape)]
    if volume(shape) > 40_000:
        return x
    result = d.temporary(shape, total)
    result.is_last = "inf" in start or "_value" in start
    d.lines += d.loops(at, shape, [f"{result[at]} = {start}"])
    d.longest_sum = max(d.longest_sum, length)

    # The key may be named, and tested, outside the loops that it does not depend on.
    depth = rng.randint(max(steering) + 1, len(at))
    name = rng.choice([key, "key"])
    body = [update.replace("@", result[[*at[:axis], name, *at[axis + 1 :]]].text)]
    body = d.loops(at[depth:], x.shape[depth:], body)
    body = [f"if {name} >= 0:", *indented(body)] if skips else body
    d.lines += d.loops(at[:depth], x.shape[:depth], [f"key = {key}"] * (name == "key") + body)
    return result


def segments(d: Draft, x: Tensor) -> Tensor:
    """Reduces runs along any axis, into a local or the result, with the other loops inside or outside."""
    rng, at = d.rng, iterators(len(x.shape))
    axis = rng.randrange(len(at))
    offsets, count = _offsets(d, length := x.shape[axis])
    term = _term(d, x, [*at[:axis], "k", *at[axis + 1 :]])
    start, update, total = fold(d, random_kind(d), term, length.value, wide=False)
    if rng.random() < 0.15:
        start, update, total = (
            literal(1, term.dtype).text,
            f"@ = {term} - @",
            computed("", term.dtype, term.bound * length.value + 1, term.grain),
        )
    shape = [*x.shape[:axis], count, *x.shape[axis + 1 :]]
    result = d.temporary(shape, total)
    result.is_last = "inf" in start or "_value" in start
    d.longest_sum = max(d.longest_sum, length.value)
    ends = offsets[[at[axis]]].text, offsets[[f"{at[axis]} + 1"]].text
    head = [f"for k in range({ends[0]}, {ends[1]}):"]
    head = (
        [f"first = {ends[0]}", f"last = {ends[1]}", "for k in range(first, last):"]
        if rng.random() < 0.3
        else head
    )
    if rng.random() < 0.5:
        here = rng.choice(["total", result[at].text])
        body = [f"{here} = {start}", *head, *indented([update.replace("@", here)])]
        d.lines += d.loops(at, shape, body + [f"{result[at]} = total"] * (here == "total"))
    else:
        d.lines += d.loops(at, shape, [f"{result[at]} = {start}"])
        inner = d.loops(at[axis + 1 :], shape[axis + 1 :], [update.replace("@", result[at].text)])
        d.lines += d.loops(at[: axis + 1], shape[: axis + 1], [*head, *indented(inner)])
    return result


def uneven_rows(d: Draft, x: Tensor) -> Tensor:
    """Reduces a part of each row: up to the diagonal, up to a loaded length, or in windows that round outwards."""
    rng, (*lead, length) = d.rng, x.shape
    row, parts = iterators(len(lead)), rng.choice([1, 3, 7])
    term = _term(d, x, [*row, "k"])
    start, update, total = fold(d, random_kind(d), term, length.value, wide=False)
    spans = [
        f"T.min(w + 1, {length})",
        f"w * {length} // {parts}, ((w + 1) * {length} + {parts - 1}) // {parts}",
    ]
    if length.is_fixed and rng.random() < 0.4:
        spans = [
            _loaded(d, [fixed(parts)], lambda rng, shape: rng.integers(-1, length.value + 1, shape))[
                ["w"]
            ].text
        ]
    result = d.temporary([*lead, fixed(parts)], total)
    result.is_last = "inf" in start or "_value" in start
    d.longest_sum = max(d.longest_sum, length.value)
    here = rng.choice(["total", result[[*row, "w"]].text])
    body = [
        f"{here} = {start}",
        f"for k in range({rng.choice(spans)}):",
        *indented([update.replace("@", here)]),
    ]
    d.lines += d.loops(
        [*row, "w"], result.shape, body + [f"{result[[*row, 'w']]} = total"] * (here == "total")
    )
    return result


def groups(d: Draft, x: Tensor) -> Tensor:
    """Each group of rows is multiplied by a matrix of its own, or only scaled. Other rows keep what they had."""
    rng = d.rng
    if len(x.shape) != 2 or not x.shape[0].is_fixed or volume(x.shape) > 4000:
        return segments(d, x)
    offsets, count = _offsets(d, x.shape[0])
    term, columns = _term(d, x, ["i", "k"]), fixed(rng.choice([3, 8, 24]))
    head = f"for i in range({offsets[['g']]}, {offsets[['g + 1']]}):"
    if rng.random() < 0.4:
        result = d.compute(x.shape, lambda _: literal(0, term.dtype))
        result.element = computed("", term.dtype, term.bound * count.value**2, term.grain)
        body = d.loops(
            ["k"],
            x.shape[1:],
            [f'{result[["i", "k"]]} {rng.choice(["=", "+="])} {term} * T.Cast("{term.dtype}", g)'],
        )
    else:
        weight = d.input([count, columns, x.shape[1]], term.dtype)
        weight.data, weight.is_last = "small", True
        result = d.compute([x.shape[0], columns], lambda _: literal(0, term.dtype))
        grain = term.grain and term.grain + 1 if term.grain != 0 else 1
        result.element = computed("", term.dtype, 4 * term.bound * x.shape[1].value * count.value, grain)
        d.longest_sum = max(d.longest_sum, x.shape[1].value * count.value)
        here = rng.choice(["total", result[["i", "j"]].text])
        body = d.loops(["k"], x.shape[1:], [f"{here} += {term} * {weight[['g', 'j', 'k']]}"])
        body = [f"{here} = {literal(0, term.dtype)}"] * (here == "total" or rng.random() < 0.5) + body
        body = d.loops(["j"], [columns], body + [f"{result[['i', 'j']]} = total"] * (here == "total"))
    d.lines += d.loops(["g"], [count], [head, *indented(body)])
    return result


STEPS = {scatter: 3, segments: 2, uneven_rows: 1.5, groups: 1.5}
