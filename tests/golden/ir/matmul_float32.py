# Float32 stays off the tensor cores: each thread has a tile of sums in registers.
# rules: [Matmul(ProductPlan("fma", 32, 64, 16, (2, 2), 2, chunk=0))]
# target: sm_80
@T.prim_func
def matmul_float32(
    A: T.Buffer((50, 52), "float32"),
    B: T.Buffer((52, 72), "float32"),
    Bias: T.Buffer((72,), "float32"),
    Y: T.Buffer((50, 72), "float32"),
):
    C = T.alloc_buffer((50, 72), "float32")
    for i_, j_, r_ in T.grid(50, 72, 52):
        with T.block("product"):
            i, j, r = T.axis.remap("SSR", [i_, j_, r_])
            with T.init():
                C[i, j] = 0.0
            C[i, j] = C[i, j] + A[i, r] * B[r, j]
    for i_, j_ in T.grid(50, 72):
        with T.block("epilogue"):
            i, j = T.axis.remap("SS", [i_, j_])
            Y[i, j] = (C[i, j] + Bias[j]) * T.min(T.max(C[i, j] + Bias[j] + 3.0, 0.0), 6.0) / 6.0


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def matmul_float32(
    A: T.Buffer((50, 52), "float32"),
    B: T.Buffer((52, 72), "float32"),
    Bias: T.Buffer((72,), "float32"),
    Y: T.Buffer((50, 72), "float32"),
):
    T.func_attr({"tir.is_scheduled": True})
    A_shared = T.alloc_buffer((4, 4, 32, 16), "float32", scope="shared")
    B_shared = T.alloc_buffer((4, 4, 16, 64), "float32", scope="shared")
    C_local = T.alloc_buffer((4, 4, 32, 4, 1, 1, 4), "float32", scope="local")
    A_local = T.alloc_buffer((4, 4, 4, 32, 4, 4, 1, 4), "float32", scope="local")
    B_local = T.alloc_buffer((4, 4, 4, 32, 4, 4, 1, 4), "float32", scope="local")
    for tile in T.thread_binding(4, thread="blockIdx.x"):
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(4):
                    for u in T.unroll(1):
                        for j in T.unroll(1):
                            for v in T.unroll(4):
                                with T.block("product_init"):
                                    vtile, vwarp, vlane, vi, vu, vj, vv = T.axis.remap("SSSSSSS", [tile, warp, lane, i, u, j, v])
                                    C_local[vtile, vwarp, vlane, vi, vu, vj, vv] = 0.0
        for step in T.serial(4, annotations={"pipeline_stages": 2, "swizzle": 1}):
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for turn in T.unroll(1):
                        for element in T.serial(4, annotations={"tensorize": "cp.async"}):
                            with T.block("A_shared"):
                                vtile, vstep = T.axis.remap("SS", [tile, step])
                                vrow = T.axis.spatial(32, warp * 8 + lane // 4)
                                vk = T.axis.spatial(16, lane % 4 * 4 + element)
                                A_shared[vtile, vstep, vrow, vk] = T.if_then_else(vstep * 16 + vk < 52 and vtile // 2 * 32 + vrow < 50, A[vtile // 2 * 32 + vrow, vstep * 16 + vk], 0.0)
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for turn in T.unroll(2):
                        for element in T.serial(4, annotations={"tensorize": "cp.async"}):
                            with T.block("B_shared"):
                                vtile, vstep = T.axis.remap("SS", [tile, step])
                                vk = T.axis.spatial(16, turn * 8 + warp * 2 + lane // 16)
                                vcolumn = T.axis.spatial(64, lane % 16 * 4 + element)
                                B_shared[vtile, vstep, vk, vcolumn] = T.if_then_else(vstep * 16 + vk < 52 and vtile % 2 * 64 + vcolumn < 72, B[vstep * 16 + vk, vtile % 2 * 64 + vcolumn], 0.0)
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for slab in T.unroll(4):
                        for i in T.unroll(4):
                            for u in T.unroll(1):
                                for k in T.vectorized(4):
                                    with T.block("A_local"):
                                        vtile, vstep, vwarp, vlane, vslab, vi, vu, vk = T.axis.remap("SSSSSSSS", [tile, step, warp, lane, slab, i, u, k])
                                        A_local[vtile, vstep, vwarp, vlane, vslab, vi, vu, vk] = A_shared[vtile, vstep, vwarp // 2 * 16 + vi * 4 + vlane // 8, vslab * 4 + vk]
                        for k in T.unroll(4):
                            for j in T.unroll(1):
                                for v in T.vectorized(4):
                                    with T.block("B_local"):
                                        vtile, vstep, vwarp, vlane, vslab, vk, vj, vv = T.axis.remap("SSSSSSSS", [tile, step, warp, lane, slab, k, j, v])
                                        B_local[vtile, vstep, vwarp, vlane, vslab, vk, vj, vv] = B_shared[vtile, vstep, vslab * 4 + vk, vwarp % 2 * 32 + vlane % 8 * 4 + vv]
                        for k in T.unroll(4):
                            for i in T.unroll(4):
                                for u in T.unroll(1):
                                    for j in T.unroll(1):
                                        for v in T.unroll(4):
                                            with T.block("product"):
                                                vtile, vstep, vwarp, vlane, vslab, vk, vi, vu, vj, vv = T.axis.remap("SRSSRRSSSS", [tile, step, warp, lane, slab, k, i, u, j, v])
                                                C_local[vtile, vwarp, vlane, vi, 0, 0, vv] = C_local[vtile, vwarp, vlane, vi, 0, 0, vv] + A_local[vtile, vstep, vwarp, vlane, vslab, vi, 0, vk] * B_local[vtile, vstep, vwarp, vlane, vslab, vk, 0, vv]
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(4):
                    for u in T.unroll(1):
                        for j in T.unroll(1):
                            for v in T.vectorized(4):
                                with T.block("product_store"):
                                    vtile, vwarp, vlane, vi, vu, vj, vv = T.axis.remap("SSSSSSS", [tile, warp, lane, i, u, j, v])
                                    T.where(tile % 2 * 64 + warp % 2 * 32 + lane % 8 * 4 < 72 and tile // 2 * 32 + warp // 2 * 16 + i * 4 + lane // 8 < 50)
                                    c: T.float32 = C_local[vtile, vwarp, vlane, vi, vu, vj, vv]
                                    Y[vtile // 2 * 32 + vwarp // 2 * 16 + vi * 4 + vlane // 8, vtile % 2 * 64 + vwarp % 2 * 32 + vlane % 8 * 4 + vv] = (c + Bias[vtile % 2 * 64 + vwarp % 2 * 32 + vlane % 8 * 4 + vv]) * T.min(T.max(c + Bias[vtile % 2 * 64 + vwarp % 2 * 32 + vlane % 8 * 4 + vv] + 3.0, 0.0), 6.0) / 6.0
