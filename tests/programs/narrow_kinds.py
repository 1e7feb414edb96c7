"""One small function for each kind of plan of products with 8-bit, 4-bit or tf32 operands."""

from dataclasses import replace

from programs.gemm_kinds import product
from programs.quantized import block_scaled, coded_weights, scaled

from looprules.rules import Matmul, ProductPlan

BULK = ProductPlan("wgmma", 64, 32, 64, (4, 1), 2, bulk=True)
MMA = ProductPlan("mma", 32, 32, 32, (2, 2), 2, chunk=0)
E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"

KINDS = {
    "int8": product(scaled(40, 24, 80, "int8", "uint8"), Matmul(BULK), "k32.s32.s8.u8; lr_copy_box"),
    "int8_turned": product(scaled(20, 24, 40, "int8", "int8", layout="tn"), Matmul(MMA), "lr_mma_s8"),
    "int8_scaled_inside": product(scaled(20, 24, 48, "int8", "int8", inside=True), Matmul(MMA), "int C_"),
    "float8": product(
        scaled(40, 24, 80, E4M3, E5M2),
        Matmul(replace(BULK, bulk_stores=True)),
        "k32.f32.e4m3.e5m2; _part_local",
    ),
    "float8_by_block": product(
        block_scaled(20, 40, 128, E4M3, 32), Matmul(replace(MMA, depth=64)), "lr_mma_e4m3"
    ),
    "int8_by_block": product(
        block_scaled(40, 40, 128, "int8", 64), Matmul(BULK), "k32.s32.s8.s8; _part_local"
    ),
    "tf32": product(
        scaled(40, 24, 20, "float32", "float32"), Matmul(replace(BULK, depth=8)), "k8.f32.tf32.tf32"
    ),
    "int4_weights": product(coded_weights(20, 72, 128), Matmul(BULK), "lr_wgmma_registers; lr_mul_pairs"),
    "unrounded_weights": product(
        coded_weights(20, 72, 128, rounded=False), Matmul(BULK), "lr_wgmma_registers_set; Scale_local"
    ),
    "rounded_weights": product(
        coded_weights(130, 136, 64, rounded=False), Matmul(BULK), "lr_wgmma_registers<half; lr_mul_pairs"
    ),
    "int8_weights": product(
        coded_weights(20, 80, 80, "bfloat16", bits=8, group=0, across=True), Matmul(BULK), "lr_sub_pairs"
    ),
    "int8_by_int4": product(
        coded_weights(20, 72, 128, "int8"), Matmul(BULK), "lr_wgmma_registers<signed char"
    ),
}
