# step: sch.unmask_product("dot")
# step: sch.gather_by_sum("pick", "S")
@T.prim_func
def main(A: T.Buffer((6, 3), "float32"), B: T.Buffer((10, 3), "float32"), Y: T.Buffer((6,), "float32")):
    S = T.alloc_buffer((6, 10), "float32")
    for li, lj, lk in T.grid(6, 10, 3):
        with T.block("dot"):
            i, j, k = T.axis.remap("SSR", [li, lj, lk])
            with T.init():
                S[i, j] = 0.0
            if j <= i:
                S[i, j] = S[i, j] + A[i, k] * B[j, k]
    for li in range(6):
        with T.block("pick"):
            i = T.axis.spatial(6, li)
            Y[i] = S[i, i * 3 % 7]


# ---- after the steps; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def main(A: T.Buffer((6, 3), "float32"), B: T.Buffer((10, 3), "float32"), Y: T.Buffer((6,), "float32")):
    S = T.alloc_buffer((6, 10), "float32")
    S_unmasked = T.alloc_buffer((6, 10), "float32")
    S_picked = T.alloc_buffer((6,), "float32")
    for li, lj, lk in T.grid(6, 10, 3):
        with T.block("dot"):
            i, j, k = T.axis.remap("SSR", [li, lj, lk])
            with T.init():
                S_unmasked[i, j] = 0.0
            S_unmasked[i, j] = S_unmasked[i, j] + A[i, k] * B[j, k]
    for i, j in T.grid(6, 10):
        with T.block("dot_mask"):
            i_1, j_1 = T.axis.remap("SS", [i, j])
            S[i_1, j_1] = T.if_then_else(j_1 <= i_1, S_unmasked[i_1, j_1], 0.0)
    for i, j in T.grid(6, 10):
        with T.block("pick_pick"):
            i_1, vj = T.axis.remap("SR", [i, j])
            with T.init():
                S_picked[i_1] = 0.0
            S_picked[i_1] = S_picked[i_1] + T.if_then_else(vj == i_1 * 3 % 7, S[i_1, vj], 0.0)
    for li in range(6):
        with T.block("pick"):
            i = T.axis.spatial(6, li)
            Y[i] = S_picked[i]
