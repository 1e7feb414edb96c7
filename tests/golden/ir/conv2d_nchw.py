# Channels first: the filters are the rows, and the pixels the columns.
# rules: [Conv2d(ProductPlan("fma", 16, 64, 16, (1, 4), 2, chunk=0))]
# target: sm_80
@T.prim_func
def conv2d_nchw(
    X: T.Buffer((2, 3, 7, 7), "float32"),
    W: T.Buffer((16, 3, 3, 3), "float32"),
    Bias: T.Buffer((16,), "float32"),
    Skip: T.Buffer((1, 16, 1, 1), "float32"),
    Y: T.Buffer((2, 16, 7, 7), "float32"),
):
    Pad = T.alloc_buffer((2, 3, 9, 9), "float32")
    Conv = T.alloc_buffer((2, 16, 7, 7), "float32")
    for b_, f_, y_, x_ in T.grid(2, 3, 9, 9):
        with T.block("pad"):
            b, f, y, x = T.axis.remap("SSSS", [b_, f_, y_, x_])
            Pad[b, f, y, x] = T.if_then_else(1 <= y and y < 8 and 1 <= x and x < 8, X[b, f, y - 1, x - 1], 0.0)
    for b_, f_, y_, x_, r_, s_, c_ in T.grid(2, 16, 7, 7, 3, 3, 3):
        with T.block("conv"):
            b, f, y, x, r, s, c = T.axis.remap("SSSSRRR", [b_, f_, y_, x_, r_, s_, c_])
            with T.init():
                Conv[b, f, y, x] = 0.0
            Conv[b, f, y, x] = Conv[b, f, y, x] + Pad[b, c, y + r, x + s] * W[f, c, r, s]
    for b_, f_, y_, x_ in T.grid(2, 16, 7, 7):
        with T.block("epilogue"):
            b, f, y, x = T.axis.remap("SSSS", [b_, f_, y_, x_])
            Y[b, f, y, x] = (Conv[b, f, y, x] + Bias[f] + Skip[0, f, 0, 0]) * T.sigmoid(Conv[b, f, y, x] + Bias[f] + Skip[0, f, 0, 0])


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def conv2d_nchw(
    X: T.Buffer((2, 3, 7, 7), "float32"),
    W: T.Buffer((16, 3, 3, 3), "float32"),
    Bias: T.Buffer((16,), "float32"),
    Skip: T.Buffer((1, 16, 1, 1), "float32"),
    Y: T.Buffer((2, 16, 7, 7), "float32"),
):
    T.func_attr({"tir.is_scheduled": True})
    X_shared = T.alloc_buffer((2, 2, 16, 64), "float32", scope="shared")
    W_shared = T.alloc_buffer((2, 2, 16, 16), "float32", scope="shared")
    Conv_local = T.alloc_buffer((2, 4, 32, 4, 1, 1, 2), "float32", scope="local")
    X_local = T.alloc_buffer((2, 2, 4, 32, 4, 4, 1, 2), "float32", scope="local")
    W_local = T.alloc_buffer((2, 2, 4, 32, 4, 4, 1, 4), "float32", scope="local")
    for tile in T.thread_binding(2, thread="blockIdx.x"):
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(4):
                    for u in T.unroll(1):
                        for j in T.unroll(1):
                            for v in T.unroll(2):
                                with T.block("conv_init"):
                                    vtile, vwarp, vlane, vi, vu, vj, vv = T.axis.remap("SSSSSSS", [tile, warp, lane, i, u, j, v])
                                    Conv_local[vtile, vwarp, vlane, vi, vu, vj, vv] = 0.0
        for step in T.serial(2, annotations={"pipeline_stages": 2, "swizzle": 1}):
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for turn in T.unroll(8):
                        for element in T.serial(1, annotations={"tensorize": "cp.async"}):
                            with T.block("X_shared"):
                                vtile, vstep = T.axis.remap("SS", [tile, step])
                                vk = T.axis.spatial(16, turn * 2 + warp // 2)
                                vcolumn = T.axis.spatial(64, warp % 2 * 32 + lane)
                                X_shared[vtile, vstep, vk, vcolumn] = T.if_then_else(vstep * 16 + vk < 27 and 1 <= (vtile * 64 + vcolumn) // 7 % 7 + (vstep * 16 + vk) // 3 % 3 and (vtile * 64 + vcolumn) // 7 % 7 + (vstep * 16 + vk) // 3 % 3 < 8 and 1 <= (vtile * 64 + vcolumn) % 7 + (vstep * 16 + vk) % 3 and (vtile * 64 + vcolumn) % 7 + (vstep * 16 + vk) % 3 < 8 and (vtile * 64 + vcolumn) // 49 < 2, X[(vtile * 64 + vcolumn) // 49, (vstep * 16 + vk) // 9, (vtile * 64 + vcolumn) // 7 % 7 + (vstep * 16 + vk) // 3 % 3 - 1, (vtile * 64 + vcolumn) % 7 + (vstep * 16 + vk) % 3 - 1], 0.0)
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for turn in T.unroll(2):
                        for element in T.serial(1, annotations={"tensorize": "cp.async"}):
                            with T.block("W_shared"):
                                vtile, vstep = T.axis.remap("SS", [tile, step])
                                vrow = T.axis.spatial(16, turn * 8 + warp * 2 + lane // 16)
                                vk = T.axis.spatial(16, lane % 16)
                                W_shared[vtile, vstep, vrow, vk] = T.if_then_else(vstep * 16 + vk < 27, W[vrow, (vstep * 16 + vk) // 9, (vstep * 16 + vk) // 3 % 3, (vstep * 16 + vk) % 3], 0.0)
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for slab in T.unroll(4):
                        for k in T.unroll(4):
                            for j in T.unroll(1):
                                for v in T.vectorized(2):
                                    with T.block("X_local"):
                                        vtile, vstep, vwarp, vlane, vslab, vk, vj, vv = T.axis.remap("SSSSSSSS", [tile, step, warp, lane, slab, k, j, v])
                                        X_local[vtile, vstep, vwarp, vlane, vslab, vk, vj, vv] = X_shared[vtile, vstep, vslab * 4 + vk, vwarp * 16 + vlane % 8 * 2 + vv]
                        for i in T.unroll(4):
                            for u in T.unroll(1):
                                for k in T.vectorized(4):
                                    with T.block("W_local"):
                                        vtile, vstep, vwarp, vlane, vslab, vi, vu, vk = T.axis.remap("SSSSSSSS", [tile, step, warp, lane, slab, i, u, k])
                                        W_local[vtile, vstep, vwarp, vlane, vslab, vi, vu, vk] = W_shared[vtile, vstep, vi * 4 + vlane // 8, vslab * 4 + vk]
                        for k in T.unroll(4):
                            for i in T.unroll(4):
                                for u in T.unroll(1):
                                    for j in T.unroll(1):
                                        for v in T.unroll(2):
                                            with T.block("conv"):
                                                vtile, vstep, vwarp, vlane, vslab, vk, vi, vu, vj, vv = T.axis.remap("SRSSRRSSSS", [tile, step, warp, lane, slab, k, i, u, j, v])
                                                Conv_local[vtile, vwarp, vlane, vi, 0, 0, vv] = Conv_local[vtile, vwarp, vlane, vi, 0, 0, vv] + X_local[vtile, vstep, vwarp, vlane, vslab, vk, 0, vv] * W_local[vtile, vstep, vwarp, vlane, vslab, vi, 0, vk]
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(4):
                    for u in T.unroll(1):
                        for j in T.unroll(1):
                            for v in T.vectorized(2):
                                with T.block("conv_store"):
                                    vtile, vwarp, vlane, vi, vu, vj, vv = T.axis.remap("SSSSSSS", [tile, warp, lane, i, u, j, v])
                                    T.where(tile * 64 + warp * 16 + lane % 8 * 2 < 98)
                                    conv: T.float32 = Conv_local[vtile, vwarp, vlane, vi, vu, vj, vv]
                                    Y[(vtile * 64 + vwarp * 16 + vlane % 8 * 2 + vv) // 49, vi * 4 + vlane // 8, (vtile * 64 + vwarp * 16 + vlane % 8 * 2 + vv) // 7 % 7, (vtile * 64 + vwarp * 16 + vlane % 8 * 2 + vv) % 7] = (conv + Bias[vi * 4 + vlane // 8] + Skip[0, vi * 4 + vlane // 8, 0, 0]) * T.sigmoid(conv + Bias[vi * 4 + vlane // 8] + Skip[0, vi * 4 + vlane // 8, 0, 0])
