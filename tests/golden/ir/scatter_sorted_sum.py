# A float sum is sorted by key, and long segments are cut into pieces.
# rules: [Scatter(), Segmented(RowPlan(2, 8, 4, "stream", chunk=8))]
# unproved: loaded from data
@T.prim_func
def gradient(Ids: T.Buffer((40,), "int32"), G: T.Buffer((40, 8)), D: T.Buffer((4, 8))):
    for r, j in T.grid(4, 8):
        D[r, j] = 0.0
    for i, j in T.grid(40, 8):
        D[Ids[i], j] += G[i, j]


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def gradient(Ids: T.Buffer((40,), "int32"), G: T.Buffer((40, 8), "float32"), D: T.Buffer((4, 8), "float32")):
    T.func_attr({"tir.is_scheduled": True})
    D_1_rank_local = T.alloc_buffer((40,), "int32", scope="local")
    D_1_pairs = T.alloc_buffer((40,), "uint64")
    D_1_offsets = T.alloc_buffer((5,), "int32")
    D_1_owner = T.alloc_buffer((5,), "int32")
    D_piece = T.alloc_buffer((5, 8), "float32")
    D_pieces = T.alloc_buffer((5, 8), "float32")
    D_piece_total_local = T.alloc_buffer((5, 8), "float32", scope="local")
    D_pieces_total_local = T.alloc_buffer((5, 8), "float32", scope="local")
    D_total_local = T.alloc_buffer((4, 8), "float32", scope="local")
    D_part_local = T.alloc_buffer((4, 8, 2), "float32", scope="local")
    for tile in T.thread_binding(5, thread="blockIdx.x"):
        for turn in T.serial(1, annotations={"unroll_factor": 4}):
            for thread in T.thread_binding(128, thread="threadIdx.x"):
                for item in T.unroll(8):
                    for element in T.vectorized(1):
                        with T.block("D_1_rank"):
                            vitem = T.axis.spatial(40, tile * 8 + item)
                            vother = T.axis.reduce(40, thread)
                            T.where(thread < 40)
                            with T.init():
                                D_1_rank_local[vitem] = 0
                            D_1_rank_local[vitem] = D_1_rank_local[vitem] + T.Cast("int32", Ids[vother] < Ids[vitem] + T.Cast("int32", vother < vitem))
        for item in T.unroll(8):
            with T.block("D_1_move"):
                vitem = T.axis.spatial(40, tile * 8 + item)
                place: T.int32 = D_1_rank_local[vitem]
                D_1_pairs[T.distinct(place)] = (T.Cast("uint64", T.Cast("uint32", Ids[vitem])) << 32) | T.Cast("uint64", T.Cast("uint32", vitem))
    for tile in T.thread_binding(1, thread="blockIdx.x"):
        for thread in T.thread_binding(128, thread="threadIdx.x"):
            with T.block("D_1_offsets"):
                vat = T.axis.spatial(5, thread)
                T.where(thread < 5)
                least: T.int32 = vat
                found = T.alloc_buffer((), "int32", scope="local")
                found[()] = 0
                for level in range(2):
                    stride: T.int32 = 1 << ((1 - level) * 3)
                    passed = T.alloc_buffer((), "int32", scope="local")
                    passed[()] = 0
                    for probe in T.unroll(7):
                        passed[()] = passed[()] + T.Cast("int32", T.Cast("int32", D_1_pairs[T.min(found[()] + (probe + 1) * stride, 40) - 1] >> 32) < least)
                    found[()] = T.min(found[()] + passed[()] * stride, 40)
                D_1_offsets[vat] = found[()]
    for tile in T.thread_binding(1, thread="blockIdx.x"):
        for thread in T.thread_binding(128, thread="threadIdx.x"):
            with T.block("D_1_search"):
                vslot = T.axis.spatial(5, thread)
                T.where(thread < 5)
                found = T.alloc_buffer((), "int32", scope="local")
                found[()] = 0
                for level in range(1):
                    stride: T.int32 = 1 << (-level * 3)
                    passed = T.alloc_buffer((), "int32", scope="local")
                    passed[()] = 0
                    for probe in T.unroll(7):
                        passed[()] = passed[()] + T.Cast("int32", D_1_offsets[T.min(found[()] + (probe + 1) * stride, 4) - 1] >> 3 <= vslot)
                    found[()] = T.min(found[()] + passed[()] * stride, 4)
                last: T.int32 = found[()] - 1
                D_1_owner[vslot] = T.if_then_else(last >= 0 and D_1_offsets[last] >> 3 <= vslot and vslot < (D_1_offsets[last] >> 3) + ((D_1_offsets[last + 1] - D_1_offsets[last]) >> 3), last, -1)
    for tile in T.thread_binding(1, thread="blockIdx.x"):
        for team in T.thread_binding(128, thread="threadIdx.x"):
            for element in T.vectorized(4):
                with T.block("D_1_piece_start"):
                    vslot = T.axis.spatial(5, team // 2)
                    vj = T.axis.spatial(8, team % 2 * 4 + element)
                    T.where(team < 10)
                    D_piece_total_local[vslot, vj] = 0.0
        for team in T.thread_binding(128, thread="threadIdx.x"):
            if team < 10:
                for step in T.serial(T.if_then_else(D_1_owner[(tile * 128 + team) // 2] >= 0, 8, 0), annotations={"unroll_factor": 8}):
                    for element in T.vectorized(4):
                        with T.block("D_1_piece_steps"):
                            vslot = T.axis.spatial(5, team // 2)
                            vj = T.axis.spatial(8, team % 2 * 4 + element)
                            vstep = T.axis.opaque(T.if_then_else(D_1_owner[(tile * 128 + team) // 2] >= 0, 8, 0), step)
                            D_piece_total_local[vslot, vj] = D_piece_total_local[vslot, vj] + G[T.Cast("int32", D_1_pairs[D_1_offsets[D_1_owner[vslot]] + (vstep + (vslot - (D_1_offsets[D_1_owner[vslot]] >> 3)) * 8)]), vj]
        for team in T.thread_binding(128, thread="threadIdx.x"):
            for element in T.vectorized(4):
                with T.block("D_1_piece"):
                    vslot = T.axis.spatial(5, team // 2)
                    vj = T.axis.spatial(8, team % 2 * 4 + element)
                    T.where(team < 10)
                    if D_1_owner[vslot] >= 0:
                        D_piece[vslot, vj] = D_piece_total_local[vslot, vj]
    for tile in T.thread_binding(1, thread="blockIdx.x"):
        for team in T.thread_binding(128, thread="threadIdx.x"):
            for element in T.vectorized(4):
                with T.block("D_1_pieces_start"):
                    vslot = T.axis.spatial(5, team // 2)
                    vj = T.axis.spatial(8, team % 2 * 4 + element)
                    T.where(team < 10)
                    D_pieces_total_local[vslot, vj] = 0.0
        for team in T.thread_binding(128, thread="threadIdx.x"):
            if team < 10:
                for step in T.serial(T.if_then_else(D_1_owner[(tile * 128 + team) // 2] >= 0 and (tile * 128 + team) // 2 - (D_1_offsets[D_1_owner[(tile * 128 + team) // 2]] >> 3) == 0 and (D_1_offsets[D_1_owner[(tile * 128 + team) // 2] + 1] - D_1_offsets[D_1_owner[(tile * 128 + team) // 2]]) >> 3 > 0 and D_1_offsets[D_1_owner[(tile * 128 + team) // 2]] >> 3 >= 0 and D_1_offsets[D_1_owner[(tile * 128 + team) // 2]] >> 3 <= 5 - ((D_1_offsets[D_1_owner[(tile * 128 + team) // 2] + 1] - D_1_offsets[D_1_owner[(tile * 128 + team) // 2]]) >> 3) and D_1_owner[D_1_offsets[D_1_owner[(tile * 128 + team) // 2]] >> 3] == D_1_owner[(tile * 128 + team) // 2] and D_1_owner[(D_1_offsets[D_1_owner[(tile * 128 + team) // 2]] >> 3) + ((D_1_offsets[D_1_owner[(tile * 128 + team) // 2] + 1] - D_1_offsets[D_1_owner[(tile * 128 + team) // 2]]) >> 3) - 1] == D_1_owner[(tile * 128 + team) // 2], ((D_1_offsets[D_1_owner[(tile * 128 + team) // 2] + 1] - D_1_offsets[D_1_owner[(tile * 128 + team) // 2]]) >> 3) - ((tile * 128 + team) // 2 - (D_1_offsets[D_1_owner[(tile * 128 + team) // 2]] >> 3)), 0), annotations={"unroll_factor": 8}):
                    for element in T.vectorized(4):
                        with T.block("D_1_pieces_steps"):
                            vslot = T.axis.spatial(5, team // 2)
                            vj = T.axis.spatial(8, team % 2 * 4 + element)
                            vstep = T.axis.opaque(T.if_then_else(D_1_owner[(tile * 128 + team) // 2] >= 0 and (tile * 128 + team) // 2 - (D_1_offsets[D_1_owner[(tile * 128 + team) // 2]] >> 3) == 0 and (D_1_offsets[D_1_owner[(tile * 128 + team) // 2] + 1] - D_1_offsets[D_1_owner[(tile * 128 + team) // 2]]) >> 3 > 0 and D_1_offsets[D_1_owner[(tile * 128 + team) // 2]] >> 3 >= 0 and D_1_offsets[D_1_owner[(tile * 128 + team) // 2]] >> 3 <= 5 - ((D_1_offsets[D_1_owner[(tile * 128 + team) // 2] + 1] - D_1_offsets[D_1_owner[(tile * 128 + team) // 2]]) >> 3) and D_1_owner[D_1_offsets[D_1_owner[(tile * 128 + team) // 2]] >> 3] == D_1_owner[(tile * 128 + team) // 2] and D_1_owner[(D_1_offsets[D_1_owner[(tile * 128 + team) // 2]] >> 3) + ((D_1_offsets[D_1_owner[(tile * 128 + team) // 2] + 1] - D_1_offsets[D_1_owner[(tile * 128 + team) // 2]]) >> 3) - 1] == D_1_owner[(tile * 128 + team) // 2], ((D_1_offsets[D_1_owner[(tile * 128 + team) // 2] + 1] - D_1_offsets[D_1_owner[(tile * 128 + team) // 2]]) >> 3) - ((tile * 128 + team) // 2 - (D_1_offsets[D_1_owner[(tile * 128 + team) // 2]] >> 3)), 0), step)
                            D_pieces_total_local[vslot, vj] = D_pieces_total_local[vslot, vj] + D_piece[vslot + vstep, vj]
        for team in T.thread_binding(128, thread="threadIdx.x"):
            for element in T.vectorized(4):
                with T.block("D_1_pieces"):
                    vslot = T.axis.spatial(5, team // 2)
                    vj = T.axis.spatial(8, team % 2 * 4 + element)
                    T.where(team < 10)
                    if D_1_owner[vslot] >= 0 and vslot - (D_1_offsets[D_1_owner[vslot]] >> 3) == 0 and (D_1_offsets[D_1_owner[vslot] + 1] - D_1_offsets[D_1_owner[vslot]]) >> 3 > 0 and D_1_offsets[D_1_owner[vslot]] >> 3 >= 0 and D_1_offsets[D_1_owner[vslot]] >> 3 <= 5 - ((D_1_offsets[D_1_owner[vslot] + 1] - D_1_offsets[D_1_owner[vslot]]) >> 3) and D_1_owner[D_1_offsets[D_1_owner[vslot]] >> 3] == D_1_owner[vslot] and D_1_owner[(D_1_offsets[D_1_owner[vslot]] >> 3) + ((D_1_offsets[D_1_owner[vslot] + 1] - D_1_offsets[D_1_owner[vslot]]) >> 3) - 1] == D_1_owner[vslot]:
                        D_pieces[vslot, vj] = D_pieces_total_local[vslot, vj]
    for tile in T.thread_binding(1, thread="blockIdx.x"):
        for team in T.thread_binding(8, thread="threadIdx.x"):
            for way in T.thread_binding(2, thread="threadIdx.y"):
                for element in T.vectorized(4):
                    with T.block("D_1_start"):
                        vkey = T.axis.spatial(4, team // 2)
                        vj = T.axis.spatial(8, team % 2 * 4 + element)
                        vway = T.axis.spatial(2, way)
                        D_part_local[vkey, vj, vway] = 0.0
        for team in T.thread_binding(8, thread="threadIdx.x"):
            for way in T.thread_binding(2, thread="threadIdx.y"):
                for step in T.serial((D_1_offsets[(tile * 8 + team) // 2 + 1] - D_1_offsets[(tile * 8 + team) // 2] - T.if_then_else((D_1_offsets[(tile * 8 + team) // 2 + 1] - D_1_offsets[(tile * 8 + team) // 2]) >> 3 > 0 and D_1_offsets[(tile * 8 + team) // 2] >> 3 >= 0 and D_1_offsets[(tile * 8 + team) // 2] >> 3 <= 5 - ((D_1_offsets[(tile * 8 + team) // 2 + 1] - D_1_offsets[(tile * 8 + team) // 2]) >> 3) and D_1_owner[D_1_offsets[(tile * 8 + team) // 2] >> 3] == (tile * 8 + team) // 2 and D_1_owner[(D_1_offsets[(tile * 8 + team) // 2] >> 3) + ((D_1_offsets[(tile * 8 + team) // 2 + 1] - D_1_offsets[(tile * 8 + team) // 2]) >> 3) - 1] == (tile * 8 + team) // 2, ((D_1_offsets[(tile * 8 + team) // 2 + 1] - D_1_offsets[(tile * 8 + team) // 2]) >> 3) * 8, 0) - way + 1) // 2, annotations={"unroll_factor": 1}):
                    for element in T.vectorized(4):
                        with T.block("D_1_steps"):
                            vkey = T.axis.spatial(4, team // 2)
                            vj = T.axis.spatial(8, team % 2 * 4 + element)
                            vway = T.axis.spatial(2, way)
                            vstep = T.axis.opaque((D_1_offsets[(tile * 8 + team) // 2 + 1] - D_1_offsets[(tile * 8 + team) // 2] - T.if_then_else((D_1_offsets[(tile * 8 + team) // 2 + 1] - D_1_offsets[(tile * 8 + team) // 2]) >> 3 > 0 and D_1_offsets[(tile * 8 + team) // 2] >> 3 >= 0 and D_1_offsets[(tile * 8 + team) // 2] >> 3 <= 5 - ((D_1_offsets[(tile * 8 + team) // 2 + 1] - D_1_offsets[(tile * 8 + team) // 2]) >> 3) and D_1_owner[D_1_offsets[(tile * 8 + team) // 2] >> 3] == (tile * 8 + team) // 2 and D_1_owner[(D_1_offsets[(tile * 8 + team) // 2] >> 3) + ((D_1_offsets[(tile * 8 + team) // 2 + 1] - D_1_offsets[(tile * 8 + team) // 2]) >> 3) - 1] == (tile * 8 + team) // 2, ((D_1_offsets[(tile * 8 + team) // 2 + 1] - D_1_offsets[(tile * 8 + team) // 2]) >> 3) * 8, 0) - way + 1) // 2, step)
                            D_part_local[vkey, vj, vway] = D_part_local[vkey, vj, vway] + G[T.Cast("int32", D_1_pairs[D_1_offsets[vkey] + (vstep * 2 + vway + T.if_then_else((D_1_offsets[vkey + 1] - D_1_offsets[vkey]) >> 3 > 0 and D_1_offsets[vkey] >> 3 >= 0 and D_1_offsets[vkey] >> 3 <= 5 - ((D_1_offsets[vkey + 1] - D_1_offsets[vkey]) >> 3) and D_1_owner[D_1_offsets[vkey] >> 3] == vkey and D_1_owner[(D_1_offsets[vkey] >> 3) + ((D_1_offsets[vkey + 1] - D_1_offsets[vkey]) >> 3) - 1] == vkey, ((D_1_offsets[vkey + 1] - D_1_offsets[vkey]) >> 3) * 8, 0))]), vj]
        for team in T.thread_binding(8, thread="threadIdx.x"):
            for way in T.thread_binding(2, thread="threadIdx.y"):
                for element in T.vectorized(4):
                    with T.block("D_1_combine"):
                        vkey = T.axis.spatial(4, team // 2)
                        vj = T.axis.spatial(8, team % 2 * 4 + element)
                        vway = T.axis.reduce(2, way)
                        with T.init():
                            D_total_local[vkey, vj] = T.if_then_else((D_1_offsets[vkey + 1] - D_1_offsets[vkey]) >> 3 > 0 and D_1_offsets[vkey] >> 3 >= 0 and D_1_offsets[vkey] >> 3 <= 5 - ((D_1_offsets[vkey + 1] - D_1_offsets[vkey]) >> 3) and D_1_owner[D_1_offsets[vkey] >> 3] == vkey and D_1_owner[(D_1_offsets[vkey] >> 3) + ((D_1_offsets[vkey + 1] - D_1_offsets[vkey]) >> 3) - 1] == vkey, 0.0 + D_pieces[D_1_offsets[vkey] >> 3, vj], 0.0)
                        D_total_local[vkey, vj] = D_total_local[vkey, vj] + D_part_local[vkey, vj, vway]
        for team in T.thread_binding(8, thread="threadIdx.x"):
            for element in T.vectorized(4):
                with T.block("D_1"):
                    vkey = T.axis.spatial(4, team // 2)
                    vj = T.axis.spatial(8, team % 2 * 4 + element)
                    D[vkey, vj] = D_total_local[vkey, vj]
