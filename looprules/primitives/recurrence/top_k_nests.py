"""The nests that a top-k becomes: rounds of an argmax, or a tournament among groups of its elements."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from looprules.analysis.arith.facts import Facts
from looprules.analysis.patterns.assignments import assign_together
from looprules.analysis.patterns.reducer import Reducer, Slot
from looprules.analysis.patterns.top_k.top_k import TopK
from looprules.primitives.support.build_nest import new_loop
from looprules.primitives.support.def_use import with_temp
from looprules.primitives.support.names import new_block_name, new_buffer_name
from looprules.primitives.support.reduction_nest import accumulate
from looprules.tir.build import all_of, binary, cast, ceildiv, const, in_range, index, product, select
from looprules.tir.distinct import distinct
from looprules.tir.dtypes import DType
from looprules.tir.nests import wrap
from looprules.tir.nodes import (
    TRUE,
    Block,
    BlockIter,
    Body,
    Buffer,
    Expr,
    If,
    IterKind,
    Let,
    Load,
    Loop,
    PrimFunc,
    Var,
)
from looprules.tir.visit import substitute, substitute_body

# The best of each run of about this many entries is kept in memory. Those of smaller groups are worked out again.
STORED_SPAN = 16
# There are whole vectors of candidates.
CANDIDATES_MULTIPLE = 4


def tournament_levels(length: int, k: int, fan: int) -> dict[int, int]:
    """For each level, from the top: how many elements a group has, and how many groups compete."""
    sizes = [1]
    while k * fan * sizes[0] < length:
        sizes.insert(0, sizes[0] * fan)
    first = -(-max(-(-length // sizes[0]), k) // CANDIDATES_MULTIPLE) * CANDIDATES_MULTIPLE
    return dict.fromkeys(sizes, k * fan) | {sizes[0]: first}


@dataclass
class TopKNests:
    """Makes the new nests, over one loop for the rows. `func` gathers their temporaries, and `names` some blocks."""

    func: PrimFunc
    stem: str
    top_k: TopK
    facts: Facts
    names: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        top_k, facts = self.top_k, self.facts
        self.rows = new_loop("row", facts.simplify_index(product(top_k.rows.values())))
        self.length = facts.simplify_index(product(top_k.steps.values()))
        self.order = Slot("arg_value", top_k.floor.dtype, 1, top_k.largest)

    def rounds(self) -> Body:
        """Each round finds the best element after the last winner."""
        top_k, length = self.top_k, self.length
        narrow = length.dtype is DType.INT32 or self.facts.prove(length < int(DType.INT32.highest))
        value, position = (
            self.order,
            Slot("arg_index", DType.INT32 if narrow else DType.INT64, 0, top_k.last_ties),
        )
        reducer = Reducer((value, position))
        keys, best, last = (
            [self.temp(name, value.dtype, *shape), self.temp(f"{name}_at", position.dtype, *shape)]
            for name, *shape in (("key", length), ("best",), ("last",))
        )
        # A winner that every element comes after.
        start = (
            replace(value, largest=not value.largest).identity,
            const(position.dtype.highest if position.largest else -1, position.dtype),
        )

        def load(part: int, row: Var, n: Var) -> Body:
            guard, x = self.offer(row, n)
            key = select(guard, (x, cast(position.dtype, n))[part], reducer.identity[part])
            return assign_together([Load(keys[part], (row, n))], [key])

        def search(row: Var, n: Var) -> Body:
            (x, at), (last_x, last_at) = _of(keys, row, n), _of(last, row)
            is_later = binary("<" if position.largest else ">", at, last_at)
            ties = all_of((value.ties(x, last_x), is_later))
            follows = binary(
                "or", value.beats(last_x, x), binary("==", last_at, start[1]) if top_k.distinct else ties
            )
            terms = [
                select(follows, term, none) for term, none in zip((x, at), reducer.identity, strict=True)
            ]
            return accumulate(reducer, _of(best, row), terms)

        loading = [
            self.over(name, length, partial(load, n)) for n, name in enumerate(("values", "positions"))
        ]
        columns, ranks = new_loop("column", length), new_loop("round", index(top_k.k))
        searching = self.block(
            "search",
            {self.rows: "spatial", columns: "reduce"},
            search,
            lambda row, _: assign_together(_of(best, row), reducer.identity),
        )
        self.names.append(searching.name)
        begin = self.block(
            "start", {self.rows: "spatial"}, lambda row: assign_together(_of(last, row), start)
        )
        in_turn: dict[Loop, IterKind] = {self.rows: "spatial", ranks: "opaque"}
        keep = self.block("keep", in_turn, lambda row, _: assign_together(_of(last, row), _of(best, row)))
        emit = self.block("store", in_turn, lambda row, rank: self._store(row, rank, *_of(best, row)))
        return wrap(
            [self.rows], (*loading, begin, *wrap([ranks], (*wrap([columns], (searching,)), keep, emit)))
        )

    def tournament(self, most: int, fan: int) -> Body:
        """Only the `k` groups with the best maxima can hold winners. So those are cut in `fan`, down to elements.

        A candidate's rank is the number of those that come before it. No row has more than `most` elements.
        """
        levels = tournament_levels(most, self.top_k.k, fan)
        span = next(fan**n for n in range(1, STORED_SPAN) if fan**n >= STORED_SPAN)
        tree = _Tree(self, max(size * count for size, count in levels.items()))
        stored: Body = ()
        while (size := max(tree.stored, default=1) * span) <= max(levels):
            stored += tree.store(size)
        body: Body = ()
        chosen: list[Buffer] = []
        for level, (size, count) in enumerate(levels.items()):
            nests, chosen = tree.level(level, size, count, fan, chosen)
            body += nests
        store = self.over(
            "store",
            index(self.top_k.k),
            lambda row, r: self._store(row, r, *_of(chosen[::-1], row, r)),
            "opaque",
        )
        return (*stored, *wrap([self.rows], (*body, store)))

    def offer(self, row: Expr, position: Expr) -> tuple[Expr, Expr]:
        """Whether an element takes part, and its value."""
        at = self._iterators(row, position)
        return substitute(self.top_k.guard, at), substitute(self.top_k.value, at)

    def _store(self, row: Var, rank: Var, best: Expr, at: Expr) -> Body:
        top_k, slot = self.top_k, self.order
        wins = slot.beats(best, top_k.floor)
        wins = binary("or", wins, slot.ties(best, top_k.floor)) if top_k.last_ties else wins
        position = Let(Var("position", at.dtype), at)
        found = all_of((in_range(position.var, self.length), TRUE if top_k.floorless else wins))
        results = {top_k.rank: rank, top_k.found: found, top_k.winner: best}
        return position, *substitute_body(top_k.store, self._iterators(row, position.var) | results)

    def _iterators(self, row: Expr, position: Expr) -> dict[Var, Expr]:
        return _digits(row, self.top_k.rows) | _digits(position, self.top_k.steps)

    def over(self, role: str, extent: Expr, body: Callable[..., Body], kind: IterKind = "spatial") -> Loop:
        """A loop around a block, for the inside of the loop over rows."""
        loop = new_loop("column", extent)
        block = self.block(role, {self.rows: "spatial", loop: kind}, body)
        self.names.append(block.name)
        return replace(loop, body=(block,))

    def block(
        self,
        role: str,
        loops: Mapping[Loop, IterKind],
        body: Callable[..., Body],
        init: Callable[..., Body] = lambda *_: (),
    ) -> Block:
        """`body` and `init` are made from the iterators."""
        iters = tuple(
            BlockIter(Var(f"v{x.var.name}", x.var.dtype), kind, x.extent, x.var) for x, kind in loops.items()
        )
        values = [it.var for it in iters]
        return Block(new_block_name(self.func, f"{self.stem}_{role}"), iters, body(*values), init(*values))

    def temp(self, name: str, dtype: DType, *shape: Expr) -> Buffer:
        buffer = Buffer(new_buffer_name(self.func, name), (self.rows.extent, *shape), dtype)
        self.func = with_temp(self.func, buffer)
        return buffer


class _Tree:
    """The best value of each group, and if the worst value can win, whether the group has any element at all."""

    def __init__(self, nests: TopKNests, reach: int) -> None:
        top_k, self.nests = nests.top_k, nests
        slots = [Slot("max" if top_k.largest else "min", top_k.floor.dtype)]
        if top_k.floorless or (top_k.last_ties and top_k.floor == slots[0].identity):
            slots.append(Slot("or", DType.BOOL))
        self.reducer, self.reach = Reducer(tuple(slots)), reach
        self.dtype = DType.INT32 if 2 * reach < DType.INT32.highest else DType.INT64
        self.stored: dict[int, list[Buffer]] = {}

    def store(self, size: int) -> Body:
        nests, below = self.nests, max(self.stored, default=1)
        count, members = nests.facts.simplify_index(ceildiv(nests.length, size)), size // below
        bests = [nests.temp("group", slot.dtype, count) for slot in self.reducer.slots]
        is_whole = nests.facts.divides(members, self._count(below))
        loops = [
            new_loop("row", nests.rows.extent),
            new_loop("group", count),
            new_loop("member", index(members)),
        ]
        block = nests.block(
            f"best_of_{size}",
            dict(zip(loops, ("spatial", "spatial", "reduce"), strict=True)),
            lambda row, group, member: accumulate(
                self.reducer,
                _of(bests, row, group),
                self._entry(below, row, group * members + member, is_whole),
            ),
            lambda row, group, _: assign_together(_of(bests, row, group), self.reducer.identity),
        )
        self.stored[size] = bests
        return wrap(loops, (block,))

    def level(
        self, level: int, size: int, count: int, fan: int, above: list[Buffer]
    ) -> tuple[Body, list[Buffer]]:
        """Ranks `count` groups of `size`: the parts of those `above`, or all. Returns the buffers of the best."""
        nests, top_k, candidates, k = self.nests, self.nests.top_k, index(count), index(self.nests.top_k.k)
        keys = [
            nests.temp("key", top_k.floor.dtype, candidates),
            nests.temp("key_at", self.dtype, candidates),
        ]
        ranks = nests.temp("rank", DType.INT32, candidates)
        chosen = [nests.temp("chosen", self.dtype, k)]
        chosen += [nests.temp("best", top_k.floor.dtype, k)] if size == 1 else []
        # A group with no elements loses every tie.
        aside = -self.reach if top_k.last_ties else self.reach

        def load(row: Var, n: Var) -> Body:
            at = Load(above[0], (row, n // fan)) * fan + n % fan if above else n
            group = Let(Var("group", self.dtype), cast(self.dtype, at))
            below = max(each for each in (1, *self.stored) if each <= size)
            members = [
                Let(Var("member", self.dtype), cast(self.dtype, group.var * (size // below) + member))
                for member in range(size // below)
            ]
            total: Sequence[Expr] = self.reducer.identity
            for member in members:
                total = self.reducer.combine(total, self._entry(below, row, member.var, is_whole=False))
            best, *has_any = total
            tie = select(all_of(has_any), group.var, cast(self.dtype, group.var + aside))
            return group, *members, *assign_together(_of(keys, row, n), (best, tie))

        def rank(row: Var, n: Var, other: Var) -> Body:
            (x, at), (rival, rival_at), own = _of(keys, row, n), _of(keys, row, other), Load(ranks, (row, n))
            is_sooner = binary(">" if top_k.last_ties else "<", rival_at, at)
            tests = nests.order.beats(rival, x), nests.order.ties(rival, x), is_sooner
            # As integers, so that no load waits for a comparison.
            beats, ties, sooner = (cast(DType.INT32, test) for test in tests)
            return assign_together([own], [own + binary("|", beats, binary("&", ties, sooner))])

        def choose(row: Var, n: Var) -> Body:
            place, (x, at) = Let(Var("place"), Load(ranks, (row, n))), _of(keys, row, n)
            # One with no elements gets its number back, but not where that is a winner's position.
            is_plain = TRUE if size == 1 or len(self.reducer.slots) == 1 else in_range(at, index(self.reach))
            results = select(is_plain, at, cast(self.dtype, at - aside)), x
            stores = assign_together(_of(chosen, row, distinct(place.var)), results[: len(chosen)])
            return place, If(in_range(place.var, k), stores)

        def zeros(targets: Sequence[Load]) -> Body:
            return assign_together(targets, [const(0, target.dtype) for target in targets])

        loading = nests.over(f"load_{level}", candidates, load)
        clearing = nests.over(f"clear_{level}", k, lambda row, r: zeros(_of(chosen, row, r)))
        ours, theirs = new_loop("column", candidates), new_loop("rival", candidates)
        ranking = nests.block(
            f"rank_{level}",
            {nests.rows: "spatial", ours: "spatial", theirs: "reduce"},
            rank,
            lambda row, n, _: zeros([Load(ranks, (row, n))]),
        )
        nests.names.append(ranking.name)
        choosing = nests.over(f"choose_{level}", candidates, choose)
        return (loading, clearing, *wrap([ours, theirs], (ranking,)), choosing), chosen

    def _count(self, size: int) -> Expr:
        return self.stored[size][0].shape[1] if size > 1 else self.nests.length

    def _entry(self, size: int, row: Expr, at: Expr, is_whole: bool) -> list[Expr]:
        """That of group `at` among those of `size`, which are stored or are single elements."""
        guards = [] if is_whole else [in_range(at, self._count(size))]
        if size > 1:
            parts: Sequence[Expr] = _of(self.stored[size], row, at)
        else:
            guard, x = self.nests.offer(row, at)
            guards, parts = [*guards, guard], (x, binary("==", x, x) if x.dtype.is_float else TRUE)
        return [
            select(all_of(guards), part, none)
            for part, none in zip(parts, self.reducer.identity, strict=False)
        ]


def _of(buffers: Sequence[Buffer], *indices: Expr) -> list[Load]:
    return [Load(buffer, indices) for buffer in buffers]


def _digits(number: Expr, ranges: Mapping[Var, Expr]) -> dict[Var, Expr]:
    """The point of `ranges` that is `number` in row-major order."""
    digits: dict[Var, Expr] = {}
    for n, (var, extent) in reversed(list(enumerate(ranges.items()))):
        digits[var], number = number % extent if n else number, number // extent
    return digits
