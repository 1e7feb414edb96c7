# A tile has two groups side by side, so TMA's rows are twice as long. Each is a wgmma of its own.
# rules: [Conv2d(ProductPlan("wgmma", 64, 32, 32, (4, 1), 2, bulk=True, window=1, groups=2))]
@T.prim_func
def conv1d_groups(
    X: T.Buffer((1, 9, 32), "float16"),
    W: T.Buffer((32, 3, 16), "float16"),
    Y: T.Buffer((1, 9, 32), "float32"),
):
    for b_, x_, f_, c_, s_ in T.grid(1, 9, 32, 16, 3):
        with T.block("conv"):
            b, x, f, c, s = T.axis.remap("SSSRR", [b_, x_, f_, c_, s_])
            with T.init():
                Y[b, x, f] = 0.0
            Y[b, x, f] = Y[b, x, f] + T.Cast("float32", T.if_then_else(0 <= x + s - 1 and x + s - 1 < 9, X[b, x + s - 1, f // 16 * 16 + c], T.float16(0))) * T.Cast("float32", W[f, s, c])


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def conv1d_groups(
    X: T.Buffer((1, 9, 32), "float16"),
    W: T.Buffer((32, 3, 16), "float16"),
    Y: T.Buffer((1, 9, 32), "float32"),
):
    T.func_attr({"tir.is_scheduled": True})
    X_shared = T.alloc_buffer((1, 3, 64, 32), "float16", scope="shared")
    W_shared = T.alloc_buffer((1, 3, 32, 16), "float16", scope="shared")
    Y_global_local = T.alloc_buffer((1, 4, 32, 1, 1, 2, 2, 2, 2), "float32", scope="local")
    Y_global_shared = T.alloc_buffer((1, 4, 1, 1, 16, 32), "float32", scope="shared")
    for tile in T.thread_binding(1, thread="blockIdx.x", annotations={"persistent_blocks": 132}):
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(1):
                    for j in T.unroll(4):
                        for h in T.unroll(2):
                            for e in T.unroll(2):
                                with T.block("conv_init"):
                                    vtile, vwarp, vlane, vslab = T.axis.remap("SSSS", [tile, warp, lane, i])
                                    vi = T.axis.spatial(1, 0)
                                    vgroup = T.axis.spatial(2, j // 2)
                                    vj = T.axis.spatial(2, j % 2)
                                    vh, ve = T.axis.remap("SS", [h, e])
                                    Y_global_local[vtile, vwarp, vlane, vslab, vi, vgroup, vj, vh, ve] = 0.0
        for step in T.serial(3, annotations={"pipeline_stages": 2, "swizzle": 1}):
            for row in T.serial(64, annotations={"tensorize": "cp.async.bulk.tensor"}):
                for span in range(32):
                    with T.block("X_shared"):
                        vtile, vstep, vrow, vspan = T.axis.remap("SSSS", [tile, step, row, span])
                        X_shared[vtile, vstep, vrow, vspan] = T.if_then_else(0 <= vstep + vrow - 1 and vstep + vrow - 1 < 9, X[0, vstep + vrow - 1, vspan], T.float16(0))
            for span in T.serial(32, annotations={"tensorize": "cp.async.bulk.tensor"}):
                for k in range(16):
                    with T.block("W_shared"):
                        vtile, vstep, vspan, vk = T.axis.remap("SSSS", [tile, step, span, k])
                        W_shared[vtile, vstep, vspan, vk] = W[vspan, vstep, vk]
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for slab in T.unroll(1):
                        for i in T.unroll(1):
                            for group in T.unroll(2):
                                for j in T.unroll(2, annotations={"tensorize": "wgmma"}):
                                    for h, e, k in T.grid(2, 2, 16):
                                        with T.block("conv"):
                                            vtile, vstep, vwarp, vlane, vslab, vi, vgroup, vj, vh, ve, vk = T.axis.remap("SRSSSSSSSSR", [tile, step, warp, lane, slab, i, group, j, h, e, k])
                                            Y_global_local[vtile, vwarp, vlane, vslab, vi, vgroup, vj, vh, ve] = Y_global_local[vtile, vwarp, vlane, vslab, vi, vgroup, vj, vh, ve] + T.Cast("float32", X_shared[0, vstep, vwarp * 16 + vh * 8 + vlane // 4, vgroup * 16 + vk]) * T.Cast("float32", W_shared[0, vstep, vgroup * 16 + vj * 8 + vlane % 4 * 2 + ve, vk])
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for chunk in T.unroll(1):
                for i in T.unroll(1, annotations={"in_order": 1, "swizzle": 1}):
                    for lane in T.thread_binding(32, thread="threadIdx.x"):
                        for j in T.unroll(4):
                            for h in T.unroll(2):
                                for e in T.vectorized(2):
                                    with T.block("Y_global_shared"):
                                        vtile, vwarp, vchunk, vi = T.axis.remap("SSSS", [tile, warp, chunk, i])
                                        vrow = T.axis.spatial(16, h * 8 + lane // 4)
                                        vcolumn = T.axis.spatial(32, j * 8 + lane % 4 * 2 + e)
                                        Y_global_shared[vtile, vwarp, vchunk, vi, vrow, vcolumn] = Y_global_local[0, vwarp, vrow % 8 * 4 + vcolumn // 2 % 4, 0, 0, vcolumn // 16, vcolumn // 8 % 2, vrow // 8, vcolumn % 2]
                    for lane in T.thread_binding(32, thread="threadIdx.x"):
                        for turn in T.unroll(4):
                            for element in T.vectorized(4):
                                with T.block("conv_store"):
                                    vtile, vwarp, vchunk, vi = T.axis.remap("SSSS", [tile, warp, chunk, i])
                                    vrow = T.axis.spatial(16, turn * 4 + lane // 8)
                                    vcolumn = T.axis.spatial(32, lane % 8 * 4 + element)
                                    T.where(warp * 16 + turn * 4 + lane // 8 < 9)
                                    y_global: T.float32 = Y_global_shared[0, vwarp, 0, 0, vrow, vcolumn]
                                    Y[0, vwarp * 16 + vrow, vcolumn] = y_global
