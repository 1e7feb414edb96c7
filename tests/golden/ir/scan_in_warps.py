# A running sum through its output, shared by two warps.
# rules: [Scan(RowPlan(64, vector=4))]
@T.prim_func
def main(X: T.Buffer((3, 512), "float32"), Y: T.Buffer((3, 512), "float32")):
    for i in range(3):
        Y[i, 0] = X[i, 0]
        for j in range(511):
            Y[i, j + 1] = Y[i, j + 1 - 1] + X[i, j + 1]


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def main(X: T.Buffer((3, 512), "float32"), Y: T.Buffer((3, 512), "float32")):
    T.func_attr({"tir.is_scheduled": True})
    Y_state_local = T.alloc_buffer((3,), "float32", scope="local")
    X_local = T.alloc_buffer((3, 512), "float32", scope="local")
    for tile in T.thread_binding(3, thread="blockIdx.x"):
        for thread in T.thread_binding(64, thread="threadIdx.x"):
            for step in T.unroll(2):
                for element in T.vectorized(4):
                    with T.block("X_local"):
                        v0 = T.axis.spatial(3, tile)
                        v1 = T.axis.spatial(512, step * 256 + thread * 4 + element)
                        X_local[v0, v1] = X[v0, v1]
        for step in T.unroll(2):
            for thread in T.thread_binding(64, thread="threadIdx.x"):
                for element in T.vectorized(4):
                    with T.block("Y_1"):
                        v0 = T.axis.spatial(3, tile)
                        v1 = T.axis.reduce(512, step * 256 + thread * 4 + element)
                        with T.init():
                            Y_state_local[v0] = 0.0
                        last: T.float32 = Y_state_local[v0]
                        if v1 == 0:
                            Y_state_local[v0] = X_local[v0, v1]
                            Y[v0, v1] = Y_state_local[v0]
                        else:
                            Y_state_local[v0] = last + X_local[v0, v1]
                            Y[v0, v1] = Y_state_local[v0]
