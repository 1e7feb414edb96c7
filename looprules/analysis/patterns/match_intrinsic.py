"""What each intrinsic means, as a test on loops. `tensorize` and the emitter both ask here.

An intrinsic is one instruction and the layouts of its operands:

| Name | The loops of one thread |
| --- | --- |
| `mma.sync` | its 4 elements of a 16 x 8 tile, each summed over 16 products of 16-bit elements in shared memory |
| `wgmma` | its N / 2 elements of a 64 x N tile that four warps share, likewise |
| `cp.async` | a copy of 4, 8 or 16 aligned bytes from global to shared memory, or of as many zeros |
| `cp.async.bulk.tensor` | a copy of a box of a tensor to a shared tile, with zeros for what lies outside |
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.index_maps.merge_dimensions import Dimension, dimensions
from looprules.analysis.patterns.match_contraction import peel_zeros
from looprules.analysis.patterns.match_fragments import (
    Threads,
    Warps,
    fragment_position,
    warps_of,
    why_not_in_registers,
)
from looprules.target import WARP
from looprules.tir.annotations import LEFT_IN_REGISTERS, TENSORIZE
from looprules.tir.build import all_of, as_int, conjuncts, flat_index, index, negate
from looprules.tir.dtypes import DType
from looprules.tir.nodes import (
    TRUE,
    Binary,
    Block,
    Buffer,
    Cast,
    Expr,
    If,
    Load,
    Loop,
    Select,
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import (
    buffers_written,
    loads,
    rewrite_stmts,
    stores,
    substitute,
    substitute_body,
    variables,
)

MMA, WGMMA, ASYNC_COPY, BULK_COPY = "mma.sync", "wgmma", "cp.async", "cp.async.bulk.tensor"
# The first and the last architecture that has each.
ARCHITECTURES = {MMA: (80, 999), WGMMA: (90, 90), ASYNC_COPY: (80, 999), BULK_COPY: (90, 999)}

DEPTH = 16  # products that one instruction adds to each element
WARPGROUP = 4  # warps that share one wgmma
MAX_BOX, MAX_BOX_RANK, MAX_BOX_STRIDE = 256, 5, 8


class _Mismatch(Exception):
    """Why the loops do not mean what the intrinsic means."""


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


@dataclass(frozen=True, slots=True)
class VectorSource:
    """Where `chosen` holds, the copy is from `first` on if `valid` holds, and else of zeros."""

    chosen: Expr
    valid: Expr
    first: Load


@dataclass(frozen=True, slots=True)
class BoxSource:
    """Where `chosen` holds, the copy is of the box at `corner`. All run from the innermost outwards."""

    chosen: Expr
    first: Load
    corner: tuple[Dimension, ...]
    counts: tuple[int, ...]
    steps: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Copy:
    """Where `guard` holds, `count` elements from `to` on are filled from one of `sources`."""

    guard: Expr
    to: Load
    count: int
    sources: tuple[VectorSource | BoxSource, ...]


def match_intrinsic(
    name: object, loop: Loop, facts: Facts, threads: Threads
) -> list[MatrixProduct] | Copy | str:
    """The operands with which the intrinsic does what `loop` does, or why there are none.

    Loops that update several buffers of sums take an instruction for each.
    """
    try:
        if name not in ARCHITECTURES:
            raise _Mismatch(f"there is no such intrinsic: use one of {', '.join(ARCHITECTURES)}")
        if name in (MMA, WGMMA) and len(buffers_written(loop)) == len(stores(loop)) > 0:
            nests = [_Nest(_only(loop, buffer), facts) for buffer in buffers_written(loop)]
            group, lowered = WARPGROUP if name == WGMMA else 1, LEFT_IN_REGISTERS in loop.annotations
            return [_match_product(nest, warps_of(threads), group, lowered) for nest in nests]
        nest = _Nest(loop, facts)
        return _match_vector(nest) if name == ASYNC_COPY else _match_box(nest)
    except _Mismatch as mismatch:
        return str(mismatch)


def left_operand(loop: Loop, launch: Stmt, facts: Facts, outside: Facts, threads: Threads) -> Buffer | str:
    """The left operand of a tensorized product, if it can stay in registers. `outside` holds around `launch`."""
    found = match_intrinsic(loop.annotations.get(TENSORIZE), loop, facts, threads)
    if not isinstance(found, list):
        return f"It must be tensorized as `{MMA}` or `{WGMMA}`."
    left = found[0].a.origin.buffer
    if left.scope != "shared" or any(x.a.transposed or x.a.origin.buffer is not left for x in found):
        return "Its left operand must be one shared buffer, whose rows run along the sum."
    if not all(facts.divides(16, x.a.origin.indices[-2]) for x in found):
        return f"Its rows of `{left.name}` must start at a multiple of 16."
    return why_not_in_registers(left, loop, launch, outside) or left


def _only(loop: Loop, buffer: Buffer) -> Stmt:
    """`loop` without its stores to other buffers."""
    return rewrite_stmts((loop,), lambda s: () if isinstance(s, Store) and s.buffer is not buffer else (s,))[
        0
    ]


class _Nest:
    """Loops of constant extents around one store."""

    def __init__(self, loop: Stmt, facts: Facts) -> None:
        self.outside, self.extents, guards = facts, dict[Var, int](), list[Expr]()
        body: tuple[Stmt, ...] = (loop,)
        while not (len(body) == 1 and isinstance(store := body[0], Store)):
            match body:
                case (Loop(thread=None) as inner,) if count := as_int(inner.extent):
                    self.extents[inner.var], body = count, inner.body
                    facts = facts.with_loop(inner.var, inner.extent)
                case (If(otherwise=()) as branch,):
                    guards, body = [*guards, branch.condition], branch.then
                case (Block(init=()) as block,):
                    guards.append(block.predicate)
                    body = substitute_body(block.body, {it.var: it.value for it in block.iters})
                case _:
                    raise _Mismatch("it must be unbound loops of constant extents around a single store")
        self.guard = facts.simplify(all_of(guards))
        if self.varies(self.guard):
            raise _Mismatch(f"`{self.guard}` may hold in only some of its iterations")
        self.facts = facts.assuming(self.guard)
        self.target = Load(store.buffer, tuple(map(self.facts.simplify_index, store.indices)))
        self.value = self.facts.simplify(store.value)
        self.extents = {var: count for var, count in self.extents.items() if count > 1}

    def varies(self, expr: Expr) -> bool:
        return any(var in self.extents for var in variables(expr))

    def at_start(self, expr: Expr) -> Expr:
        return self.outside.simplify(substitute(expr, dict.fromkeys(self.extents, index(0))))

    def first(self, element: Load) -> Load:
        return Load(element.buffer, tuple(map(self.at_start, element.indices)))

    def position(self, loops: list[Var]) -> Expr:
        return flat_index(loops, [index(self.extents[var]) for var in loops])

    def is_dense(self, element: Load, position: Expr) -> bool:
        """Whether `element` lies `position` elements past the first."""
        return self.facts.equal(_address(element), _address(self.first(element)) + position)

    def uniform(self, condition: Expr) -> Expr | None:
        """`condition` without the loops, if it is the same in all their iterations."""
        start = self.at_start(condition)
        if not self.varies(condition) or (
            self.facts.assuming(start).prove(condition)
            and self.facts.assuming(negate(start)).prove(negate(condition))
        ):
            return start
        return None


def _address(element: Load) -> Expr:
    return flat_index(element.indices, element.buffer.shape)


def _match_product(nest: _Nest, warps: Warps | None, group: int, from_registers: bool) -> MatrixProduct:
    match nest.value:
        case Binary("+", sums, Binary("*", Cast(value=Load() as a), Cast(value=Load() as b))) if (
            sums == nest.target and sums.dtype is DType.FLOAT32 and a.dtype.is_half and a.dtype is b.dtype
        ):
            pass
        case _:
            raise _Mismatch("it must add to a float32 the product of two 16-bit floats of one type, widened")
    scopes = {a.buffer.scope, b.buffer.scope}
    if nest.target.buffer.scope != "local" or not (
        scopes == {"shared"} or (from_registers and "global" not in scopes)
    ):
        raise _Mismatch("the sums must be in local memory, and both operands in shared memory")
    if warps is None or warps.count % group or nest.guard != TRUE:
        raise _Mismatch(
            f"all of {WARP} lanes on the first thread axes, in each of {group} warps on the next, must run it"
        )

    spatial = [var for var in nest.extents if var in variables(nest.target)]
    summed = [var for var in nest.extents if var not in spatial]
    registers, register, k = (
        math.prod(map(nest.extents.__getitem__, spatial)),
        *map(nest.position, (spatial, summed)),
    )
    row, column = fragment_position(register, warps.lane)
    is_dense = nest.is_dense(nest.target, register)
    if math.prod(nest.extents.values()) != registers * DEPTH or not (
        is_dense or _is_matrix(nest.target, row, column, nest, warps)
    ):
        raise _Mismatch(f"it must add {DEPTH} products to each of some consecutive registers")
    if registers % 4 or registers > (4 if group == 1 else 128):
        raise _Mismatch(f"no such instruction has {registers} sums in a thread")

    row += warps.warp % group * 16
    leader = warps.first_lane | {warps.warp: warps.warp // group * group}
    for left, right in ((a, b), (b, a)):
        first, second = _operand(left, row, k, nest, leader), _operand(right, column, k, nest, leader)
        if left.buffer.scope == "local" and nest.is_dense(left, k // 8 * 4 + register // 2 % 2 * 2 + k % 2):
            first = Operand(nest.first(left), transposed=False)
        if first and second:
            return MatrixProduct(nest.first(nest.target), registers, first, second, is_dense)
    raise _Mismatch(
        f"register r of a lane must be row {'warp % 4 * 16 + ' * (group > 1)}r // 2 % 2 * 8 + lane // 4 and "
        "column r // 4 * 8 + lane % 4 * 2 + r % 2 of tiles that start at multiples of 8"
    )


def _is_matrix(sums: Load, row: Expr, column: Expr, nest: _Nest, warps: Warps) -> bool:
    """Whether the last two indices are `row` and `column` of a warp's own 16 rows."""
    origin = [nest.outside.simplify_index(substitute(i, warps.first_lane)) for i in nest.first(sums).indices]
    return (
        len(origin) >= 2
        and nest.facts.divides(16, origin[-2])
        and nest.facts.divides(8, origin[-1])
        and all(map(nest.facts.equal, sums.indices, (*origin[:-2], origin[-2] + row, origin[-1] + column)))
    )


def _operand(load: Load, at: Expr, k: Expr, nest: _Nest, leader: dict[Var, Expr]) -> Operand | None:
    facts, rank = nest.facts, len(load.indices)
    origin = [nest.outside.simplify_index(substitute(i, leader)) for i in nest.first(load).indices]
    if load.buffer.scope != "shared" or rank < 2:
        return None
    if not all(facts.divides(8, n) for n in (*origin[-2:], load.buffer.shape[-1])):
        return None
    for transposed, offsets in ((False, (at, k)), (True, (k, at))):
        expected = (*origin[:-2], origin[-2] + offsets[0], origin[-1] + offsets[1])
        if all(map(facts.equal, load.indices, expected)):
            return Operand(Load(load.buffer, tuple(origin)), transposed)
    return None


def _choices(nest: _Nest, value: Expr, chosen: Expr = TRUE) -> list[tuple[Expr, list[Expr], Load]]:
    """The loads that a copy chooses among: when each is chosen, and where it is not replaced by zero."""
    conditions, value = peel_zeros(value)
    if isinstance(value, Load) and value.buffer.scope == "global" and nest.target.buffer.scope == "shared":
        if all(map(is_index, value.indices)):
            return [(chosen, conditions, value)]
    elif isinstance(value, Select) and not loads(value.condition):
        which = nest.uniform(value.condition)
        if which is not None:
            arms = ((value.then, which), (value.otherwise, negate(which)))
            found = [each for arm, when in arms for each in _choices(nest, arm, all_of([chosen, when]))]
            return [(when, conditions + inner, load) for when, inner, load in found]
    raise _Mismatch("it must copy elements of a global buffer, or zeros, to shared memory as they are")


def _match_vector(nest: _Nest) -> Copy:
    count, position = math.prod(nest.extents.values()), nest.position(list(nest.extents))
    size = count * nest.target.dtype.bytes
    if size not in (4, 8, 16):
        raise _Mismatch(f"it copies {size} bytes, not 4, 8 or 16")
    sources = []
    for chosen, conditions, load in _choices(nest, nest.value):
        for element in (nest.target, load):
            start = _address(nest.first(element))
            if not (nest.is_dense(element, position) and nest.facts.divides(count, start)):
                raise _Mismatch(f"the elements of `{element.buffer.name}` may not be consecutive and aligned")
            if element.buffer.align % size:
                raise _Mismatch(f"`{element.buffer.name}` is not aligned to {size} bytes")
        valid = [nest.uniform(condition) for condition in conditions]
        if any(condition is None for condition in valid):
            raise _Mismatch("some of its elements may be zeros while others are not")
        sources.append(VectorSource(chosen, all_of(c for c in valid if c is not None), nest.first(load)))
    return Copy(nest.guard, nest.first(nest.target), count, tuple(sources))


def _match_box(nest: _Nest) -> Copy:
    loops, target = list(nest.extents), nest.target
    count, tile = math.prod(nest.extents.values()), [as_int(n) or 0 for n in target.buffer.shape[-2:]]
    first = nest.first(target)
    whole = len(tile) == 2 and math.prod(tile) == count and tile[1] == nest.extents[loops[-1]]
    if not (
        whole and nest.is_dense(target, nest.position(loops)) and nest.facts.divides(count, _address(first))
    ):
        raise _Mismatch("it must fill the last two dimensions of its buffer, in order")
    sources = tuple(_box(nest, *choice) for choice in _choices(nest, nest.value))
    return Copy(nest.guard, first, count, sources)


def _box(nest: _Nest, chosen: Expr, conditions: list[Expr], load: Load) -> BoxSource:
    facts, name, item = nest.facts.assuming(chosen), load.buffer.name, load.dtype.bytes
    axes = [
        axis
        for axis in reversed(_affine_dimensions(load, nest, facts))
        if as_int(axis.extent) != 1 or as_int(axis.index) != 0
    ]
    waiting, counts, steps = list(nest.extents), [], []
    for axis in axes:
        moving = {term: step for term, step in facts.terms(axis.index)[0].items() if nest.varies(term)}
        if moving and (not waiting or list(moving) != [waiting[-1]]):
            raise _Mismatch(f"each loop must move along one dimension of `{name}`, in the order of memory")
        steps.append(moving[waiting[-1]] if moving else 1)
        counts.append(nest.extents[waiting.pop()] if moving else 1)
    if waiting or counts[0] == 1 or steps[0] != 1 or not 2 <= len(axes) <= MAX_BOX_RANK:
        raise _Mismatch(f"it must read a box of 2 to {MAX_BOX_RANK} dimensions of `{name}`, row by row")
    if not all(0 < s <= MAX_BOX_STRIDE and n * s <= MAX_BOX for n, s in zip(counts, steps, strict=True)):
        raise _Mismatch(
            f"a box spans at most {MAX_BOX} elements each way, in steps of up to {MAX_BOX_STRIDE}"
        )
    if any(facts.prove(axis.extent >= 2**31) for axis in axes):
        raise _Mismatch(f"a dimension of `{name}` is too long for coordinates of 32 bits")
    corner = tuple(Dimension(nest.at_start(axis.index), axis.extent) for axis in axes)
    aligned = (corner[0].index, corner[0].extent, index(counts[0]))
    if load.buffer.align % 16 or not all(facts.divides(16, n * item) for n in aligned):
        raise _Mismatch(f"the rows of `{name}` may not start at multiples of 16 bytes")
    inside = facts.assuming(all_of(bound for axis in axes for bound in axis.bounds))
    for condition in conjuncts(all_of(conditions)):
        if not inside.prove(condition):
            raise _Mismatch(f"`{condition}` may put zeros in place of elements that `{name}` has")
    return BoxSource(chosen, nest.first(load), corner, tuple(counts), tuple(steps))


def _affine_dimensions(load: Load, nest: _Nest, facts: Facts) -> list[Dimension]:
    """Dimensions stay apart where the loops move evenly along them, since only then are zeros supplied."""
    apart = [
        Dimension(facts.simplify_index(i), n) for i, n in zip(load.indices, load.buffer.shape, strict=True)
    ]
    terms = (term for axis in apart for term in facts.terms(axis.index)[0])
    return apart if all(isinstance(t, Var) or not nest.varies(t) for t in terms) else dimensions(load, facts)
