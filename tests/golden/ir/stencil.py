# A thread holds the box of inputs that its 2 x 4 outputs read.
# rules: [Elementwise(RowPlan(rows=32, vector=4, tile=(2,)))]
@T.prim_func
def stencil(X: T.Buffer((10, 16), "float32"), Y: T.Buffer((8, 16), "float32")):
    for i, j in T.grid(8, 16):
        with T.block("step"):
            y, x = T.axis.remap("SS", [i, j])
            Y[y, x] = X[y, x] + X[y + 2, x] + (X[y + 1, x - 1] if x > 0 else 0.0)


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def stencil(X: T.Buffer((10, 16), "float32"), Y: T.Buffer((8, 16), "float32")):
    T.func_attr({"tir.is_scheduled": True})
    X_local = T.alloc_buffer((10, 16), "float32", scope="local")
    for block in T.thread_binding(1, thread="blockIdx.x"):
        for thread in T.thread_binding(32, thread="threadIdx.x"):
            for ax0 in T.unroll(4):
                for step in T.unroll(2):
                    for element in T.vectorized(4):
                        with T.block("X_local"):
                            v0 = T.axis.spatial(10, thread // 4 * 2 + ax0)
                            v1 = T.axis.spatial(16, thread % 4 * 4 + step * 4 + element - 4)
                            T.where(step * 4 + element - 3 >= 0 and thread // 4 * 2 + ax0 < 10 and thread % 4 * 4 + step * 4 >= 4)
                            X_local[v0, v1] = X[v0, v1]
            for output in T.unroll(2):
                for element in T.vectorized(4):
                    with T.block("step"):
                        v0 = T.axis.spatial(8, thread // 4 * 2 + output)
                        v1 = T.axis.spatial(16, thread % 4 * 4 + element)
                        T.where(thread < 16)
                        Y[v0, v1] = X_local[v0, v1] + X_local[v0 + 2, v1] + T.if_then_else(v1 > 0, X_local[v0 + 1, v1 - 1], 0.0)
