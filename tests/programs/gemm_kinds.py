"""One small function for each kind of plan of the rules for products."""

from dataclasses import replace

from programs.gemms import branches, conv2d, dequantized, dropout, gate_and_up, keys, matmul, projection
from programs.kinds import Kind

from looprules.rules import CombineParallelBatchMatmul, Conv2d, Matmul, ProductPlan

BULK = ProductPlan("wgmma", 64, 64, 64, (4, 1), 3, bulk=True)
MMA = ProductPlan("mma", 64, 64, 32, (2, 2), 3)
FMA = ProductPlan("fma", 32, 64, 16, (2, 2), 3, chunk=0)


def product(func, forced, marks, sizes=None, launches=1):
    return Kind(func, None, tuple(marks.split("; ")), launches, forced, sizes or {})


KINDS = {
    "mma": product(
        matmul(70, 72, 104, activation="silu"), Matmul(MMA), "lr_mma_f16; lr_copy_async_or_zero<16>"
    ),
    "mma_transposed": product(
        matmul(72, 40, 40, "bfloat16", "tn", batch=2), Matmul(MMA), "lr_mma_bf16; lr_load_matrices<4, true>"
    ),
    "mma_any_size": product(matmul("m", "n", "k"), Matmul(MMA), "lr_mma_f16", {"m": 33, "n": 70, "k": 41}),
    "mma_few_rows": product(matmul(5, 200, 256, sums="float16"), None, "lr_mma_f16; lr_copy_box"),
    "wgmma": product(
        matmul(200, 264, 200, activation="gelu"),
        Matmul(ProductPlan("wgmma", 128, 256, 64, (8, 1), 3, bulk=True, chunk=64)),
        "m64n256k16; lr_copy_box; lr_set_registers",
    ),
    "wgmma_transposed": product(
        matmul(72, 136, 72, "bfloat16", "tn", batch=2), Matmul(replace(BULK, columns=128)), "128, true, true>"
    ),
    "wgmma_teams": product(matmul("m", 136, 200), Matmul(replace(BULK, teams=2)), "turn[", {"m": 150}),
    "bulk_stores": product(
        matmul("m", 200, 72, activation="gelu"),
        Matmul(ProductPlan("wgmma", 128, 192, 64, (4, 1), 2, True, 2, chunk=64, bulk_stores=True)),
        "lr_store_box; lr_wait_stores<1>",
        {"m": 270},
    ),
    "multicast": product(
        matmul(136, 136, 200, layout="tn"), Matmul(replace(BULK, cluster=(1, 2))), "lr_copy_box<2>"
    ),
    "wgmma_odd_pitch": product(
        matmul(67, 45, 133), Matmul(replace(BULK, bulk=False)), "lr_wgmma; lr_fence_async"
    ),
    "packed_odd_pitch": product(matmul(67, 45, 133), Matmul(BULK), "A_global_map; B_global_map", launches=3),
    "packed_heads": product(
        projection("b", "s", 2, 40), Matmul(BULK), "X_global_map", {"b": 3, "s": 37}, launches=2
    ),
    "packed_planes": product(
        conv2d(2, 9, 16, 32, 40, layout="nchw", weights="fcrs"),
        Conv2d(replace(BULK, depth=32, patch=(1, 8, 8))),
        "X_global_map; W_global_map",
        launches=3,
    ),
    "one_pixel_window": product(
        projection(2, 49, 1, 72, window=True),
        Matmul(replace(BULK, depth=32)),
        "W_map; Spread_shared",
    ),
    "transposed_store": product(
        projection(2, 64, 2, 72, keys_last=True), Matmul(BULK), "lr_copy<8, 16>(&Y[", launches=2
    ),
    "turned_sums": product(keys(2, 64, 72, 40), Matmul(replace(BULK, bulk_stores=True)), "lr_store_box"),
    "dropout": product(dropout(70, 72, 40), Matmul(BULK), "lr_copy<8, 8>(&Keep["),
    "dequantized": product(dequantized(70, 72, 128), None, "Codes_local"),
    "split": product(
        matmul(20, 40, 500, sums="float16"), Matmul(replace(MMA, splits=4)), "lr_mma", launches=2
    ),
    "fma": product(matmul(50, 72, 52, "float32"), Matmul(FMA), "lr_copy_async"),
    "fma_any_size": product(
        matmul("m", "n", "k", "float32", "tn"), Matmul(FMA), "lr_copy_async", {"m": 33, "n": 70, "k": 41}
    ),
    "fma_integers": product(matmul(40, 24, 36, "int8", "nn", sums="int32"), None, "int C_local"),
    "conv_boxes": product(conv2d(2, 9, 10, 32, 40), None, "lr_wgmma; lr_copy_box"),
    "conv_strided_boxes": product(
        conv2d(2, 11, 10, 64, 40, stride=2, skip="nf", weights="rscf"), None, "lr_copy_box"
    ),
    "conv_dilated_boxes": product(
        conv2d("n", 11, 10, 64, 16, dilation=2, pad=0, skip="f", skip_first=True),
        None,
        "lr_copy_box",
        {"n": 3},
    ),
    "conv_gathered": product(
        conv2d(2, 9, 10, 8, 24, stride=2), Conv2d(MMA), "lr_mma; lr_copy_async_or_zero<16>"
    ),
    "conv_three_channels": product(conv2d(1, 13, 14, 3, 16, window=7, stride=2, pad=3), None, "X_local"),
    "conv_nchw": product(
        conv2d(2, 9, 10, 6, 20, dtype="float32", layout="nchw", weights="fcrs"), None, "W_shared"
    ),
    "conv_depthwise": product(conv2d(2, 9, 10, 16, 16, groups=16, weights="rscf"), None, "X_local; W_local"),
    "conv_grouped": product(
        conv2d(2, 9, 10, 16, 8, groups=2, layout="nchw", weights="fcrs"), None, "Conv_local"
    ),
    "concatenated": product(branches(70, (64, 40, 72), 64), None, "WQ_map; WK_map; WV_map"),
    "concatenated_batches": product(
        branches(20, (32, 32), 40, batch=2), CombineParallelBatchMatmul(MMA), "lr_mma"
    ),
    "paired": product(gate_and_up(70, 72, 64), None, "Wg_map; Wu_map"),
}
