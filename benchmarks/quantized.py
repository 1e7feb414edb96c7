"""Products of 8-bit, 4-bit and tf32 operands with their scales fused, beside cuBLAS, CUTLASS and torch.compile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks import harness, products, quantized_programs, results
from benchmarks.case import TOLERANCES, Case, Tensors
from benchmarks.contenders import COMPILE, Contender, Launch, looprules
from looprules import ops
from looprules.tir.host import shape_of
from looprules.tir.signature import buffer_params

E4M3, BLOCK = "float8_e4m3fn", 128
SHAPES = list(dict.fromkeys(tuple(case.sizes.values()) for case in products.CASES if "matmul" in case.tags))
# The libraries refuse the ragged one, and each side pays for its own padding. Here neither needs any.
SHAPES += [(3001, 1008, 1104)]
# Nothing in the planner has been fitted to narrow products of these shapes.
HELD_OUT = {
    (4096, 3072, 768),
    (4096, 768, 3072),
    (2048, 4096, 14336),
    (256, 1000, 2048),
    (1500, 5120, 1280),
    (256, 11008, 4096),
    (32, 4096, 14336),
    (8, 5120, 5120),
    (1024, 6144, 4096),
    *(tuple(case.sizes.values()) for case in products.CASES if "held out" in case.tags),
}
WEIGHT_SHAPES = [(rows, 14336, 4096) for rows in (1, 4, 16, 64, 128, 512, 4096)]
WEIGHT_SHAPES += [
    (512, 4096, 4096),
    (256, 11008, 4096),
    (32, 4096, 14336),
    (8, 5120, 5120),
    (1024, 6144, 4096),
]


class QuantizedCase(Case):
    """Codes are normally distributed, as in a model: the clock rate of a GPU depends on its data."""

    def inputs(self, device: str) -> Tensors:
        generator, tensors = torch.Generator(device).manual_seed(0), []
        for param in buffer_params(self.constant_func)[:-1]:
            shape, dtype = shape_of(param, {}), getattr(torch, param.dtype)
            values = torch.randn(shape, generator=generator, device=device)
            if dtype == torch.int32:
                values = torch.randint(-(2**31), 2**31, shape, generator=generator, device=device)
            elif param.dtype.bits == 8:
                values = values.mul_(30).clamp_(-127, 127)
            elif "Scale" in param.name:
                values = values.abs_().add_(1).mul_(2**-8)
            tensors.append(values.to(dtype))
        return tensors

    def reference(self, inputs: Tensors) -> Tensors:
        return (self.torch_op(*(x if x.dtype == torch.int32 else x.float() for x in inputs)),)

    def mismatch(self, inputs: Tensors, results: Tensors) -> str | None:
        """A tf32 has the bits of a float16."""
        if "tf32" not in self.tags:
            return super().mismatch(inputs, results)
        (want,) = self.reference(inputs)
        error = float(((results[0] - want).abs() / (want.abs() + want.abs().mean())).max())
        return None if error <= TOLERANCES[torch.float16] else f"an element is off by {error:.1e}"

    def shrunk(self) -> Case:
        return replace(self, sizes=dict(zip(self.sizes, (24, 32, BLOCK), strict=True)))


def case(kind: str, make: Callable[..., Any], torch_op: Callable[..., Any], shape: tuple[int, ...]) -> Case:
    held_out = shape in HELD_OUT
    name, sizes = (
        f"{kind} {'x'.join(map(str, shape))}",
        dict(zip(("rows", "width", "depth"), shape, strict=True)),
    )
    return QuantizedCase(name + " †" * held_out, make, sizes, torch_op, tags=(kind, *["held out"] * held_out))


def scaled(x: Any, w: Any, x_scale: Any, w_scale: Any, bias: Any) -> Any:
    return F.linear(x, w) * x_scale[:, None] * w_scale + bias


def block_scaled(x: Any, w: Any, x_scale: Any, w_scale: Any) -> Any:
    spread = w_scale.repeat_interleave(BLOCK, 0)[: len(w)].repeat_interleave(BLOCK, 1)
    return F.linear(x * x_scale.repeat_interleave(BLOCK, 1), w * spread)


def int8_weights(x: Any, w: Any, scale: Any) -> Any:
    return F.linear(x, w.to(x.dtype)) * scale


def int4_weights(x: Any, words: Any, scale: Any) -> Any:
    shifts = torch.arange(0, 32, 4, device=x.device, dtype=torch.int32)
    codes = ((words[..., None] >> shifts & 15) - 8).to(x.dtype).view(*scale.shape, -1)
    return F.linear(x, (codes * scale[..., None]).flatten(1))


def float32(rows: int, width: int, depth: int) -> Any:
    return ops.linear(rows, width, depth, "float32")


def unrounded(rows: int, width: int, depth: int) -> Any:
    """Each weight is a float32, with a scale for each 32."""
    return ops.int4_gemv(rows, width, in_features=depth)


_BY_TENSOR = partial(quantized_programs.scaled, dtype=E4M3, by_row=False)
_KINDS: dict[str, tuple[Callable[..., Any], Callable[..., Any], Sequence[tuple[int, ...]]]] = {
    "int8": (partial(quantized_programs.scaled, dtype="int8"), scaled, SHAPES),
    "float8 by row": (partial(quantized_programs.scaled, dtype=E4M3), scaled, SHAPES),
    "float8 by tensor": (_BY_TENSOR, scaled, SHAPES),
    "float8 fast": (_BY_TENSOR, scaled, SHAPES),
    "float8 by block": (
        partial(quantized_programs.block_scaled, dtype=E4M3),
        block_scaled,
        [(4096, 4096, 4096), (8192, 3072, 768), (2048, 4096, 14336), (64, 4096, 14336)],
    ),
    "tf32": (
        float32,
        F.linear,
        [(4096, 4096, 4096), (8192, 3072, 768), (1500, 5120, 1280), (128, 768, 3072)],
    ),
    "int8 weights": (quantized_programs.int8_weights, int8_weights, WEIGHT_SHAPES),
    "int4 weights": (quantized_programs.int4_weights, int4_weights, WEIGHT_SHAPES),
    "unrounded int4 weights": (unrounded, int4_weights, [(rows, 14336, 4096) for rows in (16, 128, 512)]),
}
_OPERANDS, _WEIGHTS = ([kind for kind in _KINDS if ("weights" in kind) == alone] for alone in (False, True))
CASES = [case(kind, make, op, shape) for kind, (make, op, shapes) in _KINDS.items() for shape in shapes]


def _padded(matrix: Any, rows: int) -> Any:
    """To the next sizes that the libraries take."""
    if len(matrix) == rows and matrix.shape[1] % 16 == 0:
        return matrix
    grown = F.pad(matrix.view(torch.uint8), (0, -matrix.shape[1] % 16, 0, rows - len(matrix)))
    return grown.view(matrix.dtype)


def _library(kind: str, inputs: Tensors, _: Tensors) -> Launch:
    """`_int_mm` leaves int32 sums unscaled. Weights alone are compared with cuBLAS on weights of 16 bits."""
    x, w, *rest = inputs
    if kind == "tf32":
        return partial(_with_tf32, x, w)
    if "weights" in kind or not x.is_cuda:
        x = x if x.is_cuda else x.float()
        w = torch.randn(len(w), x.shape[1], device=x.device, dtype=x.dtype).mul_(2**-5)
        return lambda: (F.linear(x, w),)
    x = F.pad(x, (0, 0, 0, max(0, 17 - len(x)))) if kind == "int8" else x  # Fewer rows are refused.

    def operands() -> Tensors:
        return _padded(x, len(x)), _padded(w, len(w) + -len(w) % 16).T

    if kind == "int8":
        return lambda: (torch._int_mm(*operands()),)
    x_scale, w_scale, *bias = (
        F.pad(v, (0, -len(v) % 16)) if n and v.dim() == 1 else v for n, v in enumerate(rest)
    )
    scales = {
        "float8 by row": (x_scale[:, None], w_scale[None]),
        "float8 by block": (x_scale.t().contiguous().t(), w_scale.t()),
    }.get(kind, (x_scale[0], w_scale[0]))
    options: dict[str, Any] = {"out_dtype": torch.bfloat16, "use_fast_accum": kind == "float8 fast"}
    return lambda: (torch._scaled_mm(*operands(), *scales, bias=bias[0] if bias else None, **options),)


def _with_tf32(x: Any, w: Any) -> Tensors:
    torch.set_float32_matmul_precision("high")
    try:
        return (F.linear(x, w),)
    finally:
        torch.set_float32_matmul_precision("highest")


def contenders(case: Case, peers: str) -> list[Contender]:
    """`--peers copy` stands for the peers that need no compiling."""
    kind = case.tags[0]
    ours = looprules(fast_math=True if kind == "float8 fast" else None, tf32=kind == "tf32")
    library = Contender("library", lambda case, device: partial(_library, kind), checked=False)
    compiled = [COMPILE[0]] if kind in _WEIGHTS else []
    return [ours, *{"none": [], "copy": [library], "all": [library, *compiled]}[peers]]


def summary(rows: Sequence[results.Row], kinds: Sequence[str], peers: Sequence[str]) -> results.Table:
    table = [["Operands", "Against", "Speed", "Lowest", "Held out", "Lowest"]]
    for peer, kind in product(peers, kinds):
        groups = ([row for row in rows if row["tags"] == tags] for tags in ([kind], [kind, "held out"]))
        if any(ratios := [results.speedups(group, peer) for group in groups]):
            cells = (cell for each in ratios for cell in results.mean_and_lowest(each))
            table.append([kind, _peer_name(kind, peer), *cells])
    return table


def _peer_name(kind: str, peer: str) -> str:
    if peer == "compile":
        return "Compile"
    return (
        "`torch._int_mm`" if kind == "int8" else "`torch._scaled_mm`" if kind in _OPERANDS[1:-1] else "cuBLAS"
    )


def times(rows: Sequence[results.Row], kinds: Sequence[str], peers: Sequence[str]) -> results.Table:
    """A row for each shape. Each cell has our time, and then those of `peers`."""
    cells: dict[str, dict[str, str]] = {}
    for row in (row for row in rows if row["tags"][0] in kinds):
        kind, found = row["tags"][0], (results.time_cell(row, name) for name in ("looprules", *peers))
        cells.setdefault(row["name"].removeprefix(f"{kind} "), {})[kind] = " / ".join(found)
    return [
        ["Shape", *kinds],
        *([shape, *(by.get(kind, "") for kind in kinds)] for shape, by in cells.items()),
    ]


def main() -> int:
    options = harness.option_parser(__doc__, budget=150).parse_args()
    record = harness.run(
        "quantized", harness.select(CASES, options), partial(contenders, peers=options.peers), options
    )
    sections = ((_OPERANDS, ["library"]), (_WEIGHTS, ["compile", "library"]))
    tables = (make(record["cases"], *section) for section in sections for make in (summary, times))
    results.show_tables(record, *tables)
    return results.has_failed(record)


if __name__ == "__main__":
    raise SystemExit(main())
