# A transposed convolution of stride 2 is a product for each phase, which skips the taps that meet zeros.
# rules: [Conv2d(ProductPlan("wgmma", 64, 16, 16, (4, 1), 2, bulk=True, chunk=0, window=1))]
@T.prim_func
def conv1d_phases(
    G: T.Buffer((3, 6, 16), "float16"),
    W: T.Buffer((16, 3, 16), "float16"),
    Y: T.Buffer((3, 11, 16), "float32"),
):
    for b_, x_, c_, s_, f_ in T.grid(3, 11, 16, 3, 16):
        with T.block("spread"):
            b, x, c, s, f = T.axis.remap("SSSRR", [b_, x_, c_, s_, f_])
            with T.init():
                Y[b, x, c] = 0.0
            Y[b, x, c] += T.Cast(
                "float32",
                T.if_then_else(
                    x + 1 - s >= 0 and (x + 1 - s) % 2 == 0, G[b, (x + 1 - s) // 2, f], T.float16(0)
                ),
            ) * T.Cast("float32", W[f, s, c])


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def conv1d_phases(
    G: T.Buffer((3, 6, 16), "float16"),
    W: T.Buffer((16, 3, 16), "float16"),
    Y: T.Buffer((3, 11, 16), "float32"),
):
    T.func_attr({"tir.is_scheduled": True})
    G_shared = T.alloc_buffer((2, 3, 64, 16), "float16", scope="shared")
    W_shared = T.alloc_buffer((2, 3, 16, 16), "float16", scope="shared")
    Y_global_local = T.alloc_buffer((2, 4, 32, 1, 1, 2, 2, 2), "float32", scope="local")
    for tile in T.thread_binding(2, thread="blockIdx.x", annotations={"persistent_blocks": 131}):
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(1):
                    for j in T.unroll(2):
                        for h in T.unroll(2):
                            for e in T.unroll(2):
                                with T.block("spread_init"):
                                    vtile, vwarp, vlane, vslab = T.axis.remap("SSSS", [tile, warp, lane, i])
                                    vi = T.axis.spatial(1, 0)
                                    vj, vh, ve = T.axis.remap("SSS", [j, h, e])
                                    Y_global_local[vtile, vwarp, vlane, vslab, vi, vj, vh, ve] = 0.0
        for step in T.serial(3, annotations={"pipeline_stages": 2, "swizzle": 1}):
            if (tile - step + 1) % 2 == 0:
                for row in T.serial(64, annotations={"tensorize": "cp.async.bulk.tensor"}):
                    for k in range(16):
                        with T.block("G_shared"):
                            vtile, vstep, vrow, vk = T.axis.remap("SSSS", [tile, step, row, k])
                            G_shared[vtile, vstep, vrow, vk] = T.if_then_else(vrow % 6 * 2 + vtile - vstep + 1 >= 0 and (vtile - vstep + 1) % 2 == 0 and (vtile - vstep + 1) // 2 + vrow % 6 < 6 and vrow // 6 < 3, G[vrow // 6, (vtile - vstep + 1) // 2 + vrow % 6, vk], T.float16(0))
                for k in T.serial(16, annotations={"tensorize": "cp.async.bulk.tensor"}):
                    for column in range(16):
                        with T.block("W_shared"):
                            vtile, vstep, vk, vcolumn = T.axis.remap("SSSS", [tile, step, k, column])
                            W_shared[vtile, vstep, vk, vcolumn] = W[vk, vstep, vcolumn]
                for warp in T.thread_binding(4, thread="threadIdx.y"):
                    for lane in T.thread_binding(32, thread="threadIdx.x"):
                        for slab in T.unroll(1):
                            for i in T.unroll(1):
                                for j in T.unroll(2, annotations={"tensorize": "wgmma"}):
                                    for h, e, k in T.grid(2, 2, 16):
                                        with T.block("spread"):
                                            vwarp, vlane, vslab, vi, vj, vh, ve, vk = T.axis.remap("SSSSSSSR", [warp, lane, slab, i, j, h, e, k])
                                            Y_global_local[tile, vwarp, vlane, vslab, vi, vj, vh, ve] = Y_global_local[tile, vwarp, vlane, vslab, vi, vj, vh, ve] + T.Cast("float32", G_shared[tile, step, vwarp * 16 + vh * 8 + vlane // 4, vk]) * T.Cast("float32", W_shared[tile, step, vk, vj * 8 + vlane % 4 * 2 + ve])
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(1):
                    for j in T.unroll(2):
                        for h in T.unroll(2):
                            for e in T.vectorized(2):
                                with T.block("Y_global"):
                                    vtile, vwarp, vlane, vslab = T.axis.remap("SSSS", [tile, warp, lane, i])
                                    vi = T.axis.spatial(1, 0)
                                    vj, vh, ve = T.axis.remap("SSS", [j, h, e])
                                    T.where(warp * 16 + h * 8 + lane // 4 < 18 and (warp * 16 + h * 8 + lane // 4) % 6 * 2 + tile < 11)
                                    y_global: T.float32 = Y_global_local[vtile, vwarp, vlane, vslab, vi, vj, vh, ve]
                                    Y[(vwarp * 64 + vh * 32 + vlane) // 24, (vwarp * 16 + vh * 8 + vlane // 4) % 6 * 2 + vtile, vj * 8 + vlane % 4 * 2 + ve] = y_global
