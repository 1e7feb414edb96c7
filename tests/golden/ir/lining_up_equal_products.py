# `n * 32` and `32 * n` are one extent.
# rules: [GeneralReduction()]
# sizes: n=2
@T.prim_func
def main(X_handle: T.handle, Y_handle: T.handle, Tag_handle: T.handle):
    n = T.int32()
    X = T.match_buffer(X_handle, (n * 32, 24), "float32")
    Y = T.match_buffer(Y_handle, (32 * n, 24), "float32")
    Tag = T.match_buffer(Tag_handle, (n,), "float32")
    S = T.alloc_buffer((n * 32,), "float32")
    for li, lk in T.grid(n * 32, 24):
        with T.block("sum"):
            i, k = T.axis.remap("SR", [li, lk])
            with T.init():
                S[i] = 0.0
            S[i] = S[i] + X[i, k]
    for li, lj in T.grid(32 * n, 24):
        with T.block("out"):
            i, j = T.axis.remap("SS", [li, lj])
            Y[i, j] = X[i, j] - S[i]


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def main(X_handle: T.handle, Y_handle: T.handle, Tag_handle: T.handle):
    T.func_attr({"tir.is_scheduled": True})
    n = T.int32()
    X = T.match_buffer(X_handle, (n * 32, 24), "float32")
    Y = T.match_buffer(Y_handle, (32 * n, 24), "float32")
    Tag = T.match_buffer(Tag_handle, (n,), "float32")
    S_local = T.alloc_buffer((n * 32,), "float32", scope="local")
    X_local = T.alloc_buffer((n * 32, 24), "float32", scope="local")
    for tile in T.thread_binding(n, thread="blockIdx.x"):
        for team in T.thread_binding(32, thread="threadIdx.y"):
            for thread in T.thread_binding(4, thread="threadIdx.x"):
                for step in T.unroll(2):
                    for element in T.vectorized(4):
                        with T.block("X_local"):
                            v0 = T.axis.spatial(n * 32, tile * 32 + team)
                            v1 = T.axis.spatial(24, step * 16 + thread * 4 + element)
                            T.where(step * 16 + thread * 4 < 24)
                            X_local[v0, v1] = X[v0, v1]
        for team in T.thread_binding(32, thread="threadIdx.y"):
            for thread in T.thread_binding(4, thread="threadIdx.x"):
                for step in T.unroll(2):
                    for element in T.vectorized(4):
                        with T.block("sum"):
                            v0 = T.axis.spatial(n * 32, tile * 32 + team)
                            v1 = T.axis.reduce(24, step * 16 + thread * 4 + element)
                            T.where(step * 16 + thread * 4 < 24)
                            with T.init():
                                S_local[v0] = 0.0
                            S_local[v0] = S_local[v0] + X_local[v0, v1]
        for team in T.thread_binding(32, thread="threadIdx.y"):
            for thread in T.thread_binding(4, thread="threadIdx.x"):
                for step in T.unroll(2):
                    for element in T.vectorized(4):
                        with T.block("out"):
                            v0 = T.axis.spatial(32 * n, tile * 32 + team)
                            v1 = T.axis.spatial(24, step * 16 + thread * 4 + element)
                            T.where(step * 16 + thread * 4 < 24)
                            Y[v0, v1] = X_local[v0, v1] - S_local[v0]
