# A maximum that keeps a NaN, as NumPy's does: threads share the row, and combine their results by the same rule.
# rules: [GeneralReduction()]
@T.prim_func
def amax(X: T.Buffer((4, 512), "float32"), Y: T.Buffer((4,), "float32")):
    for i, k in T.grid(4, 512):
        with T.block("amax"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Y[vi] = T.float32("-inf")
            Y[vi] = T.Select(Y[vi] > X[vi, vk] or T.isnan(Y[vi]), Y[vi], X[vi, vk])


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def amax(X: T.Buffer((4, 512), "float32"), Y: T.Buffer((4,), "float32")):
    T.func_attr({"tir.is_scheduled": True})
    X_local = T.alloc_buffer((4, 512), "float32", scope="local")
    for tile in T.thread_binding(4, thread="blockIdx.x"):
        for thread in T.thread_binding(128, thread="threadIdx.x"):
            for element in T.vectorized(4):
                with T.block("X_local"):
                    v0 = T.axis.spatial(4, tile)
                    v1 = T.axis.spatial(512, thread * 4 + element)
                    X_local[v0, v1] = X[v0, v1]
        for thread in T.thread_binding(128, thread="threadIdx.x"):
            for element in T.vectorized(4):
                with T.block("amax"):
                    v0 = T.axis.spatial(4, tile)
                    v1 = T.axis.reduce(512, thread * 4 + element)
                    with T.init():
                        Y[v0] = T.float32("-inf")
                    Y[v0] = T.if_then_else(Y[v0] > X_local[v0, v1] or T.isnan(Y[v0]), Y[v0], X_local[v0, v1])
