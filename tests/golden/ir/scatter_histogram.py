# Each block counts in shared memory, and adds its counts with atomics.
# rules: [Scatter(ScatterPlan("shared", blocks=2)), Elementwise()]
@T.prim_func
def histogram(X: T.Buffer((5000,), "int32"), Counts: T.Buffer((16,), "int32")):
    for b in range(16):
        Counts[b] = 0
    for i in range(5000):
        if X[i] >= 0 and X[i] < 16:
            Counts[X[i]] += 1


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def histogram(X: T.Buffer((5000,), "int32"), Counts: T.Buffer((16,), "int32")):
    T.func_attr({"tir.is_scheduled": True})
    for tile in T.thread_binding(1, thread="blockIdx.x"):
        for team in T.thread_binding(256, thread="threadIdx.x"):
            for element in T.vectorized(4):
                with T.block("Counts"):
                    v0 = T.axis.spatial(16, team * 4 + element)
                    T.where(team * 4 < 16)
                    Counts[v0] = 0
    for tile in T.thread_binding(2, thread="blockIdx.x"):
        Counts_shared = T.alloc_buffer((16,), "int32", scope="shared")
        for step in range(1):
            for thread in T.thread_binding(1024, thread="threadIdx.x"):
                with T.block("Counts_1_clear"):
                    velement = T.axis.spatial(16, thread)
                    T.where(thread < 16)
                    Counts_shared[velement] = 0
        for turn in range(3):
            for thread in T.thread_binding(1024, thread="threadIdx.x"):
                for element in T.vectorized(1):
                    with T.block("Counts_1"):
                        vi = T.axis.spatial(5000, turn * 2048 + tile * 1024 + thread)
                        T.where(turn * 2048 + tile * 1024 + thread < 5000)
                        T.block_attr({"atomic": 1})
                        if X[vi] >= 0 and X[vi] < 16:
                            Counts_shared[X[vi]] = Counts_shared[X[vi]] + 1
        for step in range(1):
            for thread in T.thread_binding(1024, thread="threadIdx.x"):
                with T.block("Counts_1_flush"):
                    velement = T.axis.opaque(16, thread)
                    T.where(thread < 16)
                    T.block_attr({"atomic": 1})
                    if Counts_shared[velement] != 0:
                        Counts[velement] = Counts[velement] + Counts_shared[velement]
