"""sort_by_key: a stable sort of a scatter's items, after which each key updates its own elements in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from looprules.analysis.patterns.assignments import assign_together
from looprules.analysis.patterns.indexed.match_scatter import Scatter
from looprules.primitives.indexed.binary_search import bits_of, count_leading
from looprules.primitives.indexed.last_store import scatter_at
from looprules.primitives.indexed.new_stages import NewStages, iteration, store
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import find_block
from looprules.tir.build import binary, cast, ceildiv, const, index, select
from looprules.tir.distinct import distinct
from looprules.tir.dtypes import DType
from looprules.tir.nests import guarded, unflatten
from looprules.tir.nodes import (
    TRUE,
    Alloc,
    Body,
    Buffer,
    Call,
    Expr,
    IterKind,
    Let,
    Load,
    Loop,
    PrimFunc,
    Var,
)
from looprules.tir.visit import substitute, substitute_body, swap

# Items that are ranked together, and those of them whose digits one word marks.
TILE, WORD = 1024, 32
# The marks of a tile then fit the shared memory of any GPU.
MAX_DIGIT_BITS = 8
HALF = 32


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
    If `sparse`, only the keys that occur get a segment. Returns the blocks that clear, mark, count, rank and move for
    each digit, or that rank and move, and last the one that finds where the segments start.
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
        self.name, self.dtype = scatter.block.name, scatter.outside.index_type(scatter.count)
        self.item = Var("item", scatter.count.dtype)
        self.items = {self.item: scatter.count}

    def by_rank(self, order: _Order) -> _Order:
        other = Var("other", self.item.dtype)
        rank = Load(self.new.temp(f"{self.name}_rank", [self.scatter.count], self.dtype), (self.item,))
        ours, theirs = order.key(self.item), order.key(other)
        precedes = binary("<", theirs, ours + cast(ours.dtype, other < self.item))
        count = (store(rank, rank + cast(self.dtype, precedes)),)
        steps = {other: self.scatter.count}
        self.made.append(self.new.add(f"{self.name}_rank", self.items, count, steps, (store(rank, 0),)))
        return self._move(order, rank)

    def by_digit(self, order: _Order, shift: int, bits: int) -> _Order:
        """One pass of counting sort. An item goes after those with a lower digit, and those with its own before it."""
        new, digits = self.new, index(1 << bits)
        tiles = new.facts.simplify_index(ceildiv(self.scatter.count, TILE))
        size = new.facts.simplify_index(tiles * digits)
        counts, before = (
            new.temp(f"{self.name}_{role}", [size], self.dtype) for role in ("counts", "before")
        )

        def digit_of(item: Expr) -> Expr:
            return cast(
                new.facts.index_type(size), binary("&", binary(">>", order.key(item), shift), digits - 1)
            )

        ranks = self._rank_in_tiles(digit_of, digits, tiles, counts)
        at, total = Var("at", size.dtype), Load(new.temp(f"{self.name}_total", [], self.dtype), ())
        running = (store(Load(before, (at,)), total), store(total, total + Load(counts, (at,))))
        new.add(f"{self.name}_before", {}, running, {at: size}, (store(total, 0),))
        first = Load(before, (digit_of(self.item) * tiles + self.item // TILE,))
        return self._move(order, first + cast(self.dtype, Load(ranks, (self.item,))))

    def _rank_in_tiles(
        self, digit_of: Callable[[Expr], Expr], digits: Expr, tiles: Expr, counts: Buffer
    ) -> Buffer:
        """A bit marks each item under its digit, and its rank is the bits before it. Also fills `counts`."""
        new, words = self.new, index(TILE // WORD)
        marks, below = (
            new.temp(f"{self.name}_{role}", [tiles, words, digits], dtype)
            for role, dtype in (("marks", DType.UINT32), ("below", DType.INT16))
        )
        ranks = new.temp(f"{self.name}_rank", [self.scatter.count], DType.INT16)
        tile, word, digit, offset = Var("tile", tiles.dtype), Var("word"), Var("digit"), Var("offset")
        item, count = tile * TILE + offset, Load(Buffer("count", (), DType.INT32, "local"), ())
        ours, each = (tile, offset // WORD, digit_of(item)), (tile, word, digit)
        one = const(1, DType.UINT32)
        bit, exists = binary("<<", one, cast(DType.UINT32, offset % WORD)), item < self.scatter.count

        counting = (store(Load(below, each), count), store(count, count + _ones(Load(marks, each))))
        total = store(Load(counts, (digit * tiles + tile,)), count)
        rank = cast(DType.INT32, Load(below, ours)) + _ones(
            binary("&", Load(marks, ours), binary("-", bit, one))
        )
        mark = store(Load(marks, ours), binary("|", Load(marks, ours), bit))
        stages: dict[str, tuple[dict[Var, Expr], Body]] = {
            "clear": ({word: words, digit: digits}, (store(Load(marks, each), 0),)),
            "mark": ({offset: index(TILE)}, guarded(exists, (mark,))),
            "count": (
                {digit: digits},
                (Alloc(count.buffer), store(count, 0), Loop(word, words, counting), total),
            ),
            "rank": ({offset: index(TILE)}, guarded(exists, (store(Load(ranks, (item,)), rank),))),
        }
        for role, (points, body) in stages.items():
            self.made.append(new.add(f"{self.name}_{role}", {tile: tiles} | points, body))
        return ranks

    def _move(self, order: _Order, place: Expr) -> _Order:
        """Stores at scattered places are what a sort costs, so a key and its item share a word if they fit."""
        dtypes, to = (self.scatter.key.dtype, self.dtype), Let(Var("place", place.dtype), place)
        values = [order.key(self.item), order.item(self.item)]
        if is_packed := dtypes == (DType.INT32, DType.INT32):
            key, item = (cast(DType.UINT64, cast(DType.UINT32, value)) for value in values)
            values = [binary("|", binary("<<", key, const(HALF, DType.UINT64)), item)]
        roles = {"pairs": DType.UINT64} if is_packed else dict(zip(("keys", "items"), dtypes, strict=True))
        buffers = [
            self.new.temp(f"{self.name}_{role}", [self.scatter.count], dtype) for role, dtype in roles.items()
        ]
        moves = (store(Load(b, (distinct(to.var),)), value) for b, value in zip(buffers, values, strict=True))
        self.made.append(self.new.add(f"{self.name}_move", self.items, (to, *moves)))

        def key_at(at: Expr) -> Expr:
            word = Load(buffers[0], (at,))
            return cast(DType.INT32, binary(">>", word, const(HALF, DType.UINT64))) if is_packed else word

        return _Order(key_at, lambda at: cast(self.dtype, Load(buffers[-1], (at,))))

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


def _ones(word: Expr) -> Expr:
    return cast(DType.INT32, Call("popcount", (word,), word.dtype))
