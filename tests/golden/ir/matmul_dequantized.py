# Weights are decoded on their way from registers to shared memory.
# rules: [Matmul(ProductPlan("mma", 32, 64, 64, (2, 2), 2, chunk=0))]
# target: sm_80
@T.prim_func
def matmul_dequantized(
    X: T.Buffer((32, 128), "float16"),
    Codes: T.Buffer((64, 16), "int32"),
    Scale: T.Buffer((64, 4), "float16"),
    Y: T.Buffer((32, 64), "float16"),
):
    W = T.alloc_buffer((64, 128), "float16")
    for j_, r_ in T.grid(64, 128):
        with T.block("decode"):
            j, r = T.axis.remap("SS", [j_, r_])
            W[j, r] = T.Cast("float16", ((Codes[j, r // 8] >> (r % 8 * 4)) & 15) - 8) * Scale[j, r // 32]
    for i_, j_, r_ in T.grid(32, 64, 128):
        with T.block("product"):
            i, j, r = T.axis.remap("SSR", [i_, j_, r_])
            with T.init():
                Y[i, j] = 0.0
            Y[i, j] = Y[i, j] + X[i, r] * W[j, r]


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def matmul_dequantized(
    X: T.Buffer((32, 128), "float16"),
    Codes: T.Buffer((64, 16), "int32"),
    Scale: T.Buffer((64, 4), "float16"),
    Y: T.Buffer((32, 64), "float16"),
):
    T.func_attr({"tir.is_scheduled": True})
    X_shared = T.alloc_buffer((1, 2, 32, 64), "float16", scope="shared")
    Codes_shared = T.alloc_buffer((1, 2, 64, 64), "float16", scope="shared")
    Codes_local = T.alloc_buffer((1, 2, 4, 32, 4), "int32", scope="local")
    Scale_local = T.alloc_buffer((1, 2, 4, 32, 4), "float16", scope="local")
    Y_local = T.alloc_buffer((1, 4, 32, 1, 4, 2, 2), "float32", scope="local")
    for tile in T.thread_binding(1, thread="blockIdx.x"):
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(1):
                    for j in T.unroll(4):
                        for h in T.unroll(2):
                            for e in T.unroll(2):
                                with T.block("product_init"):
                                    vtile, vwarp, vlane, vi, vj, vh, ve = T.axis.remap("SSSSSSS", [tile, warp, lane, i, j, h, e])
                                    Y_local[vtile, vwarp, vlane, vi, vj, vh, ve] = 0.0
        for step in T.serial(2, annotations={"pipeline_stages": 2, "swizzle": 1}):
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for turn in T.unroll(4):
                        with T.block("Codes_local"):
                            vtile, vstep, vwarp, vlane, vturn = T.axis.remap("SSSSS", [tile, step, warp, lane, turn])
                            Codes_local[vtile, vstep, vwarp, vlane, vturn] = Codes[vturn * 16 + vwarp * 4 + vlane // 8, vstep * 8 + vlane % 8]
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for turn in T.unroll(4):
                        with T.block("Scale_local"):
                            vtile, vstep, vwarp, vlane, vturn = T.axis.remap("SSSSS", [tile, step, warp, lane, turn])
                            Scale_local[vtile, vstep, vwarp, vlane, vturn] = Scale[vturn * 16 + vwarp * 4 + vlane // 8, vstep * 2 + vlane // 4 % 2]
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for turn in T.unroll(2):
                        for element in T.serial(8, annotations={"tensorize": "cp.async"}):
                            with T.block("X_shared"):
                                vtile, vstep = T.axis.remap("SS", [tile, step])
                                vrow = T.axis.spatial(32, turn * 16 + warp * 4 + lane // 8)
                                vk = T.axis.spatial(64, lane % 8 * 8 + element)
                                X_shared[vtile, vstep, vrow, vk] = X[vrow, vstep * 64 + vk]
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for turn in T.unroll(4):
                        for element in T.vectorized(8):
                            with T.block("Codes_shared"):
                                vtile, vstep, vwarp, vlane, vturn, velement = T.axis.remap("SSSSSS", [tile, step, warp, lane, turn, element])
                                Codes_shared[0, vstep, vturn * 16 + vwarp * 4 + vlane // 8, vlane % 8 * 8 + velement] = T.Cast("float16", ((Codes_local[0, vstep, vwarp, vlane, vturn] >> (velement * 4)) & 15) - 8) * Scale_local[0, vstep, vwarp, vlane, vturn]
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for slab in T.unroll(4):
                        for i in T.unroll(1):
                            for j in T.unroll(4):
                                for h in T.serial(2, annotations={"tensorize": "mma.sync"}):
                                    for e, k in T.grid(2, 16):
                                        with T.block("product"):
                                            vtile, vstep, vwarp, vlane, vslab, vi, vj, vh, ve, vk = T.axis.remap("SRSSRSSSSR", [tile, step, warp, lane, slab, i, j, h, e, k])
                                            Y_local[vtile, vwarp, vlane, vi, vj, vh, ve] = Y_local[vtile, vwarp, vlane, vi, vj, vh, ve] + T.Cast("float32", X_shared[0, vstep, vwarp // 2 * 16 + vh * 8 + vlane // 4, vslab * 16 + vk]) * T.Cast("float32", Codes_shared[0, vstep, vwarp % 2 * 32 + vj * 8 + vlane % 4 * 2 + ve, vslab * 16 + vk])
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(1):
                    for j in T.unroll(4):
                        for h in T.unroll(2):
                            for e in T.vectorized(2):
                                with T.block("product_store"):
                                    vtile, vwarp, vlane, vi, vj, vh, ve = T.axis.remap("SSSSSSS", [tile, warp, lane, i, j, h, e])
                                    Y[vwarp // 2 * 16 + vh * 8 + vlane // 4, vwarp % 2 * 32 + vj * 8 + vlane % 4 * 2 + ve] = T.Cast("float16", Y_local[vtile, vwarp, vlane, vi, vj, vh, ve])
