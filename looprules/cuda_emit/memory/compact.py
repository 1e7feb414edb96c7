"""Buffer compaction: shrinks local and shared buffers to what one thread or one block holds.

An index such as `row * 4096 + step * 1024 + thread * 8 + element` loses the terms that its owner fixes (`row`,
`thread`), and the gaps between the rest close: `step * 8 + element`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce
from itertools import dropwhile

from looprules.analysis.arith.facts import Facts
from looprules.cuda_emit.kernel_ir import KernelIR, facts_in
from looprules.cuda_emit.memory.liveness import fresh_loops, is_written_once
from looprules.cuda_emit.threads.accesses import LoweredAccess, touches
from looprules.errors import EmitError
from looprules.tir.annotations import CLEAR_REGISTERS, PEEL_LAST, SHARED_PADDING, STAGES
from looprules.tir.build import as_int, fold, index, negate
from looprules.tir.nests import ranges_of
from looprules.tir.nodes import (
    BLOCK_AXES,
    Alloc,
    Body,
    Buffer,
    Expr,
    Let,
    Load,
    Loop,
    Select,
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import (
    buffers_allocated,
    loads,
    map_operands,
    map_own_exprs,
    rewrite_stmts,
    statements,
    subexprs,
    variables,
)


def compact(kernel: KernelIR) -> KernelIR:
    declared = buffers_allocated(kernel.body)
    users: dict[Buffer, list[LoweredAccess]] = {}
    for touch in touches(kernel.body, kernel.facts):
        if touch.element.buffer.scope != "global" and touch.element.buffer not in declared:
            users.setdefault(touch.element.buffer, []).append(touch)

    threads = {kernel.axes[axis].var for axis in BLOCK_AXES if axis in kernel.axes}
    lets = {stmt.var for stmt in statements(kernel.body) if isinstance(stmt, Let)}
    moved: dict[Load, Load] = {}
    homes: dict[Var | None, list[Buffer]] = {}
    written_once = set()
    for buffer, accesses in users.items():
        sharers = threads if buffer.scope == "shared" else set()
        serial = {loop.var for access in accesses for loop in access.loops if not loop.thread}
        fresh = fresh_loops(accesses, sharers, kernel.facts)
        varying = sharers | lets | (serial - fresh)
        dimensions = [_dimension(axis, accesses, varying, kernel) for axis in range(len(buffer.shape))]
        shape = [dimension.extent for dimension in dimensions]
        small = replace(buffer, shape=(*shape[:-1], *(extent + _padding(accesses) for extent in shape[-1:])))
        for i, access in enumerate(accesses):
            moved[access.element] = Load(small, tuple(dimension.indices[i] for dimension in dimensions))
        homes.setdefault(_home(accesses[0], fresh), []).append(small)
        if _has_room_for_every_element(accesses, dimensions, kernel.facts):
            written_once.add(small)

    def move(expr: Expr) -> Expr:
        if expr.summary.loads == ():
            return expr
        return map_operands(moved.get(expr, expr) if isinstance(expr, Load) else expr, move)

    def move_in(stmt: Stmt) -> Body:
        if isinstance(stmt, Store) and (target := moved.get(stmt.target)) is not None:
            stmt = Store(target.buffer, target.indices, stmt.value)
        if isinstance(stmt, Loop) and stmt.var in homes:
            stmt = replace(stmt, body=(*map(Alloc, homes[stmt.var]), *stmt.body))
        return (map_own_exprs(stmt, move),)

    body = (*map(Alloc, homes.get(None, ())), *rewrite_stmts(kernel.body, move_in))
    return replace(kernel, body=body, written_once=frozenset(written_once))


def _home(access: LoweredAccess, fresh: set[Var]) -> Var | None:
    """The peeled or clearing loop, if any, that refills these registers. They are declared in it."""
    # A pipeline takes its loop apart, and is neither.
    loops = (loop for loop in access.loops if STAGES not in loop.annotations and loop.var in fresh)
    homes = (
        loop.var for loop in loops if PEEL_LAST in loop.annotations or CLEAR_REGISTERS in loop.annotations
    )
    return next(homes, None) if access.element.buffer.scope == "local" else None


@dataclass(frozen=True)
class _Dimension:
    """One dimension of a compacted buffer: its extent, and each access's index."""

    extent: Expr
    indices: list[Expr]


@dataclass(frozen=True)
class _Index:
    """An index as a sum: terms that the buffer's owner fixes, terms that vary, and a constant."""

    fixed: dict[Expr, int]
    varying: dict[Expr, int]
    constant: int
    access: LoweredAccess

    @property
    def start(self) -> Expr:
        return reduce(lambda a, b: a + b, (term * c for term, c in self.fixed.items()), index(0))

    def without(self, terms: set[Expr]) -> _Index:
        return replace(self, varying={term: c for term, c in self.varying.items() if term not in terms})

    def part(self, low: int, high: int | None) -> Expr:
        """The varying terms with coefficients from `low` up to `high`, in units of `low`."""
        terms = [t * (c // low) for t, c in self.varying.items() if low <= abs(c) < (high or abs(c) + 1)]
        return reduce(lambda a, b: a + b, terms, index(0))


def _dimension(axis: int, accesses: list[LoweredAccess], varying: set[Var], kernel: KernelIR) -> _Dimension:
    buffer = accesses[0].element.buffer
    indices = [access.element.indices[axis] for access in accesses]
    packed, is_part = None, False
    if all(map(kernel.facts.is_index, indices)):
        split = [
            _split(i, access, varying, kernel.facts) for i, access in zip(indices, accesses, strict=True)
        ]
        fullest = max(split, key=lambda index: len(index.fixed))
        split = [_rebased(index, fullest) for index in split]
        is_part = bool(split[0].fixed)
        if all(index.fixed == split[0].fixed for index in split):
            skew = _skew(split, varying - _told(axis, accesses, varying, kernel.facts))
            packed, is_part = (
                _pack([index.without(skew) for index in split], kernel.facts),
                is_part or bool(skew),
            )
        else:
            owners = {a.var for a in kernel.axes.values()} - varying
            if any(i.access.writes and owners & set(variables(i.start)) for i in split):
                owner = "thread" if buffer.scope == "local" else "thread block"
                raise EmitError(
                    f"{buffer.scope} buffer `{buffer.name}` may be read by a {owner} that did not write it: "
                    "split its loops alike in all blocks, or give it a wider scope"
                )

    whole = buffer.shape[axis]
    if (bound := kernel.facts.bounds(whole)[1]) is not None:
        whole = whole if buffer.scope == "shared" else index(bound)
        # A shared dimension that is all in use keeps its extent, so that flat indices can collapse.
        if packed is None or (
            buffer.scope == "shared" and not is_part and kernel.facts.prove(whole <= packed.extent)
        ):
            return _Dimension(whole, indices)
    if packed is None:
        raise EmitError(
            f"dimension {axis} of {buffer.scope} buffer `{buffer.name}` has no constant bound: "
            "compute it under a loop with a smaller tile, assume a bound, or make it global"
        )
    return packed


def _told(axis: int, accesses: list[LoweredAccess], varying: set[Var], facts: Facts) -> set[Expr]:
    """The variables that are all that varies in a subscript before `axis`, which all accesses have alike."""
    first = accesses[0]
    common = (
        i
        for n, i in enumerate(first.element.indices[:axis])
        if all(a.element.indices[n] == i for a in accesses)
    )
    moving = (_split(i, first, varying, facts).varying for i in common if facts.is_index(i))
    return {term for terms in moving if len(terms) == 1 for term in terms}


def _skew(indices: list[_Index], untold: set[Var]) -> set[Expr]:
    """The terms that move a whole row, as the shift of a peeled one does. Without them its vectors are aligned."""
    return {
        term
        for term, c in indices[0].varying.items()
        if not isinstance(term, Var)
        and untold.isdisjoint(variables(term))
        and all(index.varying.get(term) == c for index in indices)
    }


def _in_loops(access: LoweredAccess, facts: Facts) -> Facts:
    """What the loops alone say. Guards differ between accesses, and would make equal terms look different."""
    for loop in access.loops:
        (facts,) = facts_in(loop, facts)
    return facts


def _split(value: Expr, access: LoweredAccess, varying: set[Var], facts: Facts) -> _Index:
    terms, constant = _in_loops(access, facts).terms(value)
    moving = {term: c for term, c in terms.items() if varying & set(variables(term))}
    return _Index({term: c for term, c in terms.items() if term not in moving}, moving, constant, access)


def _rebased(index: _Index, model: _Index) -> _Index:
    """Brings back the fixed terms that a guard has turned into a constant, as it does the only row into 0."""
    if index.fixed == model.fixed:
        return index
    known = _under_selects(index.access).bounds(index.start + index.constant - model.start)
    is_constant = known[0] is not None and known[0] == known[1]
    return replace(index, fixed=model.fixed, constant=known[0] or 0) if is_constant else index


def _under_selects(access: LoweredAccess) -> Facts:
    """Adds the condition of each arm that holds all of the statement's loads of the element."""
    facts, count = access.facts, loads(access.stmt).count(access.element)
    for expr in subexprs(access.stmt) if not access.writes else ():
        if isinstance(expr, Select):
            for arm, condition in ((expr.then, expr.condition), (expr.otherwise, negate(expr.condition))):
                facts = facts.assuming(condition) if loads(arm).count(access.element) == count else facts
    return facts


def _pack(indices: list[_Index], facts: Facts) -> _Dimension | None:
    """Reads the varying terms as the digits of a number, and gives each digit only the room it uses."""
    coefficients = sorted({abs(c) for i in indices for c in i.varying.values()} - {1})
    packed, unit, low = [index(0)] * len(indices), 1, 1
    for high in (*coefficients, None):
        digits = [i.part(low, high) + (i.constant if low == 1 else 0) for i in indices]
        # A digit that is itself a quotient, as in a flattened tile, is bounded only by its guard.
        known = [
            _in_loops(i.access, facts)
            if high or all(isinstance(t, Var) for t in i.varying)
            else i.access.facts
            for i in indices
        ]
        bounds = [bound for f, digit in zip(known, digits, strict=True) for bound in f.bounds(digit)]
        values = [bound for bound in bounds if bound is not None]
        if len(values) < len(bounds):
            return None
        size = max(values) - min(values) + 1
        if high and (size * low >= high or any(c % high for c in coefficients if c > high)):
            continue
        digits = [digit - min(values) for digit in digits]
        packed = [digit * unit + rest for digit, rest in zip(digits, packed, strict=True)]
        if high is None:
            return _Dimension(_last_extent(digits, indices, size, facts) * unit, packed)
        unit, low = unit * size, high
    return None


def _last_extent(digits: list[Expr], indices: list[_Index], bound: int, facts: Facts) -> Expr:
    """Shared memory is sized at launch, so its leading digit can follow the sizes instead of their bound."""
    writes = [(digit, i.access) for digit, i in zip(digits, indices, strict=True) if i.access.writes]
    if len(writes) != 1 or writes[0][1].element.buffer.scope != "shared":
        return index(bound)
    digit, write = writes[0]
    loops = ranges_of(write.loops)
    terms, constant = _in_loops(write, facts).terms(digit)
    extent = index(constant + 1)
    for term, coefficient in terms.items():
        if (
            not isinstance(term, Var)
            or term not in loops
            or coefficient < 0
            or set(variables(loops[term])) & set(loops)
        ):
            return index(bound)
        extent += (loops[term] - 1) * coefficient
    return facts.simplify_index(fold("max", extent, 0))


def _has_room_for_every_element(
    accesses: list[LoweredAccess], dimensions: list[_Dimension], facts: Facts
) -> bool:
    """Whether each iteration of the one store has a slot of its own, even where its guard fails."""
    if not is_written_once(accesses, facts):
        return False
    i, write = next((i, access) for i, access in enumerate(accesses) if access.writes)
    facts = _in_loops(write, facts)
    inner = list(dropwhile(lambda dimension: as_int(dimension.extent) == 1, dimensions))[1:]
    return all(facts.prove(d.indices[i] >= 0) and facts.prove(d.indices[i] < d.extent) for d in inner)


def _padding(accesses: list[LoweredAccess]) -> int:
    """The elements to leave after each row, where a loop that fills the buffer asks for some bytes."""
    asked = (loop.annotations.get(SHARED_PADDING) for a in accesses if a.writes for loop in a.loops)
    buffer = accesses[0].element.buffer
    return max(
        (n // buffer.dtype.bytes for n in asked if isinstance(n, int) and buffer.scope == "shared"), default=0
    )
