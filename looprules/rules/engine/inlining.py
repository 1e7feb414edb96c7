"""The cost model for inlining an elementwise block into its readers."""

from __future__ import annotations

import math
from collections.abc import Iterable

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.match_contraction import peel_zeros
from looprules.analysis.patterns.stage import Stage, as_stage, is_bound
from looprules.primitives.support.def_use import writers
from looprules.primitives.support.sites import find_block
from looprules.tir.limits import MAX_EXPR_DEPTH, measure
from looprules.tir.nodes import Binary, Call, Expr, Let, Load, PrimFunc, Stmt, Store, Var
from looprules.tir.visit import blocks, loads, statements, stores, subexprs, variables

# Inlining copies a producer into each use, so a chain of them could grow exponentially. Past this many
# nodes a block keeps its temporary, which its rule can still hold in registers.
MAX_INLINED_NODES = 600
# From this many multiply-adds, and this many uses of each element, an operand is worth a kernel of its own.
LARGE_PRODUCT, MANY_USES = 1 << 28, 256


def is_worth_inlining(func: PrimFunc, name: str) -> bool:
    nest = find_block(func, name).ancestor(0).stmt
    written = footprint(nest).writes
    if len(written) != 1 or written & {*func.params, *footprint(nest).reads}:
        return False
    if any(it.kind != "spatial" for it in blocks(nest)[0].iters):
        return False
    readers = [other for other in func.body if other is not nest and footprint(other).reads & written]
    if _narrows_a_product(func, nest):
        return False
    nodes, depth = _size(nest)
    costly = any(map(is_costly, subexprs(nest)))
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
        if isinstance(stage, Stage) and _spoils_an_operand(nest, stage, uses):
            return False
        if costly and isinstance(stage, Stage) and stage.reduction:
            # A product, or a sliding window, would compute each element over and over.
            reused = [load for load in uses if load not in stage.full_size_loads]
            across = any(set(variables(load)) & set(stage.reduce) for load in reused)
            if across and (follows_a_stage or stage.is_product):
                return False
    return True


def _narrows_a_product(func: PrimFunc, nest: Stmt) -> bool:
    """Whether `nest` rounds a product's sums. It then belongs in the epilogue, or the wide sums would be stored."""
    (result,), facts = footprint(nest).writes, function_facts(func)
    wider = [
        read for read in footprint(nest).reads if read.dtype.bytes > result.dtype.bytes and read in func.temps
    ]
    stage = as_stage(nest, facts) if wider else None
    for load in stage.full_size_loads if isinstance(stage, Stage) else ():
        for store in writers(func, load.buffer)[:1] if load.buffer in wider else ():
            source = as_stage(store.ancestor(0).stmt, facts)
            if isinstance(source, Stage) and source.reduction and source.is_product:
                return True
    return False


def _spoils_an_operand(nest: Stmt, reader: Stage, uses: list[Load]) -> bool:
    """Whether a large product would lose TMA and cp.async, which copy only what is stored, and save no traffic.

    Moving or padding elements keeps those, and dequantisation reads less than its result would take.
    """
    if not (reader.reduction and reader.is_product):
        return False
    values = [peel_zeros(store.value)[1] for store in stores(nest)]
    (result,) = footprint(nest).writes
    if all(isinstance(value, Load) for value in values) or not result.dtype.is_half:
        return False
    if any(
        read.dtype.bytes < result.dtype.bytes or not read.dtype.is_float for read in footprint(nest).reads
    ):
        return False

    def least(iterators: Iterable[Var]) -> int:
        """A size that nothing bounds is taken to be small, for which inlining is right."""
        return math.prod(reader.outside.bounds(reader.ranges[var])[0] or 1 for var in iterators)

    operands = [set(variables(load)) for load in uses if reader.reduce.keys() & variables(load)]
    return least(reader.ranges) >= LARGE_PRODUCT and any(
        least(reader.spatial.keys() - own) >= MANY_USES for own in operands
    )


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


def is_costly(expr: Expr) -> bool:
    if isinstance(expr, Call):
        return expr.dtype.is_float and expr.op not in ("abs", "fma", "reinterpret")
    return isinstance(expr, Binary) and expr.op == "/"
