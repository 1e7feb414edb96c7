# Gate and up meet in one epilogue, so each thread sums an element of both.
# rules: [CombineParallelBatchMatmul(ProductPlan("mma", 64, 32, 32, (4, 1), 3, chunk=0))]
# target: sm_80
@T.prim_func
def combined_gate_and_up(
    X: T.Buffer((64, 96), "float16"),
    Wg: T.Buffer((64, 96), "float16"),
    Wu: T.Buffer((64, 96), "float16"),
    Y: T.Buffer((64, 64), "float16"),
):
    Gate = T.alloc_buffer((64, 64), "float32")
    Up = T.alloc_buffer((64, 64), "float32")
    for i_, j_, r_ in T.grid(64, 64, 96):
        with T.block("gate"):
            i, j, r = T.axis.remap("SSR", [i_, j_, r_])
            with T.init():
                Gate[i, j] = 0.0
            Gate[i, j] = Gate[i, j] + T.Cast("float32", X[i, r]) * T.Cast("float32", Wg[j, r])
    for i_, j_, r_ in T.grid(64, 64, 96):
        with T.block("up"):
            i, j, r = T.axis.remap("SSR", [i_, j_, r_])
            with T.init():
                Up[i, j] = 0.0
            Up[i, j] = Up[i, j] + T.Cast("float32", X[i, r]) * T.Cast("float32", Wu[j, r])
    for i_, j_ in T.grid(64, 64):
        with T.block("swiglu"):
            i, j = T.axis.remap("SS", [i_, j_])
            Y[i, j] = T.Cast("float16", Gate[i, j] * T.sigmoid(Gate[i, j]) * Up[i, j])


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def combined_gate_and_up(
    X: T.Buffer((64, 96), "float16"),
    Wg: T.Buffer((64, 96), "float16"),
    Wu: T.Buffer((64, 96), "float16"),
    Y: T.Buffer((64, 64), "float16"),
):
    T.func_attr({"tir.is_scheduled": True})
    X_shared = T.alloc_buffer((2, 3, 64, 32), "float16", scope="shared")
    Wg_shared = T.alloc_buffer((2, 3, 32, 32), "float16", scope="shared")
    Wu_shared = T.alloc_buffer((2, 3, 32, 32), "float16", scope="shared")
    Gate_local = T.alloc_buffer((2, 4, 32, 1, 4, 2, 2), "float32", scope="local")
    Up_local = T.alloc_buffer((2, 4, 32, 1, 4, 2, 2), "float32", scope="local")
    for tile in T.thread_binding(2, thread="blockIdx.x"):
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(1):
                    for j in T.unroll(4):
                        for h in T.unroll(2):
                            for e in T.unroll(2):
                                with T.block("gate_init"):
                                    vtile, vwarp, vlane, vi, vj, vh, ve = T.axis.remap("SSSSSSS", [tile, warp, lane, i, j, h, e])
                                    Gate_local[vtile, vwarp, vlane, vi, vj, vh, ve] = 0.0
                                    Up_local[vtile, vwarp, vlane, vi, vj, vh, ve] = 0.0
        for step in T.serial(3, annotations={"pipeline_stages": 3, "swizzle": 1}):
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for turn in T.unroll(2):
                        for element in T.serial(8, annotations={"tensorize": "cp.async"}):
                            with T.block("X_shared"):
                                vtile, vstep = T.axis.remap("SS", [tile, step])
                                vrow = T.axis.spatial(64, turn * 32 + warp * 8 + lane // 4)
                                vk = T.axis.spatial(32, lane % 4 * 8 + element)
                                X_shared[vtile, vstep, vrow, vk] = X[vrow, vstep * 32 + vk]
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for turn in T.unroll(1):
                        for element in T.serial(8, annotations={"tensorize": "cp.async"}):
                            with T.block("Wg_shared"):
                                vtile, vstep = T.axis.remap("SS", [tile, step])
                                vcolumn = T.axis.spatial(32, warp * 8 + lane // 4)
                                vk = T.axis.spatial(32, lane % 4 * 8 + element)
                                Wg_shared[vtile, vstep, vcolumn, vk] = Wg[vtile * 32 + vcolumn, vstep * 32 + vk]
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for turn in T.unroll(1):
                        for element in T.serial(8, annotations={"tensorize": "cp.async"}):
                            with T.block("Wu_shared"):
                                vtile, vstep = T.axis.remap("SS", [tile, step])
                                vcolumn = T.axis.spatial(32, warp * 8 + lane // 4)
                                vk = T.axis.spatial(32, lane % 4 * 8 + element)
                                Wu_shared[vtile, vstep, vcolumn, vk] = Wu[vtile * 32 + vcolumn, vstep * 32 + vk]
            for warp in T.thread_binding(4, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for slab in T.unroll(2):
                        for i in T.unroll(1):
                            for j in T.unroll(4):
                                for h in T.serial(2, annotations={"tensorize": "mma.sync"}):
                                    for e, k in T.grid(2, 16):
                                        with T.block("gate"):
                                            vtile, vstep, vwarp, vlane, vslab, vi, vj, vh, ve, vk = T.axis.remap("SRSSRSSSSR", [tile, step, warp, lane, slab, i, j, h, e, k])
                                            Gate_local[vtile, vwarp, vlane, vi, vj, vh, ve] = Gate_local[vtile, vwarp, vlane, vi, vj, vh, ve] + T.Cast("float32", X_shared[vtile, vstep, vwarp * 16 + vh * 8 + vlane // 4, vslab * 16 + vk]) * T.Cast("float32", Wg_shared[vtile, vstep, vj * 8 + vlane % 4 * 2 + ve, vslab * 16 + vk])
                                            Up_local[vtile, vwarp, vlane, vi, vj, vh, ve] = Up_local[vtile, vwarp, vlane, vi, vj, vh, ve] + T.Cast("float32", X_shared[vtile, vstep, vwarp * 16 + vh * 8 + vlane // 4, vslab * 16 + vk]) * T.Cast("float32", Wu_shared[vtile, vstep, vj * 8 + vlane % 4 * 2 + ve, vslab * 16 + vk])
        for warp in T.thread_binding(4, thread="threadIdx.y"):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for i in T.unroll(1):
                    for j in T.unroll(4):
                        for h in T.unroll(2):
                            for e in T.vectorized(2):
                                with T.block("gate_store"):
                                    vtile, vwarp, vlane, vi, vj, vh, ve = T.axis.remap("SSSSSSS", [tile, warp, lane, i, j, h, e])
                                    gate: T.float32 = Gate_local[vtile, vwarp, vlane, vi, vj, vh, ve]
                                    up: T.float32 = Up_local[vtile, vwarp, vlane, vi, vj, vh, ve]
                                    Y[vwarp * 16 + vh * 8 + vlane // 4, vtile * 32 + vj * 8 + vlane % 4 * 2 + ve] = T.Cast("float16", gate * T.fast_reciprocal_ftz(1.0 + T.fast_exp(-gate)) * up)
