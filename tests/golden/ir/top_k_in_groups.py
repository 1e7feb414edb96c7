# Top-k by insertion, over the best groups of each row.
# rules: [TopK(RowPlan(32, chunk=8)), GeneralReduction()]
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
    group = T.alloc_buffer((2, 32), "float32")
    group_at = T.alloc_buffer((2, 32), "int32")
    chosen_shared = T.alloc_buffer((2, 4), "int32", scope="shared")
    key_local = T.alloc_buffer((2, 32), "float32", scope="local")
    key_at_local = T.alloc_buffer((2, 32), "int32", scope="local")
    best_local = T.alloc_buffer((2,), "float32", scope="local")
    best_at_local = T.alloc_buffer((2,), "int32", scope="local")
    last_local = T.alloc_buffer((2,), "float32", scope="local")
    last_at_local = T.alloc_buffer((2,), "int32", scope="local")
    key_1_local = T.alloc_buffer((2, 32), "float32", scope="local")
    key_at_1_local = T.alloc_buffer((2, 32), "int32", scope="local")
    best_1_local = T.alloc_buffer((2,), "float32", scope="local")
    best_at_1_local = T.alloc_buffer((2,), "int32", scope="local")
    last_1_local = T.alloc_buffer((2,), "float32", scope="local")
    last_at_1_local = T.alloc_buffer((2,), "int32", scope="local")
    group_local = T.alloc_buffer((64,), "float32", scope="local")
    group_at_local = T.alloc_buffer((64,), "int32", scope="local")
    X_local = T.alloc_buffer((64, 8), "float32", scope="local")
    for tile in T.thread_binding(1, thread="blockIdx.x"):
        for team in T.thread_binding(64, thread="threadIdx.y"):
            for thread in T.thread_binding(2, thread="threadIdx.x"):
                for element in T.vectorized(4):
                    with T.block("X_local"):
                        v0 = T.axis.spatial(64, team)
                        v1 = T.axis.spatial(8, thread * 4 + element)
                        X_local[v0, v1] = X[v0 // 32, v0 % 32 * 8 + v1]
        for team in T.thread_binding(64, thread="threadIdx.y"):
            for thread in T.thread_binding(2, thread="threadIdx.x"):
                for element in T.vectorized(4):
                    with T.block("I_1_group"):
                        v0 = T.axis.spatial(64, team)
                        v1 = T.axis.reduce(8, thread * 4 + element)
                        with T.init():
                            group_local[v0] = T.float32("-inf")
                            group_at_local[v0] = 2147483647
                        new_group: T.float32 = T.if_then_else(X_local[v0, v1] > group_local[v0], X_local[v0, v1], group_local[v0])
                        new_group_at: T.int32 = T.if_then_else(X_local[v0, v1] > group_local[v0] or X_local[v0, v1] == group_local[v0] and v0 % 32 * 8 + v1 < group_at_local[v0], v0 % 32 * 8 + v1, group_at_local[v0])
                        group_local[v0] = new_group
                        group_at_local[v0] = new_group_at
        for team in T.thread_binding(64, thread="threadIdx.y"):
            with T.block("group_at_local"):
                v0 = T.axis.spatial(64, team)
                group_at[v0 // 32, v0 % 32] = group_at_local[v0]
        for team in T.thread_binding(64, thread="threadIdx.y"):
            with T.block("group_local"):
                v0 = T.axis.spatial(64, team)
                group[v0 // 32, v0 % 32] = group_local[v0]
    for tile in T.thread_binding(2, thread="blockIdx.x"):
        for thread in T.thread_binding(32, thread="threadIdx.x"):
            with T.block("I_1_groups_values"):
                vrow, vcolumn = T.axis.remap("SS", [tile, thread])
                key_local[vrow, vcolumn] = group[vrow, vcolumn]
        for thread in T.thread_binding(32, thread="threadIdx.x"):
            with T.block("I_1_groups_positions"):
                vrow, vcolumn = T.axis.remap("SS", [tile, thread])
                key_at_local[vrow, vcolumn] = group_at[vrow, vcolumn]
        with T.block("I_1_groups_start"):
            vrow = T.axis.spatial(2, tile)
            last_local[vrow] = T.float32("inf")
            last_at_local[vrow] = -1
        for round in range(4):
            for thread in T.thread_binding(32, thread="threadIdx.x"):
                with T.block("I_1_groups_search"):
                    vrow, vcolumn = T.axis.remap("SR", [tile, thread])
                    with T.init():
                        best_local[vrow] = T.float32("-inf")
                        best_at_local[vrow] = 2147483647
                    x: T.float32 = T.if_then_else(last_local[vrow] > key_local[vrow, vcolumn] or key_local[vrow, vcolumn] == last_local[vrow] and key_at_local[vrow, vcolumn] > last_at_local[vrow], key_local[vrow, vcolumn], T.float32("-inf"))
                    x_1: T.int32 = T.if_then_else(last_local[vrow] > key_local[vrow, vcolumn] or key_local[vrow, vcolumn] == last_local[vrow] and key_at_local[vrow, vcolumn] > last_at_local[vrow], key_at_local[vrow, vcolumn], 2147483647)
                    new_best: T.float32 = T.if_then_else(x > best_local[vrow], x, best_local[vrow])
                    new_best_at: T.int32 = T.if_then_else(x > best_local[vrow] or x == best_local[vrow] and x_1 < best_at_local[vrow], x_1, best_at_local[vrow])
                    best_local[vrow] = new_best
                    best_at_local[vrow] = new_best_at
            with T.block("I_1_groups_keep"):
                vrow = T.axis.spatial(2, tile)
                vround = T.axis.opaque(4, round)
                last_local[vrow] = best_local[vrow]
                last_at_local[vrow] = best_at_local[vrow]
            with T.block("I_1_groups_store"):
                vrow = T.axis.spatial(2, tile)
                vround = T.axis.opaque(4, round)
                chosen_shared[vrow, vround] = T.if_then_else(best_at_local[vrow] >= 0 and best_at_local[vrow] < 256, best_at_local[vrow] // 8, -1)
        for thread in T.thread_binding(32, thread="threadIdx.x"):
            with T.block("I_1_values"):
                vrow, vcolumn = T.axis.remap("SS", [tile, thread])
                position: T.int32 = chosen_shared[vrow, vcolumn // 8] * 8 + vcolumn % 8
                key_1_local[vrow, vcolumn] = T.if_then_else(position >= 0 and position < 256, X[vrow, position], T.float32("-inf"))
        for thread in T.thread_binding(32, thread="threadIdx.x"):
            with T.block("I_1_positions"):
                vrow, vcolumn = T.axis.remap("SS", [tile, thread])
                position: T.int32 = chosen_shared[vrow, vcolumn // 8] * 8 + vcolumn % 8
                key_at_1_local[vrow, vcolumn] = T.if_then_else(position >= 0 and position < 256, position, 2147483647)
        with T.block("I_1_start"):
            vrow = T.axis.spatial(2, tile)
            last_1_local[vrow] = T.float32("inf")
            last_at_1_local[vrow] = -1
        for round in range(4):
            for thread in T.thread_binding(32, thread="threadIdx.x"):
                with T.block("I_1_search"):
                    vrow, vcolumn = T.axis.remap("SR", [tile, thread])
                    with T.init():
                        best_1_local[vrow] = T.float32("-inf")
                        best_at_1_local[vrow] = 2147483647
                    x: T.float32 = T.if_then_else(last_1_local[vrow] > key_1_local[vrow, vcolumn] or key_1_local[vrow, vcolumn] == last_1_local[vrow] and key_at_1_local[vrow, vcolumn] > last_at_1_local[vrow], key_1_local[vrow, vcolumn], T.float32("-inf"))
                    x_1: T.int32 = T.if_then_else(last_1_local[vrow] > key_1_local[vrow, vcolumn] or key_1_local[vrow, vcolumn] == last_1_local[vrow] and key_at_1_local[vrow, vcolumn] > last_at_1_local[vrow], key_at_1_local[vrow, vcolumn], 2147483647)
                    new_best_1: T.float32 = T.if_then_else(x > best_1_local[vrow], x, best_1_local[vrow])
                    new_best_at_1: T.int32 = T.if_then_else(x > best_1_local[vrow] or x == best_1_local[vrow] and x_1 < best_at_1_local[vrow], x_1, best_at_1_local[vrow])
                    best_1_local[vrow] = new_best_1
                    best_at_1_local[vrow] = new_best_at_1
            with T.block("I_1_keep"):
                vrow = T.axis.spatial(2, tile)
                vround = T.axis.opaque(4, round)
                last_1_local[vrow] = best_1_local[vrow]
                last_at_1_local[vrow] = best_at_1_local[vrow]
            with T.block("I_1_store"):
                vrow = T.axis.spatial(2, tile)
                vround = T.axis.opaque(4, round)
                position: T.int32 = best_at_1_local[vrow]
                V[vrow, vround] = T.if_then_else(position >= 0 and position < 256 and best_1_local[vrow] > T.float32("-inf"), best_1_local[vrow], T.float32("-inf"))
                I[vrow, vround] = T.if_then_else(position >= 0 and position < 256 and best_1_local[vrow] > T.float32("-inf"), position, -1)
