"""Last touches to a stage, after which two spellings of it are one."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from looprules.analysis.arith.facts import Facts
from looprules.analysis.numerics.integer_overflow import as_loaded
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.tir.build import as_int, binary
from looprules.tir.nests import loop_chain, wrap
from looprules.tir.nodes import Binary, Body, Expr, Let, Stmt, Store, Var
from looprules.tir.visit import loads, map_exprs, stores, subexprs, swap


def plain_stage(nest: Stmt, facts: Facts) -> Stmt:
    if not isinstance(stage := as_stage(nest, facts), Stage):
        return nest
    loops, block = loop_chain(nest)[0], stage.block
    if not stage.reduce:
        block = replace(block, body=_forwarded(block.body, stage))
    if len(loops) > 1 and not block.init:
        loops = [replace(loop, extent=_clamped(loop.extent, facts)) for loop in loops]
        block = replace(
            block, iters=tuple(replace(it, extent=_clamped(it.extent, facts)) for it in block.iters)
        )
    (new,) = wrap(loops, (block,))
    return nest if new == nest else new


def _forwarded(body: Body, stage: Stage) -> Body:
    """Store-to-load forwarding, so that an update in place loads each element once, and stores it once."""
    for position, stmt in enumerate(body):
        if not isinstance(stmt, Store) or stmt.target not in loads(rest := body[position + 1 :]):
            continue
        again = [store for store in stores(rest) if store.buffer is stmt.buffer]
        is_steady = not any(map(loads, stmt.indices))
        if not is_steady or any(store.target != stmt.target or store not in rest for store in again):
            continue
        # The first of two stores goes, so no load at other subscripts may turn out to be of its element.
        if again and any(load.buffer is stmt.buffer and load != stmt.target for load in loads(rest)):
            continue
        end = next((n + 1 for n, other in enumerate(rest) if again and other is again[0]), len(rest))
        value = as_loaded(stmt.value, stmt.buffer, rest, stage.facts)
        named = Let(Var(stmt.buffer.name.lower(), value.dtype), value)
        readers = map_exprs(rest[:end], partial(swap, replacements={stmt.target: named.var}))
        stored = () if again else (replace(stmt, value=named.var),)
        return _forwarded((*body[:position], named, *stored, *readers, *rest[end:]), stage)
    return body


def _clamped(extent: Expr, facts: Facts) -> Expr:
    """An extent that is 0 for small sizes as `max(n, 0)`, the form in which its products can be taken apart."""
    if as_int(extent) is not None or (isinstance(extent, Binary) and extent.op in ("min", "max")):
        return extent
    has_clamp = any(isinstance(part, Binary) and part.op in ("min", "max") for part in subexprs(extent))
    if facts.prove(extent >= 0) and not has_clamp:
        return extent
    plain = facts.assuming(extent >= 1).simplify(extent)
    return binary("max", plain, 0) if facts.assuming(plain >= 1).equal(plain, extent) else extent
