"""TVMScript in Python files: `from looprules.script import ir as I, tir as T`."""

from looprules.script import ir, tir, tirx
from looprules.script.ir import ir_module

__all__ = ["ir", "ir_module", "tir", "tirx"]
