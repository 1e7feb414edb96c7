# A tile is turned in padded shared memory.
# rules: None
@T.prim_func
def transpose(X: T.Buffer((72, 136), "float16"), Y: T.Buffer((136, 72), "float16")):
    for j, i in T.grid(136, 72):
        with T.block("transpose"):
            vj, vi = T.axis.remap("SS", [j, i])
            Y[vj, vi] = X[vi, vj]


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def transpose(X: T.Buffer((72, 136), "float16"), Y: T.Buffer((136, 72), "float16")):
    T.func_attr({"tir.is_scheduled": True})
    X_shared = T.alloc_buffer((1, 72, 136), "float16", scope="shared")
    for tile in T.thread_binding(6, thread="blockIdx.x"):
        for line in T.thread_binding(64, thread="threadIdx.y", annotations={"shared_padding": 4}):
            for side in T.thread_binding(4, thread="threadIdx.x"):
                for step in T.unroll(1):
                    for part in T.unroll(2):
                        for element in T.vectorized(8):
                            with T.block("X_shared"):
                                v0 = T.axis.spatial(1, tile // 6)
                                v1 = T.axis.spatial(72, tile // 3 * 64 + line)
                                v2 = T.axis.spatial(136, tile % 3 * 64 + part * 32 + side * 8 + element)
                                T.where(tile % 3 * 64 + part * 32 + side * 8 < 136 and tile // 3 * 64 + line < 72)
                                X_shared[0, v1, v2] = X[v1, v2]
        for line in T.thread_binding(64, thread="threadIdx.y"):
            for side in T.thread_binding(4, thread="threadIdx.x"):
                for step in T.unroll(1):
                    for part in T.unroll(2):
                        for element in T.vectorized(8):
                            with T.block("transpose"):
                                v0 = T.axis.spatial(1, tile // 6)
                                v1 = T.axis.spatial(72, tile // 3 * 64 + part * 32 + side * 8 + element)
                                v2 = T.axis.spatial(136, tile % 3 * 64 + line)
                                T.where(tile % 3 * 64 + line < 136 and tile // 3 * 64 + part * 32 + side * 8 < 72)
                                Y[v2, v1] = X_shared[v0, v1, v2]
