# With no bound on its length, a row is streamed, and its maximum and sum take one pass.
# rules: [GeneralReduction()]
# sizes: rows=3 length=4099
@T.prim_func
def softmax(X_handle: T.handle, Y_handle: T.handle):
    rows = T.int64()
    length = T.int64()
    X = T.match_buffer(X_handle, (rows, length), "float32")
    Y = T.match_buffer(Y_handle, (rows, length), "float32")
    Max = T.alloc_buffer((rows,), "float32")
    Sum = T.alloc_buffer((rows,), "float32")
    for i, k in T.grid(rows, length):
        with T.block("max"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Max[vi] = T.min_value("float32")
            Max[vi] = T.max(Max[vi], X[vi, vk])
    for i, k in T.grid(rows, length):
        with T.block("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Sum[vi] = 0.0
            Sum[vi] = Sum[vi] + T.exp(X[vi, vk] - Max[vi])
    for i, j in T.grid(rows, length):
        with T.block("normalize"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = T.exp(X[vi, vj] - Max[vi]) / Sum[vi]


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def softmax(X_handle: T.handle, Y_handle: T.handle):
    T.func_attr({"tir.is_scheduled": True})
    rows = T.int64()
    length = T.int64()
    X = T.match_buffer(X_handle, (rows, length), "float32")
    Y = T.match_buffer(Y_handle, (rows, length), "float32")
    Max_local = T.alloc_buffer((rows,), "float32", scope="local")
    Sum_local = T.alloc_buffer((rows,), "float32", scope="local")
    X_local = T.alloc_buffer((rows, length), "float32", scope="local")
    X_local_1 = T.alloc_buffer((rows, length), "float32", scope="local")
    for tile in T.thread_binding(rows, thread="blockIdx.x"):
        for chunk in T.serial((length + 2047) // 2048, annotations={"unroll_factor": 1}):
            for thread in T.thread_binding(256, thread="threadIdx.x"):
                for step in T.unroll(8):
                    with T.block("X_local"):
                        v0 = T.axis.spatial(rows, tile)
                        v1 = T.axis.spatial(length, chunk * 2048 + step * 256 + thread)
                        T.where(chunk * 2048 + step * 256 + thread < length)
                        X_local[v0, v1] = X[v0, v1]
            for thread in T.thread_binding(256, thread="threadIdx.x"):
                for step in T.unroll(8):
                    with T.block("max_sum"):
                        v0 = T.axis.spatial(rows, tile)
                        v1 = T.axis.reduce(length, chunk * 2048 + step * 256 + thread)
                        T.where(chunk * 2048 + step * 256 + thread < length)
                        with T.init():
                            Max_local[v0] = T.min_value("float32")
                            Sum_local[v0] = 0.0
                        new_Max: T.float32 = T.max(Max_local[v0], X_local[v0, v1])
                        new_Sum: T.float32 = Sum_local[v0] * T.exp(Max_local[v0] - T.max(T.max(Max_local[v0], X_local[v0, v1]), T.min_value("float32"))) + T.exp(X_local[v0, v1] - T.max(T.max(Max_local[v0], X_local[v0, v1]), T.min_value("float32")))
                        Max_local[v0] = new_Max
                        Sum_local[v0] = new_Sum
        for chunk in T.serial((length + 2047) // 2048, annotations={"unroll_factor": 1}):
            for thread in T.thread_binding(256, thread="threadIdx.x"):
                for step in T.unroll(8):
                    with T.block("X_local_1"):
                        v0 = T.axis.spatial(rows, tile)
                        v1 = T.axis.spatial(length, chunk * 2048 + step * 256 + thread)
                        T.where(chunk * 2048 + step * 256 + thread < length)
                        X_local_1[v0, v1] = X[v0, v1]
            for thread in T.thread_binding(256, thread="threadIdx.x"):
                for step in T.unroll(8):
                    with T.block("normalize"):
                        v0 = T.axis.spatial(rows, tile)
                        v1 = T.axis.spatial(length, chunk * 2048 + step * 256 + thread)
                        T.where(chunk * 2048 + step * 256 + thread < length)
                        Y[v0, v1] = T.exp(X_local_1[v0, v1] - Max_local[v0]) / Sum_local[v0]
