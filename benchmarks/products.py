"""Products with their epilogues, beside cuBLAS, PyTorch eager and torch.compile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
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
_COLUMNS = {
    "looprules": "looprules",
    "library": "cuBLAS alone",
    "eager": "Eager",
    "compile": "Compile",
    "looprules-separate": "Uncombined",
}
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
    return [replace(case, name=f"{case.name} †", tags=(*case.tags, "held out")) for case in cases]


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
    """The products alone."""
    if case.make is product_layouts.gradients:
        return calling(case.torch_op)
    if "heavy" in case.tags:
        return calling(lambda x, w, *_: F.linear(x, w))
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


def summary(rows: Sequence[results.Row]) -> results.Table:
    large = [row for row in rows if "matmul" in row["tags"] and row["sizes"]["rows"] >= 1024]
    held = [row for row in large if "held out" in row["tags"]]
    table = [["16-bit products with a bias and an activation", "Against", "Mean", "Lowest"]]
    for what, chosen, peer in (
        ("All {} of 1024 rows or more", large, "library"),
        ("The {} of those that were fitted", [row for row in large if row not in held], "library"),
        ("The {} that were held out", held, "library"),
        ("All {}", large, "eager"),
        ("All {}", large, "compile"),
    ):
        if ratios := results.speedups(chosen, peer):
            table.append([what.format(len(ratios)), _COLUMNS[peer], *results.mean_and_lowest(ratios)])
    return table


def times(rows: Sequence[results.Row]) -> results.Table:
    names = [name for name in _COLUMNS if any(results.time_cell(row, name) != "-" for row in rows)]
    table = [["Case", *(_COLUMNS[name] for name in names), "cuBLAS alone / ours"]]
    for row in rows:
        ratio = results.cell(results.speedup(row, "library"), ".2f")
        table.append([row["name"], *(results.time_cell(row, name) for name in names), ratio])
    return table


def main() -> int:
    options = harness.option_parser(__doc__, budget=150).parse_args()
    record = harness.run(
        "products", harness.select(CASES, options), partial(contenders, peers=options.peers), options
    )
    results.show_tables(record, summary(record["cases"]), times(record["cases"]))
    return results.has_failed(record)


if __name__ == "__main__":
    raise SystemExit(main())
