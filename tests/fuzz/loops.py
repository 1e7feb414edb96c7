"""Steps that add loops to a draft as people write them by hand: imperfect nests, locals, scans and `while`."""

from __future__ import annotations

from dataclasses import replace

from .draft import Draft, Size, Tensor, fixed, indented, iterators, volume
from .operators import expression, fold, random_kind
from .values import Value, apply, cast, clamped, combined, computed, literal, select


def row_program(d: Draft, x: Tensor) -> Tensor:
    """For each row, a reduction into a local, a scratch or an output, and then a pass that uses it."""
    rng, (*lead, length) = d.rng, x.shape
    row = iterators(len(lead))
    term, body = expression(d, x, [*row, "k"], rng.randrange(2)), []
    if rng.random() < 0.3:
        scratch = _scratch(d, [length], term, body)
        body += d.loops(["k"], [length], [f"{scratch[['k']]} = {term}"])
        term = scratch[[rng.choice(["k", f"{length} - 1 - k"])]]
    start, update, total = fold(d, random_kind(d), term, length.value, wide=False)
    match rng.randrange(3):
        case 0:
            here = replace(total, text="total")
        case 1:
            here = _scratch(d, [fixed(1)], total, body)[["0"]]
        case _:
            (totals := d.temporary(lead, total)).is_last = not length.value
            here = totals[row]
    count = f"T.min({row[-1]} + 1, {length})" if row and rng.random() < 0.2 else length.text
    body += [f"{here} = {start}", f"for k in range({count}):", *indented([update.replace("@", here.text)])]
    if rng.random() < 0.6:
        value = combined(rng, x[[*row, "j"]], here)
        result = d.temporary(x.shape, value)
        body += d.loops(["j"], [length], [f"{result[[*row, 'j']]} = {value}"])
    else:
        (result := d.temporary(lead, total)).is_last = not length.value
        body += [f"{result[row]} = {here}"]
    d.lines += d.loops(row, lead, body if row else _scoped(d, body))
    return result


def _scoped(d: Draft, body: list[str]) -> list[str]:
    """Keeps the locals of `body` apart from those of other steps."""
    return d.loops(["once"], [fixed(1)], body)


def _scratch(d: Draft, shape: list[Size], element: Value, body: list[str]) -> Tensor:
    """A buffer that each iteration fills anew: one temporary for all of them, or one that each allocates."""
    if d.rng.random() < 0.5:
        (scratch := d.temporary(shape, element)).is_last = True
        return scratch
    name = f"scratch{len(body)}"
    body.append(f'{name} = T.decl_buffer(({d.extent(shape[0])},), "{element.dtype}", scope="local")')
    return Tensor(name, tuple(shape), element)


def bare_reduction(d: Draft, x: Tensor) -> Tensor:
    """One nest that starts the results and another, with its loops in any order, that updates them."""
    at = iterators(len(x.shape))
    kept = [axis for axis in range(len(at)) if d.rng.random() < 0.5]
    names, shape = [at[axis] for axis in kept], [x.shape[axis] for axis in kept]
    length = volume([size for axis, size in enumerate(x.shape) if axis not in kept])
    d.longest_sum = max(d.longest_sum, length)
    start, update, total = fold(d, random_kind(d), x[at], length, wide=False)
    (result := d.temporary(shape, total)).is_last = not length
    order = d.rng.sample(range(len(at)), len(at))
    d.lines += d.loops(names, shape, [f"{result[names]} = {start}"])
    body = [update.replace("@", result[names].text)]
    d.lines += d.loops([at[a] for a in order], [x.shape[a] for a in order], body)
    return result


def nested_blocks(d: Draft, x: Tensor) -> Tensor:
    """A reduction and its use as blocks under shared row loops, which may be in a block of their own."""
    rng, (*lead, length) = d.rng, x.shape
    row = iterators(len(lead))
    outer = [f"r{axis}" for axis in range(len(lead))]

    def inner(kind: str, init: list[str], body: list[str]) -> list[str]:
        header = [
            f"{v} = T.axis.spatial({d.extent(n)}, {r})" for v, n, r in zip(row, lead, outer, strict=True)
        ]
        header += [f"vk = T.axis.{kind}({d.extent(length)}, k)"]
        return d.loops(["k"], [length], d.block(header, init, body))

    start, update, total = fold(d, random_kind(d), x[[*row, "vk"]], length.value)
    totals = d.temporary(lead, total)
    totals.is_last = not length.value
    value = combined(rng, x[[*row, "vk"]], totals[row])
    result = d.temporary(x.shape, value)
    body = inner("reduce", [f"{totals[row]} = {start}"], [update.replace("@", totals[row].text)])
    body += inner("spatial", [], [f"{result[[*row, 'vk']]} = {value}"])
    if rng.random() < 0.5:
        d.lines += d.loops(outer, lead, body)
    else:
        header = [f"{r} = T.axis.spatial({d.extent(n)}, o{r})" for r, n in zip(outer, lead, strict=True)]
        d.lines += d.loops([f"o{r}" for r in outer], lead, d.block(header, [], body))
    return result


def scan(d: Draft, x: Tensor) -> Tensor:
    """A running sum or maximum along any axis, with the loops in any order."""
    rng, at = d.rng, iterators(len(x.shape))
    axis, op = rng.randrange(len(at)), rng.choice(["+", "max"])
    term = cast(x[at], "float32" if x.element.is_float else "int32")
    term = clamped(term) if term.bound > 100 else term
    result = d.temporary(
        x.shape, computed("", term.dtype, term.bound * (x.shape[axis].value + 1), term.grain)
    )
    before = result[[f"{i} - 1" if a == axis else i for a, i in enumerate(at)]]
    step = f"{before} + {term}" if op == "+" else f"T.max({before}, {term})"
    body = [f"{result[at]} = T.if_then_else({at[axis]} == 0, {term}, {step})"]
    if rng.random() < 0.5:
        body = [f"if {at[axis]} == 0:", f"    {result[at]} = {term}", "else:", f"    {result[at]} = {step}"]
    order = rng.sample(range(len(at)), len(at))
    d.lines += d.loops([at[a] for a in order], [x.shape[a] for a in order], body)
    return result


def time_steps(d: Draft, x: Tensor) -> Tensor:
    """A few rounds in which each element takes from its neighbour, through a second buffer."""
    at, n = iterators(len(x.shape)), x.shape[-1]
    state = d.compute(x.shape, lambda at: cast(x[at], "float32" if x.element.is_float else "int32"))
    beside = state[[*at[:-1], d.rng.choice([f"({at[-1]} + 1) % {n}", f"{n} - 1 - {at[-1]}"])]]
    known = computed("", state.dtype, state.element.bound * 8, state.element.grain)
    spare, state.element = d.temporary(x.shape, known), known
    body = d.loops(at, x.shape, [f"{spare[at]} = {state[at]} + {beside}"])
    body += d.loops(at, x.shape, [f"{state[at]} = {spare[at]}"])
    d.lines += d.loops(["t"], [fixed(d.rng.randint(1, 3))], body)
    return state


def while_loop(d: Draft, x: Tensor) -> Tensor:
    """Counts, for each element, the halvings that bring it to zero."""
    at = iterators(len(x.shape))
    if not x.element.is_exact:
        return scan(d, x)
    result = d.temporary(x.shape, Value("", "int32", 32))
    body = [f"left = {cast(x[at], 'int32')}", "count = T.int32(0)", "while left > 0:"]
    body += ["    left = left // 2", "    count = count + 1", f"{result[at]} = count"]
    d.nest(x.shape, "S" * len(at), body)
    return result


def scatter(d: Draft, x: Tensor) -> Tensor:
    """Adds or stores each element at a position that is loaded, so that several may meet."""
    rng, (*lead, length) = d.rng, x.shape
    at, bins = iterators(len(x.shape)), fixed(rng.choice([1, 5, 16]))
    if volume(x.shape) > 2000:
        return row_program(d, x)
    where = d.input([length], "int32", data=bins)
    where.is_last = True
    term = cast(x[at], "float32" if x.element.is_float else "int32")
    result = d.compute([*lead, bins], lambda _: literal(0, term.dtype))
    result.element = computed("", term.dtype, term.bound * length.value, term.grain)
    here = result[[*at[:-1], where[at[-1:]].text]]
    d.lines += d.loops(at, x.shape, [f"{here} {rng.choice(['=', '+='])} {term}"])
    return result


def pieces(d: Draft, x: Tensor) -> Tensor:
    """Fills a result in two nests, or in one that stores twice: interleaved, or end to end."""
    rng, (*lead, n) = d.rng, x.shape
    *row, i = at = iterators(len(x.shape))
    other = cast(apply("+", x[at], literal(1, x.dtype)), x.dtype)
    result = d.temporary([*lead, n * 2], select("", x[at], other))
    places = rng.choice([(f"{i} * 2", f"{i} * 2 + 1"), (i, f"{n} + {i}"), (i, f"{n} * 2 - 1 - {i}")])
    result.element = replace(result.element, bound=max(x.element.bound, other.bound))
    lines = [
        f"{result[[*row, place]]} = {value}" for place, value in zip(places, (x[at], other), strict=True)
    ]
    for body in rng.choice([[lines], [lines[:1], lines[1:]]]):
        d.nest(x.shape, "S" * len(at), body)
    return result
