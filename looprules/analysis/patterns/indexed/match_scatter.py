"""Recognises scatters: blocks that store at loaded indices, so that data decides which instances meet."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.inverse import inverse_of
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.assignments import net_updates, reads_any
from looprules.analysis.patterns.match_reduction import match_updates
from looprules.analysis.patterns.reducer import Kind
from looprules.tir.annotations import ATOMIC
from looprules.tir.build import all_of, as_int, cast, conjuncts, flat_index, in_range, index, negate, product
from looprules.tir.distinct import has_promise
from looprules.tir.dtypes import DType
from looprules.tir.nests import loop_chain, ranges_of
from looprules.tir.nodes import (
    TRUE,
    Binary,
    Block,
    Body,
    Cast,
    Const,
    Expr,
    Load,
    Select,
    Stmt,
    Var,
)
from looprules.tir.visit import (
    always_computed,
    buffers_read,
    loads,
    own_exprs,
    substitute_body,
    variables,
)

_INTEGER_ATOMICS = ("sum", "min", "max", "bitwise_and", "bitwise_or", "bitwise_xor")


@dataclass(frozen=True)
class Atomic:
    """`target` is combined with `value` by `kind`, or with no kind takes `value`, which is then a literal."""

    target: Load
    kind: Kind | None
    value: Expr


@dataclass(frozen=True)
class Digit:
    """A part of the subscript at `axis`, which holds it times `stride`. It lies in `range(extent)`."""

    value: Expr
    extent: Expr
    axis: int
    stride: Expr


@dataclass(frozen=True, eq=False)
class Scatter:
    """Where `guard` holds, each of `updates` goes to its element. All is in terms of the nest's loops.

    The loops are of two kinds. The subscripts tell `columns` apart whatever the data. The others number the
    `items`, and two items meet only if they agree in the `digits` of their key.
    """

    block: Block
    outside: Facts
    items: dict[Var, Expr]
    columns: dict[Var, Expr]
    digits: tuple[Digit, ...]
    guard: Expr
    updates: dict[Load, Expr]
    # For each target, its subscripts without the digits of the key.
    offsets: dict[Load, tuple[Expr, ...]]
    # What each iteration stores to elements of its own, from the values that it finds.
    outputs: dict[Load, Expr]

    @cached_property
    def count(self) -> Expr:
        return self.outside.simplify_index(product(self.items.values()))

    @cached_property
    def keys(self) -> Expr:
        """How many keys there can be."""
        return self.outside.simplify_index(product(digit.extent for digit in self.digits))

    @cached_property
    def key(self) -> Expr:
        """Of the narrowest type that holds every key, and one more."""
        dtype = index_type(self.keys + 1, self.outside)
        values = [cast(dtype, digit.value) for digit in self.digits]
        return cast(dtype, flat_index(values, [cast(dtype, digit.extent) for digit in self.digits]))

    @property
    def overwrites(self) -> bool:
        """Whether it only stores, so that the last item of a key leaves no trace of the others."""
        values = (*self.updates.values(), *self.outputs.values())
        return not any(target in loads(value) for target in self.updates for value in values)

    def element(self, target: Load, digits: list[Expr]) -> Load:
        """What `target` is for the key with these digits."""
        indices = list(self.offsets[target])
        for digit, value in zip(self.digits, digits, strict=True):
            indices[digit.axis] = value * digit.stride + indices[digit.axis]
        return Load(target.buffer, tuple(indices))


def index_type(count: Expr, facts: Facts) -> DType:
    return DType.INT32 if facts.fits(count, DType.INT32) else DType.INT64


def as_scatter(nest: Stmt, facts: Facts) -> Scatter | str:
    """The top-level `nest` as a scatter, or why it is none."""
    loops, body = loop_chain(nest)
    if len(body) != 1 or not isinstance(block := body[0], Block) or any(loop.thread for loop in loops):
        return "it is not alone in a plain loop nest"
    ranges = ranges_of(loops)
    if any(loads(n) or not facts.prove(n >= 0) or ranges.keys() & set(variables(n)) for n in ranges.values()):
        return "its loops do not have fixed extents"
    if block.init or block.predicate != TRUE or _steers_itself(block):
        return "it has an init or a predicate"
    found = guarded_updates(substitute_body(block.body, {it.var: it.value for it in block.iters}))
    if found is None:
        return "it does more than update one element of each buffer, under one condition"
    guard, updates = found
    if any(has_promise(target.indices) for target in updates):
        return "its indices are promised to be distinct"
    outputs = {target: new for target, new in updates.items() if not any(map(loads, target.indices))}
    fetches = all(reads_any(new, updates.keys() - outputs.keys()) for new in outputs.values())
    if not fetches or any(reads_any(new, outputs) for new in updates.values()):
        return "it does not store at a loaded index"
    moving = {var for var, n in ranges.items() if as_int(n) != 1}
    if not all(moving <= set(inverse_of(e.indices, ranges, facts).values) for e in outputs):
        return "its iterations share an element that is at no loaded index"
    updates = {target: new for target, new in updates.items() if target not in outputs}
    if any(it.kind == "reduce" for it in block.iters) and any(e.dtype.is_half for e in updates):
        return "it may be a 16-bit sum that rounds only at the end of its reduce axes"
    facts_inside = facts.with_loops(ranges)
    parts = {target: _take_apart(target, facts_inside) for target in updates}
    steering = {var for digits, _ in parts.values() for d in digits for var in variables(d.value)}
    columns = {var: n for var, n in ranges.items() if var not in {*steering, *variables(guard)}}
    while columns.keys() != (kept := _told_apart(columns, ranges, parts, facts)):
        columns = {var: n for var, n in columns.items() if var in kept}
    items = {var: n for var, n in ranges.items() if var not in columns}
    keys, offsets = set(), {}
    for target, (digits, rest) in parts.items():
        mixed = [axis for axis, value in enumerate(rest) if items.keys() & set(variables(value))]
        digits = [digit for digit in digits if digit.axis not in mixed]
        digits += [Digit(target.indices[axis], target.buffer.shape[axis], axis, index(1)) for axis in mixed]
        keys.add(tuple(sorted(digits, key=lambda digit: digit.axis)))
        offsets[target] = tuple(index(0) if axis in mixed else value for axis, value in enumerate(rest))
    if len(keys) > 1:
        return "its stores go by different keys"
    return Scatter(block, facts, items, columns, keys.pop(), guard, updates, offsets, outputs)


def _steers_itself(block: Block) -> bool:
    return any(buffer in footprint(block).writes for e in own_exprs(block) for buffer in buffers_read(e))


def _take_apart(target: Load, facts: Facts) -> tuple[list[Digit], list[Expr]]:
    """The loaded part of each subscript, and what is left of them all: `row * 64 + j` is `row`, and `j`."""
    digits, rest = [], []
    for axis, (value, extent) in enumerate(zip(target.indices, target.buffer.shape, strict=True)):
        loaded = [term for term in summands(value) if loads(term)]
        offset = sum((term for term in summands(value) if not loads(term)), index(0))
        digit = Digit(value, extent, axis, index(1))
        match loaded:
            case [Binary("*", a, b)] if not (loads(a) and loads(b)):
                row, stride = (a, b) if loads(a) else (b, a)
                is_size = set(variables(stride)) <= set(variables(extent)) and facts.prove(stride >= 1)
                if is_size and facts.prove(in_range(offset, stride)) and facts.divides(stride, extent):
                    digit = Digit(row, facts.simplify_index(extent // stride), axis, stride)
        digits += [digit] if loaded else []
        rest.append(index(0) if loaded and digit.value is value else offset)
    return digits, rest


def _told_apart(
    columns: dict[Var, Expr],
    ranges: dict[Var, Expr],
    parts: Mapping[Load, tuple[list[Digit], list[Expr]]],
    facts: Facts,
) -> set[Var]:
    """Those of `columns` that each target determines, by subscripts in which no other loop has a part."""
    kept, others = set(columns), ranges.keys() - columns.keys()
    for _, rest in parts.values():
        pure = [value for value in rest if others.isdisjoint(variables(value))]
        units = {var for var, extent in columns.items() if as_int(extent) == 1}
        kept &= {*inverse_of(pure, columns, facts).values, *units}
        kept -= {var for value in rest if value not in pure for var in variables(value)}
    return kept


def summands(value: Expr) -> list[Expr]:
    """The terms of a sum as it is written, without casts that only widen them."""
    if isinstance(value, Cast) and value.dtype is DType.INT64 and value.value.dtype is DType.INT32:
        return summands(value.value)
    if isinstance(value, Binary) and value.op == "+":
        return summands(value.a) + summands(value.b)
    return [value]


def guarded_updates(body: Body) -> tuple[Expr, dict[Load, Expr]] | None:
    """The condition under which `body` touches the buffers that it writes, and what it then leaves in them."""
    updates, guards = net_updates(body), list[Expr]()
    while updates:
        peeled = {target: _peel(target, value, updates) for target, value in updates.items()}
        if len(conditions := {condition for condition, _ in peeled.values()}) > 1 or TRUE in conditions:
            break
        guards += conditions
        updates = {target: value for target, (_, value) in peeled.items()}
    # A subscript need not be valid where a condition keeps the block away from its element.
    if not updates or any(e in loads(v) and not _always_reads(v, e) for e, v in updates.items()):
        return None
    return all_of(guards), updates


def _always_reads(value: Expr, target: Load) -> bool:
    return any(
        part == target
        or (
            isinstance(part, Select)
            and all(_always_reads(arm, target) for arm in (part.then, part.otherwise))
        )
        for part in always_computed(value)
    )


def _peel(target: Load, value: Expr, targets: Mapping[Load, Expr]) -> tuple[Expr, Expr]:
    """The first condition without which `target` keeps its value, unless it reads one, and the rest."""
    if isinstance(value, Select) and target in (value.then, value.otherwise):
        is_negated = value.then == target
        first, *others = conjuncts(negate(value.condition) if is_negated else value.condition) or [TRUE]
        new = value.otherwise if is_negated else value.then
        if targets.keys().isdisjoint(loads(first)):
            return first, Select(all_of(others), new, target) if others else new
    return TRUE, value


def atomic_updates(block: Block) -> tuple[Expr, list[Atomic]] | str:
    """The guard and the updates of `block`, if they give exactly the same result in any order; else why not."""
    found = None if block.init or _steers_itself(block) else guarded_updates(block.body)
    if found is None:
        return "it does more than update one element of each buffer, under one condition"
    atomics = []
    for target, update in found[1].items():
        if isinstance(update, Const):
            atomics.append(Atomic(target, None, update))
            continue
        reduction = match_updates({target: update}, {target: target})
        if reduction is None or not found[1].keys().isdisjoint(loads(reduction.values[0])):
            return f"`{target.buffer.name}` is neither set to a literal nor updated as in a reduction"
        kind, dtype = reduction.reducer.slots[0].kind, target.dtype
        is_exact = dtype.is_integer and dtype.bits >= 32 and kind in _INTEGER_ATOMICS
        if not is_exact and not (dtype is DType.FLOAT32 and kind in ("min", "max")):
            return f"no atomic takes the {kind} of {dtype} values exactly, in whatever order"
        atomics.append(Atomic(target, kind, reduction.values[0]))
    return found[0], atomics


def is_atomic(block: Block) -> bool:
    """Whether `block` is marked as atomic, and may be."""
    return bool(block.annotations.get(ATOMIC)) and not isinstance(atomic_updates(block), str)
