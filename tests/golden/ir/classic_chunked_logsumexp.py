# The same chunks, as dlight schedules them.
# rules: [GeneralReduction(classic=True)]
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
    M_shared = T.alloc_buffer((n, (m + 511) // 512), "float32", scope="shared")
    S_shared = T.alloc_buffer((n, (m + 511) // 512), "float32", scope="shared")
    for ax0_ax1_fused in T.thread_binding((m + 511) // 512 * n, thread="blockIdx.x"):
        for ax0, ax1 in T.grid(1, 1):
            for ax2_fused_1 in T.thread_binding(256, thread="threadIdx.x"):
                for ax2_fused_0 in T.serial(2, annotations={"pragma_auto_unroll_max_step": 256, "pragma_unroll_explicit": 1}):
                    with T.block("top"):
                        v0 = T.axis.spatial(n, ax0_ax1_fused // ((m + 511) // 512) + ax0)
                        v1 = T.axis.spatial((m + 511) // 512, ax0_ax1_fused % ((m + 511) // 512) + ax1)
                        v2 = T.axis.reduce(512, ax2_fused_0 * 256 + ax2_fused_1)
                        with T.init():
                            M_shared[v0, v1] = T.min_value("float32")
                        M_shared[v0, v1] = T.max(M_shared[v0, v1], T.if_then_else(v1 * 512 + v2 < m, X[v0, v1 * 512 + v2], T.min_value("float32")))
        for ax0, ax1 in T.grid(1, 1):
            for ax2_fused_1 in T.thread_binding(256, thread="threadIdx.x"):
                for ax2_fused_0 in T.serial(2, annotations={"pragma_auto_unroll_max_step": 256, "pragma_unroll_explicit": 1}):
                    with T.block("total"):
                        v0 = T.axis.spatial(n, ax0_ax1_fused // ((m + 511) // 512) + ax0)
                        v1 = T.axis.spatial((m + 511) // 512, ax0_ax1_fused % ((m + 511) // 512) + ax1)
                        v2 = T.axis.reduce(512, ax2_fused_0 * 256 + ax2_fused_1)
                        with T.init():
                            S_shared[v0, v1] = 0.0
                        S_shared[v0, v1] = S_shared[v0, v1] + T.if_then_else(v1 * 512 + v2 < m, T.exp(T.if_then_else(v1 * 512 + v2 < m, X[v0, v1 * 512 + v2], T.min_value("float32")) - M_shared[v0, v1]), 0.0)
        for ax2_1 in T.thread_binding(256, thread="threadIdx.x"):
            for ax2_0 in T.serial(1, annotations={"pragma_auto_unroll_max_step": 256, "pragma_unroll_explicit": 1}):
                with T.block("out"):
                    v0 = T.axis.spatial(n, ax0_ax1_fused // ((m + 511) // 512))
                    v1 = T.axis.spatial((m + 511) // 512, ax0_ax1_fused % ((m + 511) // 512))
                    v2 = T.axis.spatial(1, ax2_1)
                    T.where(ax2_1 < 1)
                    Y[v0, v1] = T.log(S_shared[v0, v1]) + M_shared[v0, v1]
