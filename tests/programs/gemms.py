"""Products and convolutions as users write them, for the tests of their rules."""

import re

from looprules.tir.parser import parse

ACTIVATIONS = {
    "none": "{x}",
    "relu": "T.max({x}, T.{t}(0))",
    "sigmoid": "T.sigmoid({x})",
    "silu": "{x} * T.sigmoid({x})",
    "hardswish": "{x} * T.min(T.max({x} + T.{t}(3), T.{t}(0)), T.{t}(6)) / T.{t}(6)",
    "gelu": "T.{t}(0.5) * {x} * (T.{t}(1) + T.erf({x} * T.{t}(0.70710678)))",
}


def program(params, temps, *blocks):
    """Buffers are `name: (shape, dtype)`, and a block is `(name, {iterator: extent}, statement)`.

    An extent may be the name of a symbolic size. A statement with `+=` sums over the iterators that its
    target lacks.
    """
    symbols = sorted({name for shape, _ in params.values() for name in re.findall(r"[a-z]+", str(shape))})

    def shape_of(shape):
        return f"({''.join(f'{size}, ' for size in shape)})"

    lines = [f"def main({', '.join(f'{name.lower()}_: T.handle' for name in params)}):"]
    lines += [f"    {size} = T.int64()" for size in symbols]
    lines += [f"    {n} = T.match_buffer({n.lower()}_, {shape_of(s)}, '{t}')" for n, (s, t) in params.items()]
    lines += [f"    {n} = T.alloc_buffer({shape_of(s)}, '{t}')" for n, (s, t) in temps.items()]
    for name, extents, statement in blocks:
        target = statement.split(" += ")[0]
        kept = target[target.find("[") + 1 : -1].replace(",", " ").split()
        kinds = "".join("R" if " += " in statement and it not in kept else "S" for it in extents)
        loops = ", ".join(f"{it}_" for it in extents)
        lines += [
            f"    for {loops} in T.grid({', '.join(map(str, extents.values()))}):",
            f"        with T.block('{name}'):",
            f"            {', '.join(extents)} = T.axis.remap('{kinds}', [{loops}])",
            *(["            with T.init():", f"                {target} = 0"] if "R" in kinds else []),
            f"            {statement}",
        ]
    return parse("\n".join(["@T.prim_func", *lines]))


def matmul(m, n, k, dtype="float16", layout="nt", batch=None, activation="relu", sums="float32"):
    """`activation(A @ B + Bias)`. In `layout`, "t" stores that operand transposed."""
    lead, b = ([batch], "b, ") if batch else ([], "")
    a_shape, a = ([m, k], "i, r") if layout[0] == "n" else ([k, m], "r, i")
    b_shape, w = ([k, n], "r, j") if layout[1] == "n" else ([n, k], "j, r")
    points = dict(zip("b", lead, strict=False)) | {"i": m, "j": n}
    result = ACTIVATIONS[activation].format(x=f"(C[{b}i, j] + T.{sums}(Bias[j]))", t=sums)
    return program(
        {
            "A": (lead + a_shape, dtype),
            "B": (lead + b_shape, dtype),
            "Bias": ([n], dtype),
            "Y": ([*lead, m, n], dtype),
        },
        {"C": ([*lead, m, n], sums)},
        ("product", points | {"r": k}, f"C[{b}i, j] += T.{sums}(A[{b}{a}]) * T.{sums}(B[{b}{w}])"),
        ("epilogue", points, f"Y[{b}i, j] = {result}"),
    )


def conv2d(n, h, w, c, k, window=3, stride=1, dilation=1, pad=1, dtype="float16", layout="nhwc", **options):
    """`silu(conv + Bias) + Skip`, or with `skip_first` the residual inside. `skip` picks its axes from "nyxf"."""
    groups, skip, weights = (
        options.get("groups", 1),
        options.get("skip", "nyxf"),
        options.get("weights", "frsc"),
    )
    p, q = (f"({size} + {2 * pad - dilation * (window - 1) - 1}) // {stride} + 1" for size in (h, w))
    order = (0, 1, 2, 3) if layout == "nhwc" else (0, 3, 1, 2)

    def laid_out(*items):
        return [items[axis] for axis in order]

    def at(*items):
        return ", ".join(laid_out(*items))

    points = dict(laid_out(("b", n), ("y", p), ("x", q), ("f", k)))
    padded = dict(laid_out(("b", n), ("y", f"{h} + {2 * pad}"), ("x", f"{w} + {2 * pad}"), ("f", c)))
    taps = {"f": k, "r": window, "s": window, "c": c // groups}
    channel = f"f // {k // groups} * {c // groups} + c" if groups > 1 else "c"
    pixel = at("b", f"y * {stride} + r * {dilation}", f"x * {stride} + s * {dilation}", channel)
    inside = f"{pad} <= y and y < {h} + {pad} and {pad} <= x and x < {w} + {pad}"
    here, shape = at("b", "y", "x", "f"), laid_out(n, p, q, k)
    kept = laid_out(*(axis in skip for axis in "nyxf"))
    skipped = f"T.float32(Skip[{', '.join(i if on else '0' for i, on in zip(points, kept, strict=True))}])"
    biased = f"Conv[{here}] + T.float32(Bias[f])"
    silu = ACTIVATIONS["silu"].format
    result = (
        silu(x=f"({biased} + {skipped})")
        if options.get("skip_first")
        else f"{silu(x=f'({biased})')} + {skipped}"
    )
    return program(
        {
            "X": (laid_out(n, h, w, c), dtype),
            "W": ([taps[axis] for axis in weights], dtype),
            "Bias": ([k], dtype),
            "Skip": ([size if on else 1 for size, on in zip(shape, kept, strict=True)], dtype),
            "Y": (shape, dtype),
        },
        {"Pad": (list(padded.values()), dtype), "Conv": (shape, "float32")},
        (
            "pad",
            padded,
            f"Pad[{here}] = X[{at('b', f'y - {pad}', f'x - {pad}', 'f')}] if {inside} else T.{dtype}(0)",
        ),
        (
            "conv",
            points | taps,
            f"Conv[{here}] += T.float32(Pad[{pixel}]) * T.float32(W[{', '.join(weights)}])",
        ),
        ("epilogue", points, f"Y[{here}] = {result}"),
    )


def projection(b, s, heads, n, keys_last=False, window=False):
    """`[b, heads, s, 32]` times `[n, heads * 32]`, then a batch norm. With `keys_last` the result is `[b, n, s]`."""
    weights, w = ([n, heads * 32, 1, 1], "j, r, 0, 0") if window else ([n, heads * 32], "j, r")
    shape, at = ([b, n, s], "p, j, i") if keys_last else ([b, s, n], "p, i, j")
    points, term = {"p": b, "i": s, "j": n}, f"T.float32(X[p, r // 32, i, r % 32]) * T.float32(W[{w}])"
    norm = "(C[p, i, j] - T.float32(Mean[j])) / T.sqrt(T.abs(T.float32(Spread[j])) + 1.0)"
    params = {"X": [b, heads, s, 32], "W": weights, "Mean": [n], "Spread": [n], "Skip": shape, "Y": shape}
    return program(
        {name: (extents, "float16") for name, extents in params.items()},
        {"C": ([b, s, n], "float32")},
        ("product", points | {"r": heads * 32}, f"C[p, i, j] += {term}"),
        ("norm", points, f"Y[{at}] = {norm.replace(' / ', ' * (1.0 / ')}) + T.float32(Skip[{at}])"),
    )


def keys(b, s, n, k):
    """A linear layer on `b * s` rows, stored as `[b, n, s]`."""
    rows = f"{b} * {s}"
    params = {"X": [rows, k], "W": [n, k], "Bias": [n], "Y": [b, n, s]}
    return program(
        {name: (extents, "float16") for name, extents in params.items()},
        {"C": ([rows, n], "float32")},
        ("product", {"i": rows, "j": n, "r": k}, "C[i, j] += T.float32(X[i, r]) * T.float32(W[j, r])"),
        ("keys", {"p": b, "j": n, "i": s}, f"Y[p, j, i] = C[p * {s} + i, j] + T.float32(Bias[j])"),
    )


def dropout(m, n, k, mask_first=False, kept="T.Select(Keep[i, j], C[i, j] * 2, T.float32(0))"):
    """A product, and a mask from a hash of the indices, which is an output too."""
    points, bits = {"i": m, "j": n}, "T.uint32(i * 1000 + j) * T.uint32(2654435761) >> T.uint32(30)"
    sums = ("product", points | {"r": k}, "C[i, j] += T.float32(X[i, r]) * T.float32(W[j, r])")
    mask = ("mask", points, f"Keep[i, j] = ({bits}) > T.uint32(0)")
    inputs = {"X": ([m, k], "float16"), "W": ([n, k], "float16")}
    return program(
        inputs | {"Keep": ([m, n], "bool"), "Y": ([m, n], "float16")},
        {"C": ([m, n], "float32")},
        *((mask, sums) if mask_first else (sums, mask)),
        ("drop", points, f"Y[i, j] = {kept}"),
    )


def branches(m, widths, k, dtype="float16", batch=None, activations=("none", "relu", "silu")):
    """A linear layer for each of `widths`, all of one input."""
    lead, b = ([batch], "b, ") if batch else ([], "")
    inputs, outputs, temps, blocks = {"X": ([*lead, m, k], dtype)}, {}, {}, []
    for name, n, activation in zip("QKV", widths, activations, strict=False):
        inputs |= {f"W{name}": ([*lead, n, k], dtype), f"B{name}": ([n], dtype)}
        outputs[name], temps[f"P{name}"] = ([*lead, m, n], dtype), ([*lead, m, n], "float32")
        points = dict(zip("b", lead, strict=False)) | {"i": m, "j": n}
        term = f"T.float32(X[{b}i, r]) * T.float32(W{name}[{b}j, r])"
        result = ACTIVATIONS[activation].format(x=f"(P{name}[{b}i, j] + T.float32(B{name}[j]))", t="float32")
        blocks.append((f"product_{name}", points | {"r": k}, f"P{name}[{b}i, j] += {term}"))
        blocks.append((f"epilogue_{name}", points, f"{name}[{b}i, j] = {result}"))
    return program(inputs | outputs, temps, *blocks)


def gate_and_up(m, n, k, dtype="float16"):
    points = {"i": m, "j": n}
    return program(
        {"X": ([m, k], dtype), "Wg": ([n, k], dtype), "Wu": ([n, k], dtype), "Y": ([m, n], dtype)},
        {"Gate": ([m, n], "float32"), "Up": ([m, n], "float32")},
        ("gate", points | {"r": k}, "Gate[i, j] += T.float32(X[i, r]) * T.float32(Wg[j, r])"),
        ("up", points | {"r": k}, "Up[i, j] += T.float32(X[i, r]) * T.float32(Wu[j, r])"),
        ("swiglu", points, "Y[i, j] = Gate[i, j] * T.sigmoid(Gate[i, j]) * Up[i, j]"),
    )


def dequantized(m, n, k):
    """Eight codes of four bits to a word, and a scale for each 32."""
    code = "T.float16((Codes[j, r // 8] >> T.int32(r % 8 * 4) & 15) - 8)"
    return program(
        {
            "X": ([m, k], "float16"),
            "Codes": ([n, k // 8], "int32"),
            "Scale": ([n, k // 32], "float16"),
            "Y": ([m, n], "float16"),
        },
        {"W": ([n, k], "float16")},
        ("decode", {"j": n, "r": k}, f"W[j, r] = {code} * Scale[j, r // 32]"),
        ("product", {"i": m, "j": n, "r": k}, "Y[i, j] += X[i, r] * W[j, r]"),
    )
