# The weight gradient of two groups is made as that of one. The epilogue keeps the sums within each group.
# rules: default_rules()
@T.prim_func
def conv1d_merged_groups(
    X: T.Buffer((2, 8, 16), "float16"),
    G: T.Buffer((2, 8, 16), "float16"),
    Y: T.Buffer((16, 3, 8), "float16"),
):
    Sums = T.alloc_buffer((16, 3, 8), "float32")
    for f_, s_, c_, b_, x_ in T.grid(16, 3, 8, 2, 8):
        with T.block("conv"):
            f, s, c, b, x = T.axis.remap("SSSRR", [f_, s_, c_, b_, x_])
            with T.init():
                Sums[f, s, c] = 0.0
            Sums[f, s, c] = Sums[f, s, c] + T.Cast("float32", T.if_then_else(0 <= x + s - 1 and x + s - 1 < 8, X[b, x + s - 1, f // 8 * 8 + c], T.float16(0))) * T.Cast("float32", G[b, x, f])
    for f_, s_, c_ in T.grid(16, 3, 8):
        with T.block("relu"):
            f, s, c = T.axis.remap("SSS", [f_, s_, c_])
            Y[f, s, c] = T.Cast("float16", T.max(Sums[f, s, c], 0.0))


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def conv1d_merged_groups(
    X: T.Buffer((2, 8, 16), "float16"),
    G: T.Buffer((2, 8, 16), "float16"),
    Y: T.Buffer((16, 3, 8), "float16"),
):
    T.func_attr({"tir.is_scheduled": True})
    X_shared = T.alloc_buffer((6, 1, 16, 32), "float16", scope="shared")
    G_shared = T.alloc_buffer((6, 1, 16, 64), "float16", scope="shared")
    Sums_global_global_local = T.alloc_buffer((6, 4, 32, 1, 1, 4, 2, 2), "float32", scope="local")
    Sums_global_global_shared = T.alloc_buffer((6, 4, 1, 1, 16, 32), "float32", scope="shared")
    for tile in T.thread_binding(6, thread="blockIdx.x", annotations={"persistent_blocks": 132}):
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(1):
                    for j in T.unroll(4):
                        for h in T.unroll(2):
                            for e in T.unroll(2):
                                with T.block("conv_init"):
                                    vtile, vwarp, vlane, vslab = T.axis.remap("SSSS", [tile, warp, lane, i])
                                    vi = T.axis.spatial(1, 0)
                                    vj, vh, ve = T.axis.remap("SSS", [j, h, e])
                                    Sums_global_global_local[vtile, vwarp, vlane, vslab, vi, vj, vh, ve] = 0.0
        for step in T.serial(1, annotations={"pipeline_stages": 8, "swizzle": 1}):
            for k in T.serial(16, annotations={"tensorize": "cp.async.bulk.tensor"}):
                for column in range(32):
                    with T.block("X_shared"):
                        vtile, vstep, vk, vcolumn = T.axis.remap("SSSS", [tile, step, k, column])
                        X_shared[vtile, vstep, vk, vcolumn] = T.if_then_else(vtile % 2 * 4 + vcolumn // 8 < 2 and 0 <= vtile // 2 + vk % 8 - 1 and vtile // 2 + vk % 8 - 1 < 8, X[vk // 8, vtile // 2 + vk % 8 - 1, vtile % 2 * 32 + vcolumn], T.float16(0))
            for k in T.serial(16, annotations={"tensorize": "cp.async.bulk.tensor"}):
                for row in range(64):
                    with T.block("G_shared"):
                        vtile, vstep, vk, vrow = T.axis.remap("SSSS", [tile, step, k, row])
                        G_shared[vtile, vstep, vk, vrow] = T.if_then_else(vrow // 8 < 2, G[vk // 8, vk % 8, vrow], T.float16(0))
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for slab in T.unroll(1):
                        for i in T.unroll(1):
                            for j in T.unroll(4, annotations={"tensorize": "wgmma"}):
                                for h, e, k in T.grid(2, 2, 16):
                                    with T.block("conv"):
                                        vtile, vstep, vwarp, vlane, vslab, vi, vj, vh, ve, vk = T.axis.remap("SRSSSSSSSR", [tile, step, warp, lane, slab, i, j, h, e, k])
                                        Sums_global_global_local[vtile, vwarp, vlane, vslab, vi, vj, vh, ve] = Sums_global_global_local[vtile, vwarp, vlane, vslab, vi, vj, vh, ve] + T.Cast("float32", X_shared[vtile, 0, vk, vj * 8 + vlane % 4 * 2 + ve]) * T.Cast("float32", G_shared[vtile, 0, vk, vwarp * 16 + vh * 8 + vlane // 4])
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for chunk in T.unroll(1):
                for i in T.unroll(1, annotations={"in_order": 1, "swizzle": 1}):
                    for lane in T.thread_binding(32, thread="threadIdx.x"):
                        for j in T.unroll(4):
                            for h in T.unroll(2):
                                for e in T.vectorized(2):
                                    with T.block("Sums_global_global_shared"):
                                        vtile, vwarp, vchunk, vi = T.axis.remap("SSSS", [tile, warp, chunk, i])
                                        vrow = T.axis.spatial(16, h * 8 + lane // 4)
                                        vcolumn = T.axis.spatial(32, j * 8 + lane % 4 * 2 + e)
                                        Sums_global_global_shared[vtile, vwarp, vchunk, vi, vrow, vcolumn] = Sums_global_global_local[vtile, vwarp, vrow % 8 * 4 + vcolumn // 2 % 4, 0, 0, vcolumn // 8, vrow // 8, vcolumn % 2]
                    for lane in T.thread_binding(32, thread="threadIdx.x"):
                        for turn in T.unroll(2):
                            for element in T.vectorized(8):
                                with T.block("relu"):
                                    vtile, vwarp, vchunk, vi = T.axis.remap("SSSS", [tile, warp, chunk, i])
                                    vrow = T.axis.spatial(16, turn * 8 + lane // 4)
                                    vcolumn = T.axis.spatial(32, lane % 4 * 8 + element)
                                    T.where(warp * 16 < 16 and tile % 2 * 32 + lane % 4 * 8 - turn * 8 >= 0 and tile % 2 * 32 + lane % 4 * 8 - turn * 8 < 8)
                                    sums_global_global: T.float32 = Sums_global_global_shared[vtile, vwarp, 0, 0, vrow, vcolumn]
                                    Y[vwarp * 16 + vrow, vtile // 2, vtile % 2 * 32 + vcolumn - vwarp * 16 - vrow // 8 * 8] = T.Cast("float16", T.max(sums_global_global, 0.0))
