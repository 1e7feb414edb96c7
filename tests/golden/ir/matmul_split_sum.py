# A small output with a long sum: four blocks share each tile, and a second kernel adds up.
# rules: [Matmul(ProductPlan("mma", 16, 64, 32, (1, 4), 3, splits=4, chunk=0)), Reduction()]
# target: sm_80
@T.prim_func
def matmul_split_sum(
    A: T.Buffer((16, 512), "float16"),
    B: T.Buffer((64, 512), "float16"),
    Bias: T.Buffer((64,), "float16"),
    Y: T.Buffer((16, 64), "float16"),
):
    C = T.alloc_buffer((16, 64), "float32")
    for i_, j_, r_ in T.grid(16, 64, 512):
        with T.block("product"):
            i, j, r = T.axis.remap("SSR", [i_, j_, r_])
            with T.init():
                C[i, j] = 0.0
            C[i, j] = C[i, j] + T.Cast("float32", A[i, r]) * T.Cast("float32", B[j, r])
    for i_, j_ in T.grid(16, 64):
        with T.block("epilogue"):
            i, j = T.axis.remap("SS", [i_, j_])
            Y[i, j] = T.Cast("float16", T.sigmoid(C[i, j] + T.Cast("float32", Bias[j])))


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def matmul_split_sum(
    A: T.Buffer((16, 512), "float16"),
    B: T.Buffer((64, 512), "float16"),
    Bias: T.Buffer((64,), "float16"),
    Y: T.Buffer((16, 64), "float16"),
):
    T.func_attr({"tir.is_scheduled": True})
    C_rf = T.alloc_buffer((4, 16, 64), "float32")
    A_shared = T.alloc_buffer((4, 4, 16, 32), "float16", scope="shared")
    B_shared = T.alloc_buffer((4, 4, 64, 32), "float16", scope="shared")
    C_rf_local = T.alloc_buffer((4, 4, 32, 1, 2, 2, 2), "float32", scope="local")
    C_local = T.alloc_buffer((1024,), "float32", scope="local")
    C_rf_local_1 = T.alloc_buffer((4, 1024), "float32", scope="local")
    for tile in T.thread_binding(4, thread="blockIdx.x"):
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(1):
                    for j in T.unroll(2):
                        for h in T.unroll(2):
                            for e in T.unroll(2):
                                with T.block("product_rf_init"):
                                    vtile, vwarp, vlane, vi, vj, vh, ve = T.axis.remap("SSSSSSS", [tile, warp, lane, i, j, h, e])
                                    C_rf_local[vtile, vwarp, vlane, vi, vj, vh, ve] = 0.0
        for step in T.serial(4, annotations={"pipeline_stages": 3, "swizzle": 1}):
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for turn in T.unroll(1):
                        for element in T.serial(8, annotations={"tensorize": "cp.async"}):
                            with T.block("A_shared"):
                                vtile, vstep = T.axis.remap("SS", [tile, step])
                                vrow = T.axis.spatial(16, warp * 8 + lane // 4)
                                vk = T.axis.spatial(32, lane % 4 * 8 + element)
                                T.where(warp * 32 < 64)
                                A_shared[vtile, vstep, vrow, vk] = A[vrow, vtile * 128 + vstep * 32 + vk]
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for turn in T.unroll(2):
                        for element in T.serial(8, annotations={"tensorize": "cp.async"}):
                            with T.block("B_shared"):
                                vtile, vstep = T.axis.remap("SS", [tile, step])
                                vcolumn = T.axis.spatial(64, turn * 32 + warp * 8 + lane // 4)
                                vk = T.axis.spatial(32, lane % 4 * 8 + element)
                                B_shared[vtile, vstep, vcolumn, vk] = B[vcolumn, vtile * 128 + vstep * 32 + vk]
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for slab in T.unroll(2):
                        for i in T.unroll(1):
                            for j in T.unroll(2):
                                for h in T.serial(2, annotations={"tensorize": "mma.sync"}):
                                    for e, k in T.grid(2, 16):
                                        with T.block("product_rf"):
                                            vtile, vstep, vwarp, vlane, vslab, vi, vj, vh, ve, vk = T.axis.remap("SRSSRSSSSR", [tile, step, warp, lane, slab, i, j, h, e, k])
                                            C_rf_local[vtile, vwarp, vlane, vi, vj, vh, ve] = C_rf_local[vtile, vwarp, vlane, vi, vj, vh, ve] + T.Cast("float32", A_shared[vtile, vstep, vh * 8 + vlane // 4, vslab * 16 + vk]) * T.Cast("float32", B_shared[vtile, vstep, vwarp * 16 + vj * 8 + vlane % 4 * 2 + ve, vslab * 16 + vk])
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(1):
                    for j in T.unroll(2):
                        for h in T.unroll(2):
                            for e in T.vectorized(2):
                                with T.block("product_rf_store"):
                                    vtile, vwarp, vlane, vi, vj, vh, ve = T.axis.remap("SSSSSSS", [tile, warp, lane, i, j, h, e])
                                    C_rf[vtile, vh * 8 + vlane // 4, vwarp * 16 + vj * 8 + vlane % 4 * 2 + ve] = C_rf_local[vtile, vwarp, vlane, vi, vj, vh, ve]
    for tile in T.thread_binding(8, thread="blockIdx.x"):
        for team in T.thread_binding(32, thread="threadIdx.x"):
            for thread in T.thread_binding(4, thread="threadIdx.y"):
                for element in T.vectorized(4):
                    with T.block("C_rf_local_1"):
                        v0 = T.axis.spatial(4, thread)
                        v1 = T.axis.spatial(1024, tile * 128 + team * 4 + element)
                        C_rf_local_1[v0, v1] = C_rf[v0, v1 // 64, v1 % 64]
        for team in T.thread_binding(32, thread="threadIdx.x"):
            for thread in T.thread_binding(4, thread="threadIdx.y"):
                for element in T.vectorized(4):
                    with T.block("product"):
                        v0 = T.axis.reduce(4, thread)
                        v1 = T.axis.spatial(1024, tile * 128 + team * 4 + element)
                        with T.init():
                            C_local[v1] = 0.0
                        C_local[v1] = C_local[v1] + C_rf_local_1[v0, v1]
        for team in T.thread_binding(32, thread="threadIdx.x"):
            for element in T.vectorized(4):
                with T.block("epilogue"):
                    v0 = T.axis.spatial(1024, tile * 128 + team * 4 + element)
                    Y[v0 // 64, v0 % 64] = T.Cast("float16", T.fast_reciprocal_ftz(1.0 + T.fast_exp(-(C_local[v0] + T.Cast("float32", Bias[v0 % 64])))))
