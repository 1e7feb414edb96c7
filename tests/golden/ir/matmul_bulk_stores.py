# Two blocks share each tile of B by multicast. The epilogue runs in registers, and TMA stores its results.
# rules: [Matmul(ProductPlan("wgmma", 64, 32, 32, (4, 1), 2, bulk=True, chunk=16, bulk_stores=True, cluster=(2, 1)))]
@T.prim_func
def matmul_bulk_stores(
    A: T.Buffer((70, 40), "float16"),
    B: T.Buffer((24, 40), "float16"),
    Bias: T.Buffer((24,), "float32"),
    Y: T.Buffer((70, 24), "float16"),
):
    C = T.alloc_buffer((70, 24), "float32")
    for i_, j_, r_ in T.grid(70, 24, 40):
        with T.block("product"):
            i, j, r = T.axis.remap("SSR", [i_, j_, r_])
            with T.init():
                C[i, j] = 0.0
            C[i, j] += T.Cast("float32", A[i, r]) * T.Cast("float32", B[j, r])
    for i_, j_ in T.grid(70, 24):
        with T.block("epilogue"):
            i, j = T.axis.remap("SS", [i_, j_])
            Y[i, j] = T.Cast("float16", T.max(C[i, j] + Bias[j], 0.0))


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def matmul_bulk_stores(
    A: T.Buffer((70, 40), "float16"),
    B: T.Buffer((24, 40), "float16"),
    Bias: T.Buffer((24,), "float32"),
    Y: T.Buffer((70, 24), "float16"),
):
    T.func_attr({"tir.is_scheduled": True})
    A_shared = T.alloc_buffer((1, 2, 2, 64, 32), "float16", scope="shared")
    B_shared = T.alloc_buffer((1, 2, 2, 32, 32), "float16", scope="shared")
    C_local = T.alloc_buffer((1, 2, 4, 32, 1, 4, 2, 2), "float32", scope="local")
    Y_shared = T.alloc_buffer((1, 2, 4, 2, 1, 16, 16), "float16", scope="shared")
    Y_local = T.alloc_buffer((1, 2, 4, 2, 1, 32, 2, 2, 2), "float16", scope="local")
    Bias_local = T.alloc_buffer((1, 2, 4, 2, 32, 2, 2), "float32", scope="local")
    for tile in T.thread_binding(1, thread="blockIdx.x", annotations={"persistent_blocks": 66}):
        for rank in T.thread_binding(2, thread="clusterRank"):
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for chunk in T.unroll(2):
                    for lane in T.thread_binding(32, thread="threadIdx.x"):
                        for j in T.unroll(2):
                            for e in T.vectorized(2):
                                with T.block("Bias_local"):
                                    vtile, vrank, vwarp, vchunk, vlane, vj, ve = T.axis.remap("SSSSSSS", [tile, rank, warp, chunk, lane, j, e])
                                    T.where(chunk * 16 + j * 8 < 24)
                                    Bias_local[vtile, vrank, vwarp, vchunk, vlane, vj, ve] = Bias[vchunk * 16 + vj * 8 + vlane % 4 * 2 + ve]
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for i in T.unroll(1):
                        for j in T.unroll(4):
                            for h in T.unroll(2):
                                for e in T.unroll(2):
                                    with T.block("product_init"):
                                        vtile, vrank, vwarp, vlane, vi, vj, vh, ve = T.axis.remap("SSSSSSSS", [tile, rank, warp, lane, i, j, h, e])
                                        C_local[vtile, vrank, vwarp, vlane, vi, vj, vh, ve] = 0.0
            for step in T.serial(2, annotations={"pipeline_stages": 2, "swizzle": 1}):
                for row in T.serial(64, annotations={"tensorize": "cp.async.bulk.tensor"}):
                    for k in range(32):
                        with T.block("A_shared"):
                            vtile, vrank, vstep, vrow, vk = T.axis.remap("SSSSS", [tile, rank, step, row, k])
                            A_shared[vtile, vrank, vstep, vrow, vk] = T.if_then_else(vstep * 32 + vk < 40 and vrank * 64 + vrow < 70, A[vrank * 64 + vrow, vstep * 32 + vk], T.float16(0))
                for column in T.serial(32, annotations={"tensorize": "cp.async.bulk.tensor"}):
                    for k in range(32):
                        with T.block("B_shared"):
                            vtile, vrank, vstep, vcolumn, vk = T.axis.remap("SSSSS", [tile, rank, step, column, k])
                            B_shared[vtile, vrank, vstep, vcolumn, vk] = T.if_then_else(vstep * 32 + vk < 40 and vcolumn < 24, B[vcolumn, vstep * 32 + vk], T.float16(0))
                for warp in T.thread_binding(4, thread="threadIdx.y"):
                    for lane in T.thread_binding(32, thread="threadIdx.x"):
                        for slab in T.unroll(2):
                            for i in T.unroll(1):
                                for j in T.unroll(4, annotations={"tensorize": "wgmma"}):
                                    for h, e, k in T.grid(2, 2, 16):
                                        with T.block("product"):
                                            vtile, vrank, vstep, vwarp, vlane, vslab, vi, vj, vh, ve, vk = T.axis.remap("SSRSSRSSSSR", [tile, rank, step, warp, lane, slab, i, j, h, e, k])
                                            C_local[vtile, vrank, vwarp, vlane, vi, vj, vh, ve] = C_local[vtile, vrank, vwarp, vlane, vi, vj, vh, ve] + T.Cast("float32", A_shared[0, vrank, vstep, vwarp * 16 + vh * 8 + vlane // 4, vslab * 16 + vk]) * T.Cast("float32", B_shared[0, vrank, vstep, vj * 8 + vlane % 4 * 2 + ve, vslab * 16 + vk])
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for chunk in T.unroll(2):
                    for i in T.unroll(1, annotations={"in_order": 1, "swizzle": 1}):
                        for lane in T.thread_binding(32, thread="threadIdx.x"):
                            for j in T.unroll(2):
                                for h in T.unroll(2):
                                    for e in T.vectorized(2):
                                        with T.block("product_store"):
                                            vtile, vrank, vwarp, vchunk, vi, vlane, vj, vh, ve = T.axis.remap("SSSSSSSSS", [tile, rank, warp, chunk, i, lane, j, h, e])
                                            T.where(chunk * 16 + j * 8 < 24 and rank * 64 + warp * 16 + h * 8 + lane // 4 < 70)
                                            c: T.float32 = C_local[0, vrank, vwarp, vlane, 0, vchunk * 2 + vj, vh, ve]
                                            Y_local[0, vrank, vwarp, vchunk, 0, vlane, vj, vh, ve] = T.Cast("float16", T.max(c + Bias_local[0, vrank, vwarp, vchunk, vlane, vj, ve], 0.0))
                        for lane in T.thread_binding(32, thread="threadIdx.x"):
                            for j in T.unroll(2):
                                for h in T.unroll(2):
                                    for e in T.vectorized(2):
                                        with T.block("Y_local"):
                                            vtile, vrank, vwarp, vchunk, vi, vlane, vj, vh, ve = T.axis.remap("SSSSSSSSS", [tile, rank, warp, chunk, i, lane, j, h, e])
                                            T.where(chunk * 16 + j * 8 < 24 and rank * 64 + warp * 16 + h * 8 + lane // 4 < 70)
                                            Y_shared[0, vrank, vwarp, vchunk, 0, vh * 8 + vlane // 4, vj * 8 + vlane % 4 * 2 + ve] = Y_local[vtile, vrank, vwarp, vchunk, vi, vlane, vj, vh, ve]
                        for row in T.serial(16, annotations={"tensorize": "cp.async.bulk.tensor.global"}):
                            for column in range(16):
                                with T.block("Y_shared"):
                                    vtile, vrank, vwarp, vchunk, vi, vrow, vcolumn = T.axis.remap("SSSSSSS", [tile, rank, warp, chunk, i, row, column])
                                    T.where(chunk * 16 + column // 8 * 8 < 24 and rank * 64 + warp * 16 + row < 70)
                                    Y[vrank * 64 + vwarp * 16 + vrow, vchunk * 16 + vcolumn] = Y_shared[vtile, vrank, vwarp, vchunk, vi, vrow, vcolumn]
