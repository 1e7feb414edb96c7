"""Stores the init of an empty reduction that a block or an `if` keeps apart from its reduce loops.

`reductions` sees to those that lie in loops alone.
"""

from __future__ import annotations

from dataclasses import replace

from looprules.cuda_emit.kernel_ir import KernelIR
from looprules.tir.evaluator.empty_inits import with_empty_inits
from looprules.tir.evaluator.reductions import find_reductions
from looprules.tir.nodes import Loop


def store_nested_inits(kernel: KernelIR) -> KernelIR:
    nested = [
        reduction
        for reduction in find_reductions(kernel.body)
        if not all(isinstance(stmt, Loop) for stmt in reduction.path[:-1])
    ]
    return replace(kernel, body=with_empty_inits(kernel.body, nested)) if nested else kernel
