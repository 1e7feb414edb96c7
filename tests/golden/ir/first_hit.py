# A loop that stops at its first hit.
# rules: [Scan(RowPlan(32, vector=2))]
@T.prim_func
def main(X: T.Buffer((2, 64), "float32"), At: T.Buffer((2,), "int32")):
    for i in range(2):
        At[i] = -1
        for j in range(64):
            if At[i] < 0 and X[i, j] > 2.0:
                At[i] = j


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def main(X: T.Buffer((2, 64), "float32"), At: T.Buffer((2,), "int32")):
    T.func_attr({"tir.is_scheduled": True})
    At_1_going_before_local = T.alloc_buffer((2, 64), "bool", scope="local")
    At_1_going_local = T.alloc_buffer((2,), "bool", scope="local")
    X_local = T.alloc_buffer((2, 64), "float32", scope="local")
    for tile in T.thread_binding(2, thread="blockIdx.x"):
        for thread in T.thread_binding(32, thread="threadIdx.x"):
            for element in T.vectorized(2):
                with T.block("X_local"):
                    v0 = T.axis.spatial(2, tile)
                    v1 = T.axis.spatial(64, thread * 2 + element)
                    X_local[v0, v1] = X[v0, v1]
        for thread in T.thread_binding(32, thread="threadIdx.x"):
            for element in T.vectorized(2):
                with T.block("At_1_scan"):
                    v0 = T.axis.spatial(2, tile)
                    v1 = T.axis.reduce(64, thread * 2 + element)
                    with T.init():
                        At_1_going_local[v0] = T.bool(True)
                    At_1_going_before_local[v0, v1] = At_1_going_local[v0]
                    At_1_going_local[v0] = At_1_going_local[v0] and not X_local[v0, v1] > 2.0
        for thread in T.thread_binding(32, thread="threadIdx.x"):
            for element in T.vectorized(2):
                with T.block("At_1"):
                    v0 = T.axis.spatial(2, tile)
                    v1 = T.axis.reduce(64, thread * 2 + element)
                    with T.init():
                        At[v0] = -1
                    new_At: T.int32 = T.if_then_else(At_1_going_before_local[v0, v1], T.if_then_else(X_local[v0, v1] > 2.0, v1, -1), At[v0])
                    At[v0] = new_At
