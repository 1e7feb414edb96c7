# Decoding: heads that share their keys are rows of one tile, and a second kernel combines the parts.
# rules: [Attention(AttentionPlan("mma", 16, 16, 1, 3, splits=2, grouped=True))]
# target: sm_80
@T.prim_func
def attention(
    Q: T.Buffer((1, 2, 1, 16), "float16"),
    K: T.Buffer((1, 1, 40, 16), "float16"),
    V: T.Buffer((1, 1, 40, 16), "float16"),
    Out: T.Buffer((1, 2, 1, 16), "float16"),
):
    Max = T.alloc_buffer((1, 2, 1), "float32")
    Sum = T.alloc_buffer((1, 2, 1), "float32")
    Mixed = T.alloc_buffer((1, 2, 1, 16), "float32")
    Dot = T.alloc_buffer((1, 2, 1, 40), "float32")
    Score = T.alloc_buffer((1, 2, 1, 40), "float32")
    Weight = T.alloc_buffer((1, 2, 1, 40), "float16")
    for b, h, i, j, k in T.grid(1, 2, 1, 40, 16):
        with T.block("dot"):
            vb, vh, vi, vj, vk = T.axis.remap("SSSSR", [b, h, i, j, k])
            with T.init():
                Dot[vb, vh, vi, vj] = 0.0
            Dot[vb, vh, vi, vj] = Dot[vb, vh, vi, vj] + T.Cast("float32", Q[vb, vh, vi, vk]) * T.Cast("float32", K[vb, vh // 2, vj, vk])
    for b, h, i, j in T.grid(1, 2, 1, 40):
        with T.block("score"):
            vb, vh, vi, vj = T.axis.remap("SSSS", [b, h, i, j])
            Score[vb, vh, vi, vj] = Dot[vb, vh, vi, vj] * 0.25
    for b, h, i, j in T.grid(1, 2, 1, 40):
        with T.block("max"):
            vb, vh, vi, vj = T.axis.remap("SSSR", [b, h, i, j])
            with T.init():
                Max[vb, vh, vi] = T.float32("-inf")
            Max[vb, vh, vi] = T.max(Max[vb, vh, vi], Score[vb, vh, vi, vj])
    for b, h, i, j in T.grid(1, 2, 1, 40):
        with T.block("sum"):
            vb, vh, vi, vj = T.axis.remap("SSSR", [b, h, i, j])
            with T.init():
                Sum[vb, vh, vi] = 0.0
            Sum[vb, vh, vi] = Sum[vb, vh, vi] + T.exp(Score[vb, vh, vi, vj] - T.if_then_else(Max[vb, vh, vi] == T.float32("-inf"), 0.0, Max[vb, vh, vi]))
    for b, h, i, j in T.grid(1, 2, 1, 40):
        with T.block("weight"):
            vb, vh, vi, vj = T.axis.remap("SSSS", [b, h, i, j])
            Weight[vb, vh, vi, vj] = T.Cast("float16", T.if_then_else(Sum[vb, vh, vi] == 0.0, 0.0, T.exp(Score[vb, vh, vi, vj] - T.if_then_else(Max[vb, vh, vi] == T.float32("-inf"), 0.0, Max[vb, vh, vi])) / Sum[vb, vh, vi]))
    for b, h, i, f, j in T.grid(1, 2, 1, 16, 40):
        with T.block("mix"):
            vb, vh, vi, vf, vj = T.axis.remap("SSSSR", [b, h, i, f, j])
            with T.init():
                Mixed[vb, vh, vi, vf] = 0.0
            Mixed[vb, vh, vi, vf] = Mixed[vb, vh, vi, vf] + T.Cast("float32", Weight[vb, vh, vi, vj]) * T.Cast("float32", V[vb, vh // 2, vj, vf])
    for b, h, i, f in T.grid(1, 2, 1, 16):
        with T.block("round"):
            vb, vh, vi, vf = T.axis.remap("SSSS", [b, h, i, f])
            Out[vb, vh, vi, vf] = T.Cast("float16", Mixed[vb, vh, vi, vf])


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def attention(
    Q: T.Buffer((1, 2, 1, 16), "float16"),
    K: T.Buffer((1, 1, 40, 16), "float16"),
    V: T.Buffer((1, 1, 40, 16), "float16"),
    Out: T.Buffer((1, 2, 1, 16), "float16"),
):
    T.func_attr({"tir.is_scheduled": True})
    Dot_local = T.alloc_buffer((2, 2, 16, 16), "float32", scope="local")
    Sum_local = T.alloc_buffer((2, 1), "float32", scope="local")
    Mixed_local = T.alloc_buffer((2, 1, 16), "float32", scope="local")
    Mixed_unscaled = T.alloc_buffer((2, 1, 16), "float32", scope="local")
    Max_unscaled = T.alloc_buffer((2, 1), "float32", scope="local")
    Max_part = T.alloc_buffer((1, 2, 2), "float32")
    Sum_part = T.alloc_buffer((1, 2, 2), "float32")
    Mixed_part = T.alloc_buffer((1, 2, 2, 16), "float32")
    Max_part_local = T.alloc_buffer((2, 16), "float32", scope="local")
    Sum_part_local = T.alloc_buffer((2, 16), "float32", scope="local")
    Mixed_part_local = T.alloc_buffer((2, 16, 16), "float32", scope="local")
    Max_part_operand = T.alloc_buffer((2, 2, 16, 16), "float32", scope="local")
    Max_part_step = T.alloc_buffer((2, 2, 16), "float32", scope="local")
    Max_part_repair = T.alloc_buffer((2, 2, 16), "float32", scope="local")
    Sum_part_step = T.alloc_buffer((2, 2, 16, 4), "float32", scope="local")
    Mixed_part_weight_shared = T.alloc_buffer((2, 2, 16, 16), "float16", scope="shared")
    V_shared = T.alloc_buffer((2, 2, 16, 16), "float16", scope="shared")
    Q_shared = T.alloc_buffer((2, 16, 16), "float16", scope="shared")
    K_shared = T.alloc_buffer((2, 2, 16, 16), "float16", scope="shared")
    Sum_part_local_parts = T.alloc_buffer((2, 16, 4), "float32", scope="local")
    for tile in T.thread_binding(2, thread="blockIdx.x"):
        for warp in T.thread_binding(1, thread="threadIdx.z"):
            for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                    for turn in T.unroll(1):
                        for element in T.serial(8, annotations={"swizzle": 1, "tensorize": "cp.async"}):
                            with T.block("Q_shared"):
                                vtile = T.axis.spatial(2, tile)
                                vi = T.axis.spatial(16, lane_row * 2 + lane_column // 2)
                                vk = T.axis.spatial(16, lane_column % 2 * 8 + element)
                                Q_shared[vtile, vi, vk] = T.if_then_else(vi < 2, Q[0, vi, 0, vk], T.float16(0))
        for warp in T.thread_binding(1, thread="threadIdx.z"):
            for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                for i in T.unroll(1):
                    for h in T.unroll(2):
                        with T.block("max_init"):
                            vtile = T.axis.spatial(2, tile)
                            vi = T.axis.spatial(16, h * 8 + lane_row)
                            Max_part_local[vtile, vi] = T.float32("-inf")
        for warp in T.thread_binding(1, thread="threadIdx.z"):
            for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                    for i in T.unroll(1):
                        for h in T.unroll(2):
                            with T.block("sum_init"):
                                vtile = T.axis.spatial(2, tile)
                                vi = T.axis.spatial(16, h * 8 + lane_row)
                                vlane_column = T.axis.spatial(4, lane_column)
                                Sum_part_local_parts[vtile, vi, vlane_column] = 0.0
        for warp in T.thread_binding(1, thread="threadIdx.z"):
            for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                    for i in T.unroll(1):
                        for h in T.unroll(2):
                            for j in T.unroll(2):
                                for e in T.unroll(2):
                                    with T.block("mix_init"):
                                        vtile = T.axis.spatial(2, tile)
                                        vi = T.axis.spatial(16, h * 8 + lane_row)
                                        v2 = T.axis.spatial(16, j * 8 + lane_column * 2 + e)
                                        Mixed_part_local[vtile, vi, v2] = 0.0
        for step in T.serial(2, annotations={"pipeline_stages": 3, "swizzle": 1}):
            for warp in T.thread_binding(1, thread="threadIdx.z"):
                for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                    for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                        for turn in T.unroll(1):
                            for element in T.serial(8, annotations={"tensorize": "cp.async"}):
                                with T.block("K_shared"):
                                    vtile, vstep = T.axis.remap("SS", [tile, step])
                                    vj = T.axis.spatial(16, lane_row * 2 + lane_column // 2)
                                    vk = T.axis.spatial(16, lane_column % 2 * 8 + element)
                                    K_shared[vtile, vstep, vj, vk] = T.if_then_else(vtile * 32 + vstep * 16 + vj < 40, K[0, 0, vtile * 32 + vstep * 16 + vj, vk], T.float16(0))
            for warp in T.thread_binding(1, thread="threadIdx.z"):
                for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                    for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                        for turn in T.unroll(1):
                            for element in T.serial(8, annotations={"tensorize": "cp.async"}):
                                with T.block("V_shared"):
                                    vtile, vstep = T.axis.remap("SS", [tile, step])
                                    vj = T.axis.spatial(16, lane_row * 2 + lane_column // 2)
                                    vax2 = T.axis.spatial(16, lane_column % 2 * 8 + element)
                                    V_shared[vtile, vstep, vj, vax2] = T.if_then_else(vtile * 32 + vstep * 16 + vj < 40, V[0, 0, vtile * 32 + vstep * 16 + vj, vax2], T.float16(0))
            for warp in T.thread_binding(1, thread="threadIdx.z"):
                for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                    for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                        for i in T.unroll(1):
                            for h in T.unroll(2):
                                for j in T.unroll(2):
                                    for e in T.unroll(2):
                                        with T.block("dot_init"):
                                            vtile, vstep = T.axis.remap("SS", [tile, step])
                                            vi = T.axis.spatial(16, h * 8 + lane_row)
                                            vj = T.axis.spatial(16, j * 8 + lane_column * 2 + e)
                                            Dot_local[vtile, vstep, vi, vj] = 0.0
            for warp in T.thread_binding(1, thread="threadIdx.z"):
                for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                    for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                        for slab in T.unroll(1):
                            for i in T.unroll(1):
                                for j in T.unroll(2):
                                    for h in T.serial(2, annotations={"tensorize": "mma.sync"}):
                                        for e, k in T.grid(2, 16):
                                            with T.block("dot"):
                                                vtile, vstep = T.axis.remap("SS", [tile, step])
                                                vi = T.axis.spatial(16, h * 8 + lane_row)
                                                vj = T.axis.spatial(16, j * 8 + lane_column * 2 + e)
                                                vk = T.axis.reduce(16, k)
                                                Dot_local[vtile, vstep, vi, vj] = Dot_local[vtile, vstep, vi, vj] + T.Cast("float32", Q_shared[vtile, vi, vk]) * T.Cast("float32", K_shared[vtile, vstep, vj, vk])
            for warp in T.thread_binding(1, thread="threadIdx.z"):
                for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                    for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                        for i in T.unroll(1):
                            for h in T.unroll(2, annotations={"unswitch": 1}):
                                for j in T.unroll(2):
                                    for e in T.unroll(2):
                                        with T.block("max_operand"):
                                            vtile, vstep = T.axis.remap("SS", [tile, step])
                                            vi = T.axis.spatial(16, h * 8 + lane_row)
                                            vj = T.axis.spatial(16, j * 8 + lane_column * 2 + e)
                                            Max_part_operand[vtile, vstep, vi, vj] = T.if_then_else(vtile < 1 or vtile * 32 + vstep * 16 + vj < 40, Dot_local[vtile, vstep, vi, vj], T.float32("-inf"))
            for warp in T.thread_binding(1, thread="threadIdx.z"):
                for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                    for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                        for i in T.unroll(1):
                            for h in T.unroll(2):
                                for j in T.unroll(2):
                                    for e in T.unroll(2):
                                        with T.block("max"):
                                            vtile, vstep = T.axis.remap("SS", [tile, step])
                                            vi = T.axis.spatial(16, h * 8 + lane_row)
                                            vj = T.axis.reduce(16, j * 8 + lane_column * 2 + e)
                                            with T.init():
                                                Max_part_step[vtile, vstep, vi] = T.float32("-inf")
                                            Max_part_step[vtile, vstep, vi] = T.max(Max_part_step[vtile, vstep, vi], Max_part_operand[vtile, vstep, vi, vj])
            for warp in T.thread_binding(1, thread="threadIdx.z"):
                for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                    for i in T.unroll(1):
                        for h in T.unroll(2):
                            with T.block("max_repair"):
                                vtile, vstep = T.axis.remap("SS", [tile, step])
                                vi = T.axis.spatial(16, h * 8 + lane_row)
                                Max_part_repair[vtile, vstep, vi] = T.if_then_else(Max_part_step[vtile, vstep, vi] > Max_part_local[vtile, vi], T.fast_exp2((Max_part_local[vtile, vi] - Max_part_step[vtile, vstep, vi]) * 0.36067376), 1.0)
                                Max_part_local[vtile, vi] = T.max(Max_part_local[vtile, vi], Max_part_step[vtile, vstep, vi])
            for warp in T.thread_binding(1, thread="threadIdx.z"):
                for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                    for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                        for i in T.unroll(1):
                            for h in T.unroll(2):
                                for j in T.unroll(2):
                                    for e in T.unroll(2):
                                        with T.block("sum"):
                                            vtile, vstep = T.axis.remap("SS", [tile, step])
                                            vi = T.axis.spatial(16, h * 8 + lane_row)
                                            vj, vlane_column, ve = T.axis.remap("RSR", [j, lane_column, e])
                                            with T.init():
                                                Sum_part_step[vtile, vstep, vi, vlane_column] = 0.0
                                            Sum_part_step[vtile, vstep, vi, vlane_column] = Sum_part_step[vtile, vstep, vi, vlane_column] + T.fast_exp2(T.fma(Max_part_operand[vtile, vstep, vi, vj * 8 + vlane_column * 2 + ve], 0.36067376, T.if_then_else(Max_part_local[vtile, vi] == T.float32("-inf"), 0.0, Max_part_local[vtile, vi]) * -0.36067376))
            for warp in T.thread_binding(1, thread="threadIdx.z"):
                for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                    for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                        for i in T.unroll(1):
                            for h in T.unroll(2):
                                with T.block("sum_carry"):
                                    vtile, vstep = T.axis.remap("SR", [tile, step])
                                    vi = T.axis.spatial(16, h * 8 + lane_row)
                                    vlane_column = T.axis.spatial(4, lane_column)
                                    Sum_part_local_parts[vtile, vi, vlane_column] = Sum_part_local_parts[vtile, vi, vlane_column] * Max_part_repair[vtile, vstep, vi] + Sum_part_step[vtile, vstep, vi, vlane_column]
            for warp in T.thread_binding(1, thread="threadIdx.z"):
                for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                    for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                        for i in T.unroll(1):
                            for h in T.unroll(2):
                                for j in T.unroll(2):
                                    for e in T.unroll(2):
                                        with T.block("mix_weight"):
                                            vtile, vstep = T.axis.remap("SS", [tile, step])
                                            vi = T.axis.spatial(16, h * 8 + lane_row)
                                            vj = T.axis.spatial(16, j * 8 + lane_column * 2 + e)
                                            Mixed_part_weight_shared[vtile, vstep, vi, vj] = T.Cast("float16", T.fast_exp2(T.fma(Max_part_operand[vtile, vstep, vi, vj], 0.36067376, T.if_then_else(Max_part_local[vtile, vi] == T.float32("-inf"), 0.0, Max_part_local[vtile, vi]) * -0.36067376)))
            for warp in T.thread_binding(1, thread="threadIdx.z"):
                for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                    for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                        for i in T.unroll(1):
                            for h in T.unroll(2):
                                for j in T.unroll(2):
                                    for e in T.unroll(2):
                                        with T.block("mix_rescale"):
                                            vtile, vstep = T.axis.remap("SR", [tile, step])
                                            vi = T.axis.spatial(16, h * 8 + lane_row)
                                            v2 = T.axis.spatial(16, j * 8 + lane_column * 2 + e)
                                            Mixed_part_local[vtile, vi, v2] = Mixed_part_local[vtile, vi, v2] * Max_part_repair[vtile, vstep, vi]
            for warp in T.thread_binding(1, thread="threadIdx.z"):
                for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                    for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                        for slab in T.unroll(1):
                            for i in T.unroll(1):
                                for j in T.unroll(2):
                                    for h in T.serial(2, annotations={"left_in_registers": 1, "tensorize": "mma.sync"}):
                                        for e, k in T.grid(2, 16):
                                            with T.block("mix"):
                                                vtile, vstep = T.axis.remap("SR", [tile, step])
                                                vi = T.axis.spatial(16, h * 8 + lane_row)
                                                vax2 = T.axis.spatial(16, j * 8 + lane_column * 2 + e)
                                                vj = T.axis.reduce(16, k)
                                                Mixed_part_local[vtile, vi, vax2] = Mixed_part_local[vtile, vi, vax2] + T.Cast("float32", Mixed_part_weight_shared[vtile, vstep, vi, vj]) * T.Cast("float32", V_shared[vtile, vstep, vj, vax2])
        for warp in T.thread_binding(1, thread="threadIdx.z"):
            for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                    for i in T.unroll(1):
                        for h in T.unroll(2):
                            with T.block("sum_total"):
                                vtile = T.axis.spatial(2, tile)
                                vi = T.axis.spatial(16, h * 8 + lane_row)
                                vlane_column = T.axis.reduce(4, lane_column)
                                with T.init():
                                    Sum_part_local[vtile, vi] = 0.0
                                Sum_part_local[vtile, vi] = Sum_part_local[vtile, vi] + Sum_part_local_parts[vtile, vi, vlane_column]
        for warp in T.thread_binding(1, thread="threadIdx.z"):
            for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                for i in T.unroll(1):
                    for h in T.unroll(2):
                        with T.block("Max_part_local"):
                            vtile = T.axis.spatial(2, tile)
                            vi = T.axis.spatial(16, h * 8 + lane_row)
                            T.where(h * 8 + lane_row < 2)
                            Max_part[0, vtile, vi] = Max_part_local[vtile, vi]
        for warp in T.thread_binding(1, thread="threadIdx.z"):
            for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                for i in T.unroll(1):
                    for h in T.unroll(2):
                        with T.block("Sum_part_local"):
                            vtile = T.axis.spatial(2, tile)
                            vi = T.axis.spatial(16, h * 8 + lane_row)
                            T.where(h * 8 + lane_row < 2)
                            Sum_part[0, vtile, vi] = Sum_part_local[vtile, vi]
        for warp in T.thread_binding(1, thread="threadIdx.z"):
            for lane_row in T.thread_binding(8, thread="threadIdx.y"):
                for lane_column in T.thread_binding(4, thread="threadIdx.x"):
                    for i in T.unroll(1):
                        for h in T.unroll(2):
                            for j in T.unroll(2):
                                for e in T.vectorized(2):
                                    with T.block("Mixed_part_local"):
                                        vtile = T.axis.spatial(2, tile)
                                        vi = T.axis.spatial(16, h * 8 + lane_row)
                                        v3 = T.axis.spatial(16, j * 8 + lane_column * 2 + e)
                                        T.where(h * 8 + lane_row < 2)
                                        Mixed_part[0, vtile, vi, v3] = Mixed_part_local[vtile, vi, v3]
    for tile in T.thread_binding(2, thread="blockIdx.x"):
        for i in range(1):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for turn in T.unroll(1):
                    for element in T.vectorized(1):
                        with T.block("max_combine"):
                            vtile, vi = T.axis.remap("SS", [tile, i])
                            vpart = T.axis.reduce(2, lane)
                            T.where(lane < 2)
                            with T.init():
                                Max_unscaled[vtile, 0] = T.float32("-inf")
                            Max_unscaled[vtile, 0] = T.max(Max_unscaled[vtile, 0], Max_part[0, vpart, vtile])
        for i in range(1):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for turn in T.unroll(1):
                    for element in T.vectorized(1):
                        with T.block("sum_combine"):
                            vtile, vi = T.axis.remap("SS", [tile, i])
                            vpart = T.axis.reduce(2, lane)
                            T.where(lane < 2)
                            with T.init():
                                Sum_local[vtile, 0] = 0.0
                            Sum_local[vtile, 0] = Sum_local[vtile, 0] + Sum_part[0, vpart, vtile] * T.fast_exp((Max_part[0, vpart, vtile] - T.if_then_else(Max_unscaled[vtile, 0] == T.float32("-inf"), 0.0, Max_unscaled[vtile, 0])) * 0.25)
        for i in range(1):
            for warp in T.thread_binding(1, thread="threadIdx.y"):
                for lane in T.thread_binding(32, thread="threadIdx.x"):
                    for share in T.unroll(2):
                        for turn in T.unroll(1):
                            for element in T.vectorized(1):
                                with T.block("mix_combine"):
                                    vtile, vi = T.axis.remap("SS", [tile, i])
                                    v2 = T.axis.spatial(16, lane)
                                    vpart = T.axis.reduce(2, share)
                                    T.where(lane < 16)
                                    with T.init():
                                        Mixed_unscaled[vtile, 0, v2] = 0.0
                                    Mixed_unscaled[vtile, 0, v2] = Mixed_unscaled[vtile, 0, v2] + Mixed_part[0, vpart, vtile, v2] * T.fast_exp((Max_part[0, vpart, vtile] - T.if_then_else(Max_unscaled[vtile, 0] == T.float32("-inf"), 0.0, Max_unscaled[vtile, 0])) * 0.25)
        for i in range(1):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for turn in T.unroll(1):
                    for element in T.vectorized(1):
                        with T.block("mix_scale"):
                            vtile, vi = T.axis.remap("SS", [tile, i])
                            v2 = T.axis.spatial(16, lane)
                            T.where(lane < 16)
                            Mixed_local[vtile, 0, v2] = T.if_then_else(not Sum_local[vtile, 0] == 0.0, Mixed_unscaled[vtile, 0, v2] * T.fast_reciprocal(Sum_local[vtile, 0]), 0.0)
        for i in range(1):
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                for turn in T.unroll(1):
                    for element in T.vectorized(1):
                        with T.block("round"):
                            vtile, vi = T.axis.remap("SS", [tile, i])
                            v2 = T.axis.spatial(16, lane)
                            T.where(lane < 16)
                            Out[0, vtile, 0, v2] = T.Cast("float16", Mixed_local[vtile, 0, v2])
