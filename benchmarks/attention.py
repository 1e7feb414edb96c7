"""Fused attention beside cuDNN and FlexAttention, and products that end in a row reduction beside PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import harness, results
from benchmarks.case import TOLERANCES, Case, Tensors
from benchmarks.contenders import COMPILE, EAGER, LOOPRULES, Bind, Contender, calling
from benchmarks.row_products import CASES as ROW_PRODUCTS
from looprules import ops

TOKENS, WIDTH = 16384, 2048
HEADS, KEY_HEADS, HEAD_SIZE, PAGE = 32, 8, 128, 16
# Queries, keys, stages and warps: FlexAttention's default on Hopper, and tiles that its autotuner tries. They are
# timed as contenders, since the autotuner would time them beside other compiles.
FLEX_TILES = ((128, 64, 3, 8), (128, 128, 2, 8), (64, 128, 3, 4), (64, 64, 3, 4))


@dataclass(frozen=True)
class Variant:
    """The options of `ops.attention` that change its mask or its score, and what they mean in PyTorch."""

    causal: bool = False
    window: int | None = None
    alibi: bool = False
    soft_cap: float | None = None

    def visible(self, i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        return (j <= i) & (j > i - self.window) if self.window else j <= i

    def score(self, dot: torch.Tensor, slope: Any, i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        dot = torch.tanh(dot / self.soft_cap) * self.soft_cap if self.soft_cap else dot
        return dot + slope * (j - i) if self.alibi else dot

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *slopes: torch.Tensor
    ) -> torch.Tensor:
        """By the definition, one head at a time."""
        i, j = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
        i, group, out = i[:, None], q.shape[1] // k.shape[1], torch.empty_like(q)
        hidden = ~self.visible(i, j) if self.causal else None
        for h in range(q.shape[1]):
            dots = q[:, h] * q.shape[-1] ** -0.5 @ k[:, h // group].mT
            scores = self.score(dots, slopes[0][h].to(dots.dtype) if slopes else None, i, j)
            scores = scores if hidden is None else scores.masked_fill_(hidden, -math.inf)
            out[:, h] = scores.softmax(-1) @ v[:, h // group]
        return out


class AttentionCase(Case):
    def mismatch(self, inputs: Tensors, results: Tensors) -> str | None:
        """Beside the size of its own row: one that averages a few values is far larger than one of thousands."""
        (got,), (want,) = results, self.reference(inputs)
        size = want.abs()
        allowed = size.add_(size.mean(-1, keepdim=True)).mul_(TOLERANCES[got.dtype])
        wrong = got.numel() - int(((got - want).abs_() <= allowed).count_nonzero())
        return f"{wrong} of {got.numel()} elements are wrong" if wrong else None


def prefill(head_size: int, length: int, tag: str, dtype: str = "float16", **options: Any) -> Case:
    variant, heads = Variant(**options), WIDTH // head_size
    words = [name if value is True else f"{name} {value:g}" for name, value in options.items()]
    return AttentionCase(
        " ".join([f"head {head_size} length {length}", *words, *[dtype] * (dtype != "float16")]),
        partial(ops.attention, heads=heads, head_size=head_size, dtype=dtype, **options),
        {"batch": TOKENS // length, "queries": length, "keys": length},
        variant,
        adjust={"Slopes": lambda x, _: torch.exp2(-0.5 * torch.arange(1, len(x) + 1, device=x.device))},
        tags=(tag,),
    )


def model(name: str, batch: int, heads: int, length: int, causal: bool) -> Case:
    make = partial(ops.attention, heads=heads, head_size=64, causal=causal)
    sizes = {"batch": batch, "queries": length, "keys": length}
    return AttentionCase(f"{name} {batch} x {length}", make, sizes, Variant(causal), tags=("other",))


def decode(batch: int, length: int) -> Case:
    make = partial(ops.attention, heads=HEADS, queries=1, head_size=HEAD_SIZE, key_heads=KEY_HEADS)
    return AttentionCase(
        f"decode {batch} x {length}", make, {"batch": batch, "keys": length}, Variant(), tags=("decode",)
    )


def paged(batch: int, length: int) -> Case:
    """The pages of `decode`'s cache, in a random order."""

    def attend(
        q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, table: torch.Tensor, _: Any
    ) -> torch.Tensor:
        k, v = (cache[table.long()].flatten(1, 2).transpose(1, 2) for cache in (k, v))
        return Variant()(q.transpose(1, 2), k, v).transpose(1, 2)

    return AttentionCase(
        f"paged {batch} x {length}",
        partial(ops.paged_attention, heads=HEADS, head_size=HEAD_SIZE, key_heads=KEY_HEADS, page_size=PAGE),
        {"batch": batch, "pages": length // PAGE, "pool": batch * length // PAGE},
        attend,
        adjust={
            "Table": lambda x, sizes: (x.flatten().argsort() % sizes["pool"]).int().view_as(x),
            "Lengths": lambda x, sizes: x.fill_(sizes["pages"] * PAGE),
        },
        tags=("paged",),
    )


_CACHES = ((1, 32768), (16, 8192), (64, 1024))
CASES = [
    *(
        prefill(head_size, length, "standard", **mask)
        for head_size in (128, 64)
        for mask in ({}, {"causal": True})
        for length in (1024, 4096, 16384)
    ),
    prefill(128, 4096, "variant", causal=True, window=1024),
    prefill(128, 4096, "variant", causal=True, alibi=True),
    prefill(128, 4096, "variant", causal=True, soft_cap=50.0),
    prefill(128, 4096, "other", "bfloat16", causal=True),
    prefill(128, 4096, "other", causal=True).with_symbolic("batch", "queries", "keys"),
    prefill(80, 4000, "other", causal=True),
    prefill(256, 4096, "other", causal=True),
    prefill(64, 1024, "other", "float32", causal=True),
    model("GPT-2", 8, 12, 1024, causal=True),
    model("BERT", 16, 12, 512, causal=False),
    *(decode(*cache) for cache in _CACHES),
    *(paged(*cache) for cache in _CACHES),
    *ROW_PRODUCTS,
]


def _prepare_library(case: Case, device: str) -> Bind:
    """cuDNN, or for float32, which that lacks, PyTorch's memory-efficient kernel."""

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        fused = SDPBackend.EFFICIENT_ATTENTION if q.dtype == torch.float32 else SDPBackend.CUDNN_ATTENTION
        with sdpa_kernel(fused if q.is_cuda else SDPBackend.MATH):
            shared = q.shape[1] != k.shape[1]
            return F.scaled_dot_product_attention(q, k, v, is_causal=_variant(case).causal, enable_gqa=shared)

    attend(*case.inputs(device))
    return calling(attend)


def _prepare_flex(tile: tuple[int, ...], case: Case, device: str) -> Bind:
    from torch.nn.attention import flex_attention as flex

    variant, lengths = _variant(case), (case.sizes["queries"], case.sizes["keys"])
    mask = flex.create_block_mask(
        lambda b, h, i, j: variant.visible(i, j), None, None, *lengths, device=device
    )
    function: Callable[..., Any] = flex.flex_attention
    if device == "cuda":
        options = dict(zip(("BLOCK_M", "BLOCK_N", "num_stages", "num_warps"), tile, strict=True))
        function = partial(torch.compile(function, dynamic=False), kernel_options=options)

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *slopes: torch.Tensor) -> Any:
        def score(dot: torch.Tensor, b: Any, h: Any, i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
            return variant.score(dot, slopes[0][h] if slopes else None, i, j)

        return function(
            q, k, v, score_mod=score if variant.alibi or variant.soft_cap else None, block_mask=mask
        )

    attend(*case.inputs(device))
    return calling(attend)


def _variant(case: Case) -> Variant:
    assert isinstance(case.torch_op, Variant)
    return case.torch_op


LIBRARY = Contender("library", _prepare_library)
FLEX = [Contender(f"flex/{'x'.join(map(str, tile))}", partial(_prepare_flex, tile)) for tile in FLEX_TILES]


def contenders(case: Case, peers: str) -> list[Contender]:
    """`--peers copy` stands for the peers that need no compiling."""
    plain, compiled = {
        "variant": ([], FLEX),
        "paged": ([], []),
        "row product": ([EAGER], list(COMPILE[:1])),
    }.get(case.tags[0], ([LIBRARY], []))
    return [LOOPRULES, *{"none": [], "copy": plain, "all": plain + compiled}[peers]]


def report(record: results.Record) -> tuple[results.Table, list[str]]:
    rows, peers = record["cases"], ("library", "flex", "eager", "compile")
    table = [["Case", "looprules", "Library", "Flex", "Eager", "Compile", "Best peer / ours"]]
    for row in rows:
        ratio = results.cell(results.speedup(row, *peers), ".2f")
        table.append([row["name"], *(results.time_cell(row, name) for name in ("looprules", *peers)), ratio])

    def line(tag: str) -> Sequence[str]:
        ratios = results.speedups((row for row in rows if tag in row["tags"]), *peers)
        mean = f"geometric mean {geometric_mean(ratios.values()):.2f} of {len(ratios)}" if ratios else ""
        return [f"{tag} cases: {mean}, {results.lowest(ratios, '.2f')}"] if ratios else []

    memory = [
        f"{row['name']}, MB beyond the arguments: "
        + ", ".join(f"{name} {r['extra'] / 1e6:.1f}" for name, r in row["results"].items() if "extra" in r)
        for row in rows
        if "row product" in row["tags"]
    ]
    return table, [*memory, *(text for tag in ("standard", "variant", "decode") for text in line(tag))]


def main() -> int:
    options = harness.option_parser(__doc__, budget=150).parse_args()
    cases = harness.select(CASES, options)
    record = harness.run("attention", cases, partial(contenders, peers=options.peers), options)
    results.show(record, *report(record))
    return results.has_failed(record)


if __name__ == "__main__":
    raise SystemExit(main())
