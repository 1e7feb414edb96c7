# Two products of different widths and epilogues become one, over their padded features.
# rules: [CombineParallelBatchMatmul(ProductPlan("wgmma", 64, 32, 64, (4, 1), 2, bulk=True))]
@T.prim_func
def combined_widths(
    X: T.Buffer((64, 128), "float16"),
    WQ: T.Buffer((40, 128), "float16"),
    BQ: T.Buffer((40,), "float16"),
    WK: T.Buffer((64, 128), "float16"),
    BK: T.Buffer((64,), "float16"),
    Q: T.Buffer((64, 40), "float16"),
    K: T.Buffer((64, 64), "float16"),
):
    PQ = T.alloc_buffer((64, 40), "float32")
    PK = T.alloc_buffer((64, 64), "float32")
    for i_, j_, r_ in T.grid(64, 40, 128):
        with T.block("product_Q"):
            i, j, r = T.axis.remap("SSR", [i_, j_, r_])
            with T.init():
                PQ[i, j] = 0.0
            PQ[i, j] = PQ[i, j] + T.Cast("float32", X[i, r]) * T.Cast("float32", WQ[j, r])
    for i_, j_ in T.grid(64, 40):
        with T.block("epilogue_Q"):
            i, j = T.axis.remap("SS", [i_, j_])
            Q[i, j] = T.Cast("float16", PQ[i, j] + T.Cast("float32", BQ[j]))
    for i_, j_, r_ in T.grid(64, 64, 128):
        with T.block("product_K"):
            i, j, r = T.axis.remap("SSR", [i_, j_, r_])
            with T.init():
                PK[i, j] = 0.0
            PK[i, j] = PK[i, j] + T.Cast("float32", X[i, r]) * T.Cast("float32", WK[j, r])
    for i_, j_ in T.grid(64, 64):
        with T.block("epilogue_K"):
            i, j = T.axis.remap("SS", [i_, j_])
            K[i, j] = T.Cast("float16", T.max(PK[i, j] + T.Cast("float32", BK[j]), 0.0))


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def combined_widths(
    X: T.Buffer((64, 128), "float16"),
    WQ: T.Buffer((40, 128), "float16"),
    BQ: T.Buffer((40,), "float16"),
    WK: T.Buffer((64, 128), "float16"),
    BK: T.Buffer((64,), "float16"),
    Q: T.Buffer((64, 40), "float16"),
    K: T.Buffer((64, 64), "float16"),
):
    T.func_attr({"tir.is_scheduled": True})
    X_shared = T.alloc_buffer((4, 2, 64, 64), "float16", scope="shared")
    WQ_shared = T.alloc_buffer((4, 2, 32, 64), "float16", scope="shared")
    Combined_local = T.alloc_buffer((4, 4, 32, 1, 4, 2, 2), "float32", scope="local")
    Combined_shared = T.alloc_buffer((4, 4, 1, 1, 16, 32), "float32", scope="shared")
    BQ_local = T.alloc_buffer((4, 4, 32, 8), "float16", scope="local")
    BK_local = T.alloc_buffer((4, 4, 32, 8), "float16", scope="local")
    for tile in T.thread_binding(4, thread="blockIdx.x", annotations={"persistent_blocks": 132}):
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for element in T.vectorized(8):
                    with T.block("BK_local"):
                        vtile, vwarp, vlane, velement = T.axis.remap("SSSS", [tile, warp, lane, element])
                        T.where(tile * 32 >= 64)
                        BK_local[vtile, vwarp, vlane, velement] = BK[vtile * 32 + vlane % 4 * 8 + velement - 64]
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for element in T.vectorized(8):
                    with T.block("BQ_local"):
                        vtile, vwarp, vlane, velement = T.axis.remap("SSSS", [tile, warp, lane, element])
                        T.where(tile * 32 + lane % 4 * 8 < 40)
                        BQ_local[vtile, vwarp, vlane, velement] = BQ[vtile * 32 + vlane % 4 * 8 + velement]
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(1):
                    for j in T.unroll(4):
                        for h in T.unroll(2):
                            for e in T.unroll(2):
                                with T.block("combined_init"):
                                    vtile, vwarp, vlane, vi, vj, vh, ve = T.axis.remap("SSSSSSS", [tile, warp, lane, i, j, h, e])
                                    Combined_local[vtile, vwarp, vlane, vi, vj, vh, ve] = 0.0
        for step in T.serial(2, annotations={"pipeline_stages": 2, "swizzle": 1}):
            for row in T.serial(64, annotations={"tensorize": "cp.async.bulk.tensor"}):
                for k in range(64):
                    with T.block("X_shared"):
                        vtile, vstep, vrow, vk = T.axis.remap("SSSS", [tile, step, row, k])
                        X_shared[vtile, vstep, vrow, vk] = X[vrow, vstep * 64 + vk]
            for column in T.serial(32, annotations={"tensorize": "cp.async.bulk.tensor"}):
                for k in range(64):
                    with T.block("WQ_shared"):
                        vtile, vstep, vcolumn, vk = T.axis.remap("SSSS", [tile, step, column, k])
                        WQ_shared[vtile, vstep, vcolumn, vk] = T.if_then_else(vtile * 32 < 64, T.if_then_else(vtile * 32 + vcolumn < 40, WQ[vtile * 32 + vcolumn, vstep * 64 + vk], T.float16(0)), WK[vtile * 32 + vcolumn - 64, vstep * 64 + vk])
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for slab in T.unroll(4):
                        for i in T.unroll(1):
                            for j in T.unroll(4, annotations={"tensorize": "wgmma"}):
                                for h, e, k in T.grid(2, 2, 16):
                                    with T.block("combined"):
                                        vtile, vstep, vwarp, vlane, vslab, vi, vj, vh, ve, vk = T.axis.remap("SRSSRSSSSR", [tile, step, warp, lane, slab, i, j, h, e, k])
                                        Combined_local[vtile, vwarp, vlane, vi, vj, vh, ve] = Combined_local[vtile, vwarp, vlane, vi, vj, vh, ve] + T.Cast("float32", X_shared[vtile, vstep, vwarp * 16 + vh * 8 + vlane // 4, vslab * 16 + vk]) * T.Cast("float32", WQ_shared[vtile, vstep, vj * 8 + vlane % 4 * 2 + ve, vslab * 16 + vk])
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for chunk in T.unroll(1):
                for i in T.unroll(1, annotations={"in_order": 1, "swizzle": 1}):
                    for lane in T.thread_binding(32, thread="threadIdx.x"):
                        for j in T.unroll(4):
                            for h in T.unroll(2):
                                for e in T.vectorized(2):
                                    with T.block("Combined_shared"):
                                        vtile, vwarp, vchunk, vi = T.axis.remap("SSSS", [tile, warp, chunk, i])
                                        vrow = T.axis.spatial(16, h * 8 + lane // 4)
                                        vcolumn = T.axis.spatial(32, j * 8 + lane % 4 * 2 + e)
                                        Combined_shared[vtile, vwarp, vchunk, vi, vrow, vcolumn] = Combined_local[vtile, vwarp, vrow % 8 * 4 + vcolumn // 2 % 4, 0, vcolumn // 8, vrow // 8, vcolumn % 2]
                    for lane in T.thread_binding(32, thread="threadIdx.x"):
                        for turn in T.unroll(2):
                            for element in T.vectorized(8):
                                with T.block("product_K"):
                                    vtile, vwarp, vchunk, vi, vlane, vturn, velement = T.axis.remap("SSSSSSS", [tile, warp, chunk, i, lane, turn, element])
                                    T.where(tile * 32 >= 64)
                                    combined: T.float32 = Combined_shared[vtile, vwarp, 0, 0, vturn * 8 + vlane // 4, vlane % 4 * 8 + velement]
                                    K[vwarp * 16 + vturn * 8 + vlane // 4, vtile * 32 + vlane % 4 * 8 + velement - 64] = T.Cast("float16", T.max(combined + T.Cast("float32", BK_local[vtile, vwarp, vlane, velement]), 0.0))
                    for lane in T.thread_binding(32, thread="threadIdx.x"):
                        for turn in T.unroll(2):
                            for element in T.vectorized(8):
                                with T.block("product_Q"):
                                    vtile, vwarp, vchunk, vi, vlane, vturn, velement = T.axis.remap("SSSSSSS", [tile, warp, chunk, i, lane, turn, element])
                                    T.where(tile * 32 + lane % 4 * 8 < 40)
                                    combined: T.float32 = Combined_shared[vtile, vwarp, 0, 0, vturn * 8 + vlane // 4, vlane % 4 * 8 + velement]
                                    Q[vwarp * 16 + vturn * 8 + vlane // 4, vtile * 32 + vlane % 4 * 8 + velement] = T.Cast("float16", combined + T.Cast("float32", BQ_local[vtile, vwarp, vlane, velement]))
