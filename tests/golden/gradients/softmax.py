@T.prim_func
def softmax(X_handle: T.handle, Y_handle: T.handle):
    rows = T.int64()
    length = T.int64()
    X = T.match_buffer(X_handle, (rows, length), "float32")
    Y = T.match_buffer(Y_handle, (rows, length), "float32")
    Max = T.alloc_buffer((rows,), "float32")
    Sum = T.alloc_buffer((rows,), "float32")
    for i, k in T.grid(rows, length):
        with T.block("max"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Max[vi] = T.min_value("float32")
            Max[vi] = T.max(Max[vi], X[vi, vk])
    for i, k in T.grid(rows, length):
        with T.block("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Sum[vi] = 0.0
            Sum[vi] = Sum[vi] + T.exp(X[vi, vk] - Max[vi])
    for i, j in T.grid(rows, length):
        with T.block("normalize"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = T.exp(X[vi, vj] - Max[vi]) / Sum[vi]


# ---- backward; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def softmax_backward(X_handle: T.handle, dY_handle: T.handle, dX_handle: T.handle):
    rows = T.int64()
    length = T.int64()
    X = T.match_buffer(X_handle, (rows, length), "float32")
    dY = T.match_buffer(dY_handle, (rows, length), "float32")
    dX = T.match_buffer(dX_handle, (rows, length), "float32")
    Max = T.alloc_buffer((rows,), "float32")
    Sum = T.alloc_buffer((rows,), "float32")
    dSum = T.alloc_buffer((rows,), "float32")
    dSum_1 = T.alloc_buffer((rows,), "float32")
    for i, k in T.grid(rows, length):
        with T.block("Max"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Max[vi] = T.min_value("float32")
            Max[vi] = T.max(Max[vi], X[vi, vk])
    for i, k in T.grid(rows, length):
        with T.block("Sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Sum[vi] = 0.0
            Sum[vi] = Sum[vi] + T.exp(X[vi, vk] - Max[vi])
    for i, k in T.grid(rows, length):
        with T.block("dSum"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                dSum[vi] = 0.0
            dSum[vi] = dSum[vi] + dY[vi, vk] * T.exp(X[vi, vk] - Max[vi])
    for i in range(rows):
        with T.block("dSum_1"):
            vi = T.axis.spatial(rows, i)
            dSum_1[vi] = -(dSum[vi] / Sum[vi] / Sum[vi])
    for i, j in T.grid(rows, length):
        with T.block("dX"):
            vi, vj = T.axis.remap("SS", [i, j])
            exp: T.float32 = T.exp(X[vi, vj] - Max[vi])
            dX[vi, vj] = dY[vi, vj] * exp / Sum[vi] + dSum_1[vi] * exp
