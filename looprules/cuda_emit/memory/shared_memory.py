"""Places a kernel's shared buffers one after another in its dynamic shared memory."""

from __future__ import annotations

from looprules.cuda_emit.kernel_ir import KernelIR
from looprules.errors import EmitError
from looprules.target import CACHE_LINE, VECTOR_BYTES
from looprules.tir.build import as_int, ceildiv, index, product
from looprules.tir.nodes import Alloc, Buffer, Expr
from looprules.tir.visit import statements


def lay_out_shared(kernel: KernelIR) -> tuple[dict[Buffer, Expr], Expr]:
    """Each buffer's offset, and the bytes in all."""
    facts = kernel.facts
    declared = (stmt.buffer for stmt in statements(kernel.body) if isinstance(stmt, Alloc))
    lengths = {b: facts.simplify_index(product(b.shape)) for b in declared if b.scope == "shared"}
    offsets, end = {}, index(0)
    # Buffers of constant size go first, so that their offsets are constant too, and of those the most aligned.
    for buffer in sorted(lengths, key=lambda b: (as_int(lengths[b]) is None, -b.align)):
        # One of symbolic size holds long rows. cp.async fills those faster in whole cache lines.
        align = max(buffer.align, CACHE_LINE if as_int(lengths[buffer]) is None else VECTOR_BYTES)
        offsets[buffer] = facts.simplify_index(ceildiv(end, align) * align)
        end = facts.simplify_index(offsets[buffer] + lengths[buffer] * buffer.dtype.bytes)
    most = facts.bounds(end)[1]
    if most is None or most > kernel.target.shared_bytes:
        raise EmitError(
            f"`{kernel.name}` needs {most or end} bytes of shared memory for "
            f"{', '.join(buffer.name for buffer in lengths)}, but {kernel.target.arch} has "
            f"{kernel.target.shared_bytes}: use smaller tiles"
        )
    return offsets, end
