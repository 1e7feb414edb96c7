# Short rows share a warp, with the cast fused.
# rules: [WarpSoftmax()]
# sizes: rows=37
@T.prim_func
def softmax(X_handle: T.handle, Y_handle: T.handle):
    rows = T.int64()
    X = T.match_buffer(X_handle, (rows, 16), "float32")
    Y = T.match_buffer(Y_handle, (rows, 16), "float16")
    Max = T.alloc_buffer((rows,), "float32")
    Sum = T.alloc_buffer((rows,), "float32")
    for i, k in T.grid(rows, 16):
        with T.block("max"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Max[vi] = T.min_value("float32")
            Max[vi] = T.max(Max[vi], X[vi, vk])
    for i, k in T.grid(rows, 16):
        with T.block("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Sum[vi] = 0.0
            Sum[vi] = Sum[vi] + T.exp(X[vi, vk] - Max[vi])
    for i, j in T.grid(rows, 16):
        with T.block("normalize"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = T.Cast("float16", T.exp(X[vi, vj] - Max[vi]) / Sum[vi])


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def softmax(X_handle: T.handle, Y_handle: T.handle):
    T.func_attr({"tir.is_scheduled": True})
    rows = T.int64()
    X = T.match_buffer(X_handle, (rows, 16), "float32")
    Y = T.match_buffer(Y_handle, (rows, 16), "float16")
    Max_local = T.alloc_buffer((rows,), "float32", scope="local")
    Sum_local = T.alloc_buffer((rows,), "float32", scope="local")
    X_local = T.alloc_buffer((rows, 16), "float32", scope="local")
    for tile in T.thread_binding((rows + 63) // 64, thread="blockIdx.x"):
        for repeat in T.unroll(2):
            for team in T.thread_binding(32, thread="threadIdx.y"):
                for thread in T.thread_binding(4, thread="threadIdx.x"):
                    for element in T.vectorized(4):
                        with T.block("X_local"):
                            v0 = T.axis.spatial(rows, tile * 64 + repeat * 32 + team)
                            v1 = T.axis.spatial(16, thread * 4 + element)
                            T.where(tile * 64 + repeat * 32 + team < rows)
                            X_local[v0, v1] = X[v0, v1]
        for repeat in T.unroll(2):
            for team in T.thread_binding(32, thread="threadIdx.y"):
                for thread in T.thread_binding(4, thread="threadIdx.x"):
                    for element in T.vectorized(4):
                        with T.block("max"):
                            v0 = T.axis.spatial(rows, tile * 64 + repeat * 32 + team)
                            v1 = T.axis.reduce(16, thread * 4 + element)
                            T.where(tile * 64 + repeat * 32 + team < rows)
                            with T.init():
                                Max_local[v0] = T.min_value("float32")
                            Max_local[v0] = T.max(Max_local[v0], X_local[v0, v1])
        for repeat in T.unroll(2):
            for team in T.thread_binding(32, thread="threadIdx.y"):
                for thread in T.thread_binding(4, thread="threadIdx.x"):
                    for element in T.vectorized(4):
                        with T.block("sum"):
                            v0 = T.axis.spatial(rows, tile * 64 + repeat * 32 + team)
                            v1 = T.axis.reduce(16, thread * 4 + element)
                            T.where(tile * 64 + repeat * 32 + team < rows)
                            with T.init():
                                Sum_local[v0] = 0.0
                            Sum_local[v0] = Sum_local[v0] + T.fast_exp(X_local[v0, v1] - Max_local[v0])
        for repeat in T.unroll(2):
            for team in T.thread_binding(32, thread="threadIdx.y"):
                for thread in T.thread_binding(4, thread="threadIdx.x"):
                    for element in T.vectorized(4):
                        with T.block("normalize"):
                            v0 = T.axis.spatial(rows, tile * 64 + repeat * 32 + team)
                            v1 = T.axis.spatial(16, thread * 4 + element)
                            T.where(tile * 64 + repeat * 32 + team < rows)
                            Y[v0, v1] = T.Cast("float16", T.fast_exp(X_local[v0, v1] - Max_local[v0]) * T.fast_reciprocal(Sum_local[v0]))
