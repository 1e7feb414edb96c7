"""Recognises scatters: blocks that store at loaded indices, so that data decides which instances meet."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.inverse import inverse_of, tells_apart
from looprules.analysis.patterns.assignments import reads_any
from looprules.analysis.patterns.indexed.match_atomic import guarded_updates, steers_itself
from looprules.tir.build import (
    as_int,
    cast,
    flat_index,
    in_range,
    index,
    product,
    summands,
)
from looprules.tir.distinct import has_promise
from looprules.tir.nests import lone_block, ranges_of
from looprules.tir.nodes import (
    TRUE,
    Binary,
    Block,
    Expr,
    Load,
    Stmt,
    Var,
)
from looprules.tir.visit import (
    loads,
    substitute_body,
    variables,
)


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
        dtype = self.outside.index_type(self.keys + 1)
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


def as_scatter(nest: Stmt, facts: Facts) -> Scatter | str:
    """The top-level `nest` as a scatter, or why it is none."""
    loops, block = lone_block(nest)
    if block is None:
        return "it is not alone in a plain loop nest"
    ranges = ranges_of(loops)
    if any(loads(n) or not facts.prove(n >= 0) or ranges.keys() & set(variables(n)) for n in ranges.values()):
        return "its loops do not have fixed extents"
    if block.init or block.predicate != TRUE or steers_itself(block):
        return "it has an init or a predicate"
    found = guarded_updates(substitute_body(block.body, block.bindings))
    if found is None:
        return "it does more than update one element of each buffer, under one condition"
    guard, updates = found
    if any(has_promise(target.indices) for target in updates):
        return "its indices are promised to be distinct"
    outputs = {target: new for target, new in updates.items() if not any(map(loads, target.indices))}
    fetches = all(reads_any(new, updates.keys() - outputs.keys()) for new in outputs.values())
    if not fetches or any(reads_any(new, outputs) for new in updates.values()):
        return "it does not store at a loaded index"
    if not all(tells_apart(element.indices, ranges, facts) for element in outputs):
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
