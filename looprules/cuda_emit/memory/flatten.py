"""Buffer flattening: gives every access one index, its position in memory."""

from __future__ import annotations

from dataclasses import replace

from looprules.cuda_emit.kernel_ir import KernelIR
from looprules.tir.nodes import Load
from looprules.tir.strides import offset_of
from looprules.tir.visit import map_accesses


def flatten(kernel: KernelIR) -> KernelIR:
    def flat(element: Load) -> Load:
        return Load(element.buffer, (offset_of(element),))

    return replace(kernel, body=map_accesses(kernel.body, flat))
