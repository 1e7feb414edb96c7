@T.prim_func
def embedding(Ids_handle: T.handle, Table_handle: T.handle, Y_handle: T.handle):
    tokens = T.int64()
    vocabulary = T.int64()
    width = T.int64()
    Ids = T.match_buffer(Ids_handle, (tokens,), "int64")
    Table = T.match_buffer(Table_handle, (vocabulary, width), "float32")
    Y = T.match_buffer(Y_handle, (tokens, width), "float32")
    for i, j in T.grid(tokens, width):
        with T.block("gather"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = T.if_then_else(0 <= Ids[vi] and Ids[vi] < vocabulary, Table[Ids[vi], vj], 0.0)


# ---- backward; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def embedding_backward(
    Ids_handle: T.handle,
    Table_handle: T.handle,
    dY_handle: T.handle,
    dTable_handle: T.handle,
):
    tokens = T.int64()
    vocabulary = T.int64()
    width = T.int64()
    Ids = T.match_buffer(Ids_handle, (tokens,), "int64")
    Table = T.match_buffer(Table_handle, (vocabulary, width), "float32")
    dY = T.match_buffer(dY_handle, (tokens, width), "float32")
    dTable = T.match_buffer(dTable_handle, (vocabulary, width), "float32")
    for i, j in T.grid(vocabulary, width):
        with T.block("dTable"):
            vi, vj = T.axis.remap("SS", [i, j])
            dTable[vi, vj] = 0.0
    for k, r in T.grid(tokens, width):
        if 0 <= Ids[k] and Ids[k] < vocabulary:
            dTable[Ids[k], r] = dTable[Ids[k], r] + dY[k, r]
