# The last block lacks the leading unit iterator of the reduction.
# rules: [GeneralReduction()]
# sizes: n=5
@T.prim_func
def main(X_handle: T.handle, Y_handle: T.handle):
    n = T.int32()
    X = T.match_buffer(X_handle, (1, n, 24), "float32")
    Y = T.match_buffer(Y_handle, (n, 24), "float32")
    S = T.alloc_buffer((1, n), "float32")
    for lb, li, lk in T.grid(1, n, 24):
        with T.block("sum"):
            b, i, k = T.axis.remap("SSR", [lb, li, lk])
            with T.init():
                S[b, i] = 0.0
            S[b, i] = S[b, i] + X[b, i, k]
    for li, lj in T.grid(n, 24):
        with T.block("out"):
            i, j = T.axis.remap("SS", [li, lj])
            Y[i, j] = X[0, i, j] - S[0, i]


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def main(X_handle: T.handle, Y_handle: T.handle):
    T.func_attr({"tir.is_scheduled": True})
    n = T.int32()
    X = T.match_buffer(X_handle, (1, n, 24), "float32")
    Y = T.match_buffer(Y_handle, (n, 24), "float32")
    S_local = T.alloc_buffer((n,), "float32", scope="local")
    X_local = T.alloc_buffer((n, 24), "float32", scope="local")
    for tile in T.thread_binding((n + 31) // 32, thread="blockIdx.x"):
        for team in T.thread_binding(32, thread="threadIdx.y"):
            for thread in T.thread_binding(4, thread="threadIdx.x"):
                for step in T.unroll(2):
                    for element in T.vectorized(4):
                        with T.block("X_local"):
                            v0 = T.axis.spatial(n, tile * 32 + team)
                            v1 = T.axis.spatial(24, step * 16 + thread * 4 + element)
                            T.where(step * 16 + thread * 4 < 24 and tile * 32 + team < n)
                            X_local[v0, v1] = X[0, v0, v1]
        for team in T.thread_binding(32, thread="threadIdx.y"):
            for thread in T.thread_binding(4, thread="threadIdx.x"):
                for step in T.unroll(2):
                    for element in T.vectorized(4):
                        with T.block("sum"):
                            v0 = T.axis.spatial(n, tile * 32 + team)
                            v1 = T.axis.reduce(24, step * 16 + thread * 4 + element)
                            T.where(step * 16 + thread * 4 < 24 and tile * 32 + team < n)
                            with T.init():
                                S_local[v0] = 0.0
                            S_local[v0] = S_local[v0] + X_local[v0, v1]
        for team in T.thread_binding(32, thread="threadIdx.y"):
            for thread in T.thread_binding(4, thread="threadIdx.x"):
                for step in T.unroll(2):
                    for element in T.vectorized(4):
                        with T.block("out"):
                            v0 = T.axis.spatial(n, tile * 32 + team)
                            v1 = T.axis.spatial(24, step * 16 + thread * 4 + element)
                            T.where(step * 16 + thread * 4 < 24 and tile * 32 + team < n)
                            Y[v0, v1] = X_local[v0, v1] - S_local[v0]
