"""select_top_k: rewrites a top-k, however it was written, in a form that threads can share."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from looprules.analysis.arith.facts import Facts, function_facts
from looprules.analysis.index_maps.iter_map import covers
from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.analysis.patterns.assignments import always_stored, assign_together
from looprules.analysis.patterns.top_k.match import match_top_k
from looprules.analysis.patterns.top_k.top_k import MAX_K, TopK, filled_with, rows_are_apart
from looprules.primitives.indexed.binary_search import MAX_SIZE_BITS
from looprules.primitives.indexed.new_stages import nest_of
from looprules.primitives.recurrence.top_k_nests import TopKNests
from looprules.primitives.support.build_nest import new_loop
from looprules.primitives.support.cleanup import without_unused_locals
from looprules.primitives.support.def_use import drop_unused, with_temp
from looprules.primitives.support.names import new_block_name, new_buffer_name, with_unique_names
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import find_block
from looprules.tir.build import all_of, binary, index, negate, product, select
from looprules.tir.dtypes import DType
from looprules.tir.nests import loop_chain, wrap
from looprules.tir.nodes import FALSE, Alloc, Block, Body, Buffer, If, Load, Loop, PrimFunc, Stmt, Store, Var
from looprules.tir.visit import buffers_read, buffers_written, rewrite_stmts, substitute, variables

MAX_FAN = 16


@lru_cache(maxsize=8)
def top_k_at(func: PrimFunc, position: int) -> TopK | None:
    """The selection that a top-level nest makes. Rules ask before the primitive does, and the answer is costly."""
    facts = function_facts(func)
    if (top_k := match_top_k(func.body[position], func.body[:position], facts)) is None:
        return None
    # A mark that outlives the nest is still stored, and at a flat index it does not show which row it is in.
    store = _without_dead_stores(
        top_k.store, {*func.params, *joint_footprint(func.body[position + 1 :]).reads}
    )
    is_apart = rows_are_apart(top_k.rows, (Loop(top_k.rank, index(top_k.k), store),), facts)
    return replace(top_k, store=store) if is_apart else None


def select_top_k(func: PrimFunc, block: str, fan: int = 0) -> tuple[PrimFunc, list[str]]:
    """Makes a top-k into `k` rounds of an argmax, or with a `fan` into a tournament among groups of elements.

    For rounds it returns the blocks that load the values and the positions, and the one that searches them. For a
    tournament, those that load, clear, rank and choose at each level, and last the one that stores the results.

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
        if type(fan) is not int or fan < 0 or fan == 1 or fan > MAX_FAN:
            raise Obstacle(f"`fan` must be 0, or an integer from 2 to {MAX_FAN}, got {fan!r}.")
        if fan and (why := why_no_tournament(top_k, facts)):
            raise Obstacle(why)

    earlier, later = func.body[:position], func.body[position + 1 :]
    store = top_k.store
    inspect: Body = ()
    if top_k.numbers_only:
        func, has_nan, inspect = _rows_with_nan(func, site.stmt, site.ancestor(0).stmt, top_k)
        store = (If(negate(has_nan), store),)
    builder = TopKNests(func, block, replace(top_k, store=store), facts)
    nests = (
        *inspect,
        *(builder.tournament(longest_row(top_k, facts) or 0, fan) if fan else builder.rounds()),
    )

    # What only set the stage for the old loops is not needed now.
    needed, rewritten = joint_footprint(nests).reads, footprint(site.ancestor(0).stmt).writes
    for buffer in sorted(rewritten - needed, key=lambda buffer: buffer.name):
        is_dead = buffer in func.temps and not joint_footprint(later).touches(buffer)
        if (is_dead or _is_overwritten(buffer, top_k, facts)) and (
            fill := filled_with(buffer, earlier, facts)
        ):
            earlier = tuple(
                new for nest in earlier for new in (_without(buffer, (nest,)) if nest is fill[0] else (nest,))
            )
    func = replace(builder.func, body=(*earlier, *nests, *later))
    return with_unique_names(drop_unused(func, rewritten)), builder.names


def longest_row(top_k: TopK, facts: Facts) -> int | None:
    most = facts.bounds(product(top_k.steps.values()))[1]
    return None if most is None else min(most, 1 << MAX_SIZE_BITS)


def why_no_tournament(top_k: TopK, facts: Facts) -> str | None:
    if top_k.distinct:
        return "It skips values that have won before, so the best of a group does not speak for it."
    return "Its rows have no bound on their length." if longest_row(top_k, facts) is None else None


def _rows_with_nan(func: PrimFunc, block: Block, nest: Stmt, top_k: TopK) -> tuple[PrimFunc, Load, Body]:
    """A flag for each row, the stage that sets it, and `nest` for the rows that have it."""
    flags = Buffer(new_buffer_name(func, f"{block.name}_nan"), tuple(top_k.rows.values()), DType.BOOL)
    flag = Load(flags, tuple(top_k.rows))
    is_nan = all_of((top_k.guard, binary("!=", top_k.value, top_k.value)))
    body, init = (assign_together([flag], [value]) for value in (binary("or", flag, is_nan), FALSE))
    search = nest_of(new_block_name(func, flags.name), top_k.rows, body, top_k.steps, init)

    (loops, inside), values = loop_chain(nest), block.bindings
    own = substitute(flag, values)
    once = new_loop("once", select(own, index(1), index(0)))
    rows, steps = ([x for x in loops if (x.var in variables(own)) == is_row] for is_row in (True, False))
    kept = wrap([*rows, once, *steps], inside)
    return with_temp(func, flags), flag, (search, *kept)


def _is_overwritten(buffer: Buffer, top_k: TopK, facts: Facts) -> bool:
    """Whether the winners' stores reach every element of `buffer`."""
    ranges = {**top_k.rows, top_k.rank: index(top_k.k)}
    targets = (target for target in always_stored(top_k.store) if target.buffer is buffer)
    return any(covers(target.indices, ranges, buffer.shape, facts) for target in targets)


def _without(buffer: Buffer, body: Body) -> Body:
    """`body` without its stores to `buffer`, or nothing if it has no others."""
    left = rewrite_stmts(body, lambda s: () if isinstance(s, Store | Alloc) and s.buffer is buffer else (s,))
    return left if buffers_written(left) else ()


def _without_dead_stores(body: Body, live: set[Buffer | Var]) -> Body:
    body = without_unused_locals(body)
    dead = next((b for b in buffers_written(body) if b not in live and b not in buffers_read(body)), None)
    if dead is None:
        return body
    return _without_dead_stores(_without(dead, body), live)
