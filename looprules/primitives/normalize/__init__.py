"""Rewrites loosely written loops into the shape that rules recognise: each block alone in a nest of its own."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.facts import function_facts
from looprules.analysis.footprint import joint_footprint
from looprules.analysis.stages import is_bound
from looprules.primitives.normalize.iterators import with_block
from looprules.primitives.normalize.loops import distribute, without_hints
from looprules.primitives.normalize.starts import fold_starts
from looprules.primitives.normalize.storage import lift_declarations, lift_large_buffers, privatize_scratch
from looprules.primitives.tree import block_names
from looprules.tir.nodes import Buffer, PrimFunc, Stmt
from looprules.tir.visit import replace_buffers, rewrite_stmts


def normalize(func: PrimFunc) -> PrimFunc:
    """Always legal. Nests that have threads are left alone; in the others:

    - locals declared outside all loops are written out, or become temporaries, and temporaries become global;
    - a temporary that each iteration of a loop fills anew becomes that iteration's own;
    - a block that only groups others is opened, and an independent loop is distributed over its statements;
    - loops that were split or fused are undone, and a predicate that masks points moves into the body;
    - statements outside any block get one, and a block that uses a loop directly gets an iterator for it;
    - a nest that only starts a reduction's results becomes its init.
    """
    func = privatize_scratch(lift_declarations(func))
    fixed = joint_footprint(filter(is_bound, func.body))
    moved = {
        t: replace(t, scope="global") for t in func.temps if t.scope != "global" and not fixed.touches(t)
    }
    facts, names = function_facts(func), set(block_names(func))
    body: list[Stmt] = []
    made: list[Buffer] = []
    for nest in replace_buffers(func.body, moved):
        if is_bound(nest):
            body.append(nest)
        else:
            parts = distribute(rewrite_stmts((nest,), without_hints), (), made, facts)
            body += [with_block(lift_large_buffers(part, made, facts), names, facts) for part in parts]
    temps = (*(moved.get(temp, temp) for temp in func.temps), *made)
    return replace(func, body=fold_starts(tuple(body), facts), temps=temps)
