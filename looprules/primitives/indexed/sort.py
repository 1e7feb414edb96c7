"""sort_by_key: a stable sort of a scatter's items, after which each key updates its own elements in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from looprules.analysis.indexed.match_scatter import Scatter, index_type
from looprules.analysis.patterns.assignments import assign_together
from looprules.primitives.indexed.last_store import scatter_at
from looprules.primitives.indexed.new_stages import NewStages, bits_of, count_leading, iteration, store
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import find_block
from looprules.tir.build import binary, cast, ceildiv, const, index, select
from looprules.tir.distinct import distinct
from looprules.tir.dtypes import DType
from looprules.tir.nests import guarded, unflatten
from looprules.tir.nodes import TRUE, Buffer, Call, Expr, IterKind, Let, Load, PrimFunc, Var
from looprules.tir.visit import substitute, substitute_body, swap

# Items whose digits one word marks.
WORD = 64
MAX_DIGIT_BITS = 16


@dataclass(frozen=True)
class _Order:
    """The key and the number of the item at each position."""

    key: Callable[[Expr], Expr]
    item: Callable[[Expr], Expr]


def sort_by_key(
    func: PrimFunc, block: str, digit_bits: int = 0, sparse: bool = False
) -> tuple[PrimFunc, list[str]]:
    """Turns a scatter into segments, one for each key, whose steps are its items in their order. Always legal.

    It is a radix sort by digits of at most `digit_bits`, or with 0 one that ranks each item among all others.
    If `sparse`, only the keys that occur get a segment. Returns the blocks that mark each digit, or that
    rank and move, and last the one that finds where the segments start.
    """
    site = find_block(func, block)
    with refusing("sort the items of", site):
        scatter = scatter_at(site)
        if type(digit_bits) is not int or not 0 <= digit_bits <= MAX_DIGIT_BITS:
            raise Obstacle(f"digit_bits must be an integer from 0 to {MAX_DIGIT_BITS}, got {digit_bits!r}.")
    sorter = _Sorter(NewStages(site.ancestor(0)), scatter)
    # Items that the guard skips get a key of their own, and so go to the end.
    key = select(scatter.guard, scatter.key, cast(scatter.key.dtype, scatter.keys))
    order = _Order(
        lambda position: substitute(key, iteration(scatter.items, position)), lambda position: position
    )
    if digit_bits:
        bits = bits_of(scatter.keys - int(scatter.guard == TRUE), scatter.outside)
        width = -(-bits // -(-bits // digit_bits))
        for shift in range(0, bits, width):
            order = sorter.by_digit(order, shift, min(width, bits - shift))
    else:
        order = sorter.by_rank(order)
    sorter.update(order, sparse)
    return sorter.new.done(), sorter.made


class _Sorter:
    def __init__(self, new: NewStages, scatter: Scatter) -> None:
        self.new, self.scatter, self.made = new, scatter, list[str]()
        self.name, self.dtype = scatter.block.name, index_type(scatter.count, scatter.outside)
        self.item = Var("item", scatter.count.dtype)
        self.items = {self.item: scatter.count}

    def by_rank(self, order: _Order) -> _Order:
        other = Var("other", self.item.dtype)
        rank = Load(self.new.temp(f"{self.name}_rank", [self.scatter.count], self.dtype), (self.item,))
        ours, theirs = order.key(self.item), order.key(other)
        precedes = binary("<", theirs, ours + cast(ours.dtype, other < self.item))
        count = (store(rank, rank + cast(self.dtype, precedes)),)
        steps = {other: self.scatter.count}
        ranking = self.new.add(f"{self.name}_rank", self.items, count, steps, (store(rank, 0),))
        moving, order = self._move(order, rank)
        self.made += [ranking, moving]
        return order

    def by_digit(self, order: _Order, shift: int, bits: int) -> _Order:
        """One pass of counting sort. A bit marks each item under its digit, and its place is the bits before it."""
        words = self.new.facts.simplify_index(ceildiv(self.scatter.count, WORD))
        size = self.new.facts.simplify_index(words * (1 << bits))
        marks = self.new.temp(f"{self.name}_marks", [size], DType.UINT64)
        before = self.new.temp(f"{self.name}_before", [size], self.dtype)
        total = Load(self.new.temp(f"{self.name}_total", [], self.dtype), ())
        at = Var("word", size.dtype)
        digit = binary("&", binary(">>", order.key(self.item), shift), (1 << bits) - 1)
        word = cast(index_type(size, self.new.facts), digit) * words + self.item // WORD
        bit = binary("<<", const(1, DType.UINT64), cast(DType.UINT64, self.item % WORD))
        ours, any_word = Load(marks, (word,)), Load(marks, (at,))
        running = (store(Load(before, (at,)), total), store(total, total + self._ones(any_word)))
        self.new.add(f"{self.name}_clear", {at: size}, (store(any_word, 0),))
        self.made.append(
            self.new.add(f"{self.name}_mark", self.items, (store(ours, binary("|", ours, bit)),))
        )
        self.new.add(f"{self.name}_count", {}, running, {at: size}, (store(total, 0),))
        below = binary("&", ours, binary("-", bit, const(1, DType.UINT64)))
        return self._move(order, Load(before, (word,)) + self._ones(below))[1]

    def _ones(self, word: Expr) -> Expr:
        return cast(self.dtype, Call("popcount", (word,), word.dtype))

    def _move(self, order: _Order, place: Expr) -> tuple[str, _Order]:
        keys = self.new.temp(f"{self.name}_keys", [self.scatter.count], self.scatter.key.dtype)
        items = self.new.temp(f"{self.name}_items", [self.scatter.count], self.dtype)
        to = Let(Var("place", place.dtype), place)
        moves = (
            store(Load(buffer, (distinct(to.var),)), value(self.item))
            for buffer, value in ((keys, order.key), (items, order.item))
        )
        name = self.new.add(f"{self.name}_move", self.items, (to, *moves))
        return name, _Order(lambda at: Load(keys, (at,)), lambda at: Load(items, (at,)))

    def _offsets(self, order: _Order, segments: Expr, least_key: Callable[[Var], Expr]) -> Buffer:
        """For each segment and one more, how many items have less than its `least_key`."""
        offsets, at = (
            self.new.temp(f"{self.name}_offsets", [segments + 1], self.dtype),
            Var("at", segments.dtype),
        )
        least = Let(Var("least", self.scatter.key.dtype), cast(self.scatter.key.dtype, least_key(at)))
        search, found = count_leading(self.scatter.count, lambda p: order.key(p) < least.var, self.new.facts)
        body = (least, *search, store(Load(offsets, (at,)), found))
        self.made.append(self.new.add(f"{self.name}_offsets", {at: offsets.shape[0]}, body))
        return offsets

    def update(self, order: _Order, sparse: bool) -> None:
        """If `sparse`, there is a segment for each position, empty unless a key begins there."""
        scatter, new = self.scatter, self.new
        count = scatter.count if sparse else scatter.keys
        row, step = Var("key", count.dtype), Var("step", self.dtype)
        points, extents = {row: count} | scatter.columns, [digit.extent for digit in scatter.digits]

        def after_last_key(at: Var) -> Expr:
            return binary("min", select(at > 0, order.key(at - 1) + 1, index(0)), scatter.keys)

        offsets = self._offsets(order, count, after_last_key if sparse else lambda at: at)
        start, end = Load(offsets, (row,)), Load(offsets, (row + 1,))
        digits = list(unflatten(order.key(row) if sparse else row, extents))
        elements = {target: scatter.element(target, digits) for target in scatter.updates}
        states, occurs = elements, start < end
        if sparse:
            shape = list(points.values())
            states = {
                e: Load(new.temp(f"{e.buffer.name}_rows", shape, e.dtype), tuple(points)) for e in elements
            }
            gather = (store(states[e], select(occurs, elements[e], const(0, e.dtype))) for e in elements)
            new.add(f"{self.name}_gather", points, tuple(gather))

        moved = dict[Expr, Expr](states.items())
        ours = iteration(scatter.items, order.item(start + step))
        results = scatter.outputs | scatter.updates
        values = [substitute(swap(value, moved), ours) for value in results.values()]
        shape = [scatter.count, *scatter.columns.values()]
        fetched = {e: new.temp(f"{e.buffer.name}_sorted", shape, e.dtype) for e in scatter.outputs}
        targets = [
            *(Load(buffer, (step + start, *scatter.columns)) for buffer in fetched.values()),
            *states.values(),
        ]
        # Calling the steps a reduction would let a 16-bit sum round less often than it did.
        kind: IterKind = "opaque" if fetched or any(target.dtype.is_half for target in states) else "reduce"
        new.add(self.name, points, assign_together(targets, values), {step: end - start}, (), kind)
        for output, buffer in fetched.items():
            unsort = (store(output, Load(buffer, (self.item, *scatter.columns))),)
            moved_back = substitute_body(unsort, iteration(scatter.items, distinct(order.item(self.item))))
            is_kept = order.key(self.item) < scatter.keys
            new.add(f"{self.name}_unsort", self.items | scatter.columns, guarded(is_kept, moved_back))
        if sparse:
            promised = list(map(distinct, digits))
            back = tuple(store(scatter.element(e, promised), state) for e, state in states.items())
            new.add(f"{self.name}_store", points, guarded(occurs, back))
