"""Steps that add an operator to a draft, as TVM would write it: a block for each stage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from .draft import Draft, Size, Tensor, fixed, iterators, volume
from .values import (
    FLOATS,
    HALVES,
    Value,
    apply,
    cast,
    changed,
    clamped,
    combined,
    computed,
    finest,
    literal,
    random_dtype,
    random_float,
    select,
    tamed,
)

Element = Callable[[list[str]], Value]


def operand(d: Draft, like: Tensor, at: list[str]) -> Value:
    """Something to combine with `like[at]`: an earlier tensor that broadcasts to it, a new input or a scalar."""
    rng, roll = d.rng, d.rng.random()
    if roll < 0.4:
        for other in rng.sample(d.tensors, len(d.tensors)):
            if (
                other is not like
                and not other.is_last
                and (places := _broadcast(other.shape, like.shape, at))
            ):
                return other[places]
    if roll < 0.47:
        return d.scalar(rng.choice(["int32", "int64", "float32"]))
    if roll < 0.55 and at:
        return Value(f'T.Cast("int32", {rng.choice(at)} % 5)', "int32", 4)
    axes = [axis for axis in range(len(at)) if roll > 0.8 or rng.random() < 0.5]
    axes = axes[::-1] if rng.random() < 0.1 else axes
    dtype = like.dtype if rng.random() < 0.7 else random_dtype(rng)
    return d.input([like.shape[axis] for axis in axes], dtype)[[at[axis] for axis in axes]]


def _broadcast(shape: Sequence[Size], onto: Sequence[Size], at: list[str]) -> list[str] | None:
    free, places = list(zip(onto, at, strict=True)), []
    for size in shape:
        match = next((pair for pair in free if pair[0] == size), None)
        if match is None and size != fixed(1):
            return None
        places.append(match[1] if match else "0")
        free = [pair for pair in free if pair is not match]
    return places


def expression(d: Draft, x: Tensor, at: list[str], steps: int) -> Value:
    value = x[at]
    for _ in range(steps):
        value = changed(d.rng, value) if d.rng.random() < 0.5 else combined(d.rng, value, operand(d, x, at))
    return value


def elementwise(d: Draft, x: Tensor) -> Tensor:
    return d.compute(x.shape, lambda at: expression(d, x, at, d.rng.randint(1, 3)))


def in_place(d: Draft, x: Tensor) -> Tensor:
    """Overwrites `x` or an earlier tensor of its shape, or the part of it where a condition holds."""
    at = iterators(len(x.shape))
    target = d.rng.choice([*[t for t in d.tensors if t.shape == x.shape and not t.is_last][:2], x])
    value = cast(expression(d, x, at, d.rng.randint(target is x, 2)), target.dtype)
    if value.dtype != target.dtype or (target is not x and f"{target.name}[" in value.text):
        return elementwise(d, x)
    where = f"{d.rng.choice(at)} % 3 != 1" if at and d.rng.random() < 0.2 else ""
    d.nest(x.shape, "S" * len(at), [f"{target[at]} = {value}"], where=where)
    target.element = Value(
        "", value.dtype, max(value.bound, target.element.bound), finest(value, target.element)
    )
    target.is_output |= target.data is not None
    return target


def pick(d: Draft, x: Tensor) -> Tensor:
    """One element of each row, at a fixed or a loaded position, alone or combined with its row."""
    *lead, length = x.shape
    if not length.value:
        return elementwise(d, x)
    (labels := d.input(lead, "int32", data=length)).is_last = True
    d.lines.append(f"T.assume({length} > 0)")  # An empty row has no element to pick.
    place = d.rng.choice([lambda at: labels[at].text, lambda _: "0", lambda _: f"{length} - 1"])
    if d.rng.random() < 0.5:
        return d.compute(lead, lambda at: x[[*at, place(at)]])
    return d.compute(x.shape, lambda at: combined(d.rng, x[at], x[[*at[:-1], place(at[:-1])]]))


def transpose(d: Draft, x: Tensor) -> Tensor:
    order = d.rng.sample(range(len(x.shape)), len(x.shape))
    order = order[::-1] if order == sorted(order) else order
    return d.compute(
        [x.shape[axis] for axis in order],
        lambda at: expression(d, x, [at[order.index(axis)] for axis in range(len(at))], d.rng.randrange(2)),
    )


def rearrange(d: Draft, x: Tensor) -> Tensor:
    """Reads one axis of `x` through a slice, a pad, a concatenation, a gather, a reshape or the like."""
    rng, shape = d.rng, x.shape
    if not shape or not volume(shape):
        return d.compute([fixed(rng.choice([1, 3, 8])), *shape], lambda at: x[at[1:]])
    axis = rng.choice([len(shape) - 1, rng.randrange(len(shape))])
    n, k = shape[axis], rng.choice([1, 2, 3, 4, 8])

    def along(sizes: list[Size], element: Callable[..., Value]) -> Tensor:
        def read(at: list[str]) -> Value:
            before, after = at[:axis], at[axis + len(sizes) :]
            return element(lambda i, t=x: t[[*before, i, *after]], *at[axis : axis + len(sizes)])

        return d.compute([*shape[:axis], *sizes, *shape[axis + 1 :]], read)

    match rng.choice(
        ["reverse", "roll", "slice", "pad", "concat", "gather", "split", "merge", "repeat", "near"]
    ):
        case "reverse":
            return along([n], lambda get, i: get(f"{n} - 1 - {i}"))
        case "roll":
            return along([n], lambda get, i: get(f"({i} + {k}) % {n}"))
        case "slice" if n.is_fixed and n.value > k:
            step = rng.choice([1, 1, 2, 3])
            count = rng.choice([(n.value - k - 1) // step + 1, max((n.value - k) // (2 * step), 1)])
            return along([fixed(count)], lambda get, i: get(f"{i} * {step} + {k}"))
        case "slice":
            return along([Size(f"(({n} + 1) // 2)", (n.value + 1) // 2)], lambda get, i: get(f"{i} * 2"))
        case "pad":
            left, fill = rng.choice([0, k]), literal(rng.randrange(2), x.dtype)
            return along(
                [n + (left + k)],
                lambda get, i: select(f"{left} <= {i} and {i} < {n} + {left}", get(f"{i} - {left}"), fill),
            )
        case "concat":
            more = rng.choice([n, fixed(k)])
            other = d.input([*shape[:axis], more, *shape[axis + 1 :]], x.dtype)
            return along([n + more], lambda get, i: select(f"{i} < {n}", get(i), get(f"{i} - {n}", other)))
        case "gather":
            table = d.input([count := rng.choice([n, fixed(k)])], rng.choice(["int32", "int64"]), data=n)
            table.is_last = True
            return along([count], lambda get, i: get(table[[i]].text))
        case "split" if n.is_fixed and n.value % k == 0:
            return along([fixed(n.value // k), fixed(k)], lambda get, i, j: get(f"{i} * {k} + {j}"))
        case "split":
            chunks, fill = Size(f"(({n} + {k - 1}) // {k})", -(-n.value // k)), literal(0, x.dtype)
            return along(
                [fixed(chunks.value) if n.is_fixed else chunks, fixed(k)],
                lambda get, i, j: select(f"{i} * {k} + {j} < {n}", get(f"{i} * {k} + {j}"), fill),
            )
        case "merge" if axis:
            return d.compute(
                [*shape[: axis - 1], shape[axis - 1] * n, *shape[axis + 1 :]],
                lambda at: x[
                    [*at[: axis - 1], f"{at[axis - 1]} // {n}", f"{at[axis - 1]} % {n}", *at[axis:]]
                ],
            )
        case "repeat":
            return along([n * 2], lambda get, i: get(rng.choice([f"{i} // 2", f"{i} % {n}"])))
        case _:
            return along([n], lambda get, i: combined(rng, get(i), get(f"T.min({i} + {k}, {n} - 1)")))


class Rows:
    """A choice of the axes of a shape to reduce, and of whether results keep them as axes of size 1."""

    def __init__(self, d: Draft, shape: Sequence[Size], *, single: bool = False) -> None:
        rank, rng = len(shape), d.rng
        choices = [[rank - 1]] * 5 + [[rng.randrange(rank)]] * 2
        choices += (
            [] if single else [list(range(rng.randrange(rank), rank)), sorted({0, rng.randrange(rank)})]
        )
        self.d, self.shape, self.axes, self.keeps = d, shape, rng.choice(choices), rng.random() < 0.25
        self.kept = [axis for axis in range(rank) if self.keeps or axis not in self.axes]
        self.result = [fixed(1) if axis in self.axes else shape[axis] for axis in self.kept]
        self.length = volume([shape[axis] for axis in self.axes])
        names = iterators(len(self.kept) + len(self.axes))
        self.row = names[: len(self.kept)]
        places = dict(zip([*self.kept, *self.axes], names, strict=True))
        self.at = [places[axis] for axis in range(rank)]

    def of(self, result: Tensor, at: list[str]) -> Value:
        """The element of `result` that belongs to the row of `at`."""
        return result[["0" if axis in self.axes else at[axis] for axis in self.kept]]

    def nest(self, init: list[str], body: list[str]) -> None:
        extents = [*self.result, *(self.shape[axis] for axis in self.axes)]
        self.d.nest(extents, "S" * len(self.kept) + "R" * len(self.axes), body, init)

    def reduce(self, *terms: tuple[str, Value]) -> list[Tensor]:
        """One block with a result for each (kind, term)."""
        init, body, results = [], [], []
        for kind, term in terms:
            start, update, total = fold(self.d, kind, term, self.length)
            results.append(self.d.temporary(self.result, total))
            results[-1].is_last = not self.length
            init.append(f"{results[-1][self.row]} = {start}")
            body.append(update.replace("@", results[-1][self.row].text))
        self.nest(init, body)
        return results


def fold(d: Draft, kind: str, term: Value, length: int, *, wide: bool = True) -> tuple[str, str, Value]:
    """The start, the update of the accumulator `@`, and what is known of the result.

    `wide` says that a 16-bit sum is kept in float32, as it is in a block.
    """
    rng, dtype = d.rng, term.dtype
    if dtype == "bool" and kind != "sum":
        op = "or" if kind == "max" else "and"
        return f"T.bool({op == 'and'})", f"@ = @ {op} {term}", term
    if kind in ("min", "max"):
        limit = f'T.{"min" if kind == "max" else "max"}_value("{dtype}")'
        infinity = f'T.{dtype}("{"-" * (kind == "max")}inf")' if term.is_float else limit
        forms = [f"@ = T.{kind}(@, {term})"] * 4 + [f"@ = T.{kind}({term}, @)"]
        forms += [f"if {term} {'>' if kind == 'max' else '<'} @:\n    @ = {term}"] * term.is_exact
        return rng.choice([limit, limit, infinity, literal(1, dtype).text]), rng.choice(forms), term
    if kind == "product" and term.is_exact:
        sign = select(f"{term} > {literal(1, dtype)}", literal(-1, dtype), literal(1, dtype))
        factor = sign if term.is_float else apply("|", term, literal(1, dtype))
        return (
            literal(1, dtype).text,
            f"@ = @ * {factor}",
            computed("", dtype, 1 if term.is_float else 2**64, 0),
        )
    term = cast(term, "int32") if dtype == "bool" else tamed(term)
    if dtype in HALVES and (not wide or length * term.bound > 30000 or rng.random() < 0.5):
        term = cast(term, "float32")
    start = literal(rng.choice([0, 0, 0, 3]), term.dtype)
    total = computed(
        "", "float32" if term.dtype in HALVES else term.dtype, length * term.bound + 3, term.grain
    )
    forms = [f"@ = @ + {term}"] * 4 + [f"@ += {term}", f"@ = {term} + @"]
    forms += [f"if {term} > {literal(0, term.dtype)}:\n    @ = @ + {term}"] * (
        term.is_exact and term.dtype not in HALVES
    )
    return start.text, rng.choice(forms), replace(total, dtype=term.dtype)


def random_kind(d: Draft) -> str:
    return d.rng.choice(["sum", "sum", "sum", "max", "max", "min", "product"])


def reduction(d: Draft, x: Tensor) -> Tensor:
    """One or two reductions in a block, and sometimes a pass over the rows that uses the result."""
    rows = Rows(d, x.shape)
    terms = [
        (random_kind(d), expression(d, x, rows.at, d.rng.randrange(2)))
        for _ in range(d.rng.choice([1, 1, 1, 2]))
    ]
    *others, result = rows.reduce(*terms)
    for other in others:
        other.is_output = True
    if result.is_last or d.rng.random() < 0.45:
        return result
    if d.rng.random() < 0.25:
        result = elementwise(d, result)
    return d.compute(x.shape, lambda at: combined(d.rng, x[at], rows.of(result, at)))


def arg_reduction(d: Draft, x: Tensor) -> Tensor:
    if not x.element.is_exact or x.dtype == "bool":
        return reduction(d, x)
    rng, rows = d.rng, Rows(d, x.shape, single=True)
    index = d.temporary(rows.result, Value("", rng.choice(["int32", "int64"]), rows.length + 1))
    best = d.temporary(rows.result, x.element)
    i, b, new, k = (
        index[rows.row],
        best[rows.row],
        x[rows.at],
        f'T.Cast("{index.dtype}", {rows.at[rows.axes[0]]})',
    )
    beats, limit = rng.choice([(">", "min"), ("<", "max")])
    match rng.randrange(4):
        case 0:
            body = [f"if {new} {beats}{rng.choice(['', '='])} {b}:", f"    {b} = {new}", f"    {i} = {k}"]
        case 1:
            body = [
                f"{i} = T.Select({new} {beats} {b}, {k}, {i})",
                f"{b} = T.{'max' if beats == '>' else 'min'}({b}, {new})",
            ]
        case form:
            d.bears_nan = False  # TVM's argmax forgets what came before one
            stays = f"{b} {beats} {new} or ({b} == {new} and {i} {rng.choice('<>')} {k})"
            body = [
                f"index: T.{index.dtype} = T.Select({stays if form == 2 else f'{b} {beats}= {new}'}, {i}, {k})",
                f"best: T.{x.dtype} = T.Select({b} {beats} {new}, {b}, {new})",
                f"{i} = index",
                f"{b} = best",
            ]
    rows.nest([f"{i} = -1", f'{b} = T.{limit}_value("{x.dtype}")'], body)
    best.is_last = x.is_last or not rows.length
    return index if rng.random() < 0.5 else d.compute(rows.result, lambda at: index[at])


def softmax(d: Draft, x: Tensor) -> Tensor:
    """Softmax, log-softmax or log-sum-exp, sometimes under a mask that can hide whole rows."""
    rng, rows = d.rng, Rows(d, x.shape)
    dtype = x.dtype if x.dtype in FLOATS and rng.random() < 0.5 else "float32"
    is_masked = x.data == "masked" or rng.random() < 0.2
    if is_masked and x.data != "masked":
        hidden = rng.choice([f'T.{dtype}("-inf")', f'T.min_value("{dtype}")'])
        x = d.compute(
            x.shape,
            lambda at, x=x: replace(
                seen := cast(x[at], dtype),
                text=f"T.if_then_else({at[-1]} < {at[0]} * 3 - 2, {seen}, {hidden})",
            ),
        )
        x.is_last = True

    def get(at: list[str]) -> Value:
        value = cast(x[at], dtype)
        return clamped(value) if value.bound > 30 and not value.is_exact and not is_masked else value

    top = d.temporary(rows.result, get(rows.at))
    lowest = rng.choice([f'T.min_value("{dtype}")', f'T.{dtype}("-inf")'])
    rows.nest([f"{top[rows.row]} = {lowest}"], [f"{top[rows.row]} = T.max({top[rows.row]}, {get(rows.at)})"])

    def power(at: list[str]) -> Value:
        return Value(f"T.exp({get(at)} - {rows.of(top, at)})", dtype, 1, None)

    powers = d.compute(x.shape, power) if rng.random() < 0.6 else None
    term = powers.__getitem__ if powers else power
    total = d.temporary(rows.result, Value("", dtype, rows.length, None))
    rows.nest(
        [f"{total[rows.row]} = T.{dtype}(0)"], [f"{total[rows.row]} = {total[rows.row]} + {term(rows.at)}"]
    )
    bound = 2 * x.element.bound + 12
    match rng.randrange(4):
        case 0:
            result = d.compute(
                rows.result, lambda at: Value(f"T.log({total[at]}) + {top[at]}", dtype, bound, None)
            )
        case 1:
            result = d.compute(
                x.shape,
                lambda at: Value(
                    f"{get(at)} - {rows.of(top, at)} - T.log({rows.of(total, at)})", dtype, bound, None
                ),
            )
        case _:
            out = rng.choice([dtype, random_float(rng)])
            result = d.compute(
                x.shape, lambda at: cast(Value(f"({term(at)} / {rows.of(total, at)})", dtype, 1, None), out)
            )
    for tensor in filter(None, (top, powers, total, result)):
        tensor.is_last = is_masked or not rows.length
    return result


def norm(d: Draft, x: Tensor) -> Tensor:
    """RMS norm, or layer norm in one pass or two."""
    rng, rows = d.rng, Rows(d, x.shape)
    count = f'T.Cast("float32", {" * ".join(x.shape[axis].text for axis in rows.axes)})'
    if not rows.length:
        return reduction(d, x)

    def get(at: list[str]) -> Value:
        return tamed(cast(x[at], "float32"))

    def total(*terms: Value) -> list[Tensor]:
        sums = [
            d.temporary(rows.result, computed("", "float32", rows.length * t.bound, t.grain)) for t in terms
        ]
        here = [tensor[rows.row] for tensor in sums]
        rows.nest(
            [f"{s} = T.float32(0)" for s in here],
            [f"{s} = {s} + {t}" for s, t in zip(here, terms, strict=True)],
        )
        return sums

    value, form = get(rows.at), rng.choice(["rms", "one pass", "two passes"])
    sums = total(
        *{"rms": [], "one pass": [value, apply("*", value, value)], "two passes": [value]}[form]
        or [apply("*", value, value)]
    )

    def centred(at: list[str]) -> Value:
        mean = Value(f"{rows.of(sums[0], at)} / {count}", "float32", value.bound, None)
        return get(at) if form == "rms" else apply("-", get(at), mean)

    if form == "two passes":
        sums += total(apply("*", centred(rows.at), centred(rows.at)))

    def normalized(at: list[str]) -> Value:
        variance = f"{rows.of(sums[-1], at)} / {count}"
        if form == "one pass":
            variance = (
                f"T.abs({variance} - {rows.of(sums[0], at)} / {count} * ({rows.of(sums[0], at)} / {count}))"
            )
        scaled = Value(
            f"({centred(at)} * T.rsqrt({variance} + T.float32(0.25)))", "float32", 4 * value.bound, None
        )
        return cast(apply("*", scaled, operand(d, x, at)), x.dtype)

    return d.compute(x.shape, normalized)


def _product_sum(d: Draft, shape: Sequence[Size], depth: Sequence[Size], a: Value, b: Value) -> Tensor:
    dtype = a.dtype if a.is_float else "int32"
    dtype = "float32" if dtype in HALVES and d.rng.random() < 0.6 else dtype
    term = apply("*", cast(tamed(a), dtype), cast(b, dtype))
    if dtype in HALVES and volume(depth) * term.bound > 30000:
        term = cast(term, dtype := "float32")
    total = computed("", "float32" if dtype in HALVES else dtype, volume(depth) * term.bound, term.grain)
    result = d.temporary(shape, replace(total, dtype=dtype))
    here = result[iterators(len(shape))]
    d.nest(
        [*shape, *depth],
        "S" * len(shape) + "R" * len(depth),
        [f"{here} = {here} + {term}"],
        [f"{here} = {literal(0, dtype)}"],
    )
    return result


def matmul(d: Draft, x: Tensor) -> Tensor:
    """`x` times one to three matrices in either layout, which may be batched or packed in four bits."""
    rng, (*lead, depth) = d.rng, x.shape
    if volume(x.shape) > 20000 or volume(lead) > 300:
        return reduction(d, x)
    *row, column, k = iterators(len(lead) + 2)
    is_batched, is_turned, results = len(lead) > 1 and rng.random() < 0.4, rng.random() < 0.5, []
    width = None
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        if width is None or rng.random() < 0.5:
            width = d.size(rng.choice([1, 5, 16, 24, 33, 40, 64, 72]))
        if depth.is_fixed and depth.value % 8 == 0 and rng.random() < 0.2:
            packed = d.input([width, fixed(depth.value // 8)], "uint32", "wild")
            packed.is_last = True
            nibble = f'(({packed[[column, f"{k} // 8"]]} >> T.Cast("uint32", {k} % 8 * 4)) & T.uint32(15))'
            weight = apply("-", cast(Value(nibble, "uint32", 15), x.dtype), literal(7, x.dtype))
        else:
            axes = [(lead[0], row[0])] * is_batched if lead else []
            axes += [(width, column), (depth, k)][:: 1 if is_turned else -1]
            weight = d.input([size for size, _ in axes], x.dtype)[[name for _, name in axes]]
        results.append(_product_sum(d, [*lead, width], [depth], x[[*row, k]], weight))
        if rng.random() < 0.5:
            results[-1] = elementwise(d, results[-1])
    for result in results[:-1]:
        result.is_output = True
    return results[-1]


def window(d: Draft, x: Tensor) -> Tensor:
    """A convolution or a pooling of an image in either layout, with padding, strides and dilation."""
    rng = d.rng
    if len(x.shape) != 4 or not volume(x.shape) or volume(x.shape) > 6000:
        return rearrange(d, x)
    channel = 3 if x.shape[3].value % 8 == 0 or rng.random() < 0.3 else 1
    sides = (1, 2) if channel == 3 else (2, 3)
    size, stride, dilation = rng.choice([1, 2, 3, 3]), rng.choice([1, 1, 2]), rng.choice([1, 1, 1, 2])
    reach = (size - 1) * dilation
    pad = (reach + 1) // 2
    if rng.random() < 0.3 and all(x.shape[a].is_fixed and x.shape[a].value > reach for a in sides):
        pad = 0

    def padded(at: list[str]) -> Value:
        inside = " and ".join(f"{pad} <= {at[a]} and {at[a]} < {x.shape[a]} + {pad}" for a in sides)
        return select(
            inside, x[[f"{i} - {pad}" if a in sides else i for a, i in enumerate(at)]], literal(0, x.dtype)
        )

    image = d.compute([n + 2 * pad if a in sides else n for a, n in enumerate(x.shape)], padded)
    shape, at = list(image.shape), iterators(4)
    for axis, offset in zip(sides, ("v4", "v5"), strict=True):
        count = (shape[axis].value - reach - 1) // stride + 1
        text = f"(({shape[axis]} - {reach + 1}) // {stride} + 1)"
        shape[axis] = fixed(count) if shape[axis].is_fixed else Size(text, count)
        at[axis] = f"{at[axis]} * {stride} + {offset} * {dilation}"
    taps = [fixed(size)] * 2
    match rng.choice(["pool", "depthwise", "depthwise", "dense", "dense"]):
        case "pool":
            start, update, total = fold(d, random_kind(d), image[at], size * size)
            here = (result := d.temporary(shape, total))[iterators(4)].text
            d.nest([*shape, *taps], "SSSSRR", [update.replace("@", here)], [f"{here} = {start}"])
            return result
        case "depthwise":
            weight = d.input([*taps, shape[channel]], x.dtype)[["v4", "v5", at[channel]]]
            return _product_sum(d, shape, taps, image[at], weight)
    depth, shape[channel] = shape[channel], fixed(rng.choice([3, 8, 16, 24]))
    axes = [(shape[channel], at[channel]), (taps[0], "v4"), (taps[1], "v5"), (depth, "v6")]
    axes = [axes[i] for i in rng.choice([(0, 1, 2, 3), (1, 2, 3, 0), (0, 3, 1, 2)])]
    at[channel] = "v6"
    weight = d.input([size for size, _ in axes], x.dtype)[[name for _, name in axes]]
    return _product_sum(d, shape, [*taps, depth], image[at], weight)
