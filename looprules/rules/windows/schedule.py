"""Turns a window, the elementwise blocks that follow it and a plan into one kernel.

All blocks are cut into the same tiles, one for each thread. `compute_at` finds the box of each operand that a tile
reads, and the thread copies that into registers in aligned vectors. The compiler drops what no output uses.
"""

from __future__ import annotations

from collections.abc import Sequence

from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.match_windows import Window, windows_of
from looprules.analysis.patterns.stage import Stage
from looprules.primitives.checks import why_not_reindex_cache_write
from looprules.primitives.handles import LoopRef
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import block_names
from looprules.rules.engine.loop_helpers import extent, lay_out, split, unroll
from looprules.rules.engine.rule import Claim, Context, Declined
from looprules.rules.engine.speculation import leaves_holes, reads_around_holes
from looprules.rules.rows.align_iterators import Member
from looprules.rules.rows.aligned_group import tell_equalities
from looprules.rules.rows.match import RowGroup, group_around
from looprules.rules.rows.plan import RowPlan
from looprules.rules.windows.planner import plan_tile, sides_of, why_not_fit
from looprules.target import MAX_THREADS
from looprules.tir.annotations import MIN_BLOCKS
from looprules.tir.visit import stores


def claim_window(
    sch: Schedule, anchor: str, stage: Stage, plan: RowPlan | None, context: Context
) -> Claim | Declined | None:
    """None if `stage` is to be scheduled as rows, since it has no window or `plan` has no tile."""
    windows = [] if plan and not plan.tile else windows_of(stage)
    windows = [window for window in windows if not reads_around_holes(sch.func, stage.name, window.source)]
    if not windows or stage.name != anchor:
        return (
            Declined(f"{plan} has a tile, but no windows of `{anchor}` overlap")
            if plan and plan.tile
            else None
        )
    chosen, target = plan or plan_tile(stage, windows, context.target), context.target
    if chosen.rows > MAX_THREADS or chosen.rows * chosen.resident > target.resident_threads:
        return Declined(f"{chosen} has more threads than {target.arch} allows")
    if why := why_not_fit(chosen, windows):
        return Declined(why) if plan else None
    group = group_around(sch.func, anchor, Member(stage, windows[0].axes))
    if isinstance(group, Declined):
        return group if plan else None
    # An operand that a later block updates is read in place, and so only at the thread's own outputs.
    updated = {element.buffer for member in group.members for element in member.stage.writes}
    _schedule(sch, group, [window for window in windows if window.source not in updated], chosen)
    return Claim(group.names, chosen, group.notes)


def _schedule(sch: Schedule, group: RowGroup, windows: Sequence[Window], plan: RowPlan) -> None:
    seed, sides = group.seed.stage, sides_of(plan, len(group.rows))
    tell_equalities(sch, group)
    others = set(block_names(sch.func)) - set(group.names)
    for member in group.members:
        lay_out(sch, member.stage, (*member.row, *member.stage.reduce))
    if seed.reduction and any(slot.is_half_sum for slot in seed.reduction.reducer.slots):
        sch.widen_accumulator(seed.name)
    _keep_results(sch, [name for name in block_names(sch.func) if name not in others])

    names = [name for name in block_names(sch.func) if name not in others]
    copies = [sch.cache_read(seed.name, window.source, "local", [seed.name]) for window in windows]
    tiled = [_cut_into_tiles(sch, name, sides) for name in names]
    tiles = sch.merge(*(tile for tile, _, _ in tiled)) if len(names) > 1 else tiled[0][0]
    grid, thread = split(sch, tiles, block=None, thread=plan.rows)
    # Threads come first: once they all fill one box, their independence is far harder to prove.
    for _, serial, element in tiled:
        unroll(sch, *serial)
        sch.vectorize(element)
    sch.bind(grid, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    for copy, window in zip(copies, windows, strict=True):
        sch.compute_at(copy, thread, preserve_unit_loops=True)
        *box, last = (_at_its_longest(sch, loop, seed) for loop in sch.get_loops(copy)[2:])
        # The shift makes vectors start at aligned addresses, whichever element the box starts at.
        start = min(offset[-1] for offset in window.offsets) % plan.vector
        is_whole = sch.get(copy).iters[-1].value is sch.get(last).var
        step, element = sch.split(last, [None, plan.vector], 0 if is_whole else start, ["step", "element"])
        unroll(sch, *box, step)
        sch.vectorize(element)
    if plan.resident:
        sch.annotate(grid, MIN_BLOCKS, plan.resident)


def _at_its_longest(sch: Schedule, loop: LoopRef, seed: Stage) -> LoopRef:
    """A box is cut short by an array that is smaller, whose size may be symbolic. Registers need a constant."""
    if extent(sch, loop) is not None:
        return loop
    return split(sch, loop, side=seed.outside.bounds(sch.get(loop).extent)[1])[0]


def _keep_results(sch: Schedule, names: list[str]) -> None:
    """Lets later blocks have what each one stores without a trip through global memory."""
    for at, name in enumerate(names):
        for buffer in dict.fromkeys(store.buffer for store in stores(sch.get(name).body)):
            later = [footprint(sch.get(other)) for other in names[at + 1 :]]
            readers = [
                other for other, used in zip(names[at + 1 :], later, strict=True) if buffer in used.reads
            ]
            if (
                not readers
                or any(buffer in used.writes for used in later)
                or leaves_holes(sch.func, name, buffer)
            ):
                continue
            if why_not_reindex_cache_write(sch, name, buffer, "local", readers) is None:
                sch.reindex_cache_write(name, buffer, "local", readers)


def _cut_into_tiles(sch: Schedule, name: str, sides: list[int]) -> tuple[LoopRef, list[LoopRef], LoopRef]:
    """The loop over a block's tiles, then those over a tile's vectors and their windows, then a vector's."""
    loops = sch.get_loops(name)
    *outer, last = loops[: len(sides)]
    cuts = [
        split(sch, loop, tile=None, output=side) if side > 1 else [loop]
        for loop, side in zip(outer, sides, strict=False)
    ]
    vectors, element = split(sch, last, vector=None, element=sides[-1])
    tiles, serial = (
        [*(cut[0] for cut in cuts), vectors],
        [*(loop for cut in cuts for loop in cut[1:]), *loops[len(sides) :]],
    )
    sch.reorder(*tiles, *serial, element)
    return sch.fuse(*tiles, name="tile") if outer else vectors, serial, element
