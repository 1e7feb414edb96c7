"""select_top_k: rewrites a top-k, however it was written, as rounds of an argmax that threads can share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import TypeAlias

from looprules.analysis.arith.facts import Facts, function_facts
from looprules.analysis.index_maps.iter_map import covers
from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.analysis.patterns.assignments import always_stored, assign_together
from looprules.analysis.patterns.reducer import Reducer, Slot
from looprules.analysis.top_k.match import match_top_k
from looprules.analysis.top_k.top_k import MAX_K, TopK, filled_with
from looprules.primitives.indexed.new_stages import nest_of
from looprules.primitives.support.build_nest import new_loop
from looprules.primitives.support.cleanup import without_unused_locals
from looprules.primitives.support.def_use import drop_unused
from looprules.primitives.support.names import new_block_name, new_buffer_name, with_unique_names
from looprules.primitives.support.reduction_nest import accumulate
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import find_block
from looprules.tir.build import all_of, binary, cast, ceildiv, const, in_range, index, negate, product, select
from looprules.tir.dtypes import DType
from looprules.tir.nests import loop_chain, wrap
from looprules.tir.nodes import (
    FALSE,
    TRUE,
    Alloc,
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
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import (
    blocks,
    buffers_read,
    buffers_written,
    rewrite_stmts,
    substitute,
    substitute_body,
    variables,
)

# Some locals, and then an element's value and its position.
_Offer: TypeAlias = tuple[Body, Sequence[Expr]]


@lru_cache(maxsize=8)
def top_k_at(func: PrimFunc, position: int) -> TopK | None:
    """The selection that a top-level nest makes. Rules ask before the primitive does, and the answer is costly."""
    return match_top_k(func.body[position], func.body[:position], function_facts(func))


def select_top_k(func: PrimFunc, block: str, group: int = 0) -> tuple[PrimFunc, list[str]]:
    """Makes a top-k into `k` rounds, each of which finds the best element after the last winner.

    With a `group`, a reduction first finds the best of each `group` neighbours, and the rounds run twice: to
    choose the best `k` groups, and then among their elements, which are the only ones that can win. Returns, for
    each run of rounds, the blocks that load its values and its positions and the block that searches them.

    Legal when the block's nest is proved to keep the best `k` of each row, by insertion or by repeated argmax. If
    that holds only without NaN, the nest stays, and runs for the rows in which a first stage finds one.
    """
    site = find_block(func, block)
    position, facts = site.ancestor(0).position, function_facts(func)
    with refusing("select the top k of", site):
        if (top_k := top_k_at(func, position)) is None:
            raise Obstacle(
                f"It is not proved to keep the best k <= {MAX_K} elements of each row, from a literal start, "
                "by insertion into a sorted list or by an argmax that skips earlier winners."
            )
        if type(group) is not int or group < 0:
            raise Obstacle(f"`group` must be an integer of at least 0, got {group!r}.")
        if group and top_k.distinct:
            raise Obstacle(
                "It skips values that have won before, so the best of a group does not speak for it."
            )

    earlier, later = func.body[:position], func.body[position + 1 :]
    store = _without_dead_stores(top_k.store, {*func.params, *joint_footprint(later).reads})
    inspect: Body = ()
    if top_k.numbers_only:
        func, has_nan, inspect = _rows_with_nan(func, site.stmt, site.ancestor(0).stmt, top_k)
        store = (If(negate(has_nan), store),)
    builder = _Builder(func, block, replace(top_k, store=store), facts)
    nests = (*inspect, *(builder.in_groups(group) if group else builder.whole()))

    # What only set the stage for the old loops is not needed now.
    needed, rewritten = joint_footprint(nests).reads, footprint(site.ancestor(0).stmt).writes
    for buffer in sorted(rewritten - needed, key=lambda buffer: buffer.name):
        is_dead = buffer in func.temps and not joint_footprint(later).touches(buffer)
        if (is_dead or _is_overwritten(buffer, top_k, facts)) and (
            fill := filled_with(buffer, earlier, facts)
        ):
            earlier = tuple(
                new for nest in earlier for new in (_without(buffer, nest) if nest is fill[0] else (nest,))
            )
    func = replace(builder.func, body=(*earlier, *nests, *later))
    return with_unique_names(drop_unused(func, rewritten)), builder.names


def _rows_with_nan(func: PrimFunc, block: Block, nest: Stmt, top_k: TopK) -> tuple[PrimFunc, Load, Body]:
    """A flag for each row, the stage that sets it, and `nest` for the rows that have it."""
    flags = Buffer(new_buffer_name(func, f"{block.name}_nan"), tuple(top_k.rows.values()), DType.BOOL)
    flag = Load(flags, tuple(top_k.rows))
    is_nan = all_of((top_k.guard, binary("!=", top_k.value, top_k.value)))
    body, init = (assign_together([flag], [value]) for value in (binary("or", flag, is_nan), FALSE))
    search = nest_of(new_block_name(func, flags.name), top_k.rows, body, top_k.steps, init)

    (loops, inside), values = loop_chain(nest), {it.var: it.value for it in block.iters}
    own = substitute(flag, values)
    once = new_loop("once", select(own, index(1), index(0)))
    rows, steps = ([x for x in loops if (x.var in variables(own)) == is_row] for is_row in (True, False))
    kept = wrap([*rows, once, *steps], inside)
    return replace(func, temps=(*func.temps, flags)), flag, (search, *kept)


def _is_overwritten(buffer: Buffer, top_k: TopK, facts: Facts) -> bool:
    """Whether the winners' stores reach every element of `buffer`."""
    ranges = {**top_k.rows, top_k.rank: index(top_k.k)}
    targets = (target for target in always_stored(top_k.store) if target.buffer is buffer)
    return any(covers(target.indices, ranges, buffer.shape, facts) for target in targets)


def _without(buffer: Buffer, nest: Stmt) -> Body:
    """`nest` without its stores to `buffer`, or nothing if it has no others."""
    left = rewrite_stmts(
        (nest,), lambda s: () if isinstance(s, Store | Alloc) and s.buffer is buffer else (s,)
    )
    return left if buffers_written(left) else ()


def _without_dead_stores(body: Body, live: set[Buffer | Var]) -> Body:
    body = without_unused_locals(body)
    dead = next((b for b in buffers_written(body) if b not in live and b not in buffers_read(body)), None)
    if dead is None:
        return body
    kept = rewrite_stmts(body, lambda s: () if isinstance(s, Store | Alloc) and s.buffer is dead else (s,))
    return _without_dead_stores(kept, live)


@dataclass
class _Builder:
    """Makes the new nests, over one loop for the rows. `func` gathers their temporaries."""

    func: PrimFunc
    stem: str
    top_k: TopK
    facts: Facts
    names: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        top_k, facts = self.top_k, self.facts
        self.rows = new_loop("row", facts.simplify_index(product(top_k.rows.values())))
        self.length = facts.simplify_index(product(top_k.steps.values()))
        narrow = self.length.dtype is DType.INT32 or facts.prove(self.length < int(DType.INT32.highest))
        best = Slot("arg_value", top_k.floor.dtype, 1, top_k.largest)
        at = Slot("arg_index", DType.INT32 if narrow else DType.INT64, 0, top_k.last_ties)
        self.reducer = Reducer((best, at))

    def whole(self) -> Body:
        return wrap(
            [self.rows], self._rounds(self.stem, self.length, lambda *at: ((), self._offer(*at)), self._store)
        )

    def in_groups(self, size: int) -> Body:
        count, k = self.facts.simplify_index(ceildiv(self.length, size)), index(self.top_k.k)
        bests = self._pair("group", count)
        chosen = self._temp("chosen", self.reducer.slots[1].dtype, k)

        def best_of_group(row: Var, group: Var, member: Var) -> tuple[Body, Body]:
            targets = [Load(buffer, (row, group)) for buffer in bests]
            offer = self._offer(row, group * size + member, checked=not self.facts.divides(size, self.length))
            return accumulate(self.reducer, targets, offer), assign_together(targets, self.reducer.identity)

        def choose(row: Var, rank: Var, best: Expr, at: Expr) -> Body:
            return (
                Store(
                    chosen, (row, rank), select(in_range(at, self.length), at // size, const(-1, at.dtype))
                ),
            )

        def member(row: Var, n: Var) -> _Offer:
            position = Let(
                Var("position", chosen.dtype),
                cast(chosen.dtype, Load(chosen, (row, n // size)) * size + n % size),
            )
            return (position,), self._offer(row, position.var, checked=True)

        loops = [new_loop("row", self.rows.extent), new_loop("group", count), new_loop("member", index(size))]
        groups = self._block(f"{self.stem}_group", loops, ("spatial", "spatial", "reduce"), best_of_group)
        first = self._rounds(
            f"{self.stem}_groups", count, lambda *at: ((), [Load(b, at) for b in bests]), choose
        )
        second = self._rounds(self.stem, k * size, member, self._store)
        return (*wrap(loops, (groups,)), *wrap([self.rows], first + second))

    def _rounds(
        self,
        stem: str,
        length: Expr,
        offer: Callable[[Var, Var], _Offer],
        store: Callable[[Var, Var, Expr, Expr], Body],
    ) -> Body:
        keys, best, last = self._pair("key", length), self._pair("best"), self._pair("last")
        (value, position), worst = self.reducer.slots, self.reducer.identity
        # A winner that every element comes after.
        start = (
            replace(value, largest=not value.largest).identity,
            const(position.dtype.highest if position.largest else -1, position.dtype),
        )

        def of(buffers: Sequence[Buffer], *indices: Expr) -> list[Load]:
            return [Load(buffer, indices) for buffer in buffers]

        def load(part: int, row: Var, n: Var) -> tuple[Body, Body]:
            lets, offered = offer(row, n)
            return (*lets, Store(keys[part], (row, n), offered[part])), ()

        def search(row: Var, n: Var) -> tuple[Body, Body]:
            (x, at), (last_x, last_at) = of(keys, row, n), of(last, row)
            is_later = binary("<" if position.largest else ">", at, last_at)
            ties = (
                binary("==", last_at, start[1])
                if self.top_k.distinct
                else all_of((value.ties(x, last_x), is_later))
            )
            follows = binary("or", value.beats(last_x, x), ties)
            terms = [select(follows, term, none) for term, none in zip((x, at), worst, strict=True)]
            return accumulate(self.reducer, of(best, row), terms), assign_together(of(best, row), worst)

        def over(
            name: str, loop: Loop, kind: IterKind, make: Callable[[Var, Var], tuple[Body, Body]]
        ) -> Block:
            return self._block(name, [self.rows, loop], ("spatial", kind), make)

        nests: list[Stmt] = []
        for n, name in enumerate(("values", "positions")):
            loop = new_loop("column", length)
            nests += wrap([loop], (over(f"{stem}_{name}", loop, "spatial", partial(load, n)),))
        columns, ranks = new_loop("column", length), new_loop("round", index(self.top_k.k))
        searching = over(f"{stem}_search", columns, "reduce", search)
        self.names += [block.name for block in blocks((*nests, searching))]
        begin = self._block(
            f"{stem}_start",
            [self.rows],
            ("spatial",),
            lambda row: (assign_together(of(last, row), start), ()),
        )
        keep = over(
            f"{stem}_keep",
            ranks,
            "opaque",
            lambda row, _: (assign_together(of(last, row), of(best, row)), ()),
        )
        emit = over(
            f"{stem}_store", ranks, "opaque", lambda row, rank: (store(row, rank, *of(best, row)), ())
        )
        return (*nests, begin, *wrap([ranks], (*wrap([columns], (searching,)), keep, emit)))

    def _offer(self, row: Expr, position: Expr, checked: bool = False) -> Sequence[Expr]:
        """The value and the position of an element, or the reducer's identity if it takes no part."""
        top_k, at = self.top_k, self._iterators(row, position)
        inside = [in_range(position, self.length)] if checked else []
        guard = all_of((*inside, substitute(top_k.guard, at)))
        offer = substitute(top_k.value, at), cast(self.reducer.slots[1].dtype, position)
        return [select(guard, part, none) for part, none in zip(offer, self.reducer.identity, strict=True)]

    def _store(self, row: Var, rank: Var, best: Expr, at: Expr) -> Body:
        top_k, slot = self.top_k, self.reducer.slots[0]
        wins = slot.beats(best, top_k.floor)
        wins = binary("or", wins, slot.ties(best, top_k.floor)) if top_k.last_ties else wins
        position = Let(Var("position", at.dtype), at)
        found = all_of((in_range(position.var, self.length), TRUE if top_k.floorless else wins))
        results = {top_k.rank: rank, top_k.found: found, top_k.winner: best}
        return position, *substitute_body(top_k.store, self._iterators(row, position.var) | results)

    def _iterators(self, row: Expr, position: Expr) -> dict[Var, Expr]:
        return _digits(row, self.top_k.rows) | _digits(position, self.top_k.steps)

    def _block(
        self,
        name: str,
        loops: Sequence[Loop],
        kinds: Sequence[IterKind],
        make: Callable[..., tuple[Body, Body]],
    ) -> Block:
        """`make` gives the body and the init from the iterators."""
        pairs = zip(loops, kinds, strict=True)
        iters = tuple(
            BlockIter(Var(f"v{x.var.name}", x.var.dtype), kind, x.extent, x.var) for x, kind in pairs
        )
        return Block(new_block_name(self.func, name), iters, *make(*(it.var for it in iters)))

    def _pair(self, name: str, *shape: Expr) -> list[Buffer]:
        value, position = self.reducer.slots
        return [self._temp(name, value.dtype, *shape), self._temp(f"{name}_at", position.dtype, *shape)]

    def _temp(self, name: str, dtype: DType, *shape: Expr) -> Buffer:
        buffer = Buffer(new_buffer_name(self.func, name), (self.rows.extent, *shape), dtype)
        self.func = replace(self.func, temps=(*self.func.temps, buffer))
        return buffer


def _digits(number: Expr, ranges: Mapping[Var, Expr]) -> dict[Var, Expr]:
    """The point of `ranges` that is `number` in row-major order."""
    digits: dict[Var, Expr] = {}
    for n, (var, extent) in reversed(list(enumerate(ranges.items()))):
        digits[var], number = number % extent if n else number, number // extent
    return digits
