@T.prim_func
def conv2d(
    X: T.Buffer((2, 8, 8, 4), "float16"),
    W: T.Buffer((6, 3, 3, 4), "float16"),
    Y: T.Buffer((2, 4, 4, 6), "float16"),
):
    Padded = T.alloc_buffer((2, 10, 10, 4), "float16")
    Conv = T.alloc_buffer((2, 4, 4, 6), "float32")
    for b, y, x, k in T.grid(2, 10, 10, 4):
        with T.block("pad"):
            vb, vy, vx, vk = T.axis.remap("SSSS", [b, y, x, k])
            Padded[vb, vy, vx, vk] = T.if_then_else(1 <= vy and vy < 9 and (1 <= vx and vx < 9), X[vb, vy - 1, vx - 1, vk], T.float16(0))
    for b, y, x, j, r, s, k in T.grid(2, 4, 4, 6, 3, 3, 4):
        with T.block("conv"):
            vb, vy, vx, vj, vr, vs, vk = T.axis.remap("SSSSRRR", [b, y, x, j, r, s, k])
            with T.init():
                Conv[vb, vy, vx, vj] = 0.0
            Conv[vb, vy, vx, vj] = Conv[vb, vy, vx, vj] + T.Cast("float32", Padded[vb, vy * 2 + vr, vx * 2 + vs, vk]) * T.Cast("float32", W[vj, vr, vs, vk])
    for b, y, x, j in T.grid(2, 4, 4, 6):
        with T.block("epilogue"):
            vb, vy, vx, vj = T.axis.remap("SSSS", [b, y, x, j])
            Y[vb, vy, vx, vj] = T.Cast("float16", T.max(Conv[vb, vy, vx, vj], 0.0))


# ---- backward; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def conv2d_backward(
    X: T.Buffer((2, 8, 8, 4), "float16"),
    W: T.Buffer((6, 3, 3, 4), "float16"),
    Y: T.Buffer((2, 4, 4, 6), "float16"),
    dY: T.Buffer((2, 4, 4, 6), "float16"),
    dX: T.Buffer((2, 8, 8, 4), "float16"),
    dW: T.Buffer((6, 3, 3, 4), "float16"),
):
    dConv = T.alloc_buffer((2, 4, 4, 6), "float16")
    dX_1 = T.alloc_buffer((2, 8, 8, 4), "float32")
    dW_1 = T.alloc_buffer((6, 3, 3, 4), "float32")
    for i, j, l, m in T.grid(2, 4, 4, 6):
        with T.block("dConv"):
            vi, vj, vl, vm = T.axis.remap("SSSS", [i, j, l, m])
            dConv[vi, vj, vl, vm] = T.if_then_else(Y[vi, vj, vl, vm] > 0.0, dY[vi, vj, vl, vm], T.float16(0))
    for i, j, l, m, k, r, s in T.grid(2, 8, 8, 4, 3, 3, 6):
        with T.block("dX_1"):
            vi, vj, vl, vm, vk, vr, vs = T.axis.remap("SSSSRRR", [i, j, l, m, k, r, s])
            with T.init():
                dX_1[vi, vj, vl, vm] = 0.0
            dX_1[vi, vj, vl, vm] = dX_1[vi, vj, vl, vm] + T.Cast("float32", T.if_then_else(vj - vk + 1 >= 0 and vj - vk + 1 < 8 and vl - vr + 1 >= 0 and vl - vr + 1 < 8 and (vj - vk + 1) % 2 == 0 and (vl - vr + 1) % 2 == 0, dConv[vi, (vj - vk + 1) // 2, (vl - vr + 1) // 2, vs], T.float16(0))) * T.Cast("float32", W[vs, vk, vr, vm])
    for i, j, l, m in T.grid(2, 8, 8, 4):
        with T.block("dX"):
            vi, vj, vl, vm = T.axis.remap("SSSS", [i, j, l, m])
            dX[vi, vj, vl, vm] = T.Cast("float16", dX_1[vi, vj, vl, vm])
    for i, j, l, m, k, r, s in T.grid(6, 3, 3, 4, 2, 4, 4):
        with T.block("dW_1"):
            vi, vj, vl, vm, vk, vr, vs = T.axis.remap("SSSSRRR", [i, j, l, m, k, r, s])
            with T.init():
                dW_1[vi, vj, vl, vm] = 0.0
            dW_1[vi, vj, vl, vm] = dW_1[vi, vj, vl, vm] + T.Cast("float32", dConv[vk, vr, vs, vi]) * T.Cast("float32", T.if_then_else(1 <= vr * 2 + vj and 1 <= vs * 2 + vl, X[vk, vr * 2 + vj - 1, vs * 2 + vl - 1, vm], T.float16(0)))
    for i, j, l, m in T.grid(6, 3, 3, 4):
        with T.block("dW"):
            vi, vj, vl, vm = T.axis.remap("SSSS", [i, j, l, m])
            dW[vi, vj, vl, vm] = T.Cast("float16", dW_1[vi, vj, vl, vm])
