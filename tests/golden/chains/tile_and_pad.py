# step: sch.tile_rows(loops(0, "top", "sum", "mix", "out"), 4)
# step: sch.pad_axis(loops(2, "mix", "out"), 8)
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
            Top[i] = T.max(Top[i], X[i, j])
    for li, lj in T.grid(6, 10):
        with T.block("sum"):
            i, j = T.axis.remap("SR", [li, lj])
            with T.init():
                Sum[i] = 0.0
            Sum[i] = Sum[i] + T.exp(X[i, j] - Top[i])
    for li, lf, lj in T.grid(6, 4, 10):
        with T.block("mix"):
            i, f, j = T.axis.remap("SSR", [li, lf, lj])
            with T.init():
                Mix[i, f] = 0.0
            Mix[i, f] = Mix[i, f] + T.exp(X[i, j] - Top[i]) * V[j, f]
    for li, lf in T.grid(6, 4):
        with T.block("out"):
            i, f = T.axis.remap("SS", [li, lf])
            Y[i, f] = Mix[i, f] / Sum[i]


# ---- after the steps; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def main(X: T.Buffer((6, 10), "float32"), V: T.Buffer((10, 4), "float32"), Y: T.Buffer((6, 4), "float32")):
    Top = T.alloc_buffer((2, 4), "float32")
    Sum = T.alloc_buffer((2, 4), "float32")
    Mix = T.alloc_buffer((2, 4, 8), "float32")
    for tile in range(2):
        for i, j in T.grid(4, 10):
            with T.block("top"):
                vtile, vi, j_1 = T.axis.remap("SSR", [tile, i, j])
                with T.init():
                    Top[vtile, vi] = T.float32("-inf")
                Top[vtile, vi] = T.max(
                    Top[vtile, vi], T.if_then_else(vtile * 4 + vi < 6, X[vtile * 4 + vi, j_1], 0.0)
                )
        for i, j in T.grid(4, 10):
            with T.block("sum"):
                vtile, vi, j_1 = T.axis.remap("SSR", [tile, i, j])
                with T.init():
                    Sum[vtile, vi] = 0.0
                Sum[vtile, vi] = Sum[vtile, vi] + T.exp(
                    T.if_then_else(vtile * 4 + vi < 6, X[vtile * 4 + vi, j_1], 0.0) - Top[vtile, vi]
                )
        for i, f, j in T.grid(4, 8, 10):
            with T.block("mix"):
                vtile, vi, f_1, j_1 = T.axis.remap("SSSR", [tile, i, f, j])
                with T.init():
                    Mix[vtile, vi, f_1] = 0.0
                Mix[vtile, vi, f_1] = Mix[vtile, vi, f_1] + T.exp(
                    T.if_then_else(vtile * 4 + vi < 6, X[vtile * 4 + vi, j_1], 0.0) - Top[vtile, vi]
                ) * T.if_then_else(f_1 < 4, V[j_1, f_1], 0.0)
        for i, f in T.grid(4, 8):
            with T.block("out"):
                vtile, vi, f_1 = T.axis.remap("SSS", [tile, i, f])
                T.where(tile * 4 + i < 6 and f < 4)
                Y[vtile * 4 + vi, f_1] = Mix[vtile, vi, f_1] / Sum[vtile, vi]
