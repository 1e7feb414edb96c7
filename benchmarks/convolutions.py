"""Convolutions in each layout and direction, beside cuDNN under torch.compile, or with `--peers copy` eager."""

# ruff: noqa: RUF001

from __future__ import annotations

from dataclasses import replace
from functools import partial
from statistics import geometric_mean

from benchmarks import convolution_programs as programs
from benchmarks import harness, results
from benchmarks.case import Case
from benchmarks.contenders import COMPILE, EAGER, LOOPRULES
from benchmarks.convolution_programs import Layer

DIRECTIONS = {
    "forward": (programs.forward, programs.forward_in_torch),
    "transposed": (programs.transposed, programs.transposed_in_torch),
    "input gradient": (programs.input_gradient, lambda layer, *t: programs.gradient_in_torch(layer, 0, *t)),
    "weight gradient": (programs.weight_gradient, lambda layer, *t: programs.gradient_in_torch(layer, 1, *t)),
}
LAYOUTS = ("NHWC", "NCHW")

# Batch, side, channels and filters of a group, window, stride, groups.
Shape = tuple[int, int, int, int, int, int, int]

# For each kind, the shapes that were timed while the planner was written, and then those that were not.
# fmt: off
SHAPES: dict[tuple[str, str], tuple[list[Shape], list[Shape]]] = {
    ("dense", "forward"): (
        [(64, 56, 64, 64, 3, 1, 1), (64, 56, 64, 256, 1, 1, 1),
         (64, 28, 256, 256, 3, 2, 1), (64, 7, 512, 512, 3, 1, 1)],
        [(4, 64, 320, 320, 3, 1, 1), (16, 38, 512, 1024, 1, 2, 1)],
    ),
    ("stem", "forward"): ([(64, 224, 3, 64, 7, 2, 1), (64, 224, 3, 96, 4, 4, 1)], [(32, 300, 3, 32, 3, 2, 1)]),
    ("grouped", "forward"): (
        [(32, 14, 16, 16, 3, 1, 32), (32, 28, 8, 8, 3, 1, 32), (32, 56, 4, 4, 3, 1, 32)], [(32, 28, 56, 56, 3, 2, 8)],
    ),
    ("depthwise", "forward"): ([(32, 56, 1, 1, 3, 1, 144), (32, 28, 1, 1, 7, 1, 192)], [(32, 56, 1, 1, 5, 2, 144)]),
    ("dense", "transposed"): ([(64, 16, 128, 256, 4, 2, 1), (8, 64, 128, 256, 2, 2, 1)], [(16, 40, 96, 192, 3, 2, 1)]),
    ("dense", "input gradient"): (
        [(32, 56, 128, 128, 3, 2, 1), (32, 14, 256, 256, 3, 1, 1),
         (32, 28, 512, 1024, 1, 2, 1), (32, 56, 256, 64, 1, 1, 1)],
        [(16, 38, 256, 512, 3, 2, 1), (8, 64, 192, 192, 3, 1, 1)],
    ),
    ("dense", "weight gradient"): (
        [(32, 56, 64, 64, 3, 1, 1), (32, 14, 512, 512, 3, 2, 1), (32, 28, 128, 512, 1, 1, 1)],
        [(8, 64, 320, 320, 3, 1, 1), (48, 20, 96, 192, 3, 1, 1)],
    ),
    ("stem", "weight gradient"): ([(32, 224, 3, 64, 7, 2, 1)], [(64, 224, 3, 32, 3, 2, 1)]),
    ("grouped", "input gradient"): (
        [(32, 56, 8, 8, 3, 2, 32)], [(32, 14, 32, 32, 3, 1, 32), (24, 40, 4, 4, 3, 1, 48)],
    ),
    ("grouped", "weight gradient"): (
        [(32, 14, 16, 16, 3, 1, 32), (32, 56, 4, 4, 3, 1, 32)], [(24, 40, 8, 8, 3, 1, 20)],
    ),
    ("depthwise", "input gradient"): ([(32, 56, 1, 1, 3, 2, 144)], []),
    ("depthwise", "weight gradient"): (
        [(32, 56, 1, 1, 3, 1, 144), (32, 28, 1, 1, 7, 1, 192)], [(48, 20, 1, 1, 5, 1, 480)],
    ),
}
# fmt: on


def case(kind: str, direction: str, layout: str, shape: Shape) -> Case:
    batch, side, channels, filters, window, stride, groups = shape
    layer, (make, torch_op) = Layer(window, stride, layout == "NCHW"), DIRECTIONS[direction]
    widths = (filters, channels) if direction == "transposed" else (channels, filters)
    grouping = f" in {groups} groups" if groups > 1 else ""
    return Case(
        f"{layout} {direction} {batch}x{side}x{side} {widths[0] * groups}>{widths[1] * groups} "
        f"{window}x{window}/{stride}{grouping}",
        partial(make, layer),
        {"batch": batch, "side": side, "channels": channels, "filters": filters, "groups": groups},
        partial(torch_op, layer),
        tags=(kind, direction, layout),
    )


def held_out(case: Case) -> Case:
    return replace(case, name=f"{case.name} *", tags=(*case.tags, "held out"))


CASES = [
    each
    for (kind, direction), (fitted, others) in SHAPES.items()
    for layout in LAYOUTS
    for each in (
        *(case(kind, direction, layout, shape) for shape in fitted),
        *(held_out(case(kind, direction, layout, shape)) for shape in others),
    )
]


def means(rows: list[results.Row], peer: str, *tags: str) -> str:
    """The geometric mean of the peer's time over ours on the cases with `tags`, and the lowest."""
    ratios = results.speedups([row for row in rows if {*tags} <= {*row["tags"]}], peer).values()
    return f"{geometric_mean(ratios):.2f}× ({min(ratios):.2f}×)" if ratios else "-"


def summary_table(rows: list[results.Row], peer: str) -> results.Table:
    table = [["Cases", "Channels last", "Planar", "Both"]]
    for tags in (*((tag,) for tag in (*DIRECTIONS, "stem", "grouped", "depthwise", "held out")), ()):
        cells = (means(rows, peer, *tags, *layout) for layout in (*((each,) for each in LAYOUTS), ()))
        table.append([" ".join(tags).capitalize() or f"All {len(rows)}", *cells])
    return table


def case_table(rows: list[results.Row], peer: str) -> results.Table:
    """A line for each shape, with its two layouts side by side."""
    lines: dict[tuple[str, str, str], dict[str, list[str]]] = {}
    for row in rows:
        _, direction, layout, *held = row["tags"]
        shape = row["name"].removeprefix(f"{layout} {direction} ").removesuffix(" *")
        lines.setdefault((direction.capitalize(), shape, "yes" * len(held)), {})[layout] = [
            *(results.time_cell(row, name) for name in ("looprules", peer)),
            results.cell(results.speedup(row, peer), ".2f"),
        ]
    heads = (head for layout in LAYOUTS for head in (layout, peer.capitalize(), "Ratio"))
    order = sorted(lines, key=lambda key: list(DIRECTIONS).index(key[0].lower()))
    return [
        ["Direction", "Batch × sides, channels, window / stride", "Held out", *heads],
        *([*key, *(x for layout in LAYOUTS for x in lines[key].get(layout, ["-"] * 3))] for key in order),
    ]


def main() -> int:
    parser = harness.option_parser(__doc__, budget=400)
    parser.add_argument(
        "--max-autotune", action="store_true", help="also torch.compile's slowest mode to build"
    )
    options = parser.parse_args()
    modes = COMPILE if options.max_autotune else COMPILE[:1]
    peers = {"none": [], "copy": [EAGER], "all": modes}[options.peers]
    record = harness.run(
        "convolutions", harness.select(CASES, options), lambda _: [LOOPRULES, *peers], options
    )
    rows, peer = record["cases"], "eager" if options.peers == "copy" else "compile"
    tables = (results.markdown(make(rows, peer)) for make in (summary_table, case_table))
    heading = f"{record['card']}, PyTorch {record['torch']}; times in microseconds"
    print(*results.problems(record), *tables, heading, sep="\n\n")
    return results.has_failed(record)


if __name__ == "__main__":
    raise SystemExit(main())
