@T.prim_func
def decay(A: T.Buffer((8, 100)), X: T.Buffer((8, 100)), Y: T.Buffer((8, 100))):
    for i in range(8):
        h = 0.0
        for t in range(100):
            h = A[i, t] * h + X[i, t]
            Y[i, t] = h


# ---- backward; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def decay_backward(
    A: T.Buffer((8, 100), "float32"),
    Y: T.Buffer((8, 100), "float32"),
    dY: T.Buffer((8, 100), "float32"),
    dA: T.Buffer((8, 100), "float32"),
    dX: T.Buffer((8, 100), "float32"),
):
    for i, t in T.grid(8, 100):
        dX[i, 99 - t] = dY[i, 99 - t] + T.if_then_else(0 < t, dX[i, 100 - t] * A[i, 100 - t], 0.0)
    for i, j in T.grid(8, 100):
        with T.block("dA"):
            vi, vj = T.axis.remap("SS", [i, j])
            dA[vi, vj] = dX[vi, vj] * T.if_then_else(vj == 0, 0.0, Y[vi, vj - 1])
