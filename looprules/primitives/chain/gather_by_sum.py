"""gather_by_sum: picks one element of each row by a reduction, so that the row need not be stored."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.assignments import assign_together
from looprules.primitives.chain.new_nests import iterator, new_nest, temporary_like
from looprules.primitives.support.def_use import BufferArg, buffer_of
from looprules.primitives.support.names import new_block_name
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import find_block
from looprules.primitives.support.speculation import is_safe
from looprules.primitives.support.stages import stage_at
from looprules.tir.build import binary, const, eq, or_zero
from looprules.tir.nodes import Load, PrimFunc, Stmt
from looprules.tir.visit import buffers_read, loads, map_exprs, swap


def gather_by_sum(func: PrimFunc, block: str, buffer: BufferArg) -> PrimFunc:
    """Replaces each `X[..., at]` in `block` by a sum over `j` of `X[..., j]` where `j == at`, in a block before it.

    Legal when `X` holds floats and is all written, and the subscripts can be computed wherever the block runs.
    A -0.0 becomes 0.0.
    """
    site = find_block(func, block)
    with refusing("gather by a sum in", site):
        stage, source = stage_at(site), buffer_of(site.stmt, buffer, "read")
        if not source.dtype.is_float or not source.shape:
            raise Obstacle(f"`{source.name}` is no array of floats.")
        picks = [load for load in stage.reads if load.buffer is source]
        key, written = replace(iterator("vj", source.shape[-1]), kind="reduce"), footprint(site.stmt).writes
        facts = stage.facts.with_loop(key.var, key.extent)
        for pick in picks:
            element = Load(source, (*pick.indices[:-1], key.var))
            is_there = is_safe(element, facts) and is_safe(pick.indices[-1], facts)
            if (
                not is_there
                or not written.isdisjoint(buffers_read(pick))
                or pick not in loads(site.stmt.body)
            ):
                raise Obstacle(f"`{pick}` is not proved to be safe to look for before the block runs.")
    stmts: list[Stmt] = []
    body, points = site.stmt.body, [replace(it, kind="spatial") for it in site.stmt.iters]
    for n, pick in enumerate(picks):
        func, picked = temporary_like(func, pick, "picked", points, source.dtype)
        term = or_zero(eq(key.var, pick.indices[-1]), Load(source, (*pick.indices[:-1], key.var)))
        update, init = (
            assign_together([picked], [value])
            for value in (binary("+", picked, term), const(0, source.dtype))
        )
        name = new_block_name(func, f"{block}_pick{n or ''}")
        stmts.append(new_nest(name, (), (*points, key), update, init))
        body = map_exprs(body, partial(swap, replacements={pick: picked}))
    func = find_block(func, block).replace(replace(site.stmt, body=body))
    nest = find_block(func, block).ancestor(0)
    return nest.replace(*stmts, nest.stmt)
