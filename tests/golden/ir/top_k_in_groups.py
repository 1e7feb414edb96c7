# Top-k by insertion, over the best groups of each row.
# rules: [TopK(RowPlan(64, chunk=16)), GeneralReduction()]
@T.prim_func
def main(X: T.Buffer((2, 256), "float32"), V: T.Buffer((2, 4), "float32"), I: T.Buffer((2, 4), "int32")):
    for i in range(2):
        for r in range(4):
            V[i, r] = T.float32("-inf")
            I[i, r] = -1
        for j in range(256):
            q = T.alloc_buffer((), "int32", scope="local")
            q[()] = 4
            while q[()] > 0 and V[i, q[()] - 1] < X[i, j]:
                if q[()] < 4:
                    V[i, q[()]] = V[i, q[()] - 1]
                    I[i, q[()]] = I[i, q[()] - 1]
                q[()] = q[()] - 1
            if q[()] < 4:
                V[i, q[()]] = X[i, j]
                I[i, q[()]] = j


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def main(X: T.Buffer((2, 256), "float32"), V: T.Buffer((2, 4), "float32"), I: T.Buffer((2, 4), "int32")):
    T.func_attr({"tir.is_scheduled": True})
    group = T.alloc_buffer((2, 16), "float32")
    key_shared = T.alloc_buffer((2, 16), "float32", scope="shared")
    key_at_shared = T.alloc_buffer((2, 16), "int32", scope="shared")
    rank_local = T.alloc_buffer((2, 16), "int32", scope="local")
    chosen_shared = T.alloc_buffer((2, 4), "int32", scope="shared")
    key_1_shared = T.alloc_buffer((2, 64), "float32", scope="shared")
    key_at_1_shared = T.alloc_buffer((2, 64), "int32", scope="shared")
    rank_1_local = T.alloc_buffer((2, 64), "int32", scope="local")
    chosen_1_shared = T.alloc_buffer((2, 4), "int32", scope="shared")
    best_shared = T.alloc_buffer((2, 4), "float32", scope="shared")
    X_local = T.alloc_buffer((32, 16), "float32", scope="local")
    for tile in T.thread_binding(1, thread="blockIdx.x"):
        for team in T.thread_binding(32, thread="threadIdx.y"):
            for thread in T.thread_binding(4, thread="threadIdx.x"):
                for element in T.vectorized(4):
                    with T.block("X_local"):
                        v0 = T.axis.spatial(32, team)
                        v1 = T.axis.spatial(16, thread * 4 + element)
                        X_local[v0, v1] = X[v0 // 16, v0 % 16 * 16 + v1]
        for team in T.thread_binding(32, thread="threadIdx.y"):
            for thread in T.thread_binding(4, thread="threadIdx.x"):
                for element in T.vectorized(4):
                    with T.block("I_1_best_of_16"):
                        v0 = T.axis.spatial(32, team)
                        v1 = T.axis.reduce(16, thread * 4 + element)
                        with T.init():
                            group[v0 // 16, v0 % 16] = T.float32("-inf")
                        group[v0 // 16, v0 % 16] = T.max(group[v0 // 16, v0 % 16], X_local[v0, v1])
    for tile in T.thread_binding(2, thread="blockIdx.x"):
        for turn in T.unroll(1):
            for thread in T.thread_binding(64, thread="threadIdx.x"):
                with T.block("I_1_load_0"):
                    vrow = T.axis.spatial(2, tile)
                    vcolumn = T.axis.spatial(16, thread)
                    T.where(thread < 16)
                    group_1: T.int32 = vcolumn
                    member: T.int32 = group_1
                    key_shared[vrow, vcolumn] = T.max(T.float32("-inf"), T.if_then_else(member >= 0 and member < 16, group[vrow, member], T.float32("-inf")))
                    key_at_shared[vrow, vcolumn] = group_1
        for turn in T.unroll(1):
            for thread in T.thread_binding(64, thread="threadIdx.x"):
                with T.block("I_1_clear_0"):
                    vrow = T.axis.spatial(2, tile)
                    vcolumn = T.axis.spatial(4, thread)
                    T.where(thread < 4)
                    chosen_shared[vrow, vcolumn] = 0
        for turn in T.unroll(1):
            for thread in T.thread_binding(64, thread="threadIdx.x"):
                for step in T.serial(4, annotations={"unroll_factor": 4}):
                    for element in T.vectorized(4):
                        with T.block("I_1_rank_0"):
                            vrow = T.axis.spatial(2, tile)
                            vcolumn = T.axis.spatial(16, thread)
                            vrival = T.axis.reduce(16, step * 4 + element)
                            T.where(thread < 16)
                            with T.init():
                                rank_local[vrow, vcolumn] = 0
                            rank_local[vrow, vcolumn] = rank_local[vrow, vcolumn] + (T.Cast("int32", key_shared[vrow, vrival] > key_shared[vrow, vcolumn]) | (T.Cast("int32", key_shared[vrow, vrival] == key_shared[vrow, vcolumn]) & T.Cast("int32", key_at_shared[vrow, vrival] < key_at_shared[vrow, vcolumn])))
        for turn in T.unroll(1):
            for thread in T.thread_binding(64, thread="threadIdx.x"):
                with T.block("I_1_choose_0"):
                    vrow = T.axis.spatial(2, tile)
                    vcolumn = T.axis.spatial(16, thread)
                    T.where(thread < 16)
                    place: T.int32 = rank_local[vrow, vcolumn]
                    if place >= 0 and place < 4:
                        chosen_shared[vrow, T.distinct(place)] = key_at_shared[vrow, vcolumn]
        for turn in T.unroll(1):
            for thread in T.thread_binding(64, thread="threadIdx.x"):
                with T.block("I_1_load_1"):
                    vrow, vcolumn = T.axis.remap("SS", [tile, thread])
                    group_1: T.int32 = chosen_shared[vrow, vcolumn // 16] * 16 + vcolumn % 16
                    member: T.int32 = group_1
                    key_1_shared[vrow, vcolumn] = T.max(T.float32("-inf"), T.if_then_else(member >= 0 and member < 256, X[vrow, member], T.float32("-inf")))
                    key_at_1_shared[vrow, vcolumn] = group_1
        for turn in T.unroll(1):
            for thread in T.thread_binding(64, thread="threadIdx.x"):
                with T.block("I_1_clear_1"):
                    vrow = T.axis.spatial(2, tile)
                    vcolumn = T.axis.spatial(4, thread)
                    T.where(thread < 4)
                    chosen_1_shared[vrow, vcolumn] = 0
                    best_shared[vrow, vcolumn] = 0.0
        for turn in T.unroll(1):
            for thread in T.thread_binding(64, thread="threadIdx.x"):
                for step in T.serial(16, annotations={"unroll_factor": 4}):
                    for element in T.vectorized(4):
                        with T.block("I_1_rank_1"):
                            vrow, vcolumn = T.axis.remap("SS", [tile, thread])
                            vrival = T.axis.reduce(64, step * 4 + element)
                            with T.init():
                                rank_1_local[vrow, vcolumn] = 0
                            rank_1_local[vrow, vcolumn] = rank_1_local[vrow, vcolumn] + (T.Cast("int32", key_1_shared[vrow, vrival] > key_1_shared[vrow, vcolumn]) | (T.Cast("int32", key_1_shared[vrow, vrival] == key_1_shared[vrow, vcolumn]) & T.Cast("int32", key_at_1_shared[vrow, vrival] < key_at_1_shared[vrow, vcolumn])))
        for turn in T.unroll(1):
            for thread in T.thread_binding(64, thread="threadIdx.x"):
                with T.block("I_1_choose_1"):
                    vrow, vcolumn = T.axis.remap("SS", [tile, thread])
                    place: T.int32 = rank_1_local[vrow, vcolumn]
                    if place >= 0 and place < 4:
                        chosen_1_shared[vrow, T.distinct(place)] = key_at_1_shared[vrow, vcolumn]
                        best_shared[vrow, T.distinct(place)] = key_1_shared[vrow, vcolumn]
        for turn in T.unroll(1):
            for thread in T.thread_binding(64, thread="threadIdx.x"):
                with T.block("I_1_store"):
                    vrow = T.axis.spatial(2, tile)
                    vcolumn = T.axis.opaque(4, thread)
                    T.where(thread < 4)
                    position: T.int32 = chosen_1_shared[vrow, vcolumn]
                    V[vrow, vcolumn] = T.if_then_else(position >= 0 and position < 256 and best_shared[vrow, vcolumn] > T.float32("-inf"), best_shared[vrow, vcolumn], T.float32("-inf"))
                    I[vrow, vcolumn] = T.if_then_else(position >= 0 and position < 256 and best_shared[vrow, vcolumn] > T.float32("-inf"), position, -1)
