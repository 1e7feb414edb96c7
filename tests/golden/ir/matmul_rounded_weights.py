# Each weight serves over 128 rows, so it is scaled and rounded once, and no group's sums need scaling.
# rules: [Matmul()]
# target: sm_80
@T.prim_func
def main(
    A: T.Buffer((130, 64), "float16"),
    W: T.Buffer((136, 64), "int8"),
    Scale: T.Buffer((136, 2), "float16"),
    Y: T.Buffer((130, 136), "float16"),
):
    for i, j, k in T.grid(130, 136, 64):
        with T.block("product"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                Y[vi, vj] = T.float16(0)
            Y[vi, vj] += T.float32(A[vi, vk]) * (T.float32(W[vj, vk]) * T.float32(Scale[vj, vk // 32]))


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def main(
    A: T.Buffer((130, 64), "float16"),
    W: T.Buffer((136, 64), "int8"),
    Scale: T.Buffer((136, 2), "float16"),
    Y: T.Buffer((130, 136), "float16"),
):
    T.func_attr({"tir.is_scheduled": True})
    A_shared = T.alloc_buffer((51, 1, 64, 64), "float16", scope="shared")
    W_shared = T.alloc_buffer((51, 1, 8, 64), "float16", scope="shared")
    W_local = T.alloc_buffer((51, 1, 4, 32, 8), "int8", scope="local")
    Scale_local = T.alloc_buffer((51, 1, 4, 32), "float16", scope="local")
    Y_acc_local = T.alloc_buffer((51, 4, 32, 1, 1, 2, 2), "float32", scope="local")
    for tile in T.thread_binding(51, thread="blockIdx.x", annotations={"min_blocks_per_multiprocessor": 4}):
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(1):
                    for j in T.unroll(1):
                        for h in T.unroll(2):
                            for e in T.unroll(2):
                                with T.block("product_init"):
                                    vtile, vwarp, vlane, vi, vj, vh, ve = T.axis.remap("SSSSSSS", [tile, warp, lane, i, j, h, e])
                                    Y_acc_local[vtile, vwarp, vlane, vi, vj, vh, ve] = 0.0
        for step in T.serial(1, annotations={"pipeline_stages": 2, "swizzle": 1}):
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for element in T.vectorized(8):
                        with T.block("W_local"):
                            vtile, vstep, vwarp, vlane, velement = T.axis.remap("SSSSS", [tile, step, warp, lane, element])
                            T.where(tile % 17 * 8 + warp * 4 < 136)
                            W_local[vtile, vstep, vwarp, vlane, velement] = W[vtile % 17 * 8 + vwarp * 4 + vlane // 8, vlane % 8 * 8 + velement]
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    with T.block("Scale_local"):
                        vtile, vstep, vwarp, vlane = T.axis.remap("SSSS", [tile, step, warp, lane])
                        T.where(tile % 17 * 8 + warp * 4 < 136)
                        Scale_local[vtile, vstep, vwarp, vlane] = Scale[vtile % 17 * 8 + vwarp * 4 + vlane // 8, vlane // 4 % 2]
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for turn in T.unroll(4):
                        for element in T.serial(8, annotations={"tensorize": "cp.async"}):
                            with T.block("A_shared"):
                                vtile, vstep = T.axis.remap("SS", [tile, step])
                                vrow = T.axis.spatial(64, turn * 16 + warp * 4 + lane // 8)
                                vk = T.axis.spatial(64, lane % 8 * 8 + element)
                                A_shared[vtile, vstep, vrow, vk] = T.if_then_else(vtile // 17 * 64 + vrow < 130, A[vtile // 17 * 64 + vrow, vk], T.float16(0))
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for turn in T.unroll(1):
                        for element in T.vectorized(8):
                            with T.block("W_shared"):
                                vtile, vstep, vwarp, vlane, vturn, velement = T.axis.remap("SSSSSS", [tile, step, warp, lane, turn, element])
                                T.where(warp * 32 < 64)
                                W_shared[vtile, 0, vwarp * 4 + vlane // 8, vlane % 8 * 8 + velement] = T.Cast("float16", W_local[vtile, 0, vwarp, vlane, velement]) * Scale_local[vtile, 0, vwarp, vlane]
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for slab in T.unroll(4):
                        for i in T.unroll(1):
                            for j in T.unroll(1):
                                for h in T.serial(2, annotations={"tensorize": "mma.sync"}):
                                    for e, k in T.grid(2, 16):
                                        with T.block("product"):
                                            vtile, vstep, vwarp, vlane, vslab, vi, vj, vh, ve, vk = T.axis.remap("SRSSRSSSSR", [tile, step, warp, lane, slab, i, j, h, e, k])
                                            Y_acc_local[vtile, vwarp, vlane, vi, vj, vh, ve] = Y_acc_local[vtile, vwarp, vlane, vi, vj, vh, ve] + T.Cast("float32", A_shared[vtile, 0, vwarp * 16 + vh * 8 + vlane // 4, vslab * 16 + vk]) * T.Cast("float32", W_shared[vtile, 0, vlane % 4 * 2 + ve, vslab * 16 + vk])
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(1):
                    for j in T.unroll(1):
                        for h in T.unroll(2):
                            for e in T.vectorized(2):
                                with T.block("product_store"):
                                    vtile, vwarp, vlane, vi, vj, vh, ve = T.axis.remap("SSSSSSS", [tile, warp, lane, i, j, h, e])
                                    T.where(tile // 17 * 64 + warp * 16 + h * 8 + lane // 4 < 130)
                                    y_acc: T.float32 = Y_acc_local[vtile, vwarp, vlane, vi, vj, vh, ve]
                                    Y[vtile // 17 * 64 + vwarp * 16 + vh * 8 + vlane // 4, vtile % 17 * 8 + vlane % 4 * 2 + ve] = T.Cast("float16", y_acc)
