"""Swizzles shared tiles as the tensor cores and TMA expect them, which avoids bank conflicts.

A tile's rows are cut into panels of at most 128 bytes. Within a panel, each row's 16-byte pieces are permuted
by the row's number, so that a column of eight pieces lies in eight different groups of banks.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.patterns.intrinsics.match_copy import PANEL_WIDTHS
from looprules.analysis.patterns.intrinsics.match_pipeline import is_bulk_copy, is_bulk_store
from looprules.cuda_emit.kernel_ir import KernelIR
from looprules.cuda_emit.threads.accesses import touches
from looprules.target import VECTOR_BYTES
from looprules.tir.annotations import SWIZZLE
from looprules.tir.build import as_int, binary, index
from looprules.tir.nests import ranges_of
from looprules.tir.nodes import Buffer, Expr, Load, Loop
from looprules.tir.visit import buffers_read, buffers_written, replace_buffers, statements

PERIOD = 8  # rows after which the permutations repeat


@dataclass(frozen=True, slots=True)
class Swizzle:
    """Panels `width` bytes wide, of `columns` elements and `rows` rows."""

    width: int
    columns: int
    rows: int
    # Only threads touch the tile, so its rows may take the permutations in any order.
    reordered: bool = False

    def place(self, element: Load, facts: Facts) -> tuple[Expr, ...]:
        *outer, row, column = element.indices
        pieces = self.width // VECTOR_BYTES
        size = self.columns // pieces
        piece = facts.simplify_index(column % self.columns // size)
        flip = row // (PERIOD // pieces) % pieces
        if self.reordered:
            # Half a warp stores its sums as pairs of pieces in four rows, which must not share a pair of banks.
            # Lanes then read every second piece, of two rows or of two panels.
            flip = row % 4 * 2 + (row + row // 4 + column // self.columns) % 2
        flip = facts.simplify_index(flip)
        if as_int(flip) != 0:
            piece = flip if as_int(piece) == 0 else binary("^", piece, flip) % pieces
        return (*outer, column // self.columns, row, piece * size + column % size)


def find_swizzles(kernel: KernelIR) -> dict[Buffer, Swizzle]:
    """The tiles that an annotated loop fills, if their shapes allow it."""
    found = {}
    loops = tuple(s for s in statements(kernel.body) if isinstance(s, Loop) and s.annotations.get(SWIZZLE))
    copies = tuple(s for s in statements(kernel.body) if is_bulk_copy(s) or is_bulk_store(s))
    by_hardware = {*buffers_written(copies), *buffers_read(copies)}
    for buffer in buffers_written(loops):
        if buffer.scope == "shared" and len(buffer.shape) > 1:
            rows, columns = (as_int(extent) or 1 for extent in buffer.shape[-2:])
            width = next((width for width in PANEL_WIDTHS if columns * buffer.dtype.bytes % width == 0), None)
            if width and rows % PERIOD == 0:
                reordered = width == PANEL_WIDTHS[0] and buffer.dtype.bytes == 4 and buffer not in by_hardware
                found[buffer] = Swizzle(width, width // buffer.dtype.bytes, rows, reordered)
    return found


def apply_swizzles(kernel: KernelIR, swizzles: Mapping[Buffer, Swizzle]) -> KernelIR:
    moved = {}
    for buffer, swizzle in swizzles.items():
        panel = (buffer.shape[-1] // swizzle.columns, index(swizzle.rows), index(swizzle.columns))
        moved[buffer] = replace(buffer, shape=(*buffer.shape[:-2], *panel), align=PERIOD * swizzle.width)
    # A simplification must hold for every access that is written the same way, so only loops may help it.
    places: dict[Load, tuple[Expr, ...]] = {}
    for touch in touches(kernel.body, kernel.facts):
        if touch.element.buffer in swizzles and touch.element not in places:
            facts = kernel.facts.with_loops(ranges_of(touch.loops))
            places[touch.element] = swizzles[touch.element.buffer].place(touch.element, facts)
    return replace(kernel, body=replace_buffers(kernel.body, moved, places.__getitem__))
