# Bulk copies feed wgmma; bias and SiLU are fused into stores of 16 bytes.
# rules: [Matmul(ProductPlan("wgmma", 64, 64, 64, (4, 1), 3, bulk=True, teams=2, chunk=64))]
# sizes: m=70
@T.prim_func
def matmul_wgmma(
    A_handle: T.handle,
    B: T.Buffer((128, 136), "float16"),
    Bias: T.Buffer((128,), "float16"),
    Y_handle: T.handle,
):
    m = T.int64()
    A = T.match_buffer(A_handle, (m, 136), "float16")
    Y = T.match_buffer(Y_handle, (m, 128), "float16")
    C = T.alloc_buffer((m, 128), "float32")
    for i_, j_, r_ in T.grid(m, 128, 136):
        with T.block("product"):
            i, j, r = T.axis.remap("SSR", [i_, j_, r_])
            with T.init():
                C[i, j] = 0.0
            C[i, j] = C[i, j] + T.Cast("float32", A[i, r]) * T.Cast("float32", B[j, r])
    for i_, j_ in T.grid(m, 128):
        with T.block("epilogue"):
            i, j = T.axis.remap("SS", [i_, j_])
            Y[i, j] = T.Cast("float16", (C[i, j] + T.Cast("float32", Bias[j])) * T.sigmoid(C[i, j] + T.Cast("float32", Bias[j])))


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def matmul_wgmma(
    A_handle: T.handle,
    B: T.Buffer((128, 136), "float16"),
    Bias: T.Buffer((128,), "float16"),
    Y_handle: T.handle,
):
    T.func_attr({"tir.is_scheduled": True})
    m = T.int64()
    A = T.match_buffer(A_handle, (m, 136), "float16")
    Y = T.match_buffer(Y_handle, (m, 128), "float16")
    A_shared = T.alloc_buffer(((m + 63) // 64 * 2, 3, 64, 64), "float16", scope="shared")
    B_shared = T.alloc_buffer(((m + 63) // 64 * 2, 3, 64, 64), "float16", scope="shared")
    C_local = T.alloc_buffer(((m + 63) // 64 * 2, 4, 32, 1, 8, 2, 2), "float32", scope="local")
    C_shared = T.alloc_buffer(((m + 63) // 64 * 2, 4, 1, 1, 16, 64), "float32", scope="shared")
    Bias_local = T.alloc_buffer(((m + 63) // 64 * 2, 4, 32, 8), "float16", scope="local")
    for tile in T.thread_binding((m + 63) // 64 * 2, thread="blockIdx.x", annotations={"persistent_blocks": 132, "teams": 2}):
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for element in T.vectorized(8):
                    with T.block("Bias_local"):
                        vtile, vwarp, vlane, velement = T.axis.remap("SSSS", [tile, warp, lane, element])
                        Bias_local[vtile, vwarp, vlane, velement] = Bias[vtile % 2 * 64 + vlane % 8 * 8 + velement]
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(1):
                    for j in T.unroll(8):
                        for h in T.unroll(2):
                            for e in T.unroll(2):
                                with T.block("product_init"):
                                    vtile, vwarp, vlane, vi, vj, vh, ve = T.axis.remap("SSSSSSS", [tile, warp, lane, i, j, h, e])
                                    C_local[vtile, vwarp, vlane, vi, vj, vh, ve] = 0.0
        for step in T.serial(3, annotations={"pipeline_stages": 3, "swizzle": 1}):
            for row in T.serial(64, annotations={"tensorize": "cp.async.bulk.tensor"}):
                for k in range(64):
                    with T.block("A_shared"):
                        vtile, vstep, vrow, vk = T.axis.remap("SSSS", [tile, step, row, k])
                        A_shared[vtile, vstep, vrow, vk] = T.if_then_else(vstep * 64 + vk < 136 and vtile // 2 * 64 + vrow < m, A[vtile // 2 * 64 + vrow, vstep * 64 + vk], T.float16(0))
            for column in T.serial(64, annotations={"tensorize": "cp.async.bulk.tensor"}):
                for k in range(64):
                    with T.block("B_shared"):
                        vtile, vstep, vcolumn, vk = T.axis.remap("SSSS", [tile, step, column, k])
                        B_shared[vtile, vstep, vcolumn, vk] = T.if_then_else(vstep * 64 + vk < 136, B[vtile % 2 * 64 + vcolumn, vstep * 64 + vk], T.float16(0))
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for slab in T.unroll(4):
                        for i in T.unroll(1):
                            for j in T.unroll(8, annotations={"tensorize": "wgmma"}):
                                for h, e, k in T.grid(2, 2, 16):
                                    with T.block("product"):
                                        vtile, vstep, vwarp, vlane, vslab, vi, vj, vh, ve, vk = T.axis.remap("SRSSRSSSSR", [tile, step, warp, lane, slab, i, j, h, e, k])
                                        C_local[vtile, vwarp, vlane, vi, vj, vh, ve] = C_local[vtile, vwarp, vlane, vi, vj, vh, ve] + T.Cast("float32", A_shared[vtile, vstep, vwarp * 16 + vh * 8 + vlane // 4, vslab * 16 + vk]) * T.Cast("float32", B_shared[vtile, vstep, vj * 8 + vlane % 4 * 2 + ve, vslab * 16 + vk])
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for chunk in T.unroll(1):
                for i in T.unroll(1, annotations={"in_order": 1, "swizzle": 1}):
                    for lane in T.thread_binding(32, thread="threadIdx.x"):
                        for j in T.unroll(8):
                            for h in T.unroll(2):
                                for e in T.vectorized(2):
                                    with T.block("C_shared"):
                                        vtile, vwarp, vchunk, vi = T.axis.remap("SSSS", [tile, warp, chunk, i])
                                        vrow = T.axis.spatial(16, h * 8 + lane // 4)
                                        vcolumn = T.axis.spatial(64, j * 8 + lane % 4 * 2 + e)
                                        C_shared[vtile, vwarp, vchunk, vi, vrow, vcolumn] = C_local[vtile, vwarp, vrow % 8 * 4 + vcolumn // 2 % 4, 0, vcolumn // 8, vrow // 8, vcolumn % 2]
                    for lane in T.thread_binding(32, thread="threadIdx.x"):
                        for turn in T.unroll(4):
                            for element in T.vectorized(8):
                                with T.block("product_store"):
                                    vtile, vwarp, vchunk, vi, vlane, vturn, velement = T.axis.remap("SSSSSSS", [tile, warp, chunk, i, lane, turn, element])
                                    T.where(tile // 2 * 64 + warp * 16 + turn * 4 + lane // 8 < m)
                                    c: T.float32 = C_shared[vtile, vwarp, 0, 0, vturn * 4 + vlane // 8, vlane % 8 * 8 + velement]
                                    Y[vtile // 2 * 64 + vwarp * T.int64(16) + vturn * T.int64(4) + vlane // T.int64(8), T.Cast("int32", vtile % 2 * 64 + vlane % 8 * 8 + velement)] = T.Cast("float16", (c + T.Cast("float32", Bias_local[vtile, vwarp, vlane, velement])) * T.fast_reciprocal_ftz(1.0 + T.fast_exp(-(c + T.Cast("float32", Bias_local[vtile, vwarp, vlane, velement])))))
