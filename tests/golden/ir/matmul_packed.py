# Rows of odd length are packed for TMA. A column's scale is computed once, and the product is turned, as its result is.
# rules: [Matmul(ProductPlan("wgmma", 64, 64, 64, (4, 1), 3, bulk=True, chunk=64)), Elementwise()]
@T.prim_func
def matmul_packed(
    A: T.Buffer((72, 67), "float16"),
    B: T.Buffer((67, 40), "float16"),
    Scale: T.Buffer((40,), "float32"),
    Y: T.Buffer((40, 72), "float16"),
):
    C = T.alloc_buffer((72, 40), "float32")
    for i_, j_, r_ in T.grid(72, 40, 67):
        with T.block("product"):
            i, j, r = T.axis.remap("SSR", [i_, j_, r_])
            with T.init():
                C[i, j] = 0.0
            C[i, j] += T.Cast("float32", A[i, r]) * T.Cast("float32", B[r, j])
    for j_, i_ in T.grid(40, 72):
        with T.block("epilogue"):
            j, i = T.axis.remap("SS", [j_, i_])
            Y[j, i] = T.Cast("float16", C[i, j] * T.cos(Scale[j]))


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def matmul_packed(
    A: T.Buffer((72, 67), "float16"),
    B: T.Buffer((67, 40), "float16"),
    Scale: T.Buffer((40,), "float32"),
    Y: T.Buffer((40, 72), "float16"),
):
    T.func_attr({"tir.is_scheduled": True})
    A_global = T.alloc_buffer((72, 67), "float16", strides=(72, 1))
    A_global_shared = T.alloc_buffer((2, 2, 64, 64), "float16", scope="shared")
    B_shared = T.alloc_buffer((2, 2, 64, 64), "float16", scope="shared")
    C_local = T.alloc_buffer((2, 4, 32, 1, 8, 2, 2), "float32", scope="local")
    C_shared = T.alloc_buffer((2, 4, 1, 1, 16, 64), "float32", scope="shared")
    Scale_shared = T.alloc_buffer((2, 64), "float32", scope="shared")
    Scale_local = T.alloc_buffer((2, 4, 32), "float32", scope="local")
    A_local = T.alloc_buffer((4824,), "float16", scope="local")
    for tile in T.thread_binding(3, thread="blockIdx.x"):
        for team in T.thread_binding(256, thread="threadIdx.x"):
            for element in T.vectorized(8):
                with T.block("A_local"):
                    v0 = T.axis.spatial(4824, tile * 2048 + team * 8 + element)
                    T.where(tile * 2048 + team * 8 < 4824)
                    A_local[v0] = A[v0 // 67, v0 % 67]
        for team in T.thread_binding(256, thread="threadIdx.x"):
            for element in T.vectorized(8):
                with T.block("A_global"):
                    v0 = T.axis.spatial(4824, tile * 2048 + team * 8 + element)
                    T.where(tile * 2048 + team * 8 < 4824)
                    A_global[v0 // 67, v0 % 67] = A_local[v0]
    for tile in T.thread_binding(2, thread="blockIdx.x", annotations={"persistent_blocks": 132}):
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                with T.block("Scale_local"):
                    vtile, vwarp, vlane = T.axis.remap("SSS", [tile, warp, lane])
                    T.where(warp * 32 + lane < 40)
                    Scale_local[vtile, vwarp, vlane] = Scale[vwarp * 32 + vlane]
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(1):
                    for j in T.unroll(8):
                        for h in T.unroll(2):
                            for e in T.unroll(2):
                                with T.block("product_init"):
                                    vtile, vwarp, vlane, vi, vj, vh, ve = T.axis.remap("SSSSSSS", [tile, warp, lane, i, j, h, e])
                                    C_local[vtile, vwarp, vlane, vi, vj, vh, ve] = 0.0
        for step in T.serial(2, annotations={"pipeline_stages": 3, "swizzle": 1}):
            for column in T.serial(64, annotations={"tensorize": "cp.async.bulk.tensor"}):
                for k in range(64):
                    with T.block("A_global_shared"):
                        vtile, vstep, vcolumn, vk = T.axis.remap("SSSS", [tile, step, column, k])
                        A_global_shared[vtile, vstep, vcolumn, vk] = T.if_then_else(vstep * 64 + vk < 67 and vtile * 64 + vcolumn < 72, A_global[vtile * 64 + vcolumn, vstep * 64 + vk], T.float16(0))
            for k in T.serial(64, annotations={"tensorize": "cp.async.bulk.tensor"}):
                for row in range(64):
                    with T.block("B_shared"):
                        vtile, vstep, vk, vrow = T.axis.remap("SSSS", [tile, step, k, row])
                        B_shared[vtile, vstep, vk, vrow] = T.if_then_else(vstep * 64 + vk < 67 and vrow < 40, B[vstep * 64 + vk, vrow], T.float16(0))
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for slab in T.unroll(4):
                        for i in T.unroll(1):
                            for j in T.unroll(8, annotations={"tensorize": "wgmma"}):
                                for h, e, k in T.grid(2, 2, 16):
                                    with T.block("product"):
                                        vtile, vstep, vwarp, vlane, vslab, vi, vj, vh, ve, vk = T.axis.remap("SRSSRSSSSR", [tile, step, warp, lane, slab, i, j, h, e, k])
                                        C_local[vtile, vwarp, vlane, vi, vj, vh, ve] = C_local[vtile, vwarp, vlane, vi, vj, vh, ve] + T.Cast("float32", A_global_shared[vtile, vstep, vj * 8 + vlane % 4 * 2 + ve, vslab * 16 + vk]) * T.Cast("float32", B_shared[vtile, vstep, vslab * 16 + vk, vwarp * 16 + vh * 8 + vlane // 4])
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for turn in T.unroll(1):
                    with T.block("Scale_shared"):
                        vtile, vwarp, vlane, vturn = T.axis.remap("SSSS", [tile, warp, lane, turn])
                        T.where(warp * 32 < 64)
                        Scale_shared[vtile, vwarp * 32 + vlane] = T.if_then_else(vwarp * 32 + vlane < 40, T.cos(Scale_local[vtile, vwarp, vlane]), 0.0)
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
                                    T.where(tile * 64 + lane % 8 * 8 < 72 and warp * 16 + turn // 2 * 8 < 40)
                                    c: T.float32 = C_shared[vtile, vwarp, 0, 0, vturn * 4 + vlane // 8, vlane % 8 * 8 + velement]
                                    Y[vwarp * 16 + vturn * 4 + vlane // 8, vtile * 64 + vlane % 8 * 8 + velement] = T.Cast("float16", c * Scale_shared[vtile, vwarp * 16 + vturn * 4 + vlane // 8])
