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
    Y_rf_shared = T.alloc_buffer((64, 64), "float32", scope="shared")
    for tile in T.thread_binding(2, thread="blockIdx.x"):
        for team in T.thread_binding(8, thread="threadIdx.x"):
            for thread in T.thread_binding(64, thread="threadIdx.y"):
                for element in T.vectorized(4):
                    with T.block("X_local"):
                        v0 = T.axis.spatial(40, thread)
                        v1 = T.axis.spatial(64, tile * 32 + team * 4 + element)
                        T.where(thread < 40)
                        X_local[v0, v1] = X[v0, v1]
        for team in T.thread_binding(8, thread="threadIdx.x"):
            for thread in T.thread_binding(64, thread="threadIdx.y"):
                for element in T.vectorized(4):
                    with T.block("sum_rf"):
                        v1 = T.axis.spatial(64, tile * 32 + team * 4 + element)
                        vthread = T.axis.spatial(64, thread)
                        Y_rf_shared[vthread, v1] = T.if_then_else(vthread < 40, X_local[vthread, v1], 0.0)
        for step in T.unroll(1):
            for thread in T.thread_binding(64, thread="threadIdx.y"):
                for team in T.thread_binding(8, thread="threadIdx.x"):
                    for thread_1 in T.unroll(64):
                        with T.block("sum"):
                            vthread = T.axis.reduce(64, thread_1)
                            v1 = T.axis.spatial(64, tile * 32 + thread * 8 + team)
                            T.where(thread * 8 < 32)
                            with T.init():
                                Y[v1] = 0.0
                            Y[v1] = Y[v1] + Y_rf_shared[vthread, v1]
