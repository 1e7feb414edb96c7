"""A convolution of any rank in each of its directions: "forward", and the gradients of its "input" and "weights"."""

from programs.gemms import program


def convolution(direction, batch, sides, channels, filters, window=3, stride=1, pad=1, **options):
    """`channels` and `filters` are those of one of `groups`. With `relu=False` the sums are the output."""
    groups, dilation = options.get("groups", 1), options.get("dilation", 1)
    dtype, planar = options.get("dtype", "float16"), options.get("planar", False)
    pixels, taps = "zyx"[-len(sides) :], "trs"[-len(sides) :]
    outs = [f"({side} + {2 * pad - dilation * (window - 1) - 1}) // {stride} + 1" for side in sides]

    def laid_out(first, channel, rest):
        return [first, channel, *rest] if planar else [first, *rest, channel]

    def at(name, *parts):
        return f"{name}[{', '.join(laid_out(*parts))}]"

    def padded(load, tests):
        return f"T.float32({load} if {' and '.join(tests)} else T.{dtype}(0))"

    shapes = {
        "X": laid_out(batch, groups * channels, sides),
        "W": laid_out(groups * filters, channels, [window] * len(sides)),
        "G": laid_out(batch, groups * filters, outs),
    }
    extents = {"b": batch, "f": groups * filters, "c": channels} | dict.fromkeys(taps, window)
    if direction == "input":
        spots = [f"({y} + {pad} - {r} * {dilation})" for y, r in zip(pixels, taps, strict=True)]
        tests = [
            f"0 <= {i} < ({n}) * {stride} and {i} % {stride} == 0" for i, n in zip(spots, outs, strict=True)
        ]
        own, channel = (f"c // {channels} * {filters} + f", f"c % {channels}") if groups > 1 else "fc"
        image = padded(at("G", "b", own, [f"{i} // {stride}" for i in spots]), tests)
        inputs, result, point, other = "GW", "X", ("b", "c", pixels), at("W", own, channel, taps)
        extents |= {"f": filters, "c": groups * channels} | dict(zip(pixels, sides, strict=True))
    else:
        spots = [f"{y} * {stride} + {r} * {dilation} - {pad}" for y, r in zip(pixels, taps, strict=True)]
        tests = [f"0 <= {i} < {n}" for i, n in zip(spots, sides, strict=True)]
        image = padded(at("X", "b", f"f // {filters} * {channels} + c" if groups > 1 else "c", spots), tests)
        points = {"W": ("f", "c", taps), "G": ("b", "f", pixels)}
        inputs, result = ("XW", "G") if direction == "forward" else ("XG", "W")
        point, other = points[result], at(inputs[1], *points[inputs[1]])
        extents |= dict(zip(pixels, outs, strict=True))
    spatial, has_relu = {name: extents[name] for name in laid_out(*point)}, options.get("relu", True)
    sums = at("Sums" if has_relu else "Y", *point)
    blocks = [("conv", spatial | extents, f"{sums} += {image} * T.float32({other})")]
    blocks += [("relu", spatial, f"{at('Y', *point)} = T.max({sums}, 0.0)")] * has_relu
    return program(
        {name: (shapes[name], dtype) for name in inputs}
        | {"Y": (shapes[result], dtype if has_relu else "float32")},
        {"Sums": (shapes[result], "float32")} if has_relu else {},
        *blocks,
    )
