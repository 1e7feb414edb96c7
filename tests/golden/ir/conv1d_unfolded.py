# Three channels and five taps are unfolded into one run, which is padded to whole vectors.
# rules: [Conv2d(ProductPlan("wgmma", 64, 16, 16, (4, 1), 2, bulk=True, chunk=0)), Elementwise()]
@T.prim_func
def conv1d_unfolded(
    X: T.Buffer((2, 36, 3), "float16"),
    W: T.Buffer((16, 5, 3), "float16"),
    Y: T.Buffer((2, 32, 16), "float32"),
):
    for b_, x_, f_, s_, c_ in T.grid(2, 32, 16, 5, 3):
        with T.block("conv"):
            b, x, f, s, c = T.axis.remap("SSSRR", [b_, x_, f_, s_, c_])
            with T.init():
                Y[b, x, f] = 0.0
            Y[b, x, f] += T.Cast("float32", X[b, x + s, c]) * T.Cast("float32", W[f, s, c])


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def conv1d_unfolded(
    X: T.Buffer((2, 36, 3), "float16"),
    W: T.Buffer((16, 5, 3), "float16"),
    Y: T.Buffer((2, 32, 16), "float32"),
):
    T.func_attr({"tir.is_scheduled": True})
    X_global = T.alloc_buffer((2, 32, 16), "float16")
    W_global = T.alloc_buffer((16, 16), "float16")
    X_global_shared = T.alloc_buffer((1, 1, 64, 16), "float16", scope="shared")
    W_global_shared = T.alloc_buffer((1, 1, 16, 16), "float16", scope="shared")
    Y_local = T.alloc_buffer((1, 4, 32, 1, 1, 2, 2, 2), "float32", scope="local")
    X_local = T.alloc_buffer((1024,), "float16", scope="local")
    W_local = T.alloc_buffer((256,), "float16", scope="local")
    for tile in T.thread_binding(1, thread="blockIdx.x"):
        for team in T.thread_binding(256, thread="threadIdx.x"):
            for element in T.vectorized(8):
                with T.block("X_local"):
                    v0 = T.axis.spatial(1024, team * 8 + element)
                    T.where(team * 8 < 1024)
                    X_local[v0] = T.if_then_else(v0 // 16 % 32 + v0 % 16 // 3 < 36, X[v0 // 512, v0 // 16 % 32 + v0 % 16 // 3, v0 % 16 % 3], T.float16(0))
        for team in T.thread_binding(256, thread="threadIdx.x"):
            for element in T.vectorized(8):
                with T.block("X_global"):
                    v0 = T.axis.spatial(1024, team * 8 + element)
                    T.where(team * 8 < 1024)
                    X_global[v0 // 512, v0 // 16 % 32, v0 % 16] = T.if_then_else(v0 % 16 < 15, X_local[v0], T.float16(0))
    for tile in T.thread_binding(1, thread="blockIdx.x"):
        for team in T.thread_binding(256, thread="threadIdx.x"):
            for element in T.vectorized(8):
                with T.block("W_local"):
                    v0 = T.axis.spatial(256, team * 8 + element)
                    T.where(team * 8 < 256)
                    W_local[v0] = T.if_then_else(v0 % 16 // 3 < 5, W[v0 // 16, v0 % 16 // 3, v0 % 16 % 3], T.float16(0))
        for team in T.thread_binding(256, thread="threadIdx.x"):
            for element in T.vectorized(8):
                with T.block("W_global"):
                    v0 = T.axis.spatial(256, team * 8 + element)
                    T.where(team * 8 < 256)
                    W_global[v0 // 16, v0 % 16] = T.if_then_else(v0 % 16 < 15, W_local[v0], T.float16(0))
    for tile in T.thread_binding(1, thread="blockIdx.x", annotations={"persistent_blocks": 132}):
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(1):
                    for j in T.unroll(2):
                        for h in T.unroll(2):
                            for e in T.unroll(2):
                                with T.block("conv_init"):
                                    vtile, vwarp, vlane, vslab = T.axis.remap("SSSS", [tile, warp, lane, i])
                                    vi = T.axis.spatial(1, 0)
                                    vj, vh, ve = T.axis.remap("SSS", [j, h, e])
                                    Y_local[vtile, vwarp, vlane, vslab, vi, vj, vh, ve] = 0.0
        for step in T.serial(1, annotations={"pipeline_stages": 2, "swizzle": 1}):
            for row in T.serial(64, annotations={"tensorize": "cp.async.bulk.tensor"}):
                for k in range(16):
                    with T.block("X_global_shared"):
                        vtile, vstep, vrow, vk = T.axis.remap("SSSS", [tile, step, row, k])
                        X_global_shared[vtile, vstep, vrow, vk] = X_global[vrow // 32, vrow % 32, vk]
            for column in T.serial(16, annotations={"tensorize": "cp.async.bulk.tensor"}):
                for k in range(16):
                    with T.block("W_global_shared"):
                        vtile, vstep, vcolumn, vk = T.axis.remap("SSSS", [tile, step, column, k])
                        W_global_shared[vtile, vstep, vcolumn, vk] = W_global[vcolumn, vk]
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for slab in T.unroll(1):
                        for i in T.unroll(1):
                            for j in T.unroll(2, annotations={"tensorize": "wgmma"}):
                                for h, e, k in T.grid(2, 2, 16):
                                    with T.block("conv"):
                                        vtile, vstep, vwarp, vlane, vslab, vi, vj, vh, ve, vk = T.axis.remap("SRSSSSSSSR", [tile, step, warp, lane, slab, i, j, h, e, k])
                                        Y_local[vtile, vwarp, vlane, vslab, vi, vj, vh, ve] = Y_local[vtile, vwarp, vlane, vslab, vi, vj, vh, ve] + T.Cast("float32", X_global_shared[0, 0, vwarp * 16 + vh * 8 + vlane // 4, vk]) * T.Cast("float32", W_global_shared[0, 0, vj * 8 + vlane % 4 * 2 + ve, vk])
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(1):
                    for j in T.unroll(2):
                        for h in T.unroll(2):
                            for e in T.vectorized(2):
                                with T.block("conv_store"):
                                    vtile, vwarp, vlane, vslab = T.axis.remap("SSSS", [tile, warp, lane, i])
                                    vi = T.axis.spatial(1, 0)
                                    vj, vh, ve = T.axis.remap("SSS", [j, h, e])
                                    Y[vwarp // 2, vwarp % 2 * 16 + vh * 8 + vlane // 4, vj * 8 + vlane % 4 * 2 + ve] = Y_local[vtile, vwarp, vlane, vslab, vi, vj, vh, ve]
