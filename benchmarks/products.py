"""Products and convolutions with their epilogues, beside cuBLAS, cuDNN, PyTorch eager and torch.compile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks import harness, product_layouts, results
from benchmarks.case import Case, Tensors, as_tensors
from benchmarks.contenders import COMPILE, EAGER, LOOPRULES, Contender, calling, looprules
from looprules import ops
from looprules.ops.common import f32, sizes
from looprules.ops.products import product
from looprules.rules import CombineParallelBatchMatmul, default_rules
from looprules.script import tir as T

DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32"}
ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "relu": F.relu}


class ProductCase(Case):
    """Checked against float64, with weights that keep the sums near 1, where activations bend."""

    def inputs(self, device: str) -> Tensors:
        image, *rest = super().inputs(device)
        depth = rest[0][0].numel()
        return [image.mul_(depth**-0.5), *rest]

    def reference(self, inputs: Tensors) -> Tensors:
        return as_tensors(self.torch_op(*(x.double() for x in inputs)))


def linear(name: str, m: int, n: int, k: int, activation: str = "silu", dtype: str = "f16") -> Case:
    return ProductCase(
        f"{name} {m}x{n}x{k} {activation} {dtype}",
        partial(ops.linear, dtype=DTYPES[dtype], bias=True, activation=activation),
        {"rows": m, "out_features": n, "in_features": k},
        lambda x, w, bias: ACTIVATIONS[activation](F.linear(x, w, bias)),
        tags=("matmul" if dtype != "f32" else "float32",),
    )


def convolve(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, stride: int) -> torch.Tensor:
    """With channels last in memory, which is cuDNN's fast layout too."""
    planes = F.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), bias, stride, w.shape[1] // 2)
    return planes.permute(0, 2, 3, 1)


def conv(batch: int, side: int, channels: int, filters: int, window: int, stride: int = 1) -> Case:
    options = {"window": window, "stride": stride, "padding": window // 2, "activation": "silu"}
    return ProductCase(
        f"conv {batch}x{side}x{side} {channels}>{filters} {window}x{window}/{stride}",
        partial(ops.conv2d, bias=True, residual=True, **options),
        {"batch": batch, "height": side, "width": side, "in_channels": channels, "out_channels": filters},
        lambda x, w, bias, residual: F.silu(convolve(x, w, bias, stride)) + residual,
        tags=("conv",),
    )


def qkv(rows: int | None, queries: int, keys: int, depth: int) -> Any:
    (m,) = sizes(rows=rows)

    @T.macro
    def branch(X, W, Y, n):
        Sums = T.alloc_buffer((m, n))
        product(X, W, Sums, m, n, depth)
        for i, j in T.grid(m, n):
            with T.block("round"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = Sums[vi, vj]

    @T.prim_func
    def qkv(
        X: T.Buffer((m, depth), "float16"),
        Wq: T.Buffer((queries, depth), "float16"),
        Wk: T.Buffer((keys, depth), "float16"),
        Wv: T.Buffer((keys, depth), "float16"),
        Q: T.Buffer((m, queries), "float16"),
        K: T.Buffer((m, keys), "float16"),
        V: T.Buffer((m, keys), "float16"),
    ):
        branch(X, Wq, Q, queries)
        branch(X, Wk, K, keys)
        branch(X, Wv, V, keys)

    return qkv


def swiglu(rows: int | None, width: int, depth: int) -> Any:
    (m,) = sizes(rows=rows)

    @T.prim_func
    def swiglu(
        X: T.Buffer((m, depth), "float16"),
        Wg: T.Buffer((width, depth), "float16"),
        Wu: T.Buffer((width, depth), "float16"),
        Y: T.Buffer((m, width), "float16"),
    ):
        Gate = T.alloc_buffer((m, width))
        Up = T.alloc_buffer((m, width))
        product(X, Wg, Gate, m, width, depth)
        product(X, Wu, Up, m, width, depth)
        for i, j in T.grid(m, width):
            with T.block("swiglu"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = Gate[vi, vj] * T.sigmoid(Gate[vi, vj]) * f32(Up[vi, vj])

    return swiglu


def combined(make: Callable[..., Any], torch_op: Callable[..., Any], **shape: int) -> Case:
    name = f"{make.__name__} {'x'.join(map(str, shape.values()))}"
    return ProductCase(name, make, shape, torch_op, tags=("combined",))


def three_products(x: torch.Tensor, *weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(F.linear(x, w) for w in weights)


def gated(x: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def head(rows: int, width: int, depth: int) -> Case:
    shape = {"rows": rows, "out_features": width, "in_features": depth}
    make = partial(ops.linear, dtype="bfloat16")
    return ProductCase(f"head {rows}x{width}x{depth}", make, shape, F.linear, tags=("awkward",))


def awkward(make: Callable[..., Any], torch_op: Callable[..., Any], **shape: int) -> Case:
    return replace(combined(make, torch_op, **shape), tags=("awkward",))


def gradients(rows: int, width: int, depth: int) -> Case:
    return awkward(
        product_layouts.gradients, lambda g, w, x: (g @ w, g.T @ x), rows=rows, width=width, depth=depth
    )


def transposed(batch: int, length: int, width: int, depth: int) -> Case:
    def torch_op(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return F.linear(x, w).unflatten(0, (min(batch, len(x)), -1)).mT.contiguous()

    return awkward(product_layouts.transposed, torch_op, batch=batch, length=length, width=width, depth=depth)


def heavy(make: Callable[..., Any], finish: Callable[..., Any], rows: int, width: int, depth: int) -> Case:
    """`finish` takes the product and any further input."""
    case = combined(
        make, lambda x, w, *rest: finish(F.linear(x, w), *rest), rows=rows, width=width, depth=depth
    )
    return replace(case, tags=("heavy",))


def held_out(*cases: Case) -> list[Case]:
    """Shapes to which nothing in the planner has been fitted."""
    return [replace(case, name=f"{case.name} *", tags=(*case.tags, "held out")) for case in cases]


_BERT_UP = linear("BERT up", 4096, 3072, 768, "gelu")
CASES = [
    linear("square", 4096, 4096, 4096),
    linear("short sum", 8192, 3072, 768),
    linear("decode", 1, 11008, 4096),
    _BERT_UP,
    _BERT_UP.with_symbolic("rows"),
    linear("BERT down", 4096, 768, 3072, "relu"),
    linear("BERT large", 1024, 1024, 1024, "gelu"),
    linear("BERT one sentence", 128, 768, 3072, "relu"),
    linear("Llama up", 2048, 11008, 4096),
    linear("Llama down", 2048, 4096, 14336, dtype="bf16"),
    linear("Llama batch", 64, 4096, 14336, dtype="bf16"),
    linear("Llama batch", 8, 28672, 4096, dtype="bf16"),
    linear("ResNet classes", 256, 1000, 2048, "relu"),
    linear("ragged", 3001, 1000, 1096),
    linear("square", 2048, 2048, 2048, "relu", "f32"),
    conv(32, 56, 64, 64, 3),
    conv(32, 28, 128, 128, 3),
    conv(32, 56, 64, 256, 1),
    conv(2, 64, 320, 320, 3),
    conv(2, 64, 8, 8, 3),
    conv(32, 14, 256, 256, 3),
    conv(32, 7, 512, 512, 3),
    conv(32, 56, 128, 128, 3, stride=2),
    conv(32, 14, 1024, 256, 1),
    conv(32, 224, 3, 64, 7, stride=2),
    combined(qkv, three_products, rows=128, queries=768, keys=768, depth=768),
    combined(qkv, three_products, rows=4096, queries=768, keys=768, depth=768),
    combined(qkv, three_products, rows=512, queries=4096, keys=1024, depth=4096),
    combined(qkv, three_products, rows=1001, queries=1000, keys=200, depth=1096),
    combined(swiglu, gated, rows=2048, width=11008, depth=4096),
    linear("Whisper up", 1500, 5120, 1280, "gelu"),
    linear("large up", 16384, 6144, 4096, "gelu"),
    head(8192, 50257, 768),
    head(8192, 50304, 768),
    gradients(4096, 50257, 768),
    transposed(8, 512, 768, 768),
    heavy(product_layouts.residual, torch.add, 8192, 768, 3072),
    heavy(product_layouts.gelu_and_its_input, lambda z: (z, F.gelu(z)), 8192, 3072, 768),
    heavy(product_layouts.gelu_gradient, torch.ops.aten.gelu_backward, 8192, 3072, 768),
    *held_out(
        linear("ViT up", 6304, 4096, 1024, "gelu", "bf16"),
        linear("CLIP up", 2464, 2048, 512, "gelu"),
        linear("T5 up", 3072, 2816, 1024, "relu", "bf16"),
        linear("Phi up", 4096, 10240, 2560, "gelu"),
        linear("Qwen up", 1024, 18944, 3584, dtype="bf16"),
        linear("Qwen down", 5000, 1536, 8960, dtype="bf16"),
        head(4096, 30522, 1024),
        gradients(2048, 32001, 2048),
        transposed(4, 1024, 2048, 2048),
    ),
]


def _prepare_library(case: Case, device: str) -> Any:
    """The product or the convolution alone."""
    if case.make is product_layouts.gradients:
        return calling(case.torch_op)
    if "heavy" in case.tags:
        return calling(lambda x, w, *_: F.linear(x, w))
    if "conv" in case.tags:
        stride = case.make.keywords["stride"]
        return calling(lambda x, w, *_: convolve(x, w, None, stride))
    return calling(lambda x, *rest: three_products(x, *(w for w in rest if w.dim() == 2)))


LIBRARY = Contender("library", _prepare_library, checked=False)
SEPARATE = looprules(
    "looprules-separate",
    lambda case: [rule for rule in default_rules() if not isinstance(rule, CombineParallelBatchMatmul)],
)


def contenders(case: Case, peers: str) -> list[Contender]:
    """`--peers copy` stands for the peers that need no compiling."""
    ours = [LOOPRULES, SEPARATE] if "combined" in case.tags else [LOOPRULES]
    return ours + {"none": [], "copy": [LIBRARY, EAGER], "all": [LIBRARY, EAGER, *COMPILE]}[peers]


def report(record: results.Record) -> tuple[results.Table, list[str]]:
    rows, names = record["cases"], ("looprules", "library", "eager", "compile", "looprules-separate")
    table = [["Case", "looprules", "Library alone", "Eager", "Compile", "Uncombined", "Best fused / ours"]]
    for row in rows:
        ratio = results.cell(results.speedup(row, "eager", "compile"), ".2f")
        table.append([row["name"], *(results.time_cell(row, name) for name in names), ratio])

    def line(what: str, chosen: Sequence[results.Row], *peers: str) -> list[str]:
        ratios = results.speedups(chosen, *peers)
        if not ratios:
            return []
        mean = f"geometric mean {geometric_mean(ratios.values()):.2f} of {len(ratios)}"
        return [f"{what}, against {' or '.join(peers)}: {mean}, {results.lowest(ratios, '.2f')}"]

    matmuls, convs, joined = ([r for r in rows if tag in r["tags"]] for tag in ("matmul", "conv", "combined"))
    large = [row for row in matmuls if row["sizes"]["rows"] >= 1024]
    return table, [
        *line("products of 1024 rows or more", large, "library"),
        *line("of those, fitted", [row for row in large if "held out" not in row["tags"]], "library"),
        *line("of those, held out", [row for row in large if "held out" in row["tags"]], "library"),
        *line("products of 1024 rows or more", large, "eager", "compile"),
        *line("all products", matmuls, "eager", "compile"),
        *line("convolutions", convs, "compile"),
        *line("convolutions", convs, "eager"),
        *line("combined products", joined, "looprules-separate"),
    ]


def main() -> int:
    options = harness.option_parser(__doc__, budget=150).parse_args()
    record = harness.run(
        "products", harness.select(CASES, options), partial(contenders, peers=options.peers), options
    )
    results.show(record, *report(record))
    return results.has_failed(record)


if __name__ == "__main__":
    raise SystemExit(main())
