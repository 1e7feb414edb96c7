# step: sch.round_weights("mix")
# step: sch.hoist_scale("top")
# step: sch.fold_scale("sum")
# step: sch.fold_scale("mix")
@T.prim_func
def main(X: T.Buffer((6, 10), "float32"), V: T.Buffer((10, 4), "float16"), Y: T.Buffer((6, 4), "float16")):
    Top = T.alloc_buffer((6,), "float32")
    Sum = T.alloc_buffer((6,), "float32")
    Mix = T.alloc_buffer((6, 4), "float32")
    for li, lj in T.grid(6, 10):
        with T.block("top"):
            i, j = T.axis.remap("SR", [li, lj])
            with T.init():
                Top[i] = T.float32("-inf")
            Top[i] = T.max(Top[i], X[i, j] * 0.5)
    for li, lj in T.grid(6, 10):
        with T.block("sum"):
            i, j = T.axis.remap("SR", [li, lj])
            with T.init():
                Sum[i] = 0.0
            Sum[i] = Sum[i] + T.fast_exp(X[i, j] * 0.5 - Top[i])
    for li, lf, lj in T.grid(6, 4, 10):
        with T.block("mix"):
            i, f, j = T.axis.remap("SSR", [li, lf, lj])
            with T.init():
                Mix[i, f] = 0.0
            Mix[i, f] = Mix[i, f] + T.fast_exp(X[i, j] * 0.5 - Top[i]) * T.Cast("float32", V[j, f])
    for li, lf in T.grid(6, 4):
        with T.block("out"):
            i, f = T.axis.remap("SS", [li, lf])
            Y[i, f] = T.Cast("float16", Mix[i, f] / Sum[i])


# ---- after the steps; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def main(X: T.Buffer((6, 10), "float32"), V: T.Buffer((10, 4), "float16"), Y: T.Buffer((6, 4), "float16")):
    Sum = T.alloc_buffer((6,), "float32")
    Mix = T.alloc_buffer((6, 4), "float32")
    Top_unscaled = T.alloc_buffer((6,), "float32")
    for li, lj in T.grid(6, 10):
        with T.block("top"):
            i, j = T.axis.remap("SR", [li, lj])
            with T.init():
                Top_unscaled[i] = T.float32("-inf")
            Top_unscaled[i] = T.max(Top_unscaled[i], X[i, j])
    for li, lj in T.grid(6, 10):
        with T.block("sum"):
            i, j = T.axis.remap("SR", [li, lj])
            with T.init():
                Sum[i] = 0.0
            Sum[i] = Sum[i] + T.fast_exp2((X[i, j] - Top_unscaled[i]) * 0.7213475)
    for li, lf, lj in T.grid(6, 4, 10):
        with T.block("mix"):
            i, f, j = T.axis.remap("SSR", [li, lf, lj])
            with T.init():
                Mix[i, f] = 0.0
            Mix[i, f] = Mix[i, f] + T.Cast(
                "float32", T.Cast("float16", T.fast_exp2((X[i, j] - Top_unscaled[i]) * 0.7213475))
            ) * T.Cast("float32", V[j, f])
    for li, lf in T.grid(6, 4):
        with T.block("out"):
            i, f = T.axis.remap("SS", [li, lf])
            Y[i, f] = T.Cast("float16", Mix[i, f] / Sum[i])
