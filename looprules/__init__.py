"""Loop-level schedule rules that turn TVMScript into readable, fast CUDA.

Read `tir`, `analysis`, `primitives`, `rules`, `cuda_emit`, `runtime` and `driver`, in that order. The docstring of
each says where to start.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from looprules import rules, script
from looprules.analysis.structural_equal import assert_structural_equal, structural_equal
from looprules.analysis.verify import Report, verify
from looprules.cuda_emit.program import Launch, Program
from looprules.driver.building import build
from looprules.driver.explaining import Explanation, explain
from looprules.driver.scheduling import emit_cuda, schedule
from looprules.errors import (
    ArgumentError,
    BackendError,
    EmitError,
    Error,
    EvaluationError,
    GradientError,
    ParseError,
    ScheduleError,
    VerifyError,
)
from looprules.moved import forward_old_paths
from looprules.primitives import checks
from looprules.primitives.schedule import Schedule
from looprules.primitives.trace.trace import Trace
from looprules.runtime.kernel import Kernel
from looprules.target import Target
from looprules.tir.evaluator import evaluate
from looprules.tir.nodes import IRModule, PrimFunc
from looprules.tir.parser import parse

if TYPE_CHECKING:
    from looprules import ops
    from looprules.autodiff import grad
    from looprules.driver.tuning import tune
else:
    # No kernel needs these to be built, so they are imported when first asked for.
    _LATER = {"ops": "ops", "grad": "autodiff", "tune": "driver.tuning"}

    def __getattr__(name: str) -> object:
        if name not in _LATER:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = import_module(f"{__name__}.{_LATER[name]}")
        return globals().setdefault(name, getattr(module, name, module))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LATER})


forward_old_paths()

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "BackendError",
    "EmitError",
    "Error",
    "EvaluationError",
    "Explanation",
    "GradientError",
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
    "checks",
    "emit_cuda",
    "evaluate",
    "explain",
    "grad",
    "ops",
    "parse",
    "rules",
    "schedule",
    "script",
    "structural_equal",
    "tune",
    "verify",
]
