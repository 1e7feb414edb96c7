# Each row looks up its group; the loops as written run only if the groups are out of order.
# rules: None
# unproved: loaded from data
@T.prim_func
def scale(X: T.Buffer((6, 8)), Scale: T.Buffer((3,)), Start: T.Buffer((4,), "int32"), Y: T.Buffer((6, 8))):
    for g in range(3):
        for i in range(Start[g], Start[g + 1]):
            for j in range(8):
                Y[i, j] = X[i, j] * Scale[g]


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def scale(
    X: T.Buffer((6, 8), "float32"),
    Scale: T.Buffer((3,), "float32"),
    Start: T.Buffer((4,), "int32"),
    Y: T.Buffer((6, 8), "float32"),
):
    T.func_attr({"tir.is_scheduled": True})
    Y_in_order = T.alloc_buffer((), "bool")
    Y_group = T.alloc_buffer((6,), "int32")
    Start_local = T.alloc_buffer((1, 3), "int32", scope="local")
    Start_local_1 = T.alloc_buffer((1, 3), "int32", scope="local")
    X_local = T.alloc_buffer((48,), "float32", scope="local")
    for tile in T.thread_binding(1, thread="blockIdx.x"):
        for thread in T.thread_binding(4, thread="threadIdx.x"):
            with T.block("Start_local"):
                v0 = T.axis.spatial(1, tile)
                v1 = T.axis.spatial(3, thread)
                T.where(thread < 3)
                Start_local[0, v1] = Start[v1]
        for thread in T.thread_binding(4, thread="threadIdx.x"):
            with T.block("Start_local_1"):
                v0 = T.axis.spatial(1, tile)
                v1 = T.axis.spatial(3, thread)
                T.where(thread < 3)
                Start_local_1[0, v1] = Start[v1 + 1]
        for thread in T.thread_binding(4, thread="threadIdx.x"):
            with T.block("Y_in_order"):
                v0 = T.axis.spatial(1, tile)
                v1 = T.axis.reduce(3, thread)
                T.where(thread < 3)
                with T.init():
                    Y_in_order[()] = T.bool(True)
                Y_in_order[()] = Y_in_order[()] and Start_local[v0, v1] >= T.int64(0) and Start_local[v0, v1] <= T.Cast("int64", Start_local[v0, v1]) + (Start_local_1[v0, v1] - Start_local[v0, v1]) and T.Cast("int64", Start_local[v0, v1]) + (Start_local_1[v0, v1] - Start_local[v0, v1]) <= T.if_then_else(v1 + 1 < 3, Start_local_1[v0, v1], T.int64(6))
    for tile in T.thread_binding(1, thread="blockIdx.x"):
        for thread in T.thread_binding(256, thread="threadIdx.x"):
            if thread < 8:
                for g in range(T.if_then_else(Y_in_order[()], 0, 3)):
                    for i in range(Start[g + 1] - Start[g]):
                        with T.block("Y"):
                            vg = T.axis.spatial(3, g)
                            vi = T.axis.spatial(Start[g + 1] - Start[g], i)
                            vj = T.axis.spatial(8, thread)
                            Y[vi + Start[vg], vj] = X[vi + Start[vg], vj] * Scale[vg]
    for tile in T.thread_binding(1, thread="blockIdx.x"):
        for thread in T.thread_binding(128, thread="threadIdx.x"):
            with T.block("Y_search"):
                vrow = T.axis.spatial(6, thread)
                T.where(thread < 6)
                found = T.alloc_buffer((), "int32", scope="local")
                found[()] = 0
                for level in range(1):
                    stride: T.int32 = 1 << (-level * 3)
                    passed = T.alloc_buffer((), "int32", scope="local")
                    passed[()] = 0
                    for probe in T.unroll(7):
                        passed[()] = passed[()] + T.Cast("int32", T.Cast("int64", Start[T.min(found[()] + (probe + 1) * stride, 3) - 1]) <= vrow)
                    found[()] = T.min(found[()] + passed[()] * stride, 3)
                last: T.int32 = found[()] - 1
                Y_group[vrow] = T.if_then_else(Y_in_order[()] and last >= 0 and vrow < T.Cast("int64", Start[last]) + (Start[last + 1] - Start[last]), last, -1)
    for tile in T.thread_binding(1, thread="blockIdx.x"):
        for team in T.thread_binding(256, thread="threadIdx.x"):
            for element in T.vectorized(4):
                with T.block("X_local"):
                    v0 = T.axis.spatial(48, team * 4 + element)
                    T.where(team * 4 < 48)
                    X_local[v0] = X[v0 // 8, v0 % 8]
        for team in T.thread_binding(256, thread="threadIdx.x"):
            for element in T.vectorized(4):
                with T.block("Y_1"):
                    v0 = T.axis.spatial(48, team * 4 + element)
                    T.where(team * 4 < 48)
                    if Y_group[v0 // 8] >= 0:
                        Y[v0 // 8, v0 % 8] = X_local[v0] * Scale[Y_group[v0 // 8]]
