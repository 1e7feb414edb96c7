# A thread sums eight channels of three pixels, which share the five that a line of their windows reads.
# rules: [Conv2d(DirectPlan(vector=8, tile=(3,), depth=(3,)))]
@T.prim_func
def conv2d_depthwise(
    X: T.Buffer((2, 9, 9, 16), "float16"),
    W: T.Buffer((3, 3, 1, 16), "float16"),
    Bias: T.Buffer((16,), "float16"),
    Skip: T.Buffer((2, 9, 9, 16), "float16"),
    Y: T.Buffer((2, 9, 9, 16), "float16"),
):
    Pad = T.alloc_buffer((2, 11, 11, 16), "float16")
    Conv = T.alloc_buffer((2, 9, 9, 16), "float32")
    for b_, y_, x_, f_ in T.grid(2, 11, 11, 16):
        with T.block("pad"):
            b, y, x, f = T.axis.remap("SSSS", [b_, y_, x_, f_])
            Pad[b, y, x, f] = T.if_then_else(1 <= y and y < 10 and 1 <= x and x < 10, X[b, y - 1, x - 1, f], T.float16(0))
    for b_, y_, x_, f_, r_, s_, c_ in T.grid(2, 9, 9, 16, 3, 3, 1):
        with T.block("conv"):
            b, y, x, f, r, s, c = T.axis.remap("SSSSRRR", [b_, y_, x_, f_, r_, s_, c_])
            with T.init():
                Conv[b, y, x, f] = 0.0
            Conv[b, y, x, f] = Conv[b, y, x, f] + T.Cast("float32", Pad[b, y + r, x + s, f + c]) * T.Cast("float32", W[r, s, c, f])
    for b_, y_, x_, f_ in T.grid(2, 9, 9, 16):
        with T.block("epilogue"):
            b, y, x, f = T.axis.remap("SSSS", [b_, y_, x_, f_])
            Y[b, y, x, f] = T.Cast("float16", (Conv[b, y, x, f] + T.Cast("float32", Bias[f])) * T.sigmoid(Conv[b, y, x, f] + T.Cast("float32", Bias[f])) + T.Cast("float32", Skip[b, y, x, f]))


# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def conv2d_depthwise(
    X: T.Buffer((2, 9, 9, 16), "float16"),
    W: T.Buffer((3, 3, 1, 16), "float16"),
    Bias: T.Buffer((16,), "float16"),
    Skip: T.Buffer((2, 9, 9, 16), "float16"),
    Y: T.Buffer((2, 9, 9, 16), "float16"),
):
    T.func_attr({"tir.is_scheduled": True})
    X_local = T.alloc_buffer((1, 128, 3, 5, 8), "float16", scope="local")
    W_local = T.alloc_buffer((1, 128, 3, 3, 8), "float16", scope="local")
    Conv_local = T.alloc_buffer((1, 128, 3, 8), "float32", scope="local")
    for block in T.thread_binding(1, thread="blockIdx.x"):
        for thread in T.thread_binding(128, thread="threadIdx.x"):
            for x_ in T.unroll(3):
                for f_ in T.unroll(8):
                    with T.block("conv_init"):
                        vblock, vthread, vx_, vf_ = T.axis.remap("SSSS", [block, thread, x_, f_])
                        Conv_local[vblock, vthread, vx_, vf_] = 0.0
            for step in T.serial(3, annotations={"unroll_factor": 1}):
                for span in T.unroll(5):
                    for f_ in T.vectorized(8):
                        with T.block("X_local"):
                            vblock, vthread, vstep, vspan, vf_ = T.axis.remap("SSSSS", [block, thread, step, span, f_])
                            X_local[vblock, vthread, vstep, vspan, vf_] = T.if_then_else(1 <= vthread // 6 % 9 + vstep and vthread // 6 % 9 + vstep < 10 and 1 <= vthread // 2 % 3 * 3 + vspan and vthread // 2 % 3 * 3 + vspan < 10 and vthread // 54 < 2, X[vthread // 54, vthread // 6 % 9 + vstep - 1, vthread // 2 % 3 * 3 + vspan - 1, vthread % 2 * 8 + vf_], T.float16(0))
                for s_ in T.unroll(3):
                    for f_ in T.vectorized(8):
                        with T.block("W_local"):
                            vblock, vthread, vstep, vs_, vf_ = T.axis.remap("SSSSS", [block, thread, step, s_, f_])
                            W_local[vblock, vthread, vstep, vs_, vf_] = W[vstep, vs_, 0, vthread % 2 * 8 + vf_]
                for s_ in T.unroll(3):
                    for x_ in T.unroll(3):
                        for f_ in T.unroll(8):
                            with T.block("conv"):
                                vblock, vthread, vstep, vs_, vx_, vf_ = T.axis.remap("SSRRSS", [block, thread, step, s_, x_, f_])
                                Conv_local[vblock, vthread, vx_, vf_] = Conv_local[vblock, vthread, vx_, vf_] + T.Cast("float32", X_local[0, vthread, vstep, vs_ + vx_, vf_]) * T.Cast("float32", W_local[0, vthread, vstep, vs_, vf_])
            for x_ in T.unroll(3):
                for f_ in T.vectorized(8):
                    with T.block("conv_store"):
                        vblock, vthread, vx_, vf_ = T.axis.remap("SSSS", [block, thread, x_, f_])
                        T.where(thread < 108)
                        conv: T.float32 = Conv_local[vblock, vthread, vx_, vf_]
                        Y[vthread // 54, vthread // 6 % 9, vthread // 2 % 3 * 3 + vx_, vthread % 2 * 8 + vf_] = T.Cast("float16", (conv + T.Cast("float32", Bias[vthread % 2 * 8 + vf_])) * T.fast_reciprocal_ftz(1.0 + T.fast_exp(-(conv + T.Cast("float32", Bias[vthread % 2 * 8 + vf_])))) + T.Cast("float32", Skip[vthread // 54, vthread // 6 % 9, vthread // 2 % 3 * 3 + vx_, vthread % 2 * 8 + vf_]))
