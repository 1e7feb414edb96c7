# Equal extents must not pair the output's axes the wrong way round.
# rules: [GeneralReduction()]
@T.prim_func
def main(X: T.Buffer((24, 24), "float32"), Y: T.Buffer((24, 24), "float32")):
    S = T.alloc_buffer((24,), "float32")
    for li, lk in T.grid(24, 24):
        with T.block("sum"):
            i, k = T.axis.remap("SR", [li, lk])
            with T.init():
                S[i] = 0.0
            S[i] = S[i] + X[i, k]
    for lj, li in T.grid(24, 24):
        with T.block("out"):
            j, i = T.axis.remap("SS", [lj, li])
            Y[j, i] = X[i, j] - S[i]


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def main(X: T.Buffer((24, 24), "float32"), Y: T.Buffer((24, 24), "float32")):
    T.func_attr({"tir.is_scheduled": True})
    S_local = T.alloc_buffer((24,), "float32", scope="local")
    X_local = T.alloc_buffer((24, 24), "float32", scope="local")
    for tile in T.thread_binding(2, thread="blockIdx.x"):
        for team in T.thread_binding(16, thread="threadIdx.y"):
            for thread in T.thread_binding(8, thread="threadIdx.x"):
                for element in T.vectorized(4):
                    with T.block("X_local"):
                        v0 = T.axis.spatial(24, tile * 16 + team)
                        v1 = T.axis.spatial(24, thread * 4 + element)
                        T.where(thread * 4 < 24 and tile * 16 + team < 24)
                        X_local[v0, v1] = X[v0, v1]
        for team in T.thread_binding(16, thread="threadIdx.y"):
            for thread in T.thread_binding(8, thread="threadIdx.x"):
                for element in T.vectorized(4):
                    with T.block("sum"):
                        v0 = T.axis.spatial(24, tile * 16 + team)
                        v1 = T.axis.reduce(24, thread * 4 + element)
                        T.where(thread * 4 < 24 and tile * 16 + team < 24)
                        with T.init():
                            S_local[v0] = 0.0
                        S_local[v0] = S_local[v0] + X_local[v0, v1]
        for team in T.thread_binding(16, thread="threadIdx.y"):
            for thread in T.thread_binding(8, thread="threadIdx.x"):
                for element in T.vectorized(4):
                    with T.block("out"):
                        v0 = T.axis.spatial(24, tile * 16 + team)
                        v1 = T.axis.spatial(24, thread * 4 + element)
                        T.where(thread * 4 < 24 and tile * 16 + team < 24)
                        Y[v1, v0] = X_local[v0, v1] - S_local[v0]
