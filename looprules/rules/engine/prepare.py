"""What happens before any rule is asked: tidy the nests, inline what is cheap, and apply `fast_math`."""

from __future__ import annotations

from collections import Counter

from looprules.analysis.approximation.sensitivity import harmless_approximations
from looprules.analysis.arith.facts import function_facts
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.match_reduction import match_reduction
from looprules.analysis.patterns.match_scan import match_scan
from looprules.analysis.patterns.stage import Stage, as_stage, is_bound
from looprules.primitives.checks import (
    why_not_distribute_scan,
    why_not_keep_last_store,
    why_not_merge_moments,
    why_not_order_ties,
    why_not_speculate_scan,
    why_not_split_passes,
)
from looprules.primitives.recurrence.distribute_scan import layers_of
from looprules.primitives.recurrence.scan_stage import scan_at
from looprules.primitives.recurrence.select_top_k import top_k_at
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import find_block
from looprules.rules.engine.inlining import inline_by_cost, is_costly
from looprules.rules.engine.masks import sink_masks
from looprules.tir.nodes import Block, Loop
from looprules.tir.visit import blocks, statements, subexprs


def prepare(sch: Schedule, fast_math: bool | None) -> None:
    sch.normalize()
    if fast_math is not False:
        _split_online_softmaxes(sch)
    _remove_dead(sch)
    _order_ties(sch)
    if fast_math is None:
        # Before inlining, so that all the readers of a value get the same one.
        harmless = harmless_approximations(sch.func)
        for block in _free_blocks(sch):
            if (allowed := harmless.get(block.name)) is not None:
                sch.approximate(
                    block.name, exact_exp=allowed.exact_exp, rescale=allowed.rescale, gates=allowed.gates
                )
    inline_by_cost(sch, [block.name for block in _free_blocks(sch)])
    if fast_math:
        for block in _free_blocks(sch):
            if any(map(is_costly, subexprs(block))):
                sch.approximate(block.name, tanh=True, gates=True)
    _find_merges(sch, exact=fast_math is False)
    sink_masks(sch)


def _split_online_softmaxes(sch: Schedule) -> None:
    """One with loops in its steps is no reducer. As passes, the rules can roll it again, by tiles."""
    for name in [b.name for b in _free_blocks(sch) if any(isinstance(s, Loop) for s in statements(b.body))]:
        if why_not_split_passes(sch, name) is None:
            sch.split_passes(name)


def _order_ties(sch: Schedule) -> None:
    facts = function_facts(sch.func)
    for block in _free_blocks(sch):
        reduction = match_reduction(block, facts)
        if reduction and reduction.ordered and why_not_order_ties(sch, block.name) is None:
            sch.order_ties(block.name)


def _find_merges(sch: Schedule, *, exact: bool) -> None:
    """Gives associative merges to the recurrences that can have one."""
    facts, before = function_facts(sch.func), sch.func
    for name in [block.name for block in _free_blocks(sch) if match_scan(block, facts)]:
        if why_not_keep_last_store(sch, name) is None:
            sch.keep_last_store(name)
            continue
        if not exact and why_not_merge_moments(sch, name) is None:
            sch.merge_moments(name)
        if why_not_speculate_scan(sch, name) is None:
            sch.speculate_scan(name)
        while why_not_distribute_scan(sch, name) is None and _is_worth_distributing(sch, name, exact=exact):
            sch.distribute_scan(name)
    if sch.func is not before:
        _order_ties(sch)


def _is_worth_distributing(sch: Schedule, name: str, *, exact: bool) -> bool:
    """Whether threads may then share every part, and the whole is no top-k, which has a better rule."""
    site = find_block(sch.func, name)
    is_allowed = not exact or all(merge.only_reorders for _, merge in layers_of(scan_at(site)))
    return is_allowed and top_k_at(sch.func, site.ancestor(0).position) is None


def _free_blocks(sch: Schedule) -> list[Block]:
    return [block for nest in sch.func.body if not is_bound(nest) for block in blocks(nest)]


def _remove_dead(sch: Schedule) -> None:
    params, facts = set(sch.func.params), function_facts(sch.func)
    readers = Counter(buffer for nest in sch.func.body for buffer in footprint(nest).reads)
    for nest in reversed(sch.func.body):
        touched = footprint(nest)
        is_used = any(b in params or readers[b] > (b in touched.reads) for b in touched.writes)
        if not is_used and isinstance(stage := as_stage(nest, facts), Stage):
            sch.remove_dead(stage.name)
            readers.subtract(touched.reads)
