# Welford's update, as a merge of counts, means and sums of squares.
# rules: [GeneralReduction()]
@T.prim_func
def main(X: T.Buffer((3, 128), "float32"), A: T.Buffer((3,), "float32"), B: T.Buffer((3,), "float32")):
    for i in range(3):
        a = T.alloc_buffer((), "float32", scope="local")
        a[()] = 0.0
        b = T.alloc_buffer((), "float32", scope="local")
        b[()] = 0.0
        for j in range(128):
            d: T.float32 = X[i, j] - a[()]
            a[()] = a[()] + d / T.Cast("float32", j + 1)
            b[()] = b[()] + d * (X[i, j] - a[()])
        A[i] = a[()]
        B[i] = b[()]


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def main(X: T.Buffer((3, 128), "float32"), A: T.Buffer((3,), "float32"), B: T.Buffer((3,), "float32")):
    T.func_attr({"tir.is_scheduled": True})
    count_local = T.alloc_buffer((3,), "int32", scope="local")
    a_local = T.alloc_buffer((3,), "float32", scope="local")
    b_local = T.alloc_buffer((3,), "float32", scope="local")
    X_local = T.alloc_buffer((3, 128), "float32", scope="local")
    for tile in T.thread_binding(1, thread="blockIdx.x"):
        for team in T.thread_binding(4, thread="threadIdx.y"):
            for thread in T.thread_binding(32, thread="threadIdx.x"):
                for element in T.vectorized(4):
                    with T.block("X_local"):
                        v0 = T.axis.spatial(3, team)
                        v1 = T.axis.spatial(128, thread * 4 + element)
                        T.where(team < 3)
                        X_local[v0, v1] = X[v0, v1]
        for team in T.thread_binding(4, thread="threadIdx.y"):
            for thread in T.thread_binding(32, thread="threadIdx.x"):
                for element in T.vectorized(4):
                    with T.block("b_1"):
                        v0 = T.axis.spatial(3, team)
                        v1 = T.axis.reduce(128, thread * 4 + element)
                        T.where(team < 3)
                        with T.init():
                            a_local[v0] = 0.0
                            b_local[v0] = 0.0
                            count_local[v0] = 0
                        x: T.float32 = X_local[v0, v1]
                        new_count: T.int32 = count_local[v0] + 1
                        new_a: T.float32 = a_local[v0] + (x - a_local[v0]) * (1.0 / T.Cast("float32", T.max(count_local[v0] + 1, 1)))
                        new_b: T.float32 = b_local[v0] + 0.0 + (x - a_local[v0]) * (1.0 / T.Cast("float32", T.max(count_local[v0] + 1, 1))) * ((x - a_local[v0]) * T.Cast("float32", count_local[v0]))
                        count_local[v0] = new_count
                        a_local[v0] = new_a
                        b_local[v0] = new_b
        for team in T.thread_binding(4, thread="threadIdx.y"):
            with T.block("A"):
                v0 = T.axis.spatial(3, team)
                T.where(team < 3)
                A[v0] = a_local[v0]
        for team in T.thread_binding(4, thread="threadIdx.y"):
            with T.block("B"):
                v0 = T.axis.spatial(3, team)
                T.where(team < 3)
                B[v0] = b_local[v0]
