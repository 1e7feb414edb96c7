# Two warpgroups take turns; the weights stay in registers, and each lane carries its own part of a row's sum.
# rules: [Attention(AttentionPlan("wgmma", 128, 16, 8, bulk=True, turns=True, chunk=16))]
@T.prim_func
def attention(
    Q: T.Buffer((1, 1, 40, 16), "float16"),
    K: T.Buffer((1, 1, 40, 16), "float16"),
    V: T.Buffer((1, 1, 40, 16), "float16"),
    Out: T.Buffer((1, 1, 40, 16), "float16"),
):
    Max = T.alloc_buffer((1, 1, 40), "float32")
    Sum = T.alloc_buffer((1, 1, 40), "float32")
    Mixed = T.alloc_buffer((1, 1, 40, 16), "float32")
    Dot = T.alloc_buffer((1, 1, 40, 40), "float32")
    Score = T.alloc_buffer((1, 1, 40, 40), "float32")
    Weight = T.alloc_buffer((1, 1, 40, 40), "float16")
    for b, h, i, j, k in T.grid(1, 1, 40, 40, 16):
        with T.block("dot"):
            vb, vh, vi, vj, vk = T.axis.remap("SSSSR", [b, h, i, j, k])
            with T.init():
                Dot[vb, vh, vi, vj] = 0.0
            Dot[vb, vh, vi, vj] = Dot[vb, vh, vi, vj] + T.Cast("float32", Q[vb, vh, vi, vk]) * T.Cast("float32", K[vb, vh, vj, vk])
    for b, h, i, j in T.grid(1, 1, 40, 40):
        with T.block("score"):
            vb, vh, vi, vj = T.axis.remap("SSSS", [b, h, i, j])
            Score[vb, vh, vi, vj] = T.if_then_else(vj <= vi + 40 - 40, Dot[vb, vh, vi, vj] * 0.25, T.float32("-inf"))
    for b, h, i, j in T.grid(1, 1, 40, 40):
        with T.block("max"):
            vb, vh, vi, vj = T.axis.remap("SSSR", [b, h, i, j])
            with T.init():
                Max[vb, vh, vi] = T.float32("-inf")
            Max[vb, vh, vi] = T.max(Max[vb, vh, vi], Score[vb, vh, vi, vj])
    for b, h, i, j in T.grid(1, 1, 40, 40):
        with T.block("sum"):
            vb, vh, vi, vj = T.axis.remap("SSSR", [b, h, i, j])
            with T.init():
                Sum[vb, vh, vi] = 0.0
            Sum[vb, vh, vi] = Sum[vb, vh, vi] + T.exp(Score[vb, vh, vi, vj] - T.if_then_else(Max[vb, vh, vi] == T.float32("-inf"), 0.0, Max[vb, vh, vi]))
    for b, h, i, j in T.grid(1, 1, 40, 40):
        with T.block("weight"):
            vb, vh, vi, vj = T.axis.remap("SSSS", [b, h, i, j])
            Weight[vb, vh, vi, vj] = T.Cast("float16", T.if_then_else(Sum[vb, vh, vi] == 0.0, 0.0, T.exp(Score[vb, vh, vi, vj] - T.if_then_else(Max[vb, vh, vi] == T.float32("-inf"), 0.0, Max[vb, vh, vi])) / Sum[vb, vh, vi]))
    for b, h, i, f, j in T.grid(1, 1, 40, 16, 40):
        with T.block("mix"):
            vb, vh, vi, vf, vj = T.axis.remap("SSSSR", [b, h, i, f, j])
            with T.init():
                Mixed[vb, vh, vi, vf] = 0.0
            Mixed[vb, vh, vi, vf] = Mixed[vb, vh, vi, vf] + T.Cast("float32", Weight[vb, vh, vi, vj]) * T.Cast("float32", V[vb, vh, vj, vf])
    for b, h, i, f in T.grid(1, 1, 40, 16):
        with T.block("round"):
            vb, vh, vi, vf = T.axis.remap("SSSS", [b, h, i, f])
            Out[vb, vh, vi, vf] = T.Cast("float16", Mixed[vb, vh, vi, vf])


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def attention(
    Q: T.Buffer((1, 1, 40, 16), "float16"),
    K: T.Buffer((1, 1, 40, 16), "float16"),
    V: T.Buffer((1, 1, 40, 16), "float16"),
    Out: T.Buffer((1, 1, 40, 16), "float16"),
):
    T.func_attr({"tir.is_scheduled": True})
    Dot_local = T.alloc_buffer((1, 3, 128, 16), "float32", scope="local")
    Sum_local = T.alloc_buffer((1, 128), "float32", scope="local")
    Mixed_local = T.alloc_buffer((1, 128, 16), "float32", scope="local")
    Mixed_unscaled = T.alloc_buffer((1, 128, 16), "float32", scope="local")
    Max_unscaled = T.alloc_buffer((1, 128), "float32", scope="local")
    Max_operand = T.alloc_buffer((1, 3, 128, 16), "float32", scope="local")
    Max_step = T.alloc_buffer((1, 3, 128), "float32", scope="local")
    Max_repair = T.alloc_buffer((1, 3, 128), "float32", scope="local")
    Sum_step = T.alloc_buffer((1, 3, 128, 4), "float32", scope="local")
    Mixed_weight_shared = T.alloc_buffer((1, 3, 128, 16), "float16", scope="shared")
    V_shared = T.alloc_buffer((1, 3, 16, 16), "float16", scope="shared")
    Q_shared = T.alloc_buffer((1, 128, 16), "float16", scope="shared")
    K_shared = T.alloc_buffer((1, 3, 16, 16), "float16", scope="shared")
    Sum_local_parts = T.alloc_buffer((1, 128, 4), "float32", scope="local")
    Mixed_shared = T.alloc_buffer((1, 8, 1, 1, 16, 16), "float16", scope="shared")
    for tile in T.thread_binding(1, thread="blockIdx.x", annotations={"persistent_blocks": 132}):
        for i in T.serial(128, annotations={"swizzle": 1, "tensorize": "cp.async.bulk.tensor"}):
            for k in range(16):
                with T.block("Q_shared"):
                    vtile, vi, vk = T.axis.remap("SSS", [tile, i, k])
                    Q_shared[vtile, vi, vk] = T.if_then_else(vi < 40, Q[0, 0, vi, vk], T.float16(0))
        for warp in T.thread_binding(8, thread="threadIdx.z"):
            for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                for i in T.unroll(1):
                    for h in T.unroll(2):
                        with T.block("max_init"):
                            vtile = T.axis.spatial(1, tile)
                            vi = T.axis.spatial(128, warp * 16 + h * 8 + lane_row)
                            Max_unscaled[0, vi] = T.float32("-inf")
        for warp in T.thread_binding(8, thread="threadIdx.z"):
            for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                    for i in T.unroll(1):
                        for h in T.unroll(2):
                            with T.block("sum_init"):
                                vtile = T.axis.spatial(1, tile)
                                vi = T.axis.spatial(128, warp * 16 + h * 8 + lane_row)
                                vlane_column = T.axis.spatial(4, lane_column)
                                Sum_local_parts[0, vi, vlane_column] = 0.0
        for warp in T.thread_binding(8, thread="threadIdx.z"):
            for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                    for i in T.unroll(1):
                        for h in T.unroll(2):
                            for j in T.unroll(2):
                                for e in T.unroll(2):
                                    with T.block("mix_init"):
                                        vtile = T.axis.spatial(1, tile)
                                        vi = T.axis.spatial(128, warp * 16 + h * 8 + lane_row)
                                        v1 = T.axis.spatial(16, j * 8 + lane_column * 2 + e)
                                        Mixed_unscaled[0, vi, v1] = 0.0
        for step in T.serial(3, annotations={"pipeline_stages": 2, "swizzle": 1, "turns": 1}):
            for j in T.serial(16, annotations={"tensorize": "cp.async.bulk.tensor"}):
                for k in range(16):
                    with T.block("K_shared"):
                        vtile, vstep, vj, vk = T.axis.remap("SSSS", [tile, step, j, k])
                        K_shared[vtile, vstep, vj, vk] = T.if_then_else(vstep * 16 + vj < 40, K[0, 0, vstep * 16 + vj, vk], T.float16(0))
            for j in T.serial(16, annotations={"tensorize": "cp.async.bulk.tensor"}):
                for ax1 in range(16):
                    with T.block("V_shared"):
                        vtile, vstep, vj, vax1 = T.axis.remap("SSSS", [tile, step, j, ax1])
                        V_shared[vtile, vstep, vj, vax1] = T.if_then_else(vstep * 16 + vj < 40, V[0, 0, vstep * 16 + vj, vax1], T.float16(0))
            for warp in T.thread_binding(8, thread="threadIdx.z"):
                for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                    for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                        for i in T.unroll(1):
                            for h in T.unroll(2):
                                for j in T.unroll(2):
                                    for e in T.unroll(2):
                                        with T.block("dot_init"):
                                            vtile, vstep = T.axis.remap("SS", [tile, step])
                                            vi = T.axis.spatial(128, warp * 16 + h * 8 + lane_row)
                                            vj = T.axis.spatial(16, j * 8 + lane_column * 2 + e)
                                            Dot_local[0, vstep, vi, vj] = 0.0
            for warp in T.thread_binding(8, thread="threadIdx.z"):
                for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                    for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                        for slab in T.unroll(1):
                            for i in T.unroll(1):
                                for j in T.unroll(2, annotations={"tensorize": "wgmma"}):
                                    for h, e, k in T.grid(2, 2, 16):
                                        with T.block("dot"):
                                            vtile, vstep = T.axis.remap("SS", [tile, step])
                                            vi = T.axis.spatial(128, warp * 16 + h * 8 + lane_row)
                                            vj = T.axis.spatial(16, j * 8 + lane_column * 2 + e)
                                            vk = T.axis.reduce(16, k)
                                            Dot_local[0, vstep, vi, vj] = Dot_local[0, vstep, vi, vj] + T.Cast("float32", Q_shared[0, vi, vk]) * T.Cast("float32", K_shared[0, vstep, vj, vk])
            for warp in T.thread_binding(8, thread="threadIdx.z"):
                for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                    for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                        for i in T.unroll(1):
                            for h in T.unroll(2, annotations={"unswitch": 1}):
                                for j in T.unroll(2):
                                    for e in T.unroll(2):
                                        with T.block("max_operand"):
                                            vtile, vstep = T.axis.remap("SS", [tile, step])
                                            vi = T.axis.spatial(128, warp * 16 + h * 8 + lane_row)
                                            vj = T.axis.spatial(16, j * 8 + lane_column * 2 + e)
                                            Max_operand[0, vstep, vi, vj] = T.if_then_else(vstep * 16 + vj < 40 and vstep * 16 + vj <= vi, Dot_local[0, vstep, vi, vj], T.float32("-inf"))
            for warp in T.thread_binding(8, thread="threadIdx.z"):
                for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                    for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                        for i in T.unroll(1):
                            for h in T.unroll(2):
                                for j in T.unroll(2):
                                    for e in T.unroll(2):
                                        with T.block("max"):
                                            vtile, vstep = T.axis.remap("SS", [tile, step])
                                            vi = T.axis.spatial(128, warp * 16 + h * 8 + lane_row)
                                            vj = T.axis.reduce(16, j * 8 + lane_column * 2 + e)
                                            with T.init():
                                                Max_step[0, vstep, vi] = T.float32("-inf")
                                            Max_step[0, vstep, vi] = T.max(Max_step[0, vstep, vi], Max_operand[0, vstep, vi, vj])
            for warp in T.thread_binding(8, thread="threadIdx.z"):
                for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                    for i in T.unroll(1):
                        for h in T.unroll(2):
                            with T.block("max_repair"):
                                vtile, vstep = T.axis.remap("SS", [tile, step])
                                vi = T.axis.spatial(128, warp * 16 + h * 8 + lane_row)
                                Max_repair[0, vstep, vi] = T.if_then_else(Max_step[0, vstep, vi] > Max_unscaled[0, vi], T.fast_exp2((Max_unscaled[0, vi] - Max_step[0, vstep, vi]) * 0.36067376), 1.0)
                                Max_unscaled[0, vi] = T.max(Max_unscaled[0, vi], Max_step[0, vstep, vi])
            for warp in T.thread_binding(8, thread="threadIdx.z"):
                for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                    for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                        for i in T.unroll(1):
                            for h in T.unroll(2):
                                for j in T.unroll(2):
                                    for e in T.unroll(2):
                                        with T.block("sum"):
                                            vtile, vstep = T.axis.remap("SS", [tile, step])
                                            vi = T.axis.spatial(128, warp * 16 + h * 8 + lane_row)
                                            vj, vlane_column, ve = T.axis.remap("RSR", [j, lane_column, e])
                                            with T.init():
                                                Sum_step[0, vstep, vi, vlane_column] = 0.0
                                            Sum_step[0, vstep, vi, vlane_column] = Sum_step[0, vstep, vi, vlane_column] + T.fast_exp2(T.fma(Max_operand[0, vstep, vi, vj * 8 + vlane_column * 2 + ve], 0.36067376, T.if_then_else(Max_unscaled[0, vi] == T.float32("-inf"), 0.0, Max_unscaled[0, vi]) * -0.36067376))
            for warp in T.thread_binding(8, thread="threadIdx.z"):
                for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                    for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                        for i in T.unroll(1):
                            for h in T.unroll(2):
                                with T.block("sum_carry"):
                                    vtile, vstep = T.axis.remap("SR", [tile, step])
                                    vi = T.axis.spatial(128, warp * 16 + h * 8 + lane_row)
                                    vlane_column = T.axis.spatial(4, lane_column)
                                    Sum_local_parts[0, vi, vlane_column] = Sum_local_parts[0, vi, vlane_column] * Max_repair[0, vstep, vi] + Sum_step[0, vstep, vi, vlane_column]
            for warp in T.thread_binding(8, thread="threadIdx.z"):
                for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                    for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                        for i in T.unroll(1):
                            for h in T.unroll(2):
                                for j in T.unroll(2):
                                    for e in T.unroll(2):
                                        with T.block("mix_weight"):
                                            vtile, vstep = T.axis.remap("SS", [tile, step])
                                            vi = T.axis.spatial(128, warp * 16 + h * 8 + lane_row)
                                            vj = T.axis.spatial(16, j * 8 + lane_column * 2 + e)
                                            Mixed_weight_shared[0, vstep, vi, vj] = T.Cast("float16", T.fast_exp2(T.fma(Max_operand[0, vstep, vi, vj], 0.36067376, T.if_then_else(Max_unscaled[0, vi] == T.float32("-inf"), 0.0, Max_unscaled[0, vi]) * -0.36067376)))
            for warp in T.thread_binding(8, thread="threadIdx.z"):
                for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                    for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                        for i in T.unroll(1):
                            for h in T.unroll(2):
                                for j in T.unroll(2):
                                    for e in T.unroll(2):
                                        with T.block("mix_rescale"):
                                            vtile, vstep = T.axis.remap("SR", [tile, step])
                                            vi = T.axis.spatial(128, warp * 16 + h * 8 + lane_row)
                                            v1 = T.axis.spatial(16, j * 8 + lane_column * 2 + e)
                                            Mixed_unscaled[0, vi, v1] = Mixed_unscaled[0, vi, v1] * Max_repair[0, vstep, vi]
            for warp in T.thread_binding(8, thread="threadIdx.z"):
                for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                    for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                        for slab in T.unroll(1):
                            for i in T.unroll(1):
                                for j in T.unroll(2, annotations={"left_in_registers": 1, "tensorize": "wgmma"}):
                                    for h, e, k in T.grid(2, 2, 16):
                                        with T.block("mix"):
                                            vtile, vstep = T.axis.remap("SR", [tile, step])
                                            vi = T.axis.spatial(128, warp * 16 + h * 8 + lane_row)
                                            vax1 = T.axis.spatial(16, j * 8 + lane_column * 2 + e)
                                            vj = T.axis.reduce(16, k)
                                            Mixed_unscaled[0, vi, vax1] = Mixed_unscaled[0, vi, vax1] + T.Cast("float32", Mixed_weight_shared[0, vstep, vi, vj]) * T.Cast("float32", V_shared[0, vstep, vj, vax1])
        for warp in T.thread_binding(8, thread="threadIdx.z"):
            for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                    for i in T.unroll(1):
                        for h in T.unroll(2):
                            with T.block("sum_total"):
                                vtile = T.axis.spatial(1, tile)
                                vi = T.axis.spatial(128, warp * 16 + h * 8 + lane_row)
                                vlane_column = T.axis.reduce(4, lane_column)
                                with T.init():
                                    Sum_local[0, vi] = 0.0
                                Sum_local[0, vi] = Sum_local[0, vi] + Sum_local_parts[0, vi, vlane_column]
        for warp in T.thread_binding(8, thread="threadIdx.z"):
            for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                    for i in T.unroll(1):
                        for h in T.unroll(2, annotations={"unswitch": 1}):
                            for j in T.unroll(2):
                                for e in T.unroll(2):
                                    with T.block("mix_scale"):
                                        vtile = T.axis.spatial(1, tile)
                                        vi = T.axis.spatial(128, warp * 16 + h * 8 + lane_row)
                                        v1 = T.axis.spatial(16, j * 8 + lane_column * 2 + e)
                                        Mixed_local[0, vi, v1] = T.if_then_else(not Sum_local[0, vi] == 0.0, Mixed_unscaled[0, vi, v1] * T.fast_reciprocal(Sum_local[0, vi]), 0.0)
        for warp in T.thread_binding(8, thread="threadIdx.z"):
            for i in T.unroll(1):
                for chunk in T.unroll(1, annotations={"swizzle": 1}):
                    for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                        for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                            for j in T.unroll(2):
                                for h in T.unroll(2):
                                    for e in T.vectorized(2):
                                        with T.block("Mixed_shared"):
                                            vtile, vwarp, vi, vchunk = T.axis.remap("SSSS", [tile, warp, i, chunk])
                                            vrow = T.axis.spatial(16, h * 8 + lane_row)
                                            vcolumn = T.axis.spatial(16, j * 8 + lane_column * 2 + e)
                                            Mixed_shared[vtile, vwarp, vi, vchunk, vrow, vcolumn] = T.Cast("float16", Mixed_local[0, vwarp * 16 + vrow, vcolumn])
                    for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                        for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                            for turn in T.unroll(1):
                                for element in T.vectorized(8):
                                    with T.block("round"):
                                        vtile, vwarp, vi, vchunk = T.axis.remap("SSSS", [tile, warp, i, chunk])
                                        vrow = T.axis.spatial(16, lane_row * 2 + lane_column // 2)
                                        vcolumn = T.axis.spatial(16, lane_column % 2 * 8 + element)
                                        T.where(warp * 16 + lane_row * 2 < 40)
                                        Out[0, 0, vwarp * 16 + vrow, vcolumn] = Mixed_shared[0, vwarp, 0, 0, vrow, vcolumn]
