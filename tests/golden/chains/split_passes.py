# step: sch.normalize()
# step: sch.split_passes("top_1")
@T.prim_func
def main(X: T.Buffer((6, 10)), V: T.Buffer((10, 4)), Y: T.Buffer((6, 4))):
    for i in range(6):
        top = T.float32("-inf")
        for f in range(4):
            Y[i, f] = 0.0
        for j in range(i + 1):
            new = T.max(top, X[i, j])
            for f in range(4):
                Y[i, f] = Y[i, f] * T.exp(top - new) + T.exp(X[i, j] - new) * V[j, f]
            top = new


# ---- after the steps; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def main(X: T.Buffer((6, 10), "float32"), V: T.Buffer((10, 4), "float32"), Y: T.Buffer((6, 4), "float32")):
    top = T.alloc_buffer((6,), "float32")
    Y_state = T.alloc_buffer((6, 4), "float32")
    for i, j in T.grid(6, 6):
        with T.block("top_1"):
            vi, vj = T.axis.remap("SR", [i, j])
            with T.init():
                top[vi] = T.float32("-inf")
            if vj < vi + 1:
                top[vi] = T.max(top[vi], X[vi, vj])
    for i, f, j in T.grid(6, 4, 6):
        with T.block("Y_state_1"):
            vi, vf, vj = T.axis.remap("SSR", [i, f, j])
            with T.init():
                Y_state[vi, vf] = 0.0
            if vj < vi + 1:
                Y_state[vi, vf] = Y_state[vi, vf] + T.exp(X[vi, vj] - top[vi]) * V[vj, vf]
    for i0, i1 in T.grid(6, 4):
        with T.block("Y_1"):
            vi0, vi1 = T.axis.remap("SS", [i0, i1])
            Y[vi0, vi1] = Y_state[vi0, vi1]
