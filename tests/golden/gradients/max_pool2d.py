@T.prim_func
def max_pool2d(X: T.Buffer((2, 8, 8, 4), "float32"), Y: T.Buffer((2, 4, 4, 4), "float32")):
    Padded = T.alloc_buffer((2, 8, 8, 4), "float32")
    for b, y, x, k in T.grid(2, 8, 8, 4):
        with T.block("pad"):
            vb, vy, vx, vk = T.axis.remap("SSSS", [b, y, x, k])
            Padded[vb, vy, vx, vk] = T.if_then_else(0 <= vy and vy < 8 and (0 <= vx and vx < 8), X[vb, vy, vx, vk], T.float32("-inf"))
    for b, y, x, k, r, s in T.grid(2, 4, 4, 4, 2, 2):
        with T.block("max"):
            vb, vy, vx, vk, vr, vs = T.axis.remap("SSSSRR", [b, y, x, k, r, s])
            with T.init():
                Y[vb, vy, vx, vk] = T.float32("-inf")
            Y[vb, vy, vx, vk] = T.max(Y[vb, vy, vx, vk], Padded[vb, vy * 2 + vr, vx * 2 + vs, vk])


# ---- backward; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def max_pool2d_backward(
    X: T.Buffer((2, 8, 8, 4), "float32"),
    dY: T.Buffer((2, 4, 4, 4), "float32"),
    dX: T.Buffer((2, 8, 8, 4), "float32"),
):
    Y_at = T.alloc_buffer((2, 4, 4, 4), "int32")
    Y_best = T.alloc_buffer((2, 4, 4, 4), "float32")
    for i, j, l, m, k, r in T.grid(2, 4, 4, 4, 2, 2):
        with T.block("Y_at"):
            vi, vj, vl, vm, vk, vr = T.axis.remap("SSSSRR", [i, j, l, m, k, r])
            with T.init():
                Y_best[vi, vj, vl, vm] = T.float32("-inf")
                Y_at[vi, vj, vl, vm] = -1
            term: T.float32 = X[vi, vj * 2 + vk, vl * 2 + vr, vm]
            if term > Y_best[vi, vj, vl, vm]:
                Y_best[vi, vj, vl, vm] = term
                Y_at[vi, vj, vl, vm] = vk * 2 + vr
    for i, j, l, m in T.grid(2, 8, 8, 4):
        with T.block("dX"):
            vi, vj, vl, vm = T.axis.remap("SSSS", [i, j, l, m])
            dX[vi, vj, vl, vm] = T.if_then_else(Y_at[vi, vj // 2, vl // 2, vm] == vj % 2 * 2 + vl % 2, dY[vi, vj // 2, vl // 2, vm], 0.0)
