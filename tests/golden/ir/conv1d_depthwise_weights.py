# A thread sums all taps of two channels over two steps of three pixels. A second kernel adds up the parts.
# rules: [Conv2d(DirectPlan(threads=32, vector=2, tile=(3,), depth=(3,), steps=2)), Reduction(), Elementwise()]
@T.prim_func
def conv1d_depthwise_weights(
    X: T.Buffer((3, 9, 4), "float16"),
    G: T.Buffer((3, 9, 4), "float16"),
    Y: T.Buffer((4, 3, 1), "float16"),
):
    Sums = T.alloc_buffer((4, 3, 1), "float32")
    for f_, s_, c_, b_, x_ in T.grid(4, 3, 1, 3, 9):
        with T.block("conv"):
            f, s, c, b, x = T.axis.remap("SSSRR", [f_, s_, c_, b_, x_])
            with T.init():
                Sums[f, s, c] = 0.0
            Sums[f, s, c] = Sums[f, s, c] + T.Cast("float32", T.if_then_else(0 <= x + s - 1 and x + s - 1 < 9, X[b, x + s - 1, f + c], T.float16(0))) * T.Cast("float32", G[b, x, f])
    for f_, s_, c_ in T.grid(4, 3, 1):
        with T.block("relu"):
            f, s, c = T.axis.remap("SSS", [f_, s_, c_])
            Y[f, s, c] = T.Cast("float16", T.max(Sums[f, s, c], 0.0))


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def conv1d_depthwise_weights(
    X: T.Buffer((3, 9, 4), "float16"),
    G: T.Buffer((3, 9, 4), "float16"),
    Y: T.Buffer((4, 3, 1), "float16"),
):
    T.func_attr({"tir.is_scheduled": True})
    Sums_global_rf = T.alloc_buffer((5, 1, 3, 4), "float32")
    X_local = T.alloc_buffer((1, 32, 2, 5, 2), "float16", scope="local")
    G_local = T.alloc_buffer((1, 32, 2, 3, 2), "float16", scope="local")
    Sums_global_rf_local = T.alloc_buffer((1, 32, 3, 2), "float32", scope="local")
    Sums_global_local = T.alloc_buffer((12,), "float32", scope="local")
    Sums_global_rf_local_1 = T.alloc_buffer((5, 12), "float32", scope="local")
    for block in T.thread_binding(1, thread="blockIdx.x"):
        for thread in T.thread_binding(32, thread="threadIdx.x"):
            for ax1 in T.unroll(3):
                for ax2 in T.unroll(2):
                    with T.block("conv_rf_init"):
                        vblock, vthread, vax1, vax2 = T.axis.remap("SSSS", [block, thread, ax1, ax2])
                        Sums_global_rf_local[vblock, vthread, vax1, vax2] = 0.0
            for step in T.serial(2, annotations={"unroll_factor": 1}):
                for span in T.unroll(5):
                    for ax2 in T.vectorized(2):
                        with T.block("X_local"):
                            vblock, vthread, vstep, vspan, vax2 = T.axis.remap("SSSSS", [block, thread, step, span, ax2])
                            X_local[vblock, vthread, vstep, vspan, vax2] = T.if_then_else(vthread // 2 * 2 + vstep < 9 and 0 <= (vthread // 2 * 2 + vstep) % 3 * 3 + vspan - 1 and (vthread // 2 * 2 + vstep) % 3 * 3 + vspan - 1 < 9, X[(vthread // 2 * 2 + vstep) // 3, (vthread // 2 * 2 + vstep) % 3 * 3 + vspan - 1, vthread % 2 * 2 + vax2], T.float16(0))
                for ax4 in T.unroll(3):
                    for ax2 in T.vectorized(2):
                        with T.block("G_local"):
                            vblock, vthread, vstep, vax4, vax2 = T.axis.remap("SSSSS", [block, thread, step, ax4, ax2])
                            G_local[vblock, vthread, vstep, vax4, vax2] = T.if_then_else(vthread // 2 * 2 + vstep < 9, G[(vthread // 2 * 2 + vstep) // 3, (vthread // 2 * 2 + vstep) % 3 * 3 + vax4, vthread % 2 * 2 + vax2], T.float16(0))
                for ax4 in T.unroll(3):
                    for ax1 in T.unroll(3):
                        for ax2 in T.unroll(2):
                            with T.block("conv_rf"):
                                vblock, vthread, vstep, vax4, vax1, vax2 = T.axis.remap("SSRRSS", [block, thread, step, ax4, ax1, ax2])
                                Sums_global_rf_local[vblock, vthread, vax1, vax2] = Sums_global_rf_local[vblock, vthread, vax1, vax2] + T.Cast("float32", X_local[0, vthread, vstep, vax4 + vax1, vax2]) * T.Cast("float32", G_local[0, vthread, vstep, vax4, vax2])
            for ax1 in T.unroll(3):
                for ax2 in T.vectorized(2):
                    with T.block("conv_rf_store"):
                        vblock, vthread, vax1, vax2 = T.axis.remap("SSSS", [block, thread, ax1, ax2])
                        T.where(thread < 10)
                        Sums_global_rf[vthread // 2, 0, vax1, vthread % 2 * 2 + vax2] = Sums_global_rf_local[vblock, vthread, vax1, vax2]
    for tile in T.thread_binding(1, thread="blockIdx.x"):
        for team in T.thread_binding(4, thread="threadIdx.x"):
            for thread in T.thread_binding(8, thread="threadIdx.y"):
                for element in T.vectorized(4):
                    with T.block("Sums_global_rf_local_1"):
                        v0 = T.axis.spatial(5, thread)
                        v1 = T.axis.spatial(12, team * 4 + element)
                        T.where(thread < 5 and team * 4 < 12)
                        Sums_global_rf_local_1[v0, v1] = Sums_global_rf[v0, 0, v1 // 4, v1 % 4]
        for team in T.thread_binding(4, thread="threadIdx.x"):
            for thread in T.thread_binding(8, thread="threadIdx.y"):
                for element in T.vectorized(4):
                    with T.block("conv"):
                        v0 = T.axis.reduce(5, thread)
                        v1 = T.axis.spatial(12, team * 4 + element)
                        T.where(thread < 5 and team * 4 < 12)
                        with T.init():
                            Sums_global_local[v1] = 0.0
                        Sums_global_local[v1] = Sums_global_local[v1] + Sums_global_rf_local_1[v0, v1]
        for team in T.thread_binding(4, thread="threadIdx.x"):
            for element in T.vectorized(4):
                with T.block("relu"):
                    v0 = T.axis.spatial(12, team * 4 + element)
                    T.where(team * 4 < 12)
                    Y[v0 % 4, v0 // 4, 0] = T.Cast("float16", T.max(Sums_global_local[v0], 0.0))
