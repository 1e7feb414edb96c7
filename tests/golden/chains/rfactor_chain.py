# step: sch.rfactor_chain(loops(-1, "top", "sum"), 3)
@T.prim_func
def main(X: T.Buffer((6, 10), "float32"), Top: T.Buffer((6,), "float32"), Sum: T.Buffer((6,), "float32")):
    for li, lj in T.grid(6, 10):
        with T.block("top"):
            i, j = T.axis.remap("SR", [li, lj])
            with T.init():
                Top[i] = T.float32("-inf")
            Top[i] = T.max(Top[i], X[i, j])
    for li, lj in T.grid(6, 10):
        with T.block("sum"):
            i, j = T.axis.remap("SR", [li, lj])
            with T.init():
                Sum[i] = 0.0
            Sum[i] = Sum[i] + T.exp(X[i, j] - Top[i])


# ---- after the steps; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def main(X: T.Buffer((6, 10), "float32"), Top: T.Buffer((6,), "float32"), Sum: T.Buffer((6,), "float32")):
    Top_part = T.alloc_buffer((3, 6), "float32")
    Sum_part = T.alloc_buffer((3, 6), "float32")
    for part, i, j in T.grid(3, 6, 4):
        with T.block("top"):
            vpart, i_1, vj = T.axis.remap("SSR", [part, i, j])
            with T.init():
                Top_part[vpart, i_1] = T.float32("-inf")
            Top_part[vpart, i_1] = T.max(
                Top_part[vpart, i_1],
                T.if_then_else(vpart * 4 + vj < 10, X[i_1, vpart * 4 + vj], T.float32("-inf")),
            )
    for part, i, j in T.grid(3, 6, 4):
        with T.block("sum"):
            vpart, i_1, vj = T.axis.remap("SSR", [part, i, j])
            with T.init():
                Sum_part[vpart, i_1] = 0.0
            Sum_part[vpart, i_1] = Sum_part[vpart, i_1] + T.if_then_else(
                vpart * 4 + vj < 10,
                T.exp(
                    T.if_then_else(vpart * 4 + vj < 10, X[i_1, vpart * 4 + vj], T.float32("-inf"))
                    - T.if_then_else(Top_part[vpart, i_1] == T.float32("-inf"), 0.0, Top_part[vpart, i_1])
                ),
                0.0,
            )
    for i, part in T.grid(6, 3):
        with T.block("top_combine"):
            i_1, vpart = T.axis.remap("SR", [i, part])
            with T.init():
                Top[i_1] = T.float32("-inf")
            Top[i_1] = T.max(Top[i_1], Top_part[vpart, i_1])
    for i, part in T.grid(6, 3):
        with T.block("sum_combine"):
            i_1, vpart = T.axis.remap("SR", [i, part])
            with T.init():
                Sum[i_1] = 0.0
            Sum[i_1] = Sum[i_1] + T.if_then_else(
                Top[i_1] == T.float32("-inf"),
                T.float32("nan"),
                Sum_part[vpart, i_1]
                * T.exp(Top_part[vpart, i_1] - T.if_then_else(Top[i_1] == T.float32("-inf"), 0.0, Top[i_1])),
            )
