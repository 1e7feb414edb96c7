# An item stores only if no later one has its slot.
# rules: [Scatter()]
# unproved: loaded from data
@T.prim_func
def append(Slot: T.Buffer((12,), "int32"), New: T.Buffer((12, 64)), Cache: T.Buffer((3, 64))):
    for i, j in T.grid(12, 64):
        Cache[Slot[i], j] = New[i, j]


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def append(
    Slot: T.Buffer((12,), "int32"),
    New: T.Buffer((12, 64), "float32"),
    Cache: T.Buffer((3, 64), "float32"),
):
    T.func_attr({"tir.is_scheduled": True})
    Cache_last_local = T.alloc_buffer((12,), "int32", scope="local")
    for tile in T.thread_binding(12, thread="blockIdx.x"):
        for turn in T.serial(1, annotations={"unroll_factor": 4}):
            for thread in T.thread_binding(128, thread="threadIdx.x"):
                for item in T.unroll(1):
                    for element in T.vectorized(1):
                        with T.block("Cache_last"):
                            vitem = T.axis.spatial(12, tile)
                            vother = T.axis.reduce(12, thread)
                            T.where(thread < 12)
                            with T.init():
                                Cache_last_local[vitem] = -1
                            Cache_last_local[vitem] = T.max(Cache_last_local[vitem], T.if_then_else(Slot[vother] == Slot[vitem], vother, -1))
        for turn in T.serial(1, annotations={"unroll_factor": 4}):
            for thread in T.thread_binding(128, thread="threadIdx.x"):
                for item in T.unroll(1):
                    for element in T.vectorized(4):
                        with T.block("Cache"):
                            vitem = T.axis.spatial(12, tile)
                            vj = T.axis.spatial(64, thread * 4 + element)
                            T.where(thread * 4 < 64)
                            if Cache_last_local[vitem] == vitem:
                                Cache[T.distinct(Slot[vitem]), vj] = New[vitem, vj]
