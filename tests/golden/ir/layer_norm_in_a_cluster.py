# Two blocks keep half a row each in shared memory.
# rules: [GeneralReduction(RowPlan(64, vector=8, hold="shared", steps=2, cluster=2))]
@T.prim_func
def layer_norm(
    X: T.Buffer((2, 4096), "float16"),
    Weight: T.Buffer((4096,), "float16"),
    Bias: T.Buffer((4096,), "float16"),
    Y: T.Buffer((2, 4096), "float16"),
):
    Sum = T.alloc_buffer((2,), "float32")
    Mean = T.alloc_buffer((2,), "float32")
    Centered = T.alloc_buffer((2, 4096), "float32")
    Squares = T.alloc_buffer((2,), "float32")
    Inverse = T.alloc_buffer((2,), "float32")
    for i, k in T.grid(2, 4096):
        with T.block("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Sum[vi] = 0.0
            Sum[vi] = Sum[vi] + T.Cast("float32", X[vi, vk])
    for i in range(2):
        with T.block("mean"):
            vi = T.axis.spatial(2, i)
            Mean[vi] = Sum[vi] / 4096.0
    for i, j in T.grid(2, 4096):
        with T.block("center"):
            vi, vj = T.axis.remap("SS", [i, j])
            Centered[vi, vj] = T.Cast("float32", X[vi, vj]) - Mean[vi]
    for i, k in T.grid(2, 4096):
        with T.block("squares"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Squares[vi] = 0.0
            Squares[vi] = Squares[vi] + Centered[vi, vk] * Centered[vi, vk]
    for i in range(2):
        with T.block("inverse"):
            vi = T.axis.spatial(2, i)
            Inverse[vi] = T.rsqrt(Squares[vi] / 4096.0 + 1e-05)
    for i, j in T.grid(2, 4096):
        with T.block("normalize"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = T.Cast("float16", Centered[vi, vj] * Inverse[vi] * T.Cast("float32", Weight[vj]) + T.Cast("float32", Bias[vj]))


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def layer_norm(
    X: T.Buffer((2, 4096), "float16"),
    Weight: T.Buffer((4096,), "float16"),
    Bias: T.Buffer((4096,), "float16"),
    Y: T.Buffer((2, 4096), "float16"),
):
    T.func_attr({"tir.is_scheduled": True})
    Sum_local = T.alloc_buffer((2,), "float32", scope="local")
    Squares_local = T.alloc_buffer((2,), "float32", scope="local")
    X_shared = T.alloc_buffer((2, 4096), "float16", scope="shared")
    for tile in T.thread_binding(2, thread="blockIdx.x"):
        for chunk in T.serial(4, annotations={"async_copy": 1}):
            for rank in T.thread_binding(2, thread="clusterRank"):
                for thread in T.thread_binding(64, thread="threadIdx.x"):
                    for element in T.vectorized(8):
                        with T.block("X_shared"):
                            v0 = T.axis.spatial(2, tile)
                            v1 = T.axis.spatial(4096, chunk * 1024 + rank * 512 + thread * 8 + element)
                            X_shared[v0, v1] = X[v0, v1]
        for chunk in T.serial(2, annotations={"split_interior": 1, "unroll_factor": 1}):
            for rank in T.thread_binding(2, thread="clusterRank"):
                for thread in T.thread_binding(64, thread="threadIdx.x"):
                    for step in T.unroll(2):
                        for element in T.vectorized(8):
                            with T.block("sum"):
                                v0 = T.axis.spatial(2, tile)
                                v1 = T.axis.reduce(4096, chunk * 2048 + step * 1024 + rank * 512 + thread * 8 + element)
                                with T.init():
                                    Sum_local[v0] = 0.0
                                Sum_local[v0] = Sum_local[v0] + T.Cast("float32", X_shared[v0, v1])
        for chunk in T.serial(2, annotations={"split_interior": 1, "unroll_factor": 1}):
            for rank in T.thread_binding(2, thread="clusterRank"):
                for thread in T.thread_binding(64, thread="threadIdx.x"):
                    for step in T.unroll(2):
                        for element in T.vectorized(8):
                            with T.block("squares"):
                                v0 = T.axis.spatial(2, tile)
                                v1 = T.axis.reduce(4096, chunk * 2048 + step * 1024 + rank * 512 + thread * 8 + element)
                                with T.init():
                                    Squares_local[v0] = 0.0
                                Squares_local[v0] = Squares_local[v0] + (T.Cast("float32", X_shared[v0, v1]) - Sum_local[v0] * 0.00024414062) * (T.Cast("float32", X_shared[v0, v1]) - Sum_local[v0] * 0.00024414062)
        for chunk in T.serial(2, annotations={"split_interior": 1, "unroll_factor": 1}):
            for rank in T.thread_binding(2, thread="clusterRank"):
                for thread in T.thread_binding(64, thread="threadIdx.x"):
                    for step in T.unroll(2):
                        for element in T.vectorized(8):
                            with T.block("normalize"):
                                v0 = T.axis.spatial(2, tile)
                                v1 = T.axis.spatial(4096, chunk * 2048 + step * 1024 + rank * 512 + thread * 8 + element)
                                Y[v0, v1] = T.Cast("float16", (T.Cast("float32", X_shared[v0, v1]) - Sum_local[v0] * 0.00024414062) * T.rsqrt(Squares_local[v0] * 0.00024414062 + 1e-05) * T.Cast("float32", Weight[v1]) + T.Cast("float32", Bias[v1]))
