"""One small function for each kind of plan of the memory-bound rules."""

from programs.kinds import Kind
from support.builders import function, nest

from looprules import ops
from looprules.rules import GEMV, Fallback, GeneralReduction, Reduction, RowPlan, WarpSoftmax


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
        ops.log_softmax(3, 3001), "lr_push", threads=64, vector=8, hold="shared", steps=2, cluster=2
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
    "windows": Kind(ops.max_pool2d(1, 9, 9, 16, window=3, stride=2, padding=1), "Reduction"),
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
