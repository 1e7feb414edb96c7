# step: sch.tile_rows(loops(0, "top", "sum", "mix", "out"), 2)
# step: step = sch.roll(loops(-1, "top", "sum", "mix"), 2)
# step: sch.bound_loop(step)
# step: sch.unmask_interior(step)
@T.prim_func
def main(X: T.Buffer((6, 10), "float32"), V: T.Buffer((10, 4), "float32"), Y: T.Buffer((6, 4), "float32")):
    Top = T.alloc_buffer((6,), "float32")
    Sum = T.alloc_buffer((6,), "float32")
    Mix = T.alloc_buffer((6, 4), "float32")
    for li, lj in T.grid(6, 10):
        with T.block("top"):
            i, j = T.axis.remap("SR", [li, lj])
            with T.init():
                Top[i] = T.float32("-inf")
            Top[i] = T.max(Top[i], T.if_then_else(j <= i, X[i, j], T.float32("-inf")))
    for li, lj in T.grid(6, 10):
        with T.block("sum"):
            i, j = T.axis.remap("SR", [li, lj])
            with T.init():
                Sum[i] = 0.0
            Sum[i] = Sum[i] + T.exp(T.if_then_else(j <= i, X[i, j], T.float32("-inf")) - Top[i])
    for li, lf, lj in T.grid(6, 4, 10):
        with T.block("mix"):
            i, f, j = T.axis.remap("SSR", [li, lf, lj])
            with T.init():
                Mix[i, f] = 0.0
            Mix[i, f] = (
                Mix[i, f] + T.exp(T.if_then_else(j <= i, X[i, j], T.float32("-inf")) - Top[i]) * V[j, f]
            )
    for li, lf in T.grid(6, 4):
        with T.block("out"):
            i, f = T.axis.remap("SS", [li, lf])
            Y[i, f] = Mix[i, f] / Sum[i]


# ---- after the steps; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def main(X: T.Buffer((6, 10), "float32"), V: T.Buffer((10, 4), "float32"), Y: T.Buffer((6, 4), "float32")):
    Top = T.alloc_buffer((3, 2), "float32")
    Sum = T.alloc_buffer((3, 2), "float32")
    Mix = T.alloc_buffer((3, 2, 4), "float32")
    Top_operand = T.alloc_buffer((3, 5, 2, 2), "float32")
    Top_step = T.alloc_buffer((3, 5, 2), "float32")
    Top_repair = T.alloc_buffer((3, 5, 2), "float32")
    Sum_step = T.alloc_buffer((3, 5, 2), "float32")
    Mix_weight = T.alloc_buffer((3, 5, 2, 2), "float32")
    for tile in range(3):
        for i in range(2):
            with T.block("top_init"):
                vtile, vi = T.axis.remap("SS", [tile, i])
                Top[vtile, vi] = T.float32("-inf")
        for i in range(2):
            with T.block("sum_init"):
                vtile, vi = T.axis.remap("SS", [tile, i])
                Sum[vtile, vi] = 0.0
        for i, f in T.grid(2, 4):
            with T.block("mix_init"):
                vtile, vi, f_1 = T.axis.remap("SSS", [tile, i, f])
                Mix[vtile, vi, f_1] = 0.0
        for step in range(tile + 1):
            for i, j in T.grid(2, 2):
                with T.block("top_operand"):
                    vtile, vstep, vi, vj = T.axis.remap("SSSS", [tile, step, i, j])
                    Top_operand[vtile, vstep, vi, vj] = T.if_then_else(
                        vstep < vtile or vstep * 2 + vj <= vtile * 2 + vi,
                        X[vtile * 2 + vi, vstep * 2 + vj],
                        T.float32("-inf"),
                    )
            for i, j in T.grid(2, 2):
                with T.block("top"):
                    vtile, vstep, vi, vj = T.axis.remap("SSSR", [tile, step, i, j])
                    with T.init():
                        Top_step[vtile, vstep, vi] = T.float32("-inf")
                    Top_step[vtile, vstep, vi] = T.max(
                        Top_step[vtile, vstep, vi], Top_operand[vtile, vstep, vi, vj]
                    )
            for i in range(2):
                with T.block("top_repair"):
                    vtile, vstep, vi = T.axis.remap("SSS", [tile, step, i])
                    Top_repair[vtile, vstep, vi] = T.if_then_else(
                        Top_step[vtile, vstep, vi] > Top[vtile, vi],
                        T.exp(Top[vtile, vi] - Top_step[vtile, vstep, vi]),
                        1.0,
                    )
                    Top[vtile, vi] = T.max(Top[vtile, vi], Top_step[vtile, vstep, vi])
            for i, j in T.grid(2, 2):
                with T.block("sum"):
                    vtile, vstep, vi, vj = T.axis.remap("SSSR", [tile, step, i, j])
                    with T.init():
                        Sum_step[vtile, vstep, vi] = 0.0
                    Sum_step[vtile, vstep, vi] = Sum_step[vtile, vstep, vi] + T.exp(
                        Top_operand[vtile, vstep, vi, vj]
                        - T.if_then_else(Top[vtile, vi] == T.float32("-inf"), 0.0, Top[vtile, vi])
                    )
            for i in range(2):
                with T.block("sum_carry"):
                    vtile, vstep, vi = T.axis.remap("SRS", [tile, step, i])
                    Sum[vtile, vi] = (
                        Sum[vtile, vi] * Top_repair[vtile, vstep, vi] + Sum_step[vtile, vstep, vi]
                    )
            for i, j in T.grid(2, 2):
                with T.block("mix_weight"):
                    vtile, vstep, vi, vj = T.axis.remap("SSSS", [tile, step, i, j])
                    Mix_weight[vtile, vstep, vi, vj] = T.exp(
                        Top_operand[vtile, vstep, vi, vj]
                        - T.if_then_else(Top[vtile, vi] == T.float32("-inf"), 0.0, Top[vtile, vi])
                    )
            for i, f in T.grid(2, 4):
                with T.block("mix_rescale"):
                    vtile, vstep, vi, f_1 = T.axis.remap("SRSS", [tile, step, i, f])
                    Mix[vtile, vi, f_1] = Mix[vtile, vi, f_1] * Top_repair[vtile, vstep, vi]
            for i, f, j in T.grid(2, 4, 2):
                with T.block("mix"):
                    vtile, vstep, vi, f_1, vj = T.axis.remap("SRSSR", [tile, step, i, f, j])
                    Mix[vtile, vi, f_1] = (
                        Mix[vtile, vi, f_1] + Mix_weight[vtile, vstep, vi, vj] * V[vstep * 2 + vj, f_1]
                    )
        for i in range(2):
            with T.block("sum_finish"):
                vtile, vi = T.axis.remap("SS", [tile, i])
                Sum[vtile, vi] = T.if_then_else(
                    Top[vtile, vi] == T.float32("-inf"), T.float32("nan"), Sum[vtile, vi]
                )
        for i, f in T.grid(2, 4):
            with T.block("mix_finish"):
                vtile, vi, f_1 = T.axis.remap("SSS", [tile, i, f])
                Mix[vtile, vi, f_1] = T.if_then_else(
                    Top[vtile, vi] == T.float32("-inf"), T.float32("nan"), Mix[vtile, vi, f_1]
                )
        for i, f in T.grid(2, 4):
            with T.block("out"):
                vtile, vi, f_1 = T.axis.remap("SSS", [tile, i, f])
                Y[vtile * 2 + vi, f_1] = Mix[vtile, vi, f_1] / Sum[vtile, vi]
