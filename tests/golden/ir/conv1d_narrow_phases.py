# A thread takes four pixels of a group. It leaves out the terms that meet the zeros of the stride.
# rules: [Conv2d(DirectPlan(threads=32, vector=2, tile=(4, 1), depth=(3, 2)))]
@T.prim_func
def conv1d_narrow_phases(
    G: T.Buffer((1, 6, 8), "float16"),
    W: T.Buffer((8, 3, 2), "float16"),
    Y: T.Buffer((1, 12, 8), "float32"),
):
    for b_, x_, c_, f_, s_ in T.grid(1, 12, 8, 2, 3):
        with T.block("conv"):
            b, x, c, f, s = T.axis.remap("SSSRR", [b_, x_, c_, f_, s_])
            with T.init():
                Y[b, x, c] = 0.0
            Y[b, x, c] = Y[b, x, c] + T.Cast("float32", T.if_then_else(0 <= x + 1 - s and x + 1 - s < 12 and (x + 1 - s) % 2 == 0, G[b, (x + 1 - s) // 2, c // 2 * 2 + f], T.float16(0))) * T.Cast("float32", W[c // 2 * 2 + f, s, c % 2])


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def conv1d_narrow_phases(
    G: T.Buffer((1, 6, 8), "float16"),
    W: T.Buffer((8, 3, 2), "float16"),
    Y: T.Buffer((1, 12, 8), "float32"),
):
    T.func_attr({"tir.is_scheduled": True})
    G_local = T.alloc_buffer((1, 32, 1, 6, 2), "float16", scope="local")
    W_local = T.alloc_buffer((1, 32, 1, 2, 3, 2), "float16", scope="local")
    Y_local = T.alloc_buffer((1, 32, 4, 2), "float32", scope="local")
    for block in T.thread_binding(1, thread="blockIdx.x"):
        for thread in T.thread_binding(32, thread="threadIdx.x"):
            for ax1 in T.unroll(4):
                for ax3 in T.unroll(2):
                    with T.block("conv_init"):
                        vblock, vthread, vax1, vax3 = T.axis.remap("SSSS", [block, thread, ax1, ax3])
                        Y_local[vblock, vthread, vax1, vax3] = 0.0
            for step in T.serial(1, annotations={"unroll_factor": 1}):
                for span in T.unroll(6):
                    for ax4 in T.vectorized(2):
                        with T.block("G_local"):
                            vblock, vthread, vstep, vspan, vax4 = T.axis.remap("SSSSS", [block, thread, step, span, ax4])
                            G_local[vblock, vthread, vstep, vspan, vax4] = T.if_then_else(0 <= vthread // 4 * 4 + vspan - 1 and vthread // 4 * 4 + vspan - 1 < 12 and (vspan + 1) % 2 == 0, G[0, vthread // 4 * 2 + (vspan + 1) // 2 - 1, vthread % 4 * 2 + vax4], T.float16(0))
                for ax4 in T.unroll(2):
                    for ax5 in T.unroll(3):
                        for ax3 in T.vectorized(2):
                            with T.block("W_local"):
                                vblock, vthread, vstep, vax4, vax5, vax3 = T.axis.remap("SSSSSS", [block, thread, step, ax4, ax5, ax3])
                                W_local[vblock, vthread, vstep, vax4, vax5, vax3] = W[vthread % 4 * 2 + vax4, vax5, vax3]
                for ax5 in T.unroll(3):
                    for ax4 in T.unroll(2):
                        for ax1 in T.unroll(4):
                            for ax3 in T.unroll(2):
                                if (ax1 - ax5 + 1) % 2 == 0:
                                    with T.block("conv"):
                                        Y_local[block, thread, ax1, ax3] = Y_local[block, thread, ax1, ax3] + T.Cast("float32", G_local[0, thread, 0, ax1 - ax5 + 2, ax4]) * T.Cast("float32", W_local[0, thread, 0, ax4, ax5, ax3])
            for ax1 in T.unroll(4):
                for ax3 in T.vectorized(2):
                    with T.block("conv_store"):
                        vblock, vthread, vax1, vax3 = T.axis.remap("SSSS", [block, thread, ax1, ax3])
                        T.where(thread < 12)
                        Y[0, vthread // 4 * 4 + vax1, vthread % 4 * 2 + vax3] = Y_local[vblock, vthread, vax1, vax3]
