# A thread sums eight neighbouring channels of one pixel.
# rules: [Conv2d()]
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
    Conv_local = T.alloc_buffer((3, 128, 8), "float32", scope="local")
    for block in T.thread_binding(3, thread="blockIdx.x"):
        for thread in T.thread_binding(128, thread="threadIdx.x"):
            for element in T.vectorized(8):
                with T.block("conv_init"):
                    vblock, vthread, velement = T.axis.remap("SSS", [block, thread, element])
                    Conv_local[vblock, vthread, velement] = 0.0
            for r_ in T.unroll(3):
                for s_ in T.unroll(3):
                    for element in T.vectorized(8):
                        with T.block("conv"):
                            vblock, vthread, vr_, vs_, velement = T.axis.remap("SSRRS", [block, thread, r_, s_, element])
                            Conv_local[vblock, vthread, velement] = Conv_local[vblock, vthread, velement] + T.if_then_else(vblock * 128 + vthread < 324, T.Cast("float32", T.if_then_else(1 <= (vblock * 128 + vthread) // 18 % 9 + vr_ and (vblock * 128 + vthread) // 18 % 9 + vr_ < 10 and 1 <= (vblock * 64 + vthread // 2) % 9 + vs_ and (vblock * 64 + vthread // 2) % 9 + vs_ < 10, X[(vblock * 128 + vthread) // 162, (vblock * 128 + vthread) // 18 % 9 + vr_ - 1, (vblock * 64 + vthread // 2) % 9 + vs_ - 1, vthread % 2 * 8 + velement], T.float16(0))) * T.Cast("float32", W[vr_, vs_, 0, vthread % 2 * 8 + velement]), 0.0)
            for element in T.vectorized(8):
                with T.block("conv_store"):
                    vblock, vthread, velement = T.axis.remap("SSS", [block, thread, element])
                    T.where(block * 128 + thread < 324)
                    conv: T.float32 = Conv_local[vblock, vthread, velement]
                    Y[(vblock * 128 + vthread) // 162, (vblock * 128 + vthread) // 18 % 9, (vblock * 64 + vthread // 2) % 9, vthread % 2 * 8 + velement] = T.Cast("float16", (conv + T.Cast("float32", Bias[vthread % 2 * 8 + velement])) * T.fast_reciprocal_ftz(1.0 + T.fast_exp(-(conv + T.Cast("float32", Bias[vthread % 2 * 8 + velement])))) + T.Cast("float32", Skip[(vblock * 128 + vthread) // 162, (vblock * 128 + vthread) // 18 % 9, (vblock * 64 + vthread // 2) % 9, vthread % 2 * 8 + velement]))
