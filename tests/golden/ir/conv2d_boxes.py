# Stride and padding are folded into bulk copies of boxes of pixels; the residual is one for each image.
# rules: [Conv2d(ProductPlan("wgmma", 64, 32, 32, (4, 1), 4, bulk=True, patch=(1, 8, 8)))]
@T.prim_func
def conv2d_boxes(
    X: T.Buffer((2, 15, 15, 32), "float16"),
    W: T.Buffer((32, 3, 3, 32), "float16"),
    Bias: T.Buffer((32,), "float16"),
    Skip: T.Buffer((2, 1, 1, 32), "float16"),
    Y: T.Buffer((2, 8, 8, 32), "float16"),
):
    Pad = T.alloc_buffer((2, 17, 17, 32), "float16")
    Conv = T.alloc_buffer((2, 8, 8, 32), "float32")
    for b_, y_, x_, f_ in T.grid(2, 17, 17, 32):
        with T.block("pad"):
            b, y, x, f = T.axis.remap("SSSS", [b_, y_, x_, f_])
            Pad[b, y, x, f] = T.if_then_else(1 <= y and y < 16 and 1 <= x and x < 16, X[b, y - 1, x - 1, f], T.float16(0))
    for b_, y_, x_, f_, r_, s_, c_ in T.grid(2, 8, 8, 32, 3, 3, 32):
        with T.block("conv"):
            b, y, x, f, r, s, c = T.axis.remap("SSSSRRR", [b_, y_, x_, f_, r_, s_, c_])
            with T.init():
                Conv[b, y, x, f] = 0.0
            Conv[b, y, x, f] = Conv[b, y, x, f] + T.Cast("float32", Pad[b, y * 2 + r, x * 2 + s, c]) * T.Cast("float32", W[f, r, s, c])
    for b_, y_, x_, f_ in T.grid(2, 8, 8, 32):
        with T.block("epilogue"):
            b, y, x, f = T.axis.remap("SSSS", [b_, y_, x_, f_])
            Y[b, y, x, f] = T.Cast("float16", (Conv[b, y, x, f] + T.Cast("float32", Bias[f])) * T.sigmoid(Conv[b, y, x, f] + T.Cast("float32", Bias[f])) + T.Cast("float32", Skip[b, 0, 0, f]))


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def conv2d_boxes(
    X: T.Buffer((2, 15, 15, 32), "float16"),
    W: T.Buffer((32, 3, 3, 32), "float16"),
    Bias: T.Buffer((32,), "float16"),
    Skip: T.Buffer((2, 1, 1, 32), "float16"),
    Y: T.Buffer((2, 8, 8, 32), "float16"),
):
    T.func_attr({"tir.is_scheduled": True})
    X_shared = T.alloc_buffer((2, 9, 64, 32), "float16", scope="shared")
    W_shared = T.alloc_buffer((2, 9, 32, 32), "float16", scope="shared")
    Conv_local = T.alloc_buffer((2, 4, 32, 1, 4, 2, 2), "float32", scope="local")
    Conv_shared = T.alloc_buffer((2, 4, 1, 1, 16, 32), "float32", scope="shared")
    Bias_local = T.alloc_buffer((2, 4, 32, 8), "float16", scope="local")
    Skip_local = T.alloc_buffer((2, 4, 32, 8), "float16", scope="local")
    for tile in T.thread_binding(2, thread="blockIdx.x", annotations={"persistent_blocks": 132}):
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for element in T.vectorized(8):
                    with T.block("Bias_local"):
                        vtile, vwarp, vlane, velement = T.axis.remap("SSSS", [tile, warp, lane, element])
                        Bias_local[vtile, vwarp, vlane, velement] = Bias[vlane % 4 * 8 + velement]
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for element in T.vectorized(8):
                    with T.block("Skip_local"):
                        vtile, vwarp, vlane, velement = T.axis.remap("SSSS", [tile, warp, lane, element])
                        Skip_local[vtile, vwarp, vlane, velement] = Skip[vtile, 0, 0, vlane % 4 * 8 + velement]
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(1):
                    for j in T.unroll(4):
                        for h in T.unroll(2):
                            for e in T.unroll(2):
                                with T.block("conv_init"):
                                    vtile, vwarp, vlane, vi, vj, vh, ve = T.axis.remap("SSSSSSS", [tile, warp, lane, i, j, h, e])
                                    Conv_local[vtile, vwarp, vlane, vi, vj, vh, ve] = 0.0
        for step in T.serial(9, annotations={"pipeline_stages": 4, "swizzle": 1}):
            for row_0 in T.serial(1, annotations={"tensorize": "cp.async.bulk.tensor"}):
                for row_1, row_2, k in T.grid(8, 8, 32):
                    with T.block("X_shared"):
                        vtile, vstep = T.axis.remap("SS", [tile, step])
                        vrow = T.axis.spatial(64, row_1 * 8 + row_2)
                        vk = T.axis.spatial(32, k)
                        X_shared[vtile, vstep, vrow, vk] = T.if_then_else(1 <= vrow // 8 * 2 + vstep // 3 and vrow // 8 * 2 + vstep // 3 < 16 and 1 <= vrow % 8 * 2 + vstep % 3 and vrow % 8 * 2 + vstep % 3 < 16, X[vtile, vrow // 8 * 2 + vstep // 3 - 1, vrow % 8 * 2 + vstep % 3 - 1, vk], T.float16(0))
            for column in T.serial(32, annotations={"tensorize": "cp.async.bulk.tensor"}):
                for k in range(32):
                    with T.block("W_shared"):
                        vtile, vstep, vcolumn, vk = T.axis.remap("SSSS", [tile, step, column, k])
                        W_shared[vtile, vstep, vcolumn, vk] = W[vcolumn, vstep // 3, vstep % 3, vk]
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for slab in T.unroll(2):
                        for i in T.unroll(1):
                            for j in T.unroll(4, annotations={"tensorize": "wgmma"}):
                                for h, e, k in T.grid(2, 2, 16):
                                    with T.block("conv"):
                                        vtile, vstep, vwarp, vlane, vslab, vi, vj, vh, ve, vk = T.axis.remap("SRSSRSSSSR", [tile, step, warp, lane, slab, i, j, h, e, k])
                                        Conv_local[vtile, vwarp, vlane, vi, vj, vh, ve] = Conv_local[vtile, vwarp, vlane, vi, vj, vh, ve] + T.Cast("float32", X_shared[vtile, vstep, vwarp * 16 + vh * 8 + vlane // 4, vslab * 16 + vk]) * T.Cast("float32", W_shared[vtile, vstep, vj * 8 + vlane % 4 * 2 + ve, vslab * 16 + vk])
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for chunk in T.unroll(1):
                for i in T.unroll(1, annotations={"in_order": 1, "swizzle": 1}):
                    for lane in T.thread_binding(32, thread="threadIdx.x"):
                        for j in T.unroll(4):
                            for h in T.unroll(2):
                                for e in T.vectorized(2):
                                    with T.block("Conv_shared"):
                                        vtile, vwarp, vchunk, vi = T.axis.remap("SSSS", [tile, warp, chunk, i])
                                        vrow = T.axis.spatial(16, h * 8 + lane // 4)
                                        vcolumn = T.axis.spatial(32, j * 8 + lane % 4 * 2 + e)
                                        Conv_shared[vtile, vwarp, vchunk, vi, vrow, vcolumn] = Conv_local[vtile, vwarp, vrow % 8 * 4 + vcolumn // 2 % 4, 0, vcolumn // 8, vrow // 8, vcolumn % 2]
                    for lane in T.thread_binding(32, thread="threadIdx.x"):
                        for turn in T.unroll(2):
                            for element in T.vectorized(8):
                                with T.block("conv_store"):
                                    vtile, vwarp, vchunk, vi, vlane, vturn, velement = T.axis.remap("SSSSSSS", [tile, warp, chunk, i, lane, turn, element])
                                    conv: T.float32 = Conv_shared[vtile, vwarp, 0, 0, vturn * 8 + vlane // 4, vlane % 4 * 8 + velement]
                                    Y[vtile, vwarp * 2 + vturn, vlane // 4, vlane % 4 * 8 + velement] = T.Cast("float16", (conv + T.Cast("float32", Bias_local[vtile, vwarp, vlane, velement])) * T.fast_reciprocal_ftz(1.0 + T.fast_exp(-(conv + T.Cast("float32", Bias_local[vtile, vwarp, vlane, velement])))) + T.Cast("float32", Skip_local[vtile, vwarp, vlane, velement]))
