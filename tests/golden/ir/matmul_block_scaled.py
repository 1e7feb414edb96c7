# Each 64 terms are summed exactly in int32, and then join the float32 sum, times their scales.
# rules: [Matmul(ProductPlan("wgmma", 64, 16, 64, (4, 1), 2, bulk=True, chunk=0))]
@T.prim_func
def matmul_block_scaled(
    A: T.Buffer((8, 128), "int8"),
    B: T.Buffer((16, 128), "int8"),
    AScale: T.Buffer((8, 2), "float32"),
    BScale: T.Buffer((2,), "float32"),
    Y: T.Buffer((8, 16), "float32"),
):
    for i, j, k in T.grid(8, 16, 128):
        with T.block("product"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                Y[vi, vj] = 0.0
            Y[vi, vj] += (A[vi, vk] * AScale[vi, vk // 64]) * (B[vj, vk] * BScale[vk // 64])


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def matmul_block_scaled(
    A: T.Buffer((8, 128), "int8"),
    B: T.Buffer((16, 128), "int8"),
    AScale: T.Buffer((8, 2), "float32"),
    BScale: T.Buffer((2,), "float32"),
    Y: T.Buffer((8, 16), "float32"),
):
    T.func_attr({"tir.is_scheduled": True})
    A_shared = T.alloc_buffer((1, 2, 64, 64), "int8", scope="shared")
    B_shared = T.alloc_buffer((1, 2, 16, 64), "int8", scope="shared")
    Y_local = T.alloc_buffer((1, 4, 32, 1, 1, 2, 2, 2), "float32", scope="local")
    Y_part_local = T.alloc_buffer((1, 2, 4, 32, 1, 1, 2, 2, 2), "int32", scope="local")
    for tile in T.thread_binding(1, thread="blockIdx.x", annotations={"persistent_blocks": 132}):
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(1):
                    for j in T.unroll(2):
                        for h in T.unroll(2):
                            for e in T.unroll(2):
                                with T.block("product_init"):
                                    vtile, vwarp, vlane, vpart = T.axis.remap("SSSS", [tile, warp, lane, i])
                                    vi = T.axis.spatial(1, 0)
                                    vj, vh, ve = T.axis.remap("SSS", [j, h, e])
                                    Y_local[vtile, vwarp, vlane, vpart, vi, vj, vh, ve] = 0.0
        for step in T.serial(2, annotations={"pipeline_stages": 2, "swizzle": 1}):
            for row in T.serial(64, annotations={"tensorize": "cp.async.bulk.tensor"}):
                for k in range(64):
                    with T.block("A_shared"):
                        vtile, vstep, vrow, vk = T.axis.remap("SSSS", [tile, step, row, k])
                        A_shared[vtile, vstep, vrow, vk] = T.if_then_else(vrow < 8, A[vrow, vstep * 64 + vk], T.int8(0))
            for column in T.serial(16, annotations={"tensorize": "cp.async.bulk.tensor"}):
                for k in range(64):
                    with T.block("B_shared"):
                        vtile, vstep, vcolumn, vk = T.axis.remap("SSSS", [tile, step, column, k])
                        B_shared[vtile, vstep, vcolumn, vk] = B[vcolumn, vstep * 64 + vk]
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for part in T.unroll(1):
                        for i in T.unroll(1):
                            for j in T.unroll(2):
                                for h in T.unroll(2):
                                    for e in T.unroll(2):
                                        with T.block("product_part_init"):
                                            vtile, vstep, vwarp, vlane, vpart, vi, vj, vh, ve = T.axis.remap("SSSSSSSSS", [tile, step, warp, lane, part, i, j, h, e])
                                            Y_part_local[vtile, vstep, vwarp, vlane, vpart, vi, vj, vh, ve] = 0
                            for slab in T.unroll(2):
                                for j in T.unroll(2, annotations={"tensorize": "wgmma"}):
                                    for h, e, k in T.grid(2, 2, 32):
                                        with T.block("product"):
                                            vtile, vstep, vwarp, vlane, vpart, vi, vslab, vj, vh, ve, vk = T.axis.remap("SSSSSSRSSSR", [tile, step, warp, lane, part, i, slab, j, h, e, k])
                                            Y_part_local[vtile, vstep, vwarp, vlane, vpart, vi, vj, vh, ve] = Y_part_local[vtile, vstep, vwarp, vlane, vpart, vi, vj, vh, ve] + T.Cast("int32", A_shared[0, vstep, vwarp * 16 + vh * 8 + vlane // 4, vslab * 32 + vk]) * T.Cast("int32", B_shared[0, vstep, vj * 8 + vlane % 4 * 2 + ve, vslab * 32 + vk])
                            for j in T.unroll(2):
                                for h in T.unroll(2):
                                    for e in T.unroll(2):
                                        with T.block("product_part_add"):
                                            vtile, vstep, vwarp, vlane, vpart, vi, vj, vh, ve = T.axis.remap("SRSSSSSSS", [tile, step, warp, lane, part, i, j, h, e])
                                            Y_local[0, vwarp, vlane, 0, 0, vj, vh, ve] = Y_local[0, vwarp, vlane, 0, 0, vj, vh, ve] + T.Cast("float32", Y_part_local[vtile, vstep, vwarp, vlane, vpart, vi, vj, vh, ve]) * (T.if_then_else(vwarp * 16 + vh * 8 < 8, AScale[vwarp * 16 + vh * 8 + vlane // 4, vstep], 0.0) * BScale[vstep])
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(1):
                    for j in T.unroll(2):
                        for h in T.unroll(2):
                            for e in T.vectorized(2):
                                with T.block("product_store"):
                                    vtile, vwarp, vlane, vpart = T.axis.remap("SSSS", [tile, warp, lane, i])
                                    vi = T.axis.spatial(1, 0)
                                    vj, vh, ve = T.axis.remap("SSS", [j, h, e])
                                    T.where(warp * 16 + h * 8 < 8)
                                    Y[vwarp * 16 + vh * 8 + vlane // 4, vj * 8 + vlane % 4 * 2 + ve] = Y_local[vtile, vwarp, vlane, vpart, vi, vj, vh, ve]
