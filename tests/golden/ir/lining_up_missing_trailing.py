# Log-sum-exp of padded chunks: the last block has no iterator for the columns.
# rules: [GeneralReduction()]
# sizes: n=2 m=1100
@T.prim_func
def main(X_handle: T.handle, Y_handle: T.handle):
    n = T.int32()
    m = T.int32()
    X = T.match_buffer(X_handle, (n, m), "float32")
    Y = T.match_buffer(Y_handle, (n, (m + 511) // 512), "float32")
    P = T.alloc_buffer((n, (m + 511) // 512, 512), "float32")
    M = T.alloc_buffer((n, (m + 511) // 512), "float32")
    S = T.alloc_buffer((n, (m + 511) // 512), "float32")
    for li, lc, lj in T.grid(n, (m + 511) // 512, 512):
        with T.block("pad"):
            i, c, j = T.axis.remap("SSS", [li, lc, lj])
            P[i, c, j] = T.if_then_else(c * 512 + j < m, X[i, c * 512 + j], T.min_value("float32"))
    for li, lc, lk in T.grid(n, (m + 511) // 512, 512):
        with T.block("top"):
            i, c, k = T.axis.remap("SSR", [li, lc, lk])
            with T.init():
                M[i, c] = T.min_value("float32")
            M[i, c] = T.max(M[i, c], P[i, c, k])
    for li, lc, lk in T.grid(n, (m + 511) // 512, 512):
        with T.block("total"):
            i, c, k = T.axis.remap("SSR", [li, lc, lk])
            with T.init():
                S[i, c] = 0.0
            S[i, c] = S[i, c] + T.if_then_else(c * 512 + k < m, T.exp(P[i, c, k] - M[i, c]), 0.0)
    for li, lc in T.grid(n, (m + 511) // 512):
        with T.block("out"):
            i, c = T.axis.remap("SS", [li, lc])
            Y[i, c] = T.log(S[i, c]) + M[i, c]


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def main(X_handle: T.handle, Y_handle: T.handle):
    T.func_attr({"tir.is_scheduled": True})
    n = T.int32()
    m = T.int32()
    X = T.match_buffer(X_handle, (n, m), "float32")
    Y = T.match_buffer(Y_handle, (n, (m + 511) // 512), "float32")
    M_local = T.alloc_buffer(((m + 511) // 512 * n,), "float32", scope="local")
    S_local = T.alloc_buffer(((m + 511) // 512 * n,), "float32", scope="local")
    X_local = T.alloc_buffer(((m + 511) // 512 * n, 512), "float32", scope="local")
    for tile in T.thread_binding(((m + 511) // 512 * n + 3) // 4, thread="blockIdx.x"):
        for team in T.thread_binding(4, thread="threadIdx.y"):
            for thread in T.thread_binding(32, thread="threadIdx.x"):
                for step in T.unroll(5):
                    for element in T.vectorized(4):
                        with T.block("X_local"):
                            v0 = T.axis.spatial((m + 511) // 512 * n, tile * 4 + team)
                            v1 = T.axis.spatial(512, step * 128 + thread * 4 + element - (tile * 4 + team) // ((m + 511) // 512) * m % 4)
                            T.where(step * 128 + thread * 4 + element - (tile * 4 + team) // ((m + 511) // 512) * m % 4 >= 0 and step * 128 + thread * 4 + element - (tile * 4 + team) // ((m + 511) // 512) * m % 4 < 512 and tile * 4 + team < (m + 511) // 512 * n)
                            X_local[v0, v1] = T.if_then_else(v0 % ((m + 511) // 512) * 512 + v1 < m, X[v0 // ((m + 511) // 512), v0 % ((m + 511) // 512) * 512 + v1], 0.0)
        for team in T.thread_binding(4, thread="threadIdx.y"):
            for thread in T.thread_binding(32, thread="threadIdx.x"):
                for step in T.unroll(5):
                    for element in T.vectorized(4):
                        with T.block("top"):
                            v0 = T.axis.spatial((m + 511) // 512 * n, tile * 4 + team)
                            v1 = T.axis.reduce(512, step * 128 + thread * 4 + element - (tile * 4 + team) // ((m + 511) // 512) * m % 4)
                            T.where(step * 128 + thread * 4 + element - (tile * 4 + team) // ((m + 511) // 512) * m % 4 >= 0 and step * 128 + thread * 4 + element - (tile * 4 + team) // ((m + 511) // 512) * m % 4 < 512 and tile * 4 + team < (m + 511) // 512 * n)
                            with T.init():
                                M_local[v0] = T.min_value("float32")
                            M_local[v0] = T.max(M_local[v0], T.if_then_else(v0 % ((m + 511) // 512) * 512 + v1 < m, X_local[v0, v1], T.min_value("float32")))
        for team in T.thread_binding(4, thread="threadIdx.y"):
            for thread in T.thread_binding(32, thread="threadIdx.x"):
                for step in T.unroll(5):
                    for element in T.vectorized(4):
                        with T.block("total"):
                            v0 = T.axis.spatial((m + 511) // 512 * n, tile * 4 + team)
                            v1 = T.axis.reduce(512, step * 128 + thread * 4 + element - (tile * 4 + team) // ((m + 511) // 512) * m % 4)
                            T.where(step * 128 + thread * 4 + element - (tile * 4 + team) // ((m + 511) // 512) * m % 4 >= 0 and step * 128 + thread * 4 + element - (tile * 4 + team) // ((m + 511) // 512) * m % 4 < 512 and tile * 4 + team < (m + 511) // 512 * n)
                            with T.init():
                                S_local[v0] = 0.0
                            S_local[v0] = S_local[v0] + T.if_then_else(v0 % ((m + 511) // 512) * 512 + v1 < m, T.exp(T.if_then_else(v0 % ((m + 511) // 512) * 512 + v1 < m, X_local[v0, v1], T.min_value("float32")) - M_local[v0]), 0.0)
        for team in T.thread_binding(4, thread="threadIdx.y"):
            with T.block("out"):
                v0 = T.axis.spatial((m + 511) // 512 * n, tile * 4 + team)
                T.where(tile * 4 + team < (m + 511) // 512 * n)
                Y[v0 // ((m + 511) // 512), v0 % ((m + 511) // 512)] = T.log(S_local[v0]) + M_local[v0]
