# Three blocks take the rows in turn, and each leaves partial column sums for a second kernel.
# rules: [Reduction(RowPlan(4, 8)), GeneralReduction(RowPlan(8, 4, 4, blocks=3))]
@T.prim_func
def rows_and_columns(X: T.Buffer((48, 32), "float32"), Row: T.Buffer((48,), "float32"), Column: T.Buffer((32,), "float32")):
    for i, j in T.grid(48, 32):
        with T.block("row"):
            vi, vj = T.axis.remap("SR", [i, j])
            with T.init():
                Row[vi] = 0.0
            Row[vi] += X[vi, vj]
    for j, i in T.grid(32, 48):
        with T.block("column"):
            vj, vi = T.axis.remap("SR", [j, i])
            with T.init():
                Column[vj] = 0.0
            Column[vj] += X[vi, vj]


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def rows_and_columns(
    X: T.Buffer((48, 32), "float32"),
    Row: T.Buffer((48,), "float32"),
    Column: T.Buffer((32,), "float32"),
):
    T.func_attr({"tir.is_scheduled": True})
    X_local = T.alloc_buffer((48, 32), "float32", scope="local")
    Column_rf = T.alloc_buffer((3, 32), "float32")
    Column_rf_rf_shared = T.alloc_buffer((4, 32, 3), "float32", scope="shared")
    Column_rf_local = T.alloc_buffer((3, 32), "float32", scope="local")
    for tile in T.thread_binding(3, thread="blockIdx.x"):
        for lap in T.serial(4, annotations={"unroll_factor": 1}):
            for team in T.thread_binding(4, thread="threadIdx.y"):
                for thread in T.thread_binding(8, thread="threadIdx.x"):
                    for element in T.vectorized(4):
                        with T.block("X_local"):
                            v0 = T.axis.spatial(48, lap * 12 + tile * 4 + team)
                            v1 = T.axis.spatial(32, thread * 4 + element)
                            X_local[v0, v1] = X[v0, v1]
            for team in T.thread_binding(4, thread="threadIdx.y"):
                for thread in T.thread_binding(8, thread="threadIdx.x"):
                    for element in T.vectorized(4):
                        with T.block("column_rf_rf"):
                            v1 = T.axis.spatial(32, thread * 4 + element)
                            vtile, vlap, vteam = T.axis.remap("SRS", [tile, lap, team])
                            with T.init():
                                Column_rf_rf_shared[vteam, v1, vtile] = 0.0
                            Column_rf_rf_shared[vteam, v1, vtile] = Column_rf_rf_shared[vteam, v1, vtile] + X_local[vlap * 12 + vtile * 4 + vteam, v1]
            for team in T.thread_binding(4, thread="threadIdx.y"):
                for thread in T.thread_binding(8, thread="threadIdx.x"):
                    for element in T.vectorized(4):
                        with T.block("row"):
                            v0 = T.axis.spatial(48, lap * 12 + tile * 4 + team)
                            v1 = T.axis.reduce(32, thread * 4 + element)
                            with T.init():
                                Row[v0] = 0.0
                            Row[v0] = Row[v0] + X_local[v0, v1]
        for step in T.unroll(1):
            for team in T.thread_binding(4, thread="threadIdx.y"):
                for thread in T.thread_binding(8, thread="threadIdx.x"):
                    for team_1 in T.unroll(4):
                        with T.block("column_rf"):
                            vteam = T.axis.reduce(4, team_1)
                            v1 = T.axis.spatial(32, team * 8 + thread)
                            vtile = T.axis.spatial(3, tile)
                            with T.init():
                                Column_rf[vtile, v1] = 0.0
                            Column_rf[vtile, v1] = Column_rf[vtile, v1] + Column_rf_rf_shared[vteam, v1, vtile]
    for tile in T.thread_binding(4, thread="blockIdx.x"):
        for team in T.thread_binding(8, thread="threadIdx.x"):
            for thread in T.thread_binding(4, thread="threadIdx.y"):
                with T.block("Column_rf_local"):
                    v0 = T.axis.spatial(3, thread)
                    v1 = T.axis.spatial(32, tile * 8 + team)
                    T.where(thread < 3)
                    Column_rf_local[v0, v1] = Column_rf[v0, v1]
        for team in T.thread_binding(8, thread="threadIdx.x"):
            for thread in T.thread_binding(4, thread="threadIdx.y"):
                with T.block("column"):
                    v0 = T.axis.reduce(3, thread)
                    v1 = T.axis.spatial(32, tile * 8 + team)
                    T.where(thread < 3)
                    with T.init():
                        Column[v1] = 0.0
                    Column[v1] = Column[v1] + Column_rf_local[v0, v1]
