# Neighbouring threads take neighbouring columns.
# rules: None
@T.prim_func
def main(X: T.Buffer((40, 64), "float32"), Y: T.Buffer((64,), "float32")):
    for lj, lk in T.grid(64, 40):
        with T.block("sum"):
            j, k = T.axis.remap("SR", [lj, lk])
            with T.init():
                Y[j] = 0.0
            Y[j] = Y[j] + X[k, j]


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def main(X: T.Buffer((40, 64), "float32"), Y: T.Buffer((64,), "float32")):
    T.func_attr({"tir.is_scheduled": True})
    X_local = T.alloc_buffer((40, 64), "float32", scope="local")
    for tile in T.thread_binding(8, thread="blockIdx.x"):
        for team in T.thread_binding(8, thread="threadIdx.x"):
            for thread in T.thread_binding(16, thread="threadIdx.y"):
                for step in T.unroll(3):
                    with T.block("X_local"):
                        v0 = T.axis.spatial(40, step * 16 + thread)
                        v1 = T.axis.spatial(64, tile * 8 + team)
                        T.where(step * 16 + thread < 40)
                        X_local[v0, v1] = X[v0, v1]
        for team in T.thread_binding(8, thread="threadIdx.x"):
            for thread in T.thread_binding(16, thread="threadIdx.y"):
                for step in T.unroll(3):
                    with T.block("sum"):
                        v0 = T.axis.reduce(40, step * 16 + thread)
                        v1 = T.axis.spatial(64, tile * 8 + team)
                        T.where(step * 16 + thread < 40)
                        with T.init():
                            Y[v1] = 0.0
                        Y[v1] = Y[v1] + X_local[v0, v1]
