"""What happens before any rule is asked: tidy the nests, inline what is cheap, and apply `fast_math`."""

from __future__ import annotations

from collections import Counter

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.match_reduction import match_reduction
from looprules.analysis.patterns.match_scan import match_scan
from looprules.analysis.patterns.stage import Stage, as_stage, is_bound
from looprules.analysis.precision.sensitivity import harmless_approximations
from looprules.primitives.checks import (
    why_not_compute_inline,
    why_not_distribute_scan,
    why_not_merge_moments,
    why_not_order_ties,
)
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import find_block
from looprules.tir.limits import MAX_EXPR_DEPTH, measure
from looprules.tir.nodes import Binary, Block, Call, Expr, Let, Stmt, Store, Var
from looprules.tir.visit import blocks, loads, statements, subexprs, variables

# Inlining copies a producer into each use, so a chain of them could grow exponentially. Past this many
# nodes a block keeps its temporary, which its rule can still hold in registers.
MAX_INLINED_NODES = 600


def prepare(sch: Schedule, fast_math: bool | None) -> None:
    sch.normalize()
    _remove_dead(sch)
    _order_ties(sch)
    if fast_math is None:
        # Before inlining, so that all the readers of a value get the same one.
        harmless = harmless_approximations(sch.func)
        for block in _free_blocks(sch):
            if (allowed := harmless.get(block.name)) is not None:
                sch.approximate(block.name, exact_exp=allowed.exact_exp, rescale=allowed.rescale)
    for name in [block.name for block in _free_blocks(sch)]:
        if _is_worth_inlining(sch, name) and why_not_compute_inline(sch, name) is None:
            sch.compute_inline(name)
    if fast_math:
        for block in _free_blocks(sch):
            if any(map(_is_costly, subexprs(block))):
                sch.approximate(block.name, tanh=True)
    _find_merges(sch, exact=fast_math is False)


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
        if not exact and why_not_merge_moments(sch, name) is None:
            sch.merge_moments(name)
        while why_not_distribute_scan(sch, name) is None:
            sch.distribute_scan(name)
    if sch.func is not before:
        _order_ties(sch)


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


def _is_worth_inlining(sch: Schedule, name: str) -> bool:
    func = sch.func
    nest = find_block(func, name).ancestor(0).stmt
    written = footprint(nest).writes
    if len(written) != 1 or written & {*func.params, *footprint(nest).reads}:
        return False
    if any(it.kind != "spatial" for it in blocks(nest)[0].iters):
        return False
    readers = [other for other in func.body if other is not nest and footprint(other).reads & written]
    nodes, depth = _size(nest)
    costly = any(map(_is_costly, subexprs(nest)))
    follows_a_stage = bool(footprint(nest).reads - set(func.params))
    for reader in readers:
        uses = [load for load in loads(reader) if load.buffer in written]
        reader_nodes, reader_depth = _size(reader)
        if is_bound(reader) or reader_nodes + nodes * len(uses) > MAX_INLINED_NODES:
            return False
        # Half the limit is left for the subscripts that scheduling makes.
        if reader_depth + depth > MAX_EXPR_DEPTH // 2:
            return False
        stage = as_stage(reader, function_facts(func))
        if costly and isinstance(stage, Stage) and stage.reduction:
            # A product, or a sliding window, would compute each element over and over.
            reused = [load for load in uses if load not in stage.full_size_loads]
            across = any(set(variables(load)) & set(stage.reduce) for load in reused)
            if across and (follows_a_stage or stage.is_product):
                return False
    return True


def _size(nest: Stmt) -> tuple[int, int]:
    """The nodes and the depth of the values that `nest` computes, were its locals written out."""
    sizes: dict[Expr, int] = {}
    nodes = depth = 0
    for stmt in statements(nest):
        if isinstance(stmt, Let | Store):
            size = sum(sizes.get(expr, 1) if isinstance(expr, Var) else 1 for expr in subexprs(stmt.value))
            depth += measure(stmt.value)[0]
            if isinstance(stmt, Let):
                sizes[stmt.var] = size
            else:
                nodes += size
    return nodes, depth


def _is_costly(expr: Expr) -> bool:
    if isinstance(expr, Call):
        return expr.dtype.is_float and expr.op not in ("abs", "fma", "reinterpret")
    return isinstance(expr, Binary) and expr.op == "/"
