# A ragged batch in bfloat16, both operands transposed: cp.async feeds mma.sync.
# rules: [Matmul(ProductPlan("mma", 64, 64, 32, (2, 2), 3, chunk=0))]
# target: sm_80
@T.prim_func
def matmul_mma_transposed(
    A: T.Buffer((2, 40, 72), "bfloat16"),
    B: T.Buffer((2, 40, 40), "bfloat16"),
    Bias: T.Buffer((40,), "bfloat16"),
    Y: T.Buffer((2, 72, 40), "bfloat16"),
):
    C = T.alloc_buffer((2, 72, 40), "float32")
    for b_, i_, j_, r_ in T.grid(2, 72, 40, 40):
        with T.block("product"):
            b, i, j, r = T.axis.remap("SSSR", [b_, i_, j_, r_])
            with T.init():
                C[b, i, j] = 0.0
            C[b, i, j] = C[b, i, j] + T.Cast("float32", A[b, r, i]) * T.Cast("float32", B[b, r, j])
    for b_, i_, j_ in T.grid(2, 72, 40):
        with T.block("epilogue"):
            b, i, j = T.axis.remap("SSS", [b_, i_, j_])
            Y[b, i, j] = T.Cast("bfloat16", 0.5 * (C[b, i, j] + T.Cast("float32", Bias[j])) * (1.0 + T.erf((C[b, i, j] + T.Cast("float32", Bias[j])) * 0.70710677)))


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def matmul_mma_transposed(
    A: T.Buffer((2, 40, 72), "bfloat16"),
    B: T.Buffer((2, 40, 40), "bfloat16"),
    Bias: T.Buffer((40,), "bfloat16"),
    Y: T.Buffer((2, 72, 40), "bfloat16"),
):
    T.func_attr({"tir.is_scheduled": True})
    A_shared = T.alloc_buffer((4, 2, 32, 64), "bfloat16", scope="shared")
    B_shared = T.alloc_buffer((4, 2, 32, 64), "bfloat16", scope="shared")
    C_local = T.alloc_buffer((4, 4, 32, 2, 4, 2, 2), "float32", scope="local")
    for tile in T.thread_binding(4, thread="blockIdx.x"):
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(2):
                    for j in T.unroll(4):
                        for h in T.unroll(2):
                            for e in T.unroll(2):
                                with T.block("product_init"):
                                    vtile, vwarp, vlane, vi, vj, vh, ve = T.axis.remap("SSSSSSS", [tile, warp, lane, i, j, h, e])
                                    C_local[vtile, vwarp, vlane, vi, vj, vh, ve] = 0.0
        for step in T.serial(2, annotations={"pipeline_stages": 3, "swizzle": 1}):
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for turn in T.unroll(2):
                        for element in T.serial(8, annotations={"tensorize": "cp.async"}):
                            with T.block("A_shared"):
                                vtile, vstep = T.axis.remap("SS", [tile, step])
                                vk = T.axis.spatial(32, turn * 16 + warp * 4 + lane // 8)
                                vrow = T.axis.spatial(64, lane % 8 * 8 + element)
                                A_shared[vtile, vstep, vk, vrow] = T.if_then_else(vstep * 32 + vk < 40 and vtile % 2 * 64 + vrow < 72, A[vtile // 2, vstep * 32 + vk, vtile % 2 * 64 + vrow], T.bfloat16(0))
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for turn in T.unroll(2):
                        for element in T.serial(8, annotations={"tensorize": "cp.async"}):
                            with T.block("B_shared"):
                                vtile, vstep = T.axis.remap("SS", [tile, step])
                                vk = T.axis.spatial(32, turn * 16 + warp * 4 + lane // 8)
                                vcolumn = T.axis.spatial(64, lane % 8 * 8 + element)
                                B_shared[vtile, vstep, vk, vcolumn] = T.if_then_else(vstep * 32 + vk < 40 and vcolumn < 40, B[vtile // 2, vstep * 32 + vk, vcolumn], T.bfloat16(0))
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for slab in T.unroll(2):
                        for i in T.unroll(2):
                            for j in T.unroll(4):
                                for h in T.serial(2, annotations={"tensorize": "mma.sync"}):
                                    for e, k in T.grid(2, 16):
                                        with T.block("product"):
                                            vtile, vstep, vwarp, vlane, vslab, vi, vj, vh, ve, vk = T.axis.remap("SRSSRSSSSR", [tile, step, warp, lane, slab, i, j, h, e, k])
                                            C_local[vtile, vwarp, vlane, vi, vj, vh, ve] = C_local[vtile, vwarp, vlane, vi, vj, vh, ve] + T.Cast("float32", A_shared[vtile, vstep, vslab * 16 + vk, vwarp // 2 * 32 + vi * 16 + vh * 8 + vlane // 4]) * T.Cast("float32", B_shared[vtile, vstep, vslab * 16 + vk, vwarp % 2 * 32 + vj * 8 + vlane % 4 * 2 + ve])
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(2):
                    for j in T.unroll(4):
                        for h in T.unroll(2):
                            for e in T.vectorized(2):
                                with T.block("product_store"):
                                    vtile, vwarp, vlane, vi, vj, vh, ve = T.axis.remap("SSSSSSS", [tile, warp, lane, i, j, h, e])
                                    T.where(warp % 2 * 32 + j * 8 < 40 and tile % 2 * 64 + warp // 2 * 32 + i * 16 + h * 8 < 72)
                                    c: T.float32 = C_local[vtile, vwarp, vlane, vi, vj, vh, ve]
                                    Y[vtile // 2, vtile % 2 * 64 + vwarp // 2 * 32 + vi * 16 + vh * 8 + vlane // 4, vwarp % 2 * 32 + vj * 8 + vlane % 4 * 2 + ve] = T.Cast("bfloat16", 0.5 * (c + T.Cast("float32", Bias[vwarp % 2 * 32 + vj * 8 + vlane % 4 * 2 + ve])) * T.fast_erfc((c + T.Cast("float32", Bias[vwarp % 2 * 32 + vj * 8 + vlane % 4 * 2 + ve])) * -0.70710677))
