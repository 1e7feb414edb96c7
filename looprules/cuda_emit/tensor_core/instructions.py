"""Replaces each tensorized loop by its instruction (mma.sync, wgmma, cp.async or TMA), operands included."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import takewhile

from looprules.analysis.arith.facts import Facts
from looprules.analysis.patterns.contraction.operand_types import DEPTH_BYTES
from looprules.analysis.patterns.intrinsics.match_copy import BoxSource, BoxStore, Copy, VectorSource
from looprules.analysis.patterns.intrinsics.match_intrinsic import (
    ARCHITECTURES,
    MMA,
    WGMMA,
    MatrixProduct,
    Operand,
    match_intrinsic,
)
from looprules.analysis.patterns.intrinsics.match_pipeline import guarded_steps
from looprules.cuda_emit.kernel_ir import KernelIR, effect, map_bodies_with_facts, read_from, write_to
from looprules.cuda_emit.memory.async_copies import copy_async
from looprules.cuda_emit.program import TensorMapArg, as_size
from looprules.cuda_emit.tensor_core.overwrite import without_clearing
from looprules.cuda_emit.tensor_core.swizzle import Swizzle
from looprules.cuda_emit.text.matrix_instructions import mma_name, wgmma_arguments
from looprules.cuda_emit.threads.launch_axes import block_threads, first_thread
from looprules.errors import EmitError
from looprules.target import VECTOR_BYTES
from looprules.tir.annotations import PERSISTENT, STAGES, TENSORIZE
from looprules.tir.attrs import Attrs
from looprules.tir.build import all_of, as_int, eq, index, product
from looprules.tir.dtypes import DType
from looprules.tir.nodes import (
    BLOCK_AXES,
    TRUE,
    Alloc,
    Body,
    Buffer,
    Call,
    Expr,
    If,
    Load,
    Loop,
    Stmt,
    Var,
    While,
)
from looprules.tir.visit import buffers_read, buffers_written, variables

COPY_BOX, STORE_BOX = "lr_copy_box", "lr_store_box"
BEGIN_PRODUCTS, COMMIT_PRODUCTS = effect("lr_wgmma_begin"), effect("lr_wgmma_commit")
AWAIT_PRODUCTS = effect("lr_wgmma_wait<0>")


def select_instructions(kernel: KernelIR, swizzles: Mapping[Buffer, Swizzle]) -> KernelIR:
    selector = _Selector(kernel, swizzles)
    body = selector.body(kernel.body, kernel.facts, ())
    return replace(kernel, body=body, tensor_maps={var: arg for arg, var in selector.maps.items()})


def intrinsic_of(stmt: Stmt) -> object:
    return stmt.annotations.get(TENSORIZE) if isinstance(stmt, Loop) else None


def _holds_only(stmt: Stmt, intrinsic: str) -> bool:
    """Whether `stmt` is nothing but that instruction, in unrolled loops."""
    if intrinsic_of(stmt) is not None or not isinstance(stmt, Loop):
        return intrinsic_of(stmt) == intrinsic
    return stmt.kind == "unroll" and all(_holds_only(inner, intrinsic) for inner in stmt.body)


class _Selector:
    def __init__(self, kernel: KernelIR, swizzles: Mapping[Buffer, Swizzle]) -> None:
        self.kernel, self.swizzles = kernel, swizzles
        self.threads, self.written = block_threads(kernel), set(buffers_written(kernel.body))
        self.maps: dict[TensorMapArg, Var] = {}
        # Fragments on their way out to the loop before which they are loaded, with the loops that they span.
        self.fragments: dict[tuple[Operand, bool], Load] = {}
        self.fetches: list[tuple[int, Body]] = []
        # The sums that the present group of wgmma overwrites, in place of the loop that cleared them.
        self.fresh: list[Buffer] = []

    def body(self, body: Body, facts: Facts, path: tuple[Stmt, ...]) -> Body:
        result: Body = ()
        for stmt in body:
            is_group = _holds_only(stmt, WGMMA) and not (path and _holds_only(path[-1], WGMMA))
            if is_group:
                result, self.fresh = without_clearing(result, stmt, facts)
            if isinstance(stmt, Loop) and intrinsic_of(stmt) is not None:
                new = self._instruction(stmt, facts, path)
            else:
                new = (map_bodies_with_facts(stmt, facts, partial(self.body, path=(*path, stmt))),)
            fetched = tuple(s for depth, fetch in self.fetches if depth == len(path) for s in fetch)
            self.fetches = [(depth, fetch) for depth, fetch in self.fetches if depth < len(path)]
            self.fragments = self.fragments if self.fetches else {}
            if is_group:
                sums = buffers_written(stmt)
                inputs = [s.buffer for s in fetched if isinstance(s, Alloc)]
                inputs += [buffer for buffer in sums if buffer not in self.fresh]
                new = (
                    *map(_pin, inputs),
                    BEGIN_PRODUCTS,
                    *new,
                    COMMIT_PRODUCTS,
                    AWAIT_PRODUCTS,
                    *map(_pin, sums),
                )
            result += fetched + new
        return result

    def _instruction(self, loop: Loop, facts: Facts, path: tuple[Stmt, ...]) -> Body:
        name = str(intrinsic_of(loop))
        found = match_intrinsic(name, loop, facts, self.threads)
        if isinstance(found, str):
            raise _refusal(loop, found)
        first, last = ARCHITECTURES[name]
        if not first <= self.kernel.target.sm <= last:
            raise _refusal(loop, f"{self.kernel.target.arch} has no such instruction")
        if isinstance(found, BoxStore):
            moves = self._box(loop, found.tile, found.box, is_store=True)
            return (If(found.guard, moves),)
        if isinstance(found, Copy):
            return self._copy(loop, found, path)
        ours = {var for var, _ in self.threads.values()}
        controls = [
            s.extent if isinstance(s, Loop) else s.condition for s in path if isinstance(s, Loop | If | While)
        ]
        if any(ours & set(variables(c)) or self.written & set(buffers_read(c)) for c in controls):
            raise _refusal(loop, "not all threads may reach it together")
        if any(self.kernel.target.sm < one.types.first_sm for one in found):
            raise _refusal(loop, f"{self.kernel.target.arch} has none for its operands' types")
        if not all(one.is_dense for one in found):
            raise _refusal(loop, "its sums are not in consecutive registers")
        each = (self._mma(one, path) if name == MMA else self._wgmma(loop, one, facts, path) for one in found)
        return tuple(stmt for body in each for stmt in body)

    def _mma(self, found: MatrixProduct, path: tuple[Stmt, ...]) -> Body:
        """Each fragment is loaded once, ahead of the unrolled loops over the accumulators that share it."""
        depth = len(path)
        while depth and _holds_only(outer := path[depth - 1], MMA) and _moves(outer, found.sums):
            depth -= 1
        a, b = (self._fragment(x, x is found.a, path, depth) for x in (found.a, found.b))
        return (effect(mma_name(found.types), write_to(found.sums), read_from(a), read_from(b)),)

    def _fragment(self, operand: Operand, is_left: bool, path: tuple[Stmt, ...], depth: int) -> Load:
        if (operand, is_left) not in self.fragments:
            origin, count = operand.origin, 4 if is_left else 2
            loops = [loop for loop in path[depth:] if isinstance(loop, Loop) and _moves(loop, origin)]
            name = f"{origin.buffer.name.removesuffix('_shared')}_fragment"
            buffer = Buffer(name, (*(loop.extent for loop in loops), index(count)), DType.UINT32, "local")
            first = Load(buffer, (*(loop.var for loop in loops), index(0)))
            fetch: Stmt = effect("lr_pack_fragment", write_to(first), read_from(origin))
            if origin.buffer.scope == "shared":
                helper = f"lr_load_matrices<{count}, {str(operand.transposed).lower()}>"
                fetch = effect(helper, write_to(first), read_from(self._own_row(operand, is_left)))
            for loop in reversed(loops):
                fetch = replace(loop, body=(fetch,), annotations=Attrs())
            self.fetches.append((depth, (Alloc(buffer), fetch)))
            self.fragments[operand, is_left] = first
        return self.fragments[operand, is_left]

    def _own_row(self, operand: Operand, is_left: bool) -> Load:
        """Lane 8 * i + r points at row r of matrix i. Those of the left operand go down, then along the sum."""
        lane, piece = self.threads["threadIdx.x"][0], VECTOR_BYTES // operand.origin.dtype.bytes
        across, along = (
            (lane // 8 % 2 * 8, lane // 16 * piece) if is_left else (index(0), lane // 8 % 2 * piece)
        )
        row, column = (along, across) if operand.transposed else (across, along)
        *outer, top, left = operand.origin.indices
        return Load(operand.origin.buffer, (*outer, top + row + lane % 8, left + column))

    def _wgmma(self, loop: Loop, found: MatrixProduct, facts: Facts, path: tuple[Stmt, ...]) -> Body:
        group = list(takewhile(lambda outer: _holds_only(outer, WGMMA), reversed(path)))
        shape = wgmma_arguments(found.types, 2 * found.registers, found.a.transposed, found.b.transposed)
        sums, b = write_to(found.sums), self._describe(loop, found.b, facts)
        if found.a.origin.buffer.scope == "local":
            form = "lr_wgmma_registers"
            a: Expr = read_from(self._fragment(found.a, True, path, len(path) - len(group)))
        else:
            form, a = "lr_wgmma", self._describe(loop, found.a, facts)
        adding = (effect(f"{form}{shape}", sums, a, b),)
        if found.sums.buffer not in self.fresh:
            return adding
        summed = (outer.var for outer in group if isinstance(outer, Loop) and not _moves(outer, found.sums))
        return (
            If(all_of(eq(var, 0) for var in summed), (effect(f"{form}_set{shape}", sums, a, b),), adding),
        )

    def _describe(self, loop: Loop, operand: Operand, facts: Facts) -> Expr:
        origin, swizzle = operand.origin, self.swizzles.get(operand.origin.buffer)
        if swizzle is None:
            raise _refusal(loop, f"`{origin.buffer.name}` must be swizzled, in rows of 32 bytes or more")
        run = swizzle.columns if operand.transposed else DEPTH_BYTES // origin.dtype.bytes
        if not facts.divides(run, origin.indices[-1]):
            raise _refusal(loop, f"its part of `{origin.buffer.name}` starts in the middle of a panel")
        helper = f"lr_describe_tile<{swizzle.width}, {swizzle.width * swizzle.rows}>"
        # The descriptors of a tile's parts differ by constants, which saves computing each.
        *outer, row, column = origin.indices
        tile = read_from(Load(origin.buffer, (*outer, index(0), index(0))))
        offset = (column // swizzle.columns * swizzle.rows + row) * swizzle.columns + column % swizzle.columns
        return Call(helper, (tile, offset), DType.UINT64)

    def _copy(self, loop: Loop, copy: Copy, path: tuple[Stmt, ...]) -> Body:
        body: Body = ()
        for source in reversed(copy.sources):
            if isinstance(source, VectorSource):
                move: Body = (
                    copy_async(copy.to, source.first, copy.count * copy.to.dtype.bytes, source.valid),
                )
            else:
                move = self._box(loop, copy.to, source)
            body = (If(source.chosen, move, body),) if body else move
        if isinstance(copy.sources[0], BoxSource):
            in_ring = not path or _is_ring(path)
            first = self.kernel.facts.assuming(first_thread(self.kernel, set(BLOCK_AXES)))
            if not (in_ring and first.prove(copy.guard)):
                raise _refusal(
                    loop,
                    "it must lie directly in a pipelined loop or in that over blocks, and run in each iteration",
                )
            return body
        return (If(copy.guard, body),)

    def _box(self, loop: Loop, tile: Load, source: BoxSource, is_store: bool = False) -> Body:
        """A copy for each panel of the tile."""
        buffer, swizzle = source.first.buffer, self.swizzles.get(tile.buffer)
        if swizzle is None:
            raise _refusal(loop, f"`{tile.buffer.name}` must be swizzled, in rows of 32 bytes or more")
        extents = [axis.extent for axis in source.corner]
        strides = (axis.stride * buffer.dtype.bytes for axis in source.corner[1:])
        steps = (1,) if source.sides else source.steps[1:]
        box = (swizzle.columns, *(n * step for n, step in zip(source.counts[1:], steps, strict=True)))
        arg = TensorMapArg(
            buffer,
            tuple(map(as_size, extents)),
            tuple(map(as_size, strides)),
            box,
            source.steps,
            swizzle.width,
            tuple((side.lower, as_size(side.upper)) for side in source.sides),
        )
        tensor_map = self.maps.setdefault(arg, Var(f"{buffer.name}_map", DType.UINT64))
        panel = Var("panel") if source.panel is None else source.panel
        to = Load(tile.buffer, (*tile.indices[:-1], panel * swizzle.columns))
        first, *corner = (axis.index for axis in source.corner)
        if source.sides:
            offsets = (side.offset for side in source.sides)
            move = effect(f"{COPY_BOX}_im2col", write_to(to), tensor_map, first, *corner, *offsets)
        else:
            helper, place = (STORE_BOX, read_from(to)) if is_store else (COPY_BOX, write_to(to))
            move = effect(helper, place, tensor_map, first + panel * swizzle.columns, *corner)
        return (Loop(panel, index(source.counts[0] // swizzle.columns), (move,), "unroll"),)


def _is_ring(path: tuple[Stmt, ...]) -> bool:
    """Whether `path` ends in a loop with a ring of tiles, or in the condition that skips some of its steps."""
    if isinstance(path[-1], If) and len(path) > 1 and isinstance(loop := path[-2], Loop):
        return STAGES in loop.annotations and guarded_steps(loop)[0] != TRUE
    return isinstance(path[-1], Loop) and not {STAGES, PERSISTENT}.isdisjoint(path[-1].annotations)


def _pin(sums: Buffer) -> Stmt:
    return effect(
        f"lr_pin<{as_int(product(sums.shape))}>", write_to(Load(sums, (index(0),) * len(sums.shape)))
    )


def _moves(loop: Stmt, element: Load) -> bool:
    return isinstance(loop, Loop) and loop.var in variables(element)


def _refusal(loop: Loop, why: str) -> EmitError:
    return EmitError(f"loop `{loop.var.name}` cannot run as `{intrinsic_of(loop)}`: {why}")
