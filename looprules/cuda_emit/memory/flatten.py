"""Buffer flattening: gives every access one index, its row-major position."""

from __future__ import annotations

from dataclasses import replace

from looprules.cuda_emit.kernel_ir import KernelIR
from looprules.tir.build import flat_index
from looprules.tir.nodes import Load
from looprules.tir.visit import map_accesses


def flatten(kernel: KernelIR) -> KernelIR:
    def flat(element: Load) -> Load:
        return Load(element.buffer, (flat_index(element.indices, element.buffer.shape),))

    return replace(kernel, body=map_accesses(kernel.body, flat))
