"""One small function for each kind of plan of scans, general reducers and top-k."""

from programs.kinds import Kind
from programs.recurrences import NUCLEUS, REDUCERS, SCANS, SERIAL, TOP_K, sized

from looprules import ops
from looprules.rules import GeneralReduction, RowPlan, Scan, TopK

SHUFFLE, CLUSTER = "__shfl_xor_sync", "lr_push"


def scan(func, *marks, launches=1, **plan):
    return Kind(func, "Scan", marks, launches, Scan(RowPlan(**plan)))


KINDS = {
    "scan_in_warps": Kind(ops.cumsum(9, 301, reverse=True), "Scan", (SHUFFLE, "__syncthreads")),
    "scan_streamed_in_a_cluster": scan(
        sized(SCANS["linear"], n=1, m=1100), CLUSTER, threads=64, vector=4, hold="stream", steps=2, cluster=2
    ),
    "scan_after_softmax": scan(sized(NUCLEUS, n=3, m=700), threads=64, vector=4, hold="shared", steps=2),
    "scan_in_pieces": Kind(
        sized(SCANS["segmented"], n=1, m=384), "Scan", (), 3, Scan(RowPlan(32, vector=4, chunk=128))
    ),
    "scan_across": scan(
        sized(SCANS["columns"], n=40, m=90), threads=8, rows=8, vector=4, hold="stream", steps=4
    ),
    "scan_serial": Kind(sized(SERIAL["state space"], n=40, m=19), "Scan"),
    "scan_serial_with_shared_inputs": Kind(sized(SERIAL["state space"], n=64, m=19), "Scan", ("B_shared",)),
    "scan_that_stops": Kind(sized(SCANS["break at a total"], n=2, m=300), "Scan"),
    "moments": Kind(
        sized(REDUCERS["welford"], n=3, m=900),
        "GeneralReduction",
        (CLUSTER,),
        forced=GeneralReduction(RowPlan(64, vector=4, cluster=2)),
    ),
    "top_k_in_a_warp": Kind(ops.topk(9, 64, 4), "TopK", (SHUFFLE,)),
    "top_k_in_groups": Kind(ops.topk(3, 1001, 5), "WarpSoftmax", (), 2, TopK(RowPlan(20, 2, chunk=4))),
    "top_k_in_a_cluster": Kind(
        sized(TOP_K["rounds, distinct"], n=2, m=700, K=3), "TopK", (CLUSTER,), 1, TopK(RowPlan(64, cluster=2))
    ),
}
