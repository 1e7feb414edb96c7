# TMA loads the codes. Each lane decodes its part of the weights, which are wgmma's left operand.
# rules: [Matmul(ProductPlan("wgmma", 64, 16, 64, (4, 1), 2, bulk=True, chunk=0))]
@T.prim_func
def matmul_int4_weights(
    X: T.Buffer((4, 64), "float16"),
    Codes: T.Buffer((64, 8), "int32"),
    Scale: T.Buffer((64, 2), "float16"),
    Y: T.Buffer((4, 64), "float16"),
):
    for i, j, k in T.grid(4, 64, 64):
        with T.block("product"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                Y[vi, vj] = 0.0
            code = Codes[vj, vk // 8] >> vk % 8 * 4 & 15
            Y[vi, vj] += X[vi, vk] * (T.float16(code - 8) * Scale[vj, vk // 32])


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def matmul_int4_weights(
    X: T.Buffer((4, 64), "float16"),
    Codes: T.Buffer((64, 8), "int32"),
    Scale: T.Buffer((64, 2), "float16"),
    Y: T.Buffer((4, 64), "float16"),
):
    T.func_attr({"tir.is_scheduled": True})
    X_shared = T.alloc_buffer((1, 1, 16, 64), "float16", scope="shared")
    Codes_shared = T.alloc_buffer((1, 1, 1, 64, 64), "float16", scope="shared")
    Codes_shared_1 = T.alloc_buffer((1, 1, 64, 8), "int32", scope="shared")
    Codes_shared_1_local = T.alloc_buffer((1, 1, 1, 4, 32, 2, 8), "int32", scope="local")
    Y_local = T.alloc_buffer((1, 1, 4, 32, 1, 2, 2, 2), "float32", scope="local")
    for tile in T.thread_binding(1, thread="blockIdx.x", annotations={"persistent_blocks": 132}):
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(1):
                    for j in T.unroll(2):
                        for h in T.unroll(2):
                            for e in T.unroll(2):
                                with T.block("product_init"):
                                    vtile = T.axis.spatial(1, tile)
                                    vonce = T.axis.spatial(1, warp // 4)
                                    vwarp, vlane, vi, vj, vh, ve = T.axis.remap("SSSSSS", [warp, lane, i, j, h, e])
                                    Y_local[vtile, vonce, vwarp, vlane, vi, vj, vh, ve] = 0.0
        for step in T.serial(1, annotations={"pipeline_stages": 2, "swizzle": 1}):
            for word in T.serial(64, annotations={"tensorize": "cp.async.bulk.tensor"}):
                for word_1 in range(8):
                    with T.block("Codes_shared_1"):
                        vtile, vstep, vword, vword_1 = T.axis.remap("SSSS", [tile, step, word, word_1])
                        Codes_shared_1[vtile, vstep, vword, vword_1] = Codes[vword, vword_1]
            for column in T.serial(16, annotations={"tensorize": "cp.async.bulk.tensor"}):
                for k in range(64):
                    with T.block("X_shared"):
                        vtile, vstep, vcolumn, vk = T.axis.remap("SSSS", [tile, step, column, k])
                        X_shared[vtile, vstep, vcolumn, vk] = T.if_then_else(vcolumn < 4, X[vcolumn, vk], T.float16(0))
            for once in range(1):
                for warp in T.thread_binding(4, thread="threadIdx.y"):
                    for lane in T.thread_binding(32, thread="threadIdx.x"):
                        for h in T.unroll(2):
                            for j in T.unroll(2):
                                for element in T.vectorized(4):
                                    with T.block("Codes_shared_1_local"):
                                        vtile, vstep, vonce, vwarp, vlane, vh = T.axis.remap("SSSSSS", [tile, step, once, warp, lane, h])
                                        vj = T.axis.spatial(8, j * 4 + element)
                                        Codes_shared_1_local[vtile, vstep, vonce, vwarp, vlane, vh, vj] = Codes_shared_1[0, 0, vwarp * 16 + vh * 8 + vlane // 4, vj]
                        for i in T.unroll(1):
                            for h in T.unroll(2):
                                for j in T.unroll(8):
                                    for e in T.unroll(2):
                                        with T.block("Codes_shared"):
                                            vtile, vstep, vonce, vwarp, vlane, vi, vh, vj, ve = T.axis.remap("SSSSSSSSS", [tile, step, once, warp, lane, i, h, j, e])
                                            Codes_shared[0, 0, 0, vwarp * 16 + vh * 8 + vlane // 4, vj * 8 + vlane % 4 * 2 + ve] = T.Cast("float16", ((Codes_shared_1_local[0, 0, 0, vwarp, vlane, vh, vj] >> (vlane % 4 * 8 + ve * 4)) & 15) - 8) * Scale[vwarp * 16 + vh * 8 + vlane // 4, vj // 4]
                for warp in T.thread_binding(4, thread="threadIdx.y"):
                    for lane in T.thread_binding(32, thread="threadIdx.x"):
                        for slab in T.unroll(4):
                            for i in T.unroll(1):
                                for j in T.unroll(2, annotations={"left_in_registers": 1, "tensorize": "wgmma"}):
                                    for h, e, k in T.grid(2, 2, 16):
                                        with T.block("product"):
                                            vtile, vstep, vonce, vwarp, vlane, vslab, vi, vj, vh, ve, vk = T.axis.remap("SRSSSRSSSSR", [tile, step, once, warp, lane, slab, i, j, h, e, k])
                                            Y_local[vtile, vonce, vwarp, vlane, vi, vj, vh, ve] = Y_local[vtile, vonce, vwarp, vlane, vi, vj, vh, ve] + T.Cast("float32", X_shared[0, 0, vj * 8 + vlane % 4 * 2 + ve, vslab * 16 + vk]) * T.Cast("float32", Codes_shared[0, 0, 0, vwarp * 16 + vh * 8 + vlane // 4, vslab * 16 + vk])
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(1):
                    for j in T.unroll(2):
                        for h in T.unroll(2):
                            for e in T.vectorized(2):
                                with T.block("product_store"):
                                    vtile = T.axis.spatial(1, tile)
                                    vonce = T.axis.spatial(1, warp // 4)
                                    vwarp, vlane, vi, vj, vh, ve = T.axis.remap("SSSSSS", [warp, lane, i, j, h, e])
                                    T.where(j * 8 + lane % 4 * 2 < 4)
                                    Y[vj * 8 + vlane % 4 * 2 + ve, vwarp * 16 + vh * 8 + vlane // 4] = T.Cast("float16", Y_local[vtile, vonce, vwarp, vlane, vi, vj, vh, ve])
