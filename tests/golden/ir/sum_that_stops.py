# A running sum that stops at a threshold.
# rules: [Scan(RowPlan(32, vector=2))]
@T.prim_func
def main(X: T.Buffer((2, 64), "int32"), Total: T.Buffer((2,), "int32")):
    for i in range(2):
        Total[i] = 0
        for j in range(64):
            if Total[i] < 20:
                Total[i] += X[i, j]


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def main(X: T.Buffer((2, 64), "int32"), Total: T.Buffer((2,), "int32")):
    T.func_attr({"tir.is_scheduled": True})
    Total_guess_before_local = T.alloc_buffer((2, 64), "int32", scope="local")
    Total_guess_local = T.alloc_buffer((2,), "int32", scope="local")
    Total_1_going_before_local = T.alloc_buffer((2, 64), "bool", scope="local")
    Total_1_going_local = T.alloc_buffer((2,), "bool", scope="local")
    X_local = T.alloc_buffer((2, 64), "int32", scope="local")
    for tile in T.thread_binding(2, thread="blockIdx.x"):
        for thread in T.thread_binding(32, thread="threadIdx.x"):
            for element in T.vectorized(2):
                with T.block("X_local"):
                    v0 = T.axis.spatial(2, tile)
                    v1 = T.axis.spatial(64, thread * 2 + element)
                    X_local[v0, v1] = X[v0, v1]
        for thread in T.thread_binding(32, thread="threadIdx.x"):
            for element in T.vectorized(2):
                with T.block("Total_1_scan"):
                    v0 = T.axis.spatial(2, tile)
                    v1 = T.axis.reduce(64, thread * 2 + element)
                    with T.init():
                        Total_guess_local[v0] = 0
                    Total_guess_before_local[v0, v1] = Total_guess_local[v0]
                    Total_guess_local[v0] = Total_guess_local[v0] + X_local[v0, v1]
        for thread in T.thread_binding(32, thread="threadIdx.x"):
            for element in T.vectorized(2):
                with T.block("Total_1_scan_1"):
                    v0 = T.axis.spatial(2, tile)
                    v1 = T.axis.reduce(64, thread * 2 + element)
                    with T.init():
                        Total_1_going_local[v0] = T.bool(True)
                    Total_1_going_before_local[v0, v1] = Total_1_going_local[v0]
                    Total_1_going_local[v0] = Total_1_going_local[v0] and Total_guess_before_local[v0, v1] < 20
        for thread in T.thread_binding(32, thread="threadIdx.x"):
            for element in T.vectorized(2):
                with T.block("Total_1"):
                    v0 = T.axis.spatial(2, tile)
                    v1 = T.axis.reduce(64, thread * 2 + element)
                    with T.init():
                        Total[v0] = 0
                    new_Total: T.int32 = T.if_then_else(Total_1_going_before_local[v0, v1] and Total_guess_before_local[v0, v1] < 20, Total_guess_before_local[v0, v1] + X_local[v0, v1], Total[v0])
                    Total[v0] = new_Total
