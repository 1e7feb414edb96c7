"""Schedule rules. Each recognises some blocks, plans a kernel, and makes it with primitives."""

from looprules.rules.attention.plan import AttentionPlan
from looprules.rules.attention.rule import Attention
from looprules.rules.combine_matmul import CombineParallelBatchMatmul
from looprules.rules.conv2d import Conv2d
from looprules.rules.defaults import ApplyDefaultSchedule, default_rules
from looprules.rules.direct.plan import DirectPlan
from looprules.rules.elementwise import Elementwise
from looprules.rules.engine.for_block import ForBlock
from looprules.rules.engine.rule import Claim, Context, Declined, Poorly, Rule
from looprules.rules.fallback import Fallback
from looprules.rules.gemm.plan import ProductPlan
from looprules.rules.gemv import GEMV
from looprules.rules.general_reduction import GeneralReduction
from looprules.rules.indexed.grouped import Grouped
from looprules.rules.indexed.plan import ScatterPlan
from looprules.rules.indexed.scatter import Scatter
from looprules.rules.indexed.segmented import Segmented
from looprules.rules.matmul import Matmul
from looprules.rules.reduction import Reduction
from looprules.rules.rows.plan import RowPlan
from looprules.rules.scan.rule import Scan
from looprules.rules.top_k import TopK
from looprules.rules.transpose import Transpose
from looprules.rules.warp_softmax import WarpSoftmax

__all__ = [
    "GEMV",
    "ApplyDefaultSchedule",
    "Attention",
    "AttentionPlan",
    "Claim",
    "CombineParallelBatchMatmul",
    "Context",
    "Conv2d",
    "Declined",
    "DirectPlan",
    "Elementwise",
    "Fallback",
    "ForBlock",
    "GeneralReduction",
    "Grouped",
    "Matmul",
    "Poorly",
    "ProductPlan",
    "Reduction",
    "RowPlan",
    "Rule",
    "Scan",
    "Scatter",
    "ScatterPlan",
    "Segmented",
    "TopK",
    "Transpose",
    "WarpSoftmax",
    "default_rules",
]
