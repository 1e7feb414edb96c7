"""One small function for each kind of plan of the rule for attention."""

from dataclasses import replace

from programs.kinds import Kind

from benchmarks.row_programs import linear_cross_entropy, nearest_centroid
from looprules import ops
from looprules.ops.attentions import attend
from looprules.rules import Attention, AttentionPlan
from looprules.script import tir as T

TURNS = AttentionPlan("wgmma", 128, 32, 8, bulk=True, turns=True, chunk=16)
ALONE = AttentionPlan("wgmma", 64, 32, 4, bulk=True)
MMA = AttentionPlan("mma", 64, 32, 2)
FEW = AttentionPlan("mma", 16, 16, 1, 3, grouped=True)


def chain(func, plan, marks, launches=1, **sizes):
    return Kind(func, None, tuple(marks.split("; ")), launches, Attention(plan), sizes)


@T.prim_func
def masked_by_arrays(
    X: T.Buffer((72, 16), "float16"),
    Bias: T.Buffer((40, 72), "float16"),
    Keep: T.Buffer((72,), "bool"),
    Out: T.Buffer((1, 1, 40, 16), "float16"),
):
    Max = T.alloc_buffer((1, 1, 40))
    Sum = T.alloc_buffer((1, 1, 40))
    Mixed = T.alloc_buffer((1, 1, 40, 16))
    attend(
        (1, 1, 40, 72, 16, 16),
        "float16",
        *[lambda b, h, i, k: X[i, k]] * 3,
        lambda dot, b, h, i, j: T.if_then_else(Keep[j], dot * 0.1 + T.float32(Bias[i, j]), T.float32("-inf")),
        Max,
        Sum,
        Mixed,
    )
    for i, f in T.grid(40, 16):
        Out[0, 0, i, f] = Mixed[0, 0, i, f]


KINDS = {
    "ping_pong": chain(
        ops.attention(1, 2, 140, 140, 16, causal=True),
        TURNS,
        "turn_phase; counted; lr_wgmma_set; lr_wgmma_registers; lr_copy<8, 16>",
    ),
    "any_size": chain(
        ops.attention(None, 2, None, None, 24, "bfloat16", key_heads=1, layout="BSHD", causal=True, lse=True),
        ALONE,
        "lr_copy_box",
        batch=1,
        queries=70,
        keys=100,
    ),
    "wgmma_without_tma": chain(
        ops.attention(1, 1, 60, 70, 20, alibi=True, soft_cap=3.0),
        replace(ALONE, bulk=False),
        "lr_wgmma_registers; lr_copy_async_or_zero<8>",
    ),
    "lengths": chain(ops.attention(2, 1, 20, 70, 16, lengths=True), ALONE, "lr_copy_box; Lengths["),
    "arrays": chain(masked_by_arrays, replace(ALONE, staged=True), "Bias_full; Keep_local"),
    "mma": chain(ops.attention(1, 1, 70, 70, 16, causal=True), MMA, "lr_pack_fragment; lr_mma_f16"),
    "split_keys": chain(ops.attention(1, 4, 1, 90, 16, key_heads=2), replace(FEW, splits=3), "lr_mma", 2),
    "paged": chain(ops.paged_attention(2, 2, 1, 3, 16, page_size=8, pool=3, key_heads=1), FEW, "&K[; Table["),
    "float32": chain(
        ops.attention(1, 1, 40, 50, 8, "float32", causal=True), AttentionPlan("fma", 32, 16, 2), "__syncwarp"
    ),
    "argmin": chain(nearest_centroid(70, 70, 16), ALONE, "lr_wgmma_set", 2),
    "deep": chain(linear_cross_entropy(40, 72, 100), replace(ALONE, depth=32, splits=2), "wait<1>", 2),
}
