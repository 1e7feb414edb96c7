# A row is read once, in vectors, and stays in registers.
# rules: [GeneralReduction()]
@T.prim_func
def softmax(X: T.Buffer((3, 4096), "float16"), Y: T.Buffer((3, 4096), "float16")):
    Max = T.alloc_buffer((3,), "float32")
    Sum = T.alloc_buffer((3,), "float32")
    for i, k in T.grid(3, 4096):
        with T.block("max"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Max[vi] = T.min_value("float32")
            Max[vi] = T.max(Max[vi], T.Cast("float32", X[vi, vk]))
    for i, k in T.grid(3, 4096):
        with T.block("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Sum[vi] = 0.0
            Sum[vi] = Sum[vi] + T.exp(T.Cast("float32", X[vi, vk]) - Max[vi])
    for i, j in T.grid(3, 4096):
        with T.block("normalize"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = T.Cast("float16", T.exp(T.Cast("float32", X[vi, vj]) - Max[vi]) / Sum[vi])


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def softmax(X: T.Buffer((3, 4096), "float16"), Y: T.Buffer((3, 4096), "float16")):
    T.func_attr({"tir.is_scheduled": True})
    Max_local = T.alloc_buffer((3,), "float32", scope="local")
    Sum_local = T.alloc_buffer((3,), "float32", scope="local")
    X_local = T.alloc_buffer((3, 4096), "float16", scope="local")
    for tile in T.thread_binding(3, thread="blockIdx.x"):
        for thread in T.thread_binding(512, thread="threadIdx.x"):
            for element in T.vectorized(8):
                with T.block("X_local"):
                    v0 = T.axis.spatial(3, tile)
                    v1 = T.axis.spatial(4096, thread * 8 + element)
                    X_local[v0, v1] = X[v0, v1]
        for thread in T.thread_binding(512, thread="threadIdx.x"):
            for element in T.vectorized(8):
                with T.block("max"):
                    v0 = T.axis.spatial(3, tile)
                    v1 = T.axis.reduce(4096, thread * 8 + element)
                    with T.init():
                        Max_local[v0] = T.min_value("float32")
                    Max_local[v0] = T.max(Max_local[v0], T.Cast("float32", X_local[v0, v1]))
        for thread in T.thread_binding(512, thread="threadIdx.x"):
            for element in T.vectorized(8):
                with T.block("sum"):
                    v0 = T.axis.spatial(3, tile)
                    v1 = T.axis.reduce(4096, thread * 8 + element)
                    with T.init():
                        Sum_local[v0] = 0.0
                    Sum_local[v0] = Sum_local[v0] + T.fast_exp(T.Cast("float32", X_local[v0, v1]) - Max_local[v0])
        for thread in T.thread_binding(512, thread="threadIdx.x"):
            for element in T.vectorized(8):
                with T.block("normalize"):
                    v0 = T.axis.spatial(3, tile)
                    v1 = T.axis.spatial(4096, thread * 8 + element)
                    Y[v0, v1] = T.Cast("float16", T.fast_exp(T.Cast("float32", X_local[v0, v1]) - Max_local[v0]) * T.fast_reciprocal(Sum_local[v0]))
