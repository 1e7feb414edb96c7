"""rfactor_segments and split_segments: sharing out the steps of a loop whose extent is loaded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.patterns.assignments import assign_together
from looprules.analysis.patterns.match_scatter import index_type
from looprules.analysis.patterns.match_segments import Segments, as_segments
from looprules.primitives.indexed.new_stages import NewStages, count_leading, store
from looprules.primitives.support.reduction_nest import accumulate
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import Site, find_block
from looprules.tir.build import all_of, binary, cast, ceildiv, eq, flat_index, index, product, select
from looprules.tir.dtypes import DType
from looprules.tir.nests import unflatten
from looprules.tir.nodes import Block, Expr, Let, Load, PrimFunc, Var
from looprules.tir.visit import map_accesses, substitute, substitute_body

ORDERED = "The order of its steps matters, so they cannot be shared out."


def rfactor_segments(func: PrimFunc, block: str, ways: int = 1) -> tuple[PrimFunc, list[str]]:
    """Deals each segment's steps out in turn to `ways` partial results, which are kept in temporaries.

    Returns the blocks that start them, update them, combine them if there are several, and store the result.
    An earlier nest that only fills the targets goes. Legal for a reduction, and with one way for any update.
    """
    site = find_block(func, block)
    with refusing("factor the segments of", site):
        segments = _segments_at(site, ways, "ways")
        if ways > 1 and not segments.reduction:
            raise Obstacle(ORDERED)
    new, reduction, points, targets = (
        NewStages(site.ancestor(0)),
        segments.reduction,
        segments.points,
        segments.targets,
    )
    dtypes = (
        [slot.dtype for slot in reduction.reducer.widened().slots]
        if reduction
        else [e.dtype for e in targets]
    )
    totals = _temps(new, targets, dtypes, "total", points)
    start, way = (
        list(map(cast, dtypes, segments.init or new.take_fills(targets, points) or targets)),
        Var("way"),
    )
    shares = points | {way: index(ways)} if ways > 1 else points
    partials = _temps(new, targets, dtypes, "part", shares) if ways > 1 else totals
    first: Sequence[Expr] = reduction.reducer.widened().identity if reduction and ways > 1 else start
    made = [new.add(f"{block}_start", shares, assign_together(partials, first))]

    if reduction:
        body = accumulate(reduction.reducer.widened(), partials, list(map(cast, dtypes, reduction.values)))
    else:
        moved = {target.buffer: total for target, total in zip(targets, totals, strict=True)}
        body = map_accesses(segments.body, lambda element: moved.get(element.buffer, element))
    steps = dict(segments.steps)
    if ways > 1:
        steps[segments.step] = ceildiv(segments.length - way, ways)
        body = substitute_body(body, {segments.step: segments.step * ways + way})
    # The sums are float32 already, and an opaque step claims nothing that lowering would act on.
    made.append(new.add(f"{block}_steps", shares, body, steps, (), "opaque"))
    if reduction and ways > 1:
        merge, init = (
            accumulate(reduction.reducer.widened(), totals, partials),
            assign_together(totals, start),
        )
        made.append(new.add(f"{block}_combine", points, merge, {way: index(ways)}, init))
    made.append(new.add(block, points, assign_together(targets, totals)))
    return new.done(), made


def split_segments(func: PrimFunc, block: str, chunk: int) -> tuple[PrimFunc, list[str]]:
    """Reduces whole pieces of `chunk` steps apart, so that no segment is left with as many as that.

    A piece's slot comes from its position in the array that the segment walks along, and each slot looks for its
    segment by binary search. A segment that does not find itself in its slots, as where segments overlap or are
    out of order, keeps all its steps. Returns the blocks that search, reduce pieces, and combine them.
    """
    site = find_block(func, block)
    with refusing("split the segments of", site):
        segments = _segments_at(site, chunk, "chunk")
        if not (reduction := segments.reduction):
            raise Obstacle(ORDERED)
        if chunk.bit_count() != 1:
            raise Obstacle(f"`chunk` must be a power of two, got {chunk}.")
        if not (placement := segments.placement):
            raise Obstacle(
                "Its steps do not walk along an array, so there is no bound on how many there are."
            )
    new, reducer, targets = NewStages(site.ancestor(0)), reduction.reducer.widened(), segments.targets
    rows, slots = product(segments.rows.values()), new.facts.simplify_index(placement.size // chunk)
    owners = new.temp(f"{block}_owner", [slots], index_type(rows, new.facts))
    slot, dtypes = Var("slot", slots.dtype), [each.dtype for each in reducer.slots]
    first, pieces = (
        binary(">>", value, chunk.bit_length() - 1) for value in (placement.start, segments.length)
    )
    row = flat_index(list(segments.rows), list(segments.rows.values()))

    def of(number: Expr, expr: Expr) -> Expr:
        return substitute(
            expr, dict(zip(segments.rows, unflatten(number, list(segments.rows.values())), strict=False))
        )

    # The search finds no earlier segment for a later slot, so one that has its first and last slots has all.
    owned = (eq(Load(owners, (at,)), row) for at in (first, first + pieces - 1))
    is_split = all_of((pieces > 0, first >= 0, first <= slots - pieces, *owned))
    search, found = count_leading(rows, lambda number: of(number, first) <= slot, new.facts)
    last, owner = Let(Var("last", found.dtype), found - 1), Load(owners, (slot,))
    covers = all_of((last.var >= 0, of(last.var, first) <= slot, slot < of(last.var, first + pieces)))
    choose = (*search, last, store(owner, select(covers, last.var, index(-1))))
    made = [new.add(f"{block}_search", {slot: slots}, choose)]

    points, identity, step = {slot: slots} | segments.columns, reducer.identity, segments.step
    parts, totals = (_temps(new, targets, dtypes, role, points) for role in ("piece", "pieces"))
    within = {step: step + (slot - first) * chunk}
    terms = [
        of(owner, substitute(cast(*pair), within)) for pair in zip(dtypes, reduction.values, strict=True)
    ]
    steps = segments.steps | {step: select(owner >= 0, index(chunk), index(0))}
    made.append(
        new.add(
            f"{block}_piece",
            points,
            accumulate(reducer, parts, terms),
            steps,
            assign_together(parts, identity),
        )
    )
    leads = all_of((owner >= 0, of(owner, all_of((eq(first, slot), is_split)))))
    merge = accumulate(reducer, totals, [substitute(part, {slot: slot + step}) for part in parts])
    steps = {step: select(leads, of(owner, pieces), index(0))}
    made.append(new.add(f"{block}_pieces", points, merge, steps, assign_together(totals, identity)))

    # The rest starts from the pieces, in float32 where the sum is of 16-bit floats.
    start = list(map(cast, dtypes, segments.init or new.take_fills(targets, segments.points) or targets))
    rests = _temps(new, targets, dtypes, "rest", segments.points) if reducer != reduction.reducer else targets
    with_pieces = reducer.combine(start, [substitute(total, {slot: first}) for total in totals])
    init = assign_together(rests, [select(is_split, *pair) for pair in zip(with_pieces, start, strict=True)])
    done = select(is_split, pieces * chunk, index(0))
    terms = [
        substitute(cast(*pair), {step: step + done}) for pair in zip(dtypes, reduction.values, strict=True)
    ]
    new.add(
        block,
        segments.points,
        accumulate(reducer, rests, terms),
        segments.steps | {step: segments.length - done},
        init,
    )
    if rests is not targets:
        new.add(f"{block}_round", segments.points, assign_together(targets, rests))
    return new.done(), made


def _segments_at(site: Site[Block], number: int, role: str) -> Segments:
    if type(number) is not int or number < 1:
        raise Obstacle(f"`{role}` must be a positive integer, got {number!r}.")
    segments = as_segments(site.ancestor(0).stmt, function_facts(site.func))
    if isinstance(segments, str):
        raise Obstacle(f"It has no segments: {segments}.")
    return segments


def _temps(
    new: NewStages, targets: Sequence[Load], dtypes: Sequence[DType], role: str, points: Mapping[Var, Expr]
) -> tuple[Load, ...]:
    """An element for each of `points` in a new buffer for each target."""
    return tuple(
        Load(new.temp(f"{target.buffer.name}_{role}", list(points.values()), dtype), tuple(points))
        for target, dtype in zip(targets, dtypes, strict=True)
    )
