"""The cost model for inlining an elementwise block into its readers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from looprules.analysis.arith.facts import Facts, function_facts
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.contraction.match_contraction import peel_zeros
from looprules.analysis.patterns.match_windows import windows_of
from looprules.analysis.patterns.stage import Stage, as_stage, is_bound
from looprules.primitives.checks import why_not_compute_inline, why_not_move_before
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.def_use import readers, writers
from looprules.primitives.support.sites import find_block
from looprules.tir.build import product
from looprules.tir.limits import MAX_EXPR_DEPTH
from looprules.tir.nodes import Binary, Buffer, Call, Const, Expr, Let, Load, PrimFunc, Stmt, Store, Var
from looprules.tir.visit import blocks, loads, statements, stores, subexprs, variables

# Inlining copies a producer into each use, so a chain of them could grow exponentially. Past this many
# nodes a block keeps its temporary, which its rule can still hold in registers.
MAX_INLINED_NODES = 600
# A block with several readers is kept if it reads more reductions than this, which a norm's gradient does not.
# In a chain of norms, each would otherwise apply the scales of all those before it again.
MAX_SHARED_REDUCTIONS = 4
# From this many multiply-adds, and this many uses of each element, an operand is worth a kernel of its own.
LARGE_PRODUCT, MANY_USES = 1 << 28, 256
# The points over which saving a few instructions pays for a launch.
LARGE_READER = 1 << 21
# The most elements of a table: such a reader then uses each of them many times.
MAX_TABLE = LARGE_READER // MANY_USES


def inline_by_cost(sch: Schedule, names: Sequence[str]) -> None:
    """Inlines those of these blocks that are worth it, in order."""
    first = None
    for name in names:
        if _is_a_table(sch.func, find_block(sch.func, name).ancestor(0).stmt):
            # Between a product and its epilogue, it would keep the two apart.
            if first and why_not_move_before(sch, name, first) is None:
                sch.move_before(name, first)
        elif _is_worth_inlining(sch.func, name) and why_not_compute_inline(sch, name) is None:
            sch.compute_inline(name)
        else:
            first = first or name


def _is_worth_inlining(func: PrimFunc, name: str) -> bool:
    nest = find_block(func, name).ancestor(0).stmt
    written = footprint(nest).writes
    if len(written) != 1 or written & {*func.params, *footprint(nest).reads}:
        return False
    if any(it.kind != "spatial" for it in blocks(nest)[0].iters):
        return False
    if _narrows_a_product(func, nest):
        return False
    nodes, depth = _size(nest)
    costly = any(map(is_costly, subexprs(nest)))
    follows_a_stage = bool(footprint(nest).reads - set(func.params))
    reading = _reading_nests(func, *written)
    if len(reading) > 1 and _reductions_read(func, nest) > MAX_SHARED_REDUCTIONS:
        return False
    for reader in reading:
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
        if isinstance(stage, Stage) and stage.reduce and any(x.source in written for x in windows_of(stage)):
            # A product's kernel computes its epilogue once, where overlapping windows would each do so.
            computes = any(not isinstance(peel_zeros(store.value)[1], Load) for store in stores(nest))
            if computes and _is_an_epilogue(func, nest):
                return False
        if costly and isinstance(stage, Stage) and stage.reduction:
            # A product, or a sliding window, would compute each element over and over.
            reused = [load for load in uses if load not in stage.full_size_loads]
            across = any(set(variables(load)) & set(stage.reduce) for load in reused)
            if across and (follows_a_stage or stage.is_product):
                return False
    return True


def _reductions_read(func: PrimFunc, nest: Stmt) -> int:
    sources = (store for buffer in footprint(nest).reads for store in writers(func, buffer)[:1])
    return sum(
        any(it.kind == "reduce" for block in blocks(store.ancestor(0).stmt) for it in block.iters)
        for store in sources
    )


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


def _is_an_epilogue(func: PrimFunc, nest: Stmt) -> bool:
    """Whether `nest` works on a product's results, or on what is made of them, and stores no more than it reads."""
    stage = as_stage(nest, function_facts(func))
    if not isinstance(stage, Stage) or stage.reduce:
        return isinstance(stage, Stage) and stage.is_product
    sources = (
        store.ancestor(0)
        for load in stage.full_size_loads
        if load.dtype.bytes >= stage.writes[0].dtype.bytes
        and all(isinstance(i, Var | Const) for i in load.indices)
        for store in writers(func, load.buffer)[:1]
    )
    return any(site.position < func.body.index(nest) and _is_an_epilogue(func, site.stmt) for site in sources)


def _spoils_an_operand(nest: Stmt, reader: Stage, uses: list[Load]) -> bool:
    """Whether a large product would lose TMA and cp.async, which copy only what is stored, and save no traffic.

    Moving or padding elements keeps those, and dequantisation reads less than its result would take.
    """
    if not (reader.reduction and reader.is_product):
        return False
    values = [peel_zeros(store.value) for store in stores(nest)]
    (result,) = footprint(nest).writes
    tested = (load for conditions, _ in values for condition in conditions for load in loads(condition))
    is_padding = all(isinstance(value, Load) for _, value in values) and not any(
        e.dtype.is_float for e in tested
    )
    if is_padding or not result.dtype.is_half:
        return False
    if any(
        read.dtype.bytes < result.dtype.bytes or not read.dtype.is_float for read in footprint(nest).reads
    ):
        return False

    facts = reader.outside
    operands = [set(variables(load)) for load in uses if reader.reduce.keys() & variables(load)]
    others = ([extent for var, extent in reader.spatial.items() if var not in own] for own in operands)
    return _least(facts, reader.ranges.values()) >= LARGE_PRODUCT and any(
        _least(facts, extents) >= MANY_USES for extents in others
    )


def is_worth_a_table(elements: int, points: int, sharing: int = 1) -> bool:
    """Whether to compute these values ahead for a reader of so many points, if `sharing` tables share a launch."""
    return 1 < elements <= MAX_TABLE and points * sharing >= LARGE_READER


def _is_a_table(func: PrimFunc, nest: Stmt) -> bool:
    """Whether `nest` prepares a few values from parameters, such as a batch norm's scales, for a large reader."""
    facts, touched = function_facts(func), footprint(nest)
    if len(touched.writes) != 1 or touched.writes & {*func.params, *touched.reads}:
        return False
    (result,) = touched.writes
    count = facts.bounds(product(result.shape))[1] or 0
    if not result.dtype.is_float or count > MAX_TABLE:
        return False
    sources = (store.ancestor(0).stmt for buffer in touched.reads for store in writers(func, buffer))
    stages = (as_stage(reader, facts) for reader in _reading_nests(func, result))
    return (
        any(
            isinstance(stage, Stage) and is_worth_a_table(count, _least(facts, stage.spatial.values()))
            for stage in stages
        )
        and (len(touched.reads) > 1 or any(map(is_costly, subexprs(nest))))
        and all(it.kind == "spatial" for block in blocks((nest, *sources)) for it in block.iters)
    )


def _reading_nests(func: PrimFunc, buffer: Buffer) -> list[Stmt]:
    nests = (site.ancestor(0).stmt for site in readers(func, buffer))
    return list({id(nest): nest for nest in nests}.values())


def _least(facts: Facts, extents: Iterable[Expr]) -> int:
    """A size that nothing bounds is taken to be small, for which inlining is right."""
    return math.prod(facts.bounds(extent)[0] or 1 for extent in extents)


def _size(nest: Stmt) -> tuple[int, int]:
    """The nodes and the depth of the values that `nest` computes, were its locals written out."""
    sizes: dict[Expr, int] = {}
    nodes = depth = 0
    for stmt in statements(nest):
        if isinstance(stmt, Let | Store):
            size = sum(sizes.get(expr, 1) if isinstance(expr, Var) else 1 for expr in subexprs(stmt.value))
            depth += stmt.value.summary.depth
            if isinstance(stmt, Let):
                sizes[stmt.var] = size
            else:
                nodes += size
    return nodes, depth


def is_costly(expr: Expr) -> bool:
    if isinstance(expr, Call):
        return expr.dtype.is_float and expr.op not in ("abs", "fma", "reinterpret")
    return isinstance(expr, Binary) and expr.op == "/"
