# step: sch.harden_mask("top")
@T.prim_func
def main(X: T.Buffer((6, 10), "float32"), Top: T.Buffer((6,), "float32"), Sum: T.Buffer((6,), "float32")):
    for li, lj in T.grid(6, 10):
        with T.block("top"):
            i, j = T.axis.remap("SR", [li, lj])
            with T.init():
                Top[i] = T.float32("-inf")
            Top[i] = T.max(Top[i], T.if_then_else(j <= i, X[i, j], -1000000000.0))
    for li, lj in T.grid(6, 10):
        with T.block("sum"):
            i, j = T.axis.remap("SR", [li, lj])
            with T.init():
                Sum[i] = 0.0
            Sum[i] = Sum[i] + T.exp(T.if_then_else(j <= i, X[i, j], -1000000000.0) - Top[i])


# ---- after the steps; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def main(X: T.Buffer((6, 10), "float32"), Top: T.Buffer((6,), "float32"), Sum: T.Buffer((6,), "float32")):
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
