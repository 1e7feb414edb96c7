"""rfactor_segments and split_segments: sharing out the steps of a loop whose extent is loaded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.patterns.assignments import assign_together
from looprules.analysis.patterns.indexed.match_segments import Placement, Segments, as_segments
from looprules.analysis.patterns.match_reduction import Reduction
from looprules.primitives.indexed.binary_search import count_leading
from looprules.primitives.indexed.new_stages import NewStages, iteration, store
from looprules.primitives.support.reduction_nest import accumulate
from looprules.primitives.support.refusals import Obstacle, refusing, require_positive
from looprules.primitives.support.sites import Site, find_block
from looprules.tir.build import all_of, binary, cast, ceildiv, eq, flat_index, index, or_zero, product, select
from looprules.tir.dtypes import DType
from looprules.tir.nests import guarded
from looprules.tir.nodes import TRUE, Block, Body, Expr, Let, Load, PrimFunc, Var
from looprules.tir.visit import loads, map_accesses, substitute, substitute_body

ORDERED = "The order of its steps matters, so they cannot be shared out."


def rfactor_segments(func: PrimFunc, block: str, ways: int = 1) -> tuple[PrimFunc, list[str]]:
    """Deals each segment's steps out in turn to `ways` partial results, which are kept in temporaries.

    Returns the blocks that start them, update them, combine them if there are several, and store the result.
    An earlier nest that only fills the targets goes. Legal for a reduction, and with one way for any update.
    """
    site = find_block(func, block)
    with refusing("factor the segments of", site):
        segments = segments_at(site)
        require_positive(ways=ways)
        if ways > 1 and not segments.reduction:
            raise Obstacle(ORDERED)
    new, points, way = NewStages(site.ancestor(0)), segments.points, Var("way")
    shares = points | {way: index(ways)} if ways > 1 else points
    totals = _temps(new, segments, "total", points)
    partials = _temps(new, segments, "part", shares) if ways > 1 else totals
    start = first = _start(new, segments)
    steps = dict(segments.steps)
    combine: Body = ()
    if reduction := segments.reduction:
        reducer = reduction.reducer.widened()
        body = accumulate(reducer, partials, _terms(reduction))
        if ways > 1:
            first, steps[segments.step] = list(reducer.identity), ceildiv(segments.length - way, ways)
            body = substitute_body(body, {segments.step: segments.step * ways + way})
            combine = accumulate(reducer, totals, partials)
    else:
        moved = {target.buffer: total for target, total in zip(segments.targets, totals, strict=True)}
        body = map_accesses(segments.body, lambda element: moved.get(element.buffer, element))

    made = [new.add(f"{block}_start", shares, assign_together(partials, first))]
    # The sums are float32 already, and an opaque step claims nothing that lowering would act on.
    made.append(new.add(f"{block}_steps", shares, body, steps, step_kind="opaque"))
    if combine:
        init = assign_together(totals, start)
        made.append(new.add(f"{block}_combine", points, combine, {way: index(ways)}, init))
    made.append(new.add(block, points, guarded(segments.guard, assign_together(segments.targets, totals))))
    return new.done(), made


def split_segments(func: PrimFunc, block: str, chunk: int, fan: int = 0) -> tuple[PrimFunc, list[str]]:
    """Reduces whole pieces of `chunk` steps apart, so that no segment is left with as many as that.

    A piece's slot comes from its position in the array that the segment walks along, and each slot looks for its
    segment by binary search. A segment that does not find itself in its slots, as where segments overlap or are
    out of order, keeps all its steps. With a `fan`, runs of so many pieces are combined first. Returns the blocks
    that search, reduce pieces, and combine them.
    """
    site = find_block(func, block)
    with refusing("split the segments of", site):
        segments = segments_at(site)
        if type(chunk) is not int or chunk < 1 or chunk.bit_count() != 1:
            raise Obstacle(f"`chunk` must be a power of two, got {chunk!r}.")
        if type(fan) is not int or fan < 0:
            raise Obstacle(f"`fan` must be a positive integer or 0, got {fan!r}.")
        if not segments.reduction:
            raise Obstacle(ORDERED)
        if not segments.placement:
            raise Obstacle(
                "Its steps do not walk along an array, so there is no bound on how many there are."
            )
        if segments.outside.prove(segments.placement.size < chunk):
            raise Obstacle(f"No segment can have {chunk} steps.")
    pieces = _Pieces(NewStages(site.ancestor(0)), segments, segments.reduction, segments.placement, chunk)
    pieces.search()
    partials = pieces.reduce()
    if fan:
        partials = pieces.combine(partials, "run", 1, fan)
    pieces.finish(pieces.combine(partials, "pieces", fan or 1))
    return pieces.new.done(), pieces.made


class _Pieces:
    """A segment has `count` pieces, in the slots from `first` on. Both are in terms of its rows."""

    def __init__(
        self, new: NewStages, segments: Segments, reduction: Reduction, placement: Placement, chunk: int
    ) -> None:
        self.new, self.segments, self.chunk, self.made = new, segments, chunk, list[str]()
        self.name, self.reducer, self.terms = (
            segments.block.name,
            reduction.reducer.widened(),
            _terms(reduction),
        )
        self.first, self.count = (
            binary(">>", n, chunk.bit_length() - 1) for n in (placement.start, segments.length)
        )
        self.rows, slots = product(segments.rows.values()), new.facts.simplify_index(placement.size // chunk)
        self.slot = Var("slot", slots.dtype)
        self.points = {self.slot: slots} | segments.columns
        owners = new.temp(f"{self.name}_owner", [slots], new.facts.index_type(self.rows))
        self.owner = Load(owners, (self.slot,))
        # The search finds no earlier segment for a later slot, so one that has its first and last slots has all.
        row = flat_index(list(segments.rows), list(segments.rows.values()))
        owned = (eq(Load(owners, (at,)), row) for at in (self.first, self.first + self.count - 1))
        self.is_split = all_of((self.count > 0, self.first >= 0, self.first <= slots - self.count, *owned))

    def _of(self, number: Expr, expr: Expr) -> Expr:
        return substitute(expr, iteration(self.segments.rows, number))

    def search(self) -> None:
        slot, first = self.slot, self.first
        search, found = count_leading(
            self.rows, lambda number: self._of(number, first) <= slot, self.new.facts
        )
        last = Let(Var("last", found.dtype), found - 1)
        has_it = all_of(
            (last.var >= 0, self._of(last.var, all_of((first <= slot, slot < first + self.count))))
        )
        body = (*search, last, store(self.owner, select(has_it, last.var, index(-1))))
        self.made.append(self.new.add(f"{self.name}_search", {slot: self.points[slot]}, body))

    def reduce(self) -> tuple[Load, ...]:
        step = self.segments.step
        within = {step: step + (self.slot - self.first) * self.chunk}
        terms = [self._of(self.owner, substitute(term, within)) for term in self.terms]
        return self._in_slots(
            "piece", self.owner >= 0, self.segments.steps | {step: index(self.chunk)}, terms
        )

    def combine(self, partials: Sequence[Load], role: str, stride: int, most: int = 0) -> tuple[Load, ...]:
        """Of the results that lie `stride` slots apart, each run of `most` goes to its first slot, or else all do."""
        step, before = self.segments.step, self.slot - self.first
        count = ceildiv(self.count - before, stride)
        leads = all_of((eq(before % most if most else before, 0), self.is_split))
        steps = {step: self._of(self.owner, binary("min", count, most) if most else count)}
        terms = [substitute(partial, {self.slot: self.slot + step * stride}) for partial in partials]
        return self._in_slots(role, all_of((self.owner >= 0, self._of(self.owner, leads))), steps, terms)

    def _in_slots(
        self, role: str, is_used: Expr, steps: dict[Var, Expr], terms: Sequence[Expr]
    ) -> tuple[Load, ...]:
        results, step = _temps(self.new, self.segments, role, self.points), self.segments.step
        body, init = accumulate(self.reducer, results, terms), assign_together(results, self.reducer.identity)
        steps = steps | {step: or_zero(is_used, steps[step])}
        self.made.append(self.new.add(f"{self.name}_{role}", self.points, body, steps, init, where=is_used))
        return results

    def finish(self, totals: Sequence[Load]) -> None:
        """The rest of each segment starts from its pieces, in float32 where the sum is of 16-bit floats."""
        segments, start = self.segments, _start(self.new, self.segments)
        is_wider = [e.dtype for e in totals] != [e.dtype for e in segments.targets]
        rests = _temps(self.new, segments, "rest", segments.points) if is_wider else segments.targets
        joined = self.reducer.combine(start, [substitute(total, {self.slot: self.first}) for total in totals])
        init = assign_together(
            rests, [select(self.is_split, *pair) for pair in zip(joined, start, strict=True)]
        )
        done = or_zero(self.is_split, self.count * self.chunk)
        terms = [substitute(term, {segments.step: segments.step + done}) for term in self.terms]
        steps = segments.steps | {segments.step: segments.length - done}
        self.new.add(self.name, segments.points, accumulate(self.reducer, rests, terms), steps, init)
        if is_wider:
            self.new.add(f"{self.name}_round", segments.points, assign_together(segments.targets, rests))


def segments_at(site: Site[Block]) -> Segments:
    segments = as_segments(site.ancestor(0).stmt, function_facts(site.func))
    if isinstance(segments, str):
        raise Obstacle(f"It has no segments: {segments}.")
    return segments


def _dtypes(segments: Segments) -> list[DType]:
    """Those in which the results are kept on the way."""
    slots = segments.reduction.reducer.widened().slots if segments.reduction else segments.targets
    return [slot.dtype for slot in slots]


def _terms(reduction: Reduction) -> list[Expr]:
    slots = reduction.reducer.widened().slots
    return [cast(slot.dtype, value) for slot, value in zip(slots, reduction.values, strict=True)]


def _start(new: NewStages, segments: Segments) -> list[Expr]:
    fills = (
        None if segments.init or segments.guard != TRUE else new.take_fills(segments.targets, segments.points)
    )
    values = (
        or_zero(segments.guard, e) if loads(e) else e for e in segments.init or fills or segments.targets
    )
    return list(map(cast, _dtypes(segments), values))


def _temps(new: NewStages, segments: Segments, role: str, points: Mapping[Var, Expr]) -> tuple[Load, ...]:
    """An element for each of `points` in a new buffer for each target."""
    return tuple(
        Load(new.temp(f"{target.buffer.name}_{role}", list(points.values()), dtype), tuple(points))
        for target, dtype in zip(segments.targets, _dtypes(segments), strict=True)
    )
