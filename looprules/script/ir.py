"""`I`, for `@I.ir_module`."""

from looprules.tir.parser.decorators import ir_module

__all__ = ["ir_module"]
