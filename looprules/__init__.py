"""Loop-level schedule rules that turn TVMScript into readable, fast CUDA."""

from looprules import ops, rules, script
from looprules.analysis.equality import assert_structural_equal, structural_equal
from looprules.analysis.verify import Report, verify
from looprules.building import build
from looprules.cuda_emit.program import Launch, Program
from looprules.errors import (
    ArgumentError,
    BackendError,
    EmitError,
    Error,
    EvaluationError,
    ParseError,
    ScheduleError,
    VerifyError,
)
from looprules.explaining import Explanation, explain
from looprules.primitives.schedule import Schedule
from looprules.primitives.trace import Trace
from looprules.runtime.kernel import Kernel
from looprules.scheduling import emit_cuda, schedule
from looprules.target import Target
from looprules.tir.evaluator import evaluate
from looprules.tir.nodes import IRModule, PrimFunc
from looprules.tir.parser import parse
from looprules.tuning import tune

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "BackendError",
    "EmitError",
    "Error",
    "EvaluationError",
    "Explanation",
    "IRModule",
    "Kernel",
    "Launch",
    "ParseError",
    "PrimFunc",
    "Program",
    "Report",
    "Schedule",
    "ScheduleError",
    "Target",
    "Trace",
    "VerifyError",
    "assert_structural_equal",
    "build",
    "emit_cuda",
    "evaluate",
    "explain",
    "ops",
    "parse",
    "rules",
    "schedule",
    "script",
    "structural_equal",
    "tune",
    "verify",
]
