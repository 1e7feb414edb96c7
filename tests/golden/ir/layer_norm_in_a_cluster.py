# Two blocks keep half an odd row each in shared memory, peeled to a cache line. Mean and variance take one pass.
# rules: [GeneralReduction(RowPlan(64, vector=8, hold="shared", steps=2, cluster=2))]
@T.prim_func
def layer_norm(
    X: T.Buffer((2, 4099), "float16"),
    Weight: T.Buffer((4099,), "float16"),
    Bias: T.Buffer((4099,), "float16"),
    Y: T.Buffer((2, 4099), "float16"),
):
    Sum = T.alloc_buffer((2,), "float32")
    Mean = T.alloc_buffer((2,), "float32")
    Centered = T.alloc_buffer((2, 4099), "float32")
    Squares = T.alloc_buffer((2,), "float32")
    Inverse = T.alloc_buffer((2,), "float32")
    for i, k in T.grid(2, 4099):
        with T.block("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Sum[vi] = 0.0
            Sum[vi] = Sum[vi] + T.Cast("float32", X[vi, vk])
    for i in range(2):
        with T.block("mean"):
            vi = T.axis.spatial(2, i)
            Mean[vi] = Sum[vi] / 4099.0
    for i, j in T.grid(2, 4099):
        with T.block("center"):
            vi, vj = T.axis.remap("SS", [i, j])
            Centered[vi, vj] = T.Cast("float32", X[vi, vj]) - Mean[vi]
    for i, k in T.grid(2, 4099):
        with T.block("squares"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Squares[vi] = 0.0
            Squares[vi] = Squares[vi] + Centered[vi, vk] * Centered[vi, vk]
    for i in range(2):
        with T.block("inverse"):
            vi = T.axis.spatial(2, i)
            Inverse[vi] = T.rsqrt(Squares[vi] / 4099.0 + 1e-05)
    for i, j in T.grid(2, 4099):
        with T.block("normalize"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = T.Cast("float16", Centered[vi, vj] * Inverse[vi] * T.Cast("float32", Weight[vj]) + T.Cast("float32", Bias[vj]))


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def layer_norm(
    X: T.Buffer((2, 4099), "float16"),
    Weight: T.Buffer((4099,), "float16"),
    Bias: T.Buffer((4099,), "float16"),
    Y: T.Buffer((2, 4099), "float16"),
):
    T.func_attr({"tir.is_scheduled": True})
    Squares_count_local = T.alloc_buffer((2,), "int32", scope="local")
    Squares_mean_local = T.alloc_buffer((2,), "float32", scope="local")
    Squares_m2_local = T.alloc_buffer((2,), "float32", scope="local")
    Sum_local = T.alloc_buffer((2,), "float32", scope="local")
    Squares_local = T.alloc_buffer((2,), "float32", scope="local")
    X_shared = T.alloc_buffer((2, 4099), "float16", scope="shared")
    for tile in T.thread_binding(2, thread="blockIdx.x"):
        for chunk in T.serial(5, annotations={"async_copy": 1}):
            for rank in T.thread_binding(2, thread="clusterRank"):
                for thread in T.thread_binding(64, thread="threadIdx.x"):
                    for element in T.vectorized(8):
                        with T.block("X_shared"):
                            v0 = T.axis.spatial(2, tile)
                            v1 = T.axis.spatial(4099, chunk * 1024 + rank * 512 + thread * 8 + element - tile * 4099 % 64)
                            T.where(chunk * 1024 + rank * 512 + thread * 8 + element - tile * 4099 % 64 >= 0 and chunk * 1024 + rank * 512 + thread * 8 + element - tile * 4099 % 64 < 4099)
                            X_shared[v0, v1] = X[v0, v1]
        for chunk in T.serial(3, annotations={"split_interior": 1, "unroll_factor": 1}):
            for step in T.unroll(2):
                for rank in T.thread_binding(2, thread="clusterRank"):
                    for thread in T.thread_binding(64, thread="threadIdx.x"):
                        for element in T.vectorized(8):
                            with T.block("sum_squares"):
                                v0 = T.axis.spatial(2, tile)
                                v1 = T.axis.reduce(4099, chunk * 2048 + step * 1024 + rank * 512 + thread * 8 + element - tile * 4099 % 64)
                                T.where(chunk * 2048 + step * 1024 + rank * 512 + thread * 8 + element - tile * 4099 % 64 >= 0 and chunk * 2048 + step * 1024 + rank * 512 + thread * 8 + element - tile * 4099 % 64 < 4099)
                                with T.init():
                                    Squares_count_local[v0] = 0
                                    Squares_mean_local[v0] = 0.0
                                    Squares_m2_local[v0] = 0.0
                                    Sum_local[v0] = 0.0
                                x: T.float32 = T.Cast("float32", X_shared[v0, v1])
                                new_Squares_count: T.int32 = Squares_count_local[v0] + 1
                                new_Squares_mean: T.float32 = Squares_mean_local[v0] + (x - Squares_mean_local[v0]) * (1.0 / T.Cast("float32", T.max(Squares_count_local[v0] + 1, 1)))
                                new_Squares_m2: T.float32 = Squares_m2_local[v0] + 0.0 + (x - Squares_mean_local[v0]) * (1.0 / T.Cast("float32", T.max(Squares_count_local[v0] + 1, 1))) * ((x - Squares_mean_local[v0]) * T.Cast("float32", Squares_count_local[v0]))
                                new_Sum: T.float32 = Sum_local[v0] + T.Cast("float32", X_shared[v0, v1])
                                Squares_count_local[v0] = new_Squares_count
                                Squares_mean_local[v0] = new_Squares_mean
                                Squares_m2_local[v0] = new_Squares_m2
                                Sum_local[v0] = new_Sum
        with T.block("squares"):
            v0 = T.axis.spatial(2, tile)
            Squares_local[v0] = T.if_then_else(Squares_count_local[v0] > 0, Squares_m2_local[v0] + T.Cast("float32", Squares_count_local[v0]) * (Squares_mean_local[v0] - Sum_local[v0] * 0.00024396194) * (Squares_mean_local[v0] - Sum_local[v0] * 0.00024396194), 0.0)
        for chunk in T.serial(3, annotations={"split_interior": 1, "unroll_factor": 1}):
            for step in T.unroll(2):
                for rank in T.thread_binding(2, thread="clusterRank"):
                    for thread in T.thread_binding(64, thread="threadIdx.x"):
                        for element in T.vectorized(8):
                            with T.block("normalize"):
                                v0 = T.axis.spatial(2, tile)
                                v1 = T.axis.spatial(4099, chunk * 2048 + step * 1024 + rank * 512 + thread * 8 + element - tile * 4099 % 64)
                                T.where(chunk * 2048 + step * 1024 + rank * 512 + thread * 8 + element - tile * 4099 % 64 >= 0 and chunk * 2048 + step * 1024 + rank * 512 + thread * 8 + element - tile * 4099 % 64 < 4099)
                                Y[v0, v1] = T.Cast("float16", (T.Cast("float32", X_shared[v0, v1]) - Sum_local[v0] * 0.00024396194) * T.rsqrt(Squares_local[v0] * 0.00024396194 + 1e-05) * T.Cast("float32", Weight[v1]) + T.Cast("float32", Bias[v1]))
