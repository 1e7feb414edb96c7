"""One small function for each kind of plan of the memory-bound rules."""

from programs.kinds import Kind
from support.builders import function, nest

from looprules import ops
from looprules.rules import GEMV, Elementwise, Fallback, GeneralReduction, Reduction, RowPlan, WarpSoftmax


def rows(func, *marks, launches=1, **plan):
    return Kind(func, "GeneralReduction", marks, launches, GeneralReduction(RowPlan(**plan)))


MIDDLE_SOFTMAX = function(
    "X[3,50,24] Y[3,50,24]",
    "M[3,24] S[3,24]",
    nest(
        "top", "b:3 j:24 k:50:R", "M[b, j] = T.max(M[b, j], X[b, k, j])", 'M[b, j] = T.min_value("float32")'
    ),
    nest("total", "b:3 j:24 k:50:R", "S[b, j] = S[b, j] + T.exp(X[b, k, j] - M[b, j])", "S[b, j] = 0.0"),
    nest("out", "b:3 k:50 j:24", "Y[b, k, j] = T.exp(X[b, k, j] - M[b, j]) / S[b, j]"),
)
COLUMN_SUM = function(
    "X[700,40] Y[40]", "", nest("sum", "j:40 k:700:R", "Y[j] = Y[j] + X[k, j]", "Y[j] = 1.0")
)
COLUMN_GEMV = function(
    "X[3,96] W[96,40] Y[3,40]",
    "",
    nest("dot", "b:3 j:40 k:96:R", "Y[b, j] = Y[b, j] + X[b, k] * W[k, j]", "Y[b, j] = 0.0"),
)
CONCAT = function(
    "A[5,24] B[5,13] Y[5,37]",
    "",
    nest("join", "i:5 j:37", "Y[i, j] = T.if_then_else(j < 24, A[i, j], B[i, j - 24])"),
)
BOTH_WAYS = function(
    "G[37,72]:float16 X[37,72]:float16 Y[37,72]:float16 Column[72]:float16",
    "Row[37]",
    nest("column", "j:72 i:37:R", "Column[j] += G[i, j] * X[i, j]", "Column[j] = T.float16(0)"),
    nest("row", "i:37 j:72:R", "Row[i] += T.float32(G[i, j])", "Row[i] = 0.0"),
    nest("out", "i:37 j:72", "Y[i, j] = T.float32(X[i, j]) - Row[i]"),
)
COLUMN_VARIANCE = function(
    "X[333,24] S[24] Q[24]",
    "",
    nest("sum", "j:24 k:333:R", "S[j] += X[k, j]", "S[j] = 0.0"),
    nest("squares", "j:24 k:333:R", "Q[j] += T.pow(X[k, j] - S[j] / 333.0, 2.0)", "Q[j] = 0.0"),
)
STENCIL = function(
    "X[7,8,14] Y[5,6,12]",
    "",
    nest("step", "z:5 y:6 x:12", "Y[z, y, x] = X[z, y + 1, x + 1] + X[z + 2, y, x + 2] - X[z + 1, y + 2, x]"),
)
FIBONACCI = function("X[5,9]", "", "for i, j in T.grid(5, 7):\n    X[i, j + 2] = X[i, j + 1] + X[i, j]")

KINDS = {
    "part_of_a_warp": Kind(ops.softmax(37, 24), "WarpSoftmax", ("__shfl_xor_sync",)),
    "warp_with_repeats": Kind(
        ops.rms_norm(37, 16), "WarpSoftmax", forced=WarpSoftmax(RowPlan(2, 4, 8, repeats=2))
    ),
    "registers": Kind(ops.add_rms_norm(3, 2056, "bfloat16"), "GeneralReduction", ("lr_copy<8, 16>",)),
    "registers_peeled": rows(ops.layer_norm(9, 1027), "lr_copy_shifted", threads=64, vector=8),
    "registers_in_a_cluster": rows(ops.argmax(3, 2000), "__cluster_dims__", threads=64, vector=8, cluster=4),
    "shared": rows(ops.softmax(3, 3000), "lr_copy_async", threads=64, vector=8, hold="shared", steps=2),
    "shared_peeled_in_a_cluster": rows(
        ops.log_softmax(3, 3001), "lr_push_async", threads=64, vector=8, hold="shared", steps=2, cluster=2
    ),
    "shared_peeled_by_teams": rows(
        ops.layer_norm(9, 515), "lr_copy_async", threads=16, rows=4, vector=8, hold="shared", steps=2
    ),
    "stream": rows(ops.logsumexp(3, 3001, "float32"), threads=96, vector=4, hold="stream", steps=4),
    "stream_any_size": Kind(ops.add_rms_norm(), "GeneralReduction", sizes={"rows": 3, "length": 9001}),
    "staged": rows(ops.layer_norm(77, 13), "lr_copy_async", threads=2, rows=16, repeats=2, staged=True),
    "split": rows(ops.softmax(2, 3001), launches=3, threads=32, vector=8, hold="stream", steps=2, chunk=1024),
    "columns": Kind(MIDDLE_SOFTMAX, "Reduction"),
    "columns_in_shared": Kind(
        MIDDLE_SOFTMAX, "Reduction", forced=Reduction(RowPlan(8, 8, 4, "shared", 2, 2))
    ),
    "columns_split": Kind(
        COLUMN_SUM, "Reduction", (), 2, Reduction(RowPlan(8, 8, 4, "stream", 2, chunk=256))
    ),
    "columns_with_variance": Kind(
        COLUMN_VARIANCE, "Reduction", ("distance",), 2, Reduction(RowPlan(8, 2, 4, "stream", 2, chunk=64))
    ),
    "rows_and_columns": rows(
        BOTH_WAYS, "lap", "G_local = {};", launches=2, threads=4, rows=2, vector=8, repeats=2, blocks=3
    ),
    "windows": Kind(ops.max_pool2d(1, 9, 9, 16, window=2), "Reduction"),
    "windows_that_overlap": Kind(ops.max_pool2d(1, 9, 9, 16, window=3, stride=2, padding=1), "Reduction"),
    "stencil": Kind(
        STENCIL, "Elementwise", ("X_local",), 1, Elementwise(RowPlan(rows=32, vector=4, tile=(2, 4)))
    ),
    "gemv": Kind(ops.linear(3, 20, 256, bias=True, activation="silu"), "GEMV", forced=GEMV()),
    "gemv_columns": Kind(COLUMN_GEMV, "GEMV", forced=GEMV()),
    "gemv_int4": Kind(ops.int4_gemv(1, 10, in_features=256), "GEMV"),
    "elementwise": Kind(ops.silu_mul(), "Elementwise", sizes={"rows": 7, "length": 333}),
    "gather": Kind(ops.embedding(9, 5, 40), "Elementwise", ("lr_copy<8, 16>",)),
    "concat": Kind(CONCAT, "Elementwise"),
    "rope": Kind(ops.rope(5, 3, width=32), "Elementwise"),
    "transpose": Kind(ops.transpose(70, 131), "Transpose", ("__syncthreads",)),
    "classic": Kind(ops.softmax(3, 300), "GeneralReduction", forced=GeneralReduction(classic=True)),
    "fallback": Kind(FIBONACCI, "Fallback"),
    "fallback_chain": Kind(ops.softmax(3, 40), "Fallback", launches=3, forced=Fallback()),
}
