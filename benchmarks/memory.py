"""Memory-bound operators with default settings, beside a copy, PyTorch eager, torch.compile and dlight."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks import harness, operators, report, results, torch_ops
from benchmarks.case import Case
from looprules import ops

DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32"}


def case(name: str, make: Callable[..., Any], dtype: str, torch_op: Callable[..., Any], **sizes: int) -> Case:
    shape = "x".join(map(str, sizes.values()))
    return Case(f"{name} {shape} {dtype}", partial(make, dtype=DTYPES[dtype]), sizes, torch_op)


def row_case(name: str, rows: int, length: int, dtype: str) -> Case:
    make = getattr(ops, name, None) or getattr(operators, name)
    return case(name, make, dtype, getattr(torch_ops, name), rows=rows, length=length)


def tag(name: str, *cases: Case) -> list[Case]:
    return [replace(case, tags=(*case.tags, name)) for case in cases]


def symbolic(case: Case, *names: str) -> Case:
    """`case` with only a symbolic form."""
    return replace(case.with_symbolic(*names), peer_key=None)


# The shapes at which hand-written kernels were tuned to see what is possible.
REFERENCE = tag(
    "reference",
    row_case("softmax", 1048576, 64, "f16"),
    case(
        "softmax_to_f16",
        partial(ops.softmax, out_dtype="float16"),
        "f32",
        lambda x: torch.softmax(x, -1).half(),
        rows=196608,
        length=512,
    ),
    row_case("softmax", 16384, 4096, "f16"),
    row_case("softmax", 2048, 32768, "f16"),
    row_case("softmax", 1024, 131072, "f16"),
    row_case("softmax", 1024, 50257, "f32"),
    row_case("softmax", 8, 128256, "f32"),
    row_case("logsumexp", 32768, 4096, "f32"),
    row_case("logsumexp", 1024, 128256, "f16"),
    row_case("logsumexp", 8, 128256, "f32"),
    row_case("rms_norm", 16384, 4096, "f16"),
    row_case("rms_norm", 524288, 128, "f16"),
    row_case("rms_norm", 8, 4096, "f16"),
)

_UNEVEN = [
    row_case(name, 2**26 // length, length, "f16")
    for name in ("softmax", "layer_norm", "soft_threshold")
    for length in (1000, 2560, 3072)
]
_ROWS = [tag("short-rows", c)[0] if c.sizes["length"] <= 4096 else c for c in (*REFERENCE, *_UNEVEN)]
_SYMBOLIC_ROWS = [c.with_symbolic("rows", "length") for c in _ROWS if "short-rows" in c.tags]

_LONG_ROWS = tag(
    "long-rows",
    symbolic(row_case("softmax", 512, 151936, "bf16"), "rows", "length"),
    case("log_softmax", ops.log_softmax, "bf16", lambda x: torch.log_softmax(x, -1), rows=2048, length=50257),
    case(
        "group_norm_512",
        partial(ops.group_norm, channels=512),
        "f16",
        lambda x, weight, bias: F.group_norm(x, 32, weight, bias),
        batch=32,
        positions=4096,
    ),
)

_FEW_ROWS = tag(
    "few-rows",
    row_case("softmax", 1, 151936, "f32"),
    case("argmax", ops.argmax, "bf16", lambda x: x.argmax(-1), rows=4, length=128256),
    case("sum", ops.sum, "f32", lambda x: x.sum(-1), rows=1, length=2**26),
    case("argmax", ops.argmax, "f32", lambda x: x.argmax(-1), rows=1, length=2**26),
    row_case("mean_squared_error", 16384, 4096, "bf16"),
)

_OUTER_AXES = tag(
    "outer-axes",
    case(
        "column_sum",
        operators.column_sum,
        "bf16",
        lambda x: x.sum(0, dtype=torch.float32),
        rows=32768,
        length=4096,
    ),
    case(
        "channel_softmax",
        operators.channel_softmax,
        "f16",
        lambda x: torch.softmax(x, 1),
        batch=16,
        channels=21,
        positions=512 * 512,
    ),
    case(
        "batch_norm_statistics",
        operators.batch_norm_statistics,
        "f16",
        torch_ops.batch_norm_statistics,
        batch=128,
        channels=256,
        positions=56 * 56,
    ),
    case(
        "max_pool_3x3",
        partial(ops.max_pool2d, window=3, stride=2, padding=1),
        "f16",
        torch_ops.max_pool,
        batch=128,
        height=112,
        width=112,
        channels=64,
    ),
)

_ELEMENTWISE = tag(
    "elementwise",
    symbolic(
        case("silu_mul", ops.silu_mul, "bf16", lambda g, u: F.silu(g) * u, rows=4096, length=14336), "rows"
    ),
    case("bias_residual", operators.bias_residual, "f16", lambda x, b, r: x + b + r, rows=65536, length=768),
    replace(
        case("embedding", ops.embedding, "bf16", F.embedding, tokens=16384, vocabulary=128256, width=4096),
        adjust={"Ids": lambda ids, sizes: ids % sizes["vocabulary"]},
        traffic=2 * 16384 * 4096 * 2,
    ),
    case(
        "concat", operators.concat, "f16", lambda a, b: torch.cat([a, b], 1), rows=65536, left=640, right=320
    ),
    symbolic(
        case("rope_128", partial(ops.rope, width=128), "bf16", torch_ops.rope, tokens=16384, heads=32),
        "tokens",
    ),
    case("transpose", ops.transpose, "f16", lambda x: x.T.contiguous(), rows=14336, columns=4096),
)

_GEMV = tag(
    "gemv",
    case("gemv", ops.linear, "f16", F.linear, rows=1, out_features=28672, in_features=8192),
    case(
        "gemv_bias_silu",
        partial(ops.linear, bias=True, activation="silu"),
        "bf16",
        lambda x, w, bias: F.silu(F.linear(x, w, bias)),
        rows=8,
        out_features=28672,
        in_features=4096,
    ),
    case(
        "gemv_columns",
        operators.gemv_columns,
        "f16",
        torch.matmul,
        rows=1,
        out_features=8192,
        in_features=28672,
    ),
    case(
        "int4_gemv_8192",
        partial(ops.int4_gemv, in_features=8192),
        "f16",
        torch_ops.int4_gemv,
        rows=1,
        out_features=28672,
    ),
)

_FUSED = tag(
    "fused",
    symbolic(row_case("add_rms_norm", 8192, 4096, "bf16"), "rows"),
    replace(
        case(
            "masked_softmax_to_f16",
            partial(ops.masked_softmax, out_dtype="float16", scale=torch_ops.ATTENTION_SCALE),
            "f32",
            torch_ops.masked_softmax,
            heads=16,
            rows=2048,
            length=2048,
        ),
        adjust={"Mask": lambda mask, _: torch.ones_like(mask).tril()},
    ),
    row_case("rms_norm_int8", 16384, 4096, "f16"),
    replace(
        case("cross_entropy", ops.cross_entropy, "bf16", torch_ops.cross_entropy, rows=1024, classes=128256),
        adjust={"Label": lambda label, sizes: label % sizes["classes"]},
    ),
)

CASES = [*_ROWS, *_SYMBOLIC_ROWS, *_LONG_ROWS, *_FEW_ROWS, *_OUTER_AXES, *_ELEMENTWISE, *_GEMV, *_FUSED]


def main() -> int:
    options = harness.option_parser(__doc__, budget=150).parse_args()
    contenders = harness.standard_contenders(options)
    record = harness.run("memory", harness.select(CASES, options), lambda case: contenders, options)
    report.show(record)
    return results.has_failed(record)


if __name__ == "__main__":
    raise SystemExit(main())
