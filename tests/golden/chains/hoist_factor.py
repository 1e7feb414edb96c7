# step: sch.hoist_factor("mix", "Sum")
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
            Sum[i] = Sum[i] + T.if_then_else(j < i, T.exp(X[i, j] - Top[i]), 0.0)
    for li, lf, lj in T.grid(6, 4, 10):
        with T.block("mix"):
            i, f, j = T.axis.remap("SSR", [li, lf, lj])
            with T.init():
                Mix[i, f] = 0.0
            Mix[i, f] = Mix[i, f] + T.if_then_else(j < i, T.exp(X[i, j] - Top[i]) / Sum[i] * V[j, f], 0.0)
    for li, lf in T.grid(6, 4):
        with T.block("out"):
            i, f = T.axis.remap("SS", [li, lf])
            Y[i, f] = Mix[i, f]


# ---- after the steps; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def main(X: T.Buffer((6, 10), "float32"), V: T.Buffer((10, 4), "float32"), Y: T.Buffer((6, 4), "float32")):
    Top = T.alloc_buffer((6,), "float32")
    Sum = T.alloc_buffer((6,), "float32")
    Mix = T.alloc_buffer((6, 4), "float32")
    Mix_unscaled = T.alloc_buffer((6, 4), "float32")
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
            Sum[i] = Sum[i] + T.if_then_else(j < i, T.exp(X[i, j] - Top[i]), 0.0)
    for i, f, j in T.grid(6, 4, 10):
        with T.block("mix"):
            i_1, f_1, j_1 = T.axis.remap("SSR", [i, f, j])
            with T.init():
                Mix_unscaled[i_1, f_1] = 0.0
            Mix_unscaled[i_1, f_1] = Mix_unscaled[i_1, f_1] + T.if_then_else(
                j_1 < i_1, T.exp(X[i_1, j_1] - Top[i_1]) * V[j_1, f_1], 0.0
            )
    for i, f in T.grid(6, 4):
        with T.block("mix_scale"):
            i_1, f_1 = T.axis.remap("SS", [i, f])
            Mix[i_1, f_1] = T.if_then_else(1 <= i_1, Mix_unscaled[i_1, f_1] / Sum[i_1], 0.0)
    for li, lf in T.grid(6, 4):
        with T.block("out"):
            i, f = T.axis.remap("SS", [li, lf])
            Y[i, f] = Mix[i, f]
