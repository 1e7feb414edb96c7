"""What each intrinsic means, as a test on loops. `tensorize` and the emitter both ask here.

An intrinsic is one instruction and the layouts of its operands:

| Name | The loops of one thread |
| --- | --- |
| `mma.sync` | its 4 elements of a 16 x 8 tile, each summed over 32 bytes of two rows in shared memory |
| `wgmma` | its N / 2 elements of a 64 x N tile that four warps share, likewise |
| `cp.async` | a copy of 4, 8 or 16 aligned bytes from global to shared memory, or of as many zeros |
| `cp.async.bulk.tensor` | a copy of a box of a tensor to a shared tile, with zeros for what lies outside |
| `cp.async.bulk.tensor.global` | a copy of a shared tile to a box of a tensor, but for what lies outside |
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from looprules.analysis.arith.facts import Facts
from looprules.analysis.patterns.contraction.operand_types import OperandTypes, exact_factors
from looprules.analysis.patterns.intrinsics.match_copy import BoxStore, Copy, match_copy, match_store
from looprules.analysis.patterns.intrinsics.match_fragments import (
    Threads,
    Warps,
    fragment_position,
    own_columns,
    warps_of,
    why_not_in_registers,
)
from looprules.analysis.patterns.intrinsics.nest import Mismatch, Nest
from looprules.target import VECTOR_BYTES, WARP
from looprules.tir.annotations import LEFT_IN_REGISTERS, TENSORIZE
from looprules.tir.nodes import (
    TRUE,
    Binary,
    Buffer,
    Expr,
    Load,
    Loop,
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import (
    buffers_written,
    rewrite_stmts,
    stores,
    substitute,
    variables,
)

MMA, WGMMA, ASYNC_COPY, BULK_COPY = "mma.sync", "wgmma", "cp.async", "cp.async.bulk.tensor"
BULK_STORE = "cp.async.bulk.tensor.global"
# The first and the last architecture that has each.
ARCHITECTURES = {
    MMA: (80, 999),
    WGMMA: (90, 90),
    ASYNC_COPY: (80, 999),
    BULK_COPY: (90, 999),
    BULK_STORE: (90, 999),
}

DEPTH = 16  # products of 16-bit floats that one instruction adds to each element
WARPGROUP = 4  # warps that share one wgmma


@dataclass(frozen=True, slots=True)
class Operand:
    """A tile whose first element is `origin`. Its rows run along the sum, unless it is `transposed`."""

    origin: Load
    transposed: bool


@dataclass(frozen=True, slots=True)
class MatrixProduct:
    """`registers` accumulators, from `sums` on, gain their part of `a` times `b`.

    They are consecutive if `is_dense`, and else where the rows and columns of a matrix put them.
    """

    sums: Load
    registers: int
    a: Operand
    b: Operand
    is_dense: bool

    @property
    def types(self) -> OperandTypes:
        return OperandTypes(self.a.origin.dtype, self.b.origin.dtype)


def match_intrinsic(
    name: object, loop: Loop, facts: Facts, threads: Threads
) -> list[MatrixProduct] | Copy | BoxStore | str:
    """The operands with which the intrinsic does what `loop` does, or why there are none.

    Loops that update several buffers of sums take an instruction for each.
    """
    try:
        if name not in ARCHITECTURES:
            raise Mismatch(f"there is no such intrinsic: use one of {', '.join(ARCHITECTURES)}")
        if name in (MMA, WGMMA) and len(buffers_written(loop)) == len(stores(loop)) > 0:
            nests = [Nest(_only(loop, buffer), facts) for buffer in buffers_written(loop)]
            group, lowered = WARPGROUP if name == WGMMA else 1, LEFT_IN_REGISTERS in loop.annotations
            return [_match_product(nest, warps_of(threads), group, lowered) for nest in nests]
        if name == BULK_STORE:
            return match_store(Nest(loop, facts, ragged=True))
        return match_copy(Nest(loop, facts), is_box=name != ASYNC_COPY)
    except Mismatch as mismatch:
        return str(mismatch)


def left_operand(loop: Loop, launch: Stmt, facts: Facts, outside: Facts, threads: Threads) -> Buffer | str:
    """The left operand of a tensorized product, if it can stay in registers. `outside` holds around `launch`."""
    found = match_intrinsic(loop.annotations.get(TENSORIZE), loop, facts, threads)
    if not isinstance(found, list):
        return f"It must be tensorized as `{MMA}` or `{WGMMA}`."
    left = found[0].a.origin.buffer
    if left.scope != "shared" or any(x.a.transposed or x.a.origin.buffer is not left for x in found):
        return "Its left operand must be one shared buffer, whose rows run along the sum."
    if left.dtype.bytes > 2:
        return "Its left operand must be of 8 or 16 bits."
    if not all(facts.divides(16, x.a.origin.indices[-2]) for x in found):
        return f"Its rows of `{left.name}` must start at a multiple of 16."
    return why_not_in_registers(left, loop, launch, outside) or left


def _only(loop: Loop, buffer: Buffer) -> Stmt:
    """`loop` without its stores to other buffers."""
    (nest,) = rewrite_stmts(
        (loop,), lambda s: () if isinstance(s, Store) and s.buffer is not buffer else (s,)
    )
    return nest


def _factors(nest: Nest) -> tuple[Load, Load]:
    match nest.value:
        case Binary("+", nest.target, term) | Binary("+", term, nest.target):
            match exact_factors(term):
                case (Load() as a, Load() as b):
                    return a, b
    raise Mismatch(
        "it must add to a float32 the product of two 16-bit floats of one type, two 8-bit floats or two T.tf32, "
        "or to an int32 that of two 8-bit integers, each widened first"
    )


def _match_product(nest: Nest, warps: Warps | None, group: int, from_registers: bool) -> MatrixProduct:
    a, b = _factors(nest)
    types = OperandTypes(a.dtype, b.dtype)
    scopes = {a.buffer.scope, b.buffer.scope}
    if nest.target.buffer.scope != "local" or not (
        scopes == {"shared"} or (from_registers and "global" not in scopes)
    ):
        raise Mismatch("the sums must be in local memory, and both operands in shared memory")
    if warps is None or warps.count % group or nest.guard != TRUE:
        raise Mismatch(
            f"all of {WARP} lanes on the first thread axes, in each of {group} warps on the next, must run it"
        )

    spatial = [var for var in nest.extents if var in variables(nest.target)]
    summed = [var for var in nest.extents if var not in spatial]
    registers = math.prod(nest.extents[var] for var in spatial)
    register, k = nest.position(spatial), nest.position(summed)
    row, column = fragment_position(register, warps.lane)
    is_dense = nest.is_dense(nest.target, register)
    if math.prod(nest.extents.values()) != registers * types.depth or not (
        is_dense or _is_matrix(nest.target, row, column, nest, warps)
    ):
        raise Mismatch(f"it must add {types.depth} products to each of some consecutive registers")
    grain = 8 if registers > 16 and types.sums.is_integer else 4
    if registers % grain or registers > (4 if group == 1 else 128):
        raise Mismatch(f"no such instruction has {registers} sums in a thread")

    row += warps.warp % group * 16
    leader = warps.first_lane | {warps.warp: warps.warp // group * group}
    for left, right in ((a, b), (b, a)):
        first, second = _operand(left, row, k, nest, leader), _operand(right, column, k, nest, leader)
        own = own_columns(left.dtype)
        if left.buffer.scope == "local" and nest.is_dense(
            left, (k // (4 * own) * 2 + register // 2 % 2) * own + k % own
        ):
            first = Operand(nest.first(left), transposed=False)
        if first and second:
            if (first.transposed or second.transposed) and not types.can_transpose:
                raise Mismatch(f"the rows of its {a.dtype} tiles must run along the sum")
            return MatrixProduct(nest.first(nest.target), registers, first, second, is_dense)
    raise Mismatch(
        f"register r of a lane must be row {'warp % 4 * 16 + ' * (group > 1)}r // 2 % 2 * 8 + lane // 4 and "
        "column r // 4 * 8 + lane % 4 * 2 + r % 2 of tiles that start at multiples of 8"
    )


def _is_matrix(sums: Load, row: Expr, column: Expr, nest: Nest, warps: Warps) -> bool:
    """Whether the last two indices are `row` and `column` of a warp's own 16 rows."""
    origin = [nest.outside.simplify_index(substitute(i, warps.first_lane)) for i in nest.first(sums).indices]
    return (
        len(origin) >= 2
        and nest.facts.divides(16, origin[-2])
        and nest.facts.divides(8, origin[-1])
        and all(map(nest.facts.equal, sums.indices, (*origin[:-2], origin[-2] + row, origin[-1] + column)))
    )


def _operand(load: Load, at: Expr, k: Expr, nest: Nest, leader: dict[Var, Expr]) -> Operand | None:
    facts, rank = nest.facts, len(load.indices)
    origin = [nest.outside.simplify_index(substitute(i, leader)) for i in nest.first(load).indices]
    if load.buffer.scope != "shared" or rank < 2:
        return None
    piece = VECTOR_BYTES // load.dtype.bytes
    if not all(map(facts.divides, (8, piece, piece), (*origin[-2:], load.buffer.shape[-1]))):
        return None
    for transposed, offsets in ((False, (at, k)), (True, (k, at))):
        expected = (*origin[:-2], origin[-2] + offsets[0], origin[-1] + offsets[1])
        if all(map(facts.equal, load.indices, expected)):
            return Operand(Load(load.buffer, tuple(origin)), transposed)
    return None
