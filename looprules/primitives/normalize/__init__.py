"""Rewrites loosely written loops into the shape that rules recognise: each block alone in a nest of its own.

In the order in which they run: `storage` and `ssa` settle where locals live. `as_blocks` drives `distribute`,
`fission` and `iterators`, asks `recognise` whether that was enough, and otherwise tries the `spellings`. Then
`single_assignment`, `recurrences`, `reduction_init` and `plain_stage` finish the stages, and `sink_conditions` puts
back a condition that stood around them.
"""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.arith.facts import Facts, function_facts
from looprules.analysis.memory.read_write_sets import joint_footprint
from looprules.analysis.patterns.stage import is_bound
from looprules.primitives.normalize.as_blocks import loosened, unbound, with_rows_first
from looprules.primitives.normalize.plain_stage import plain_stage
from looprules.primitives.normalize.recurrences import expose_scans, state_in_temporaries
from looprules.primitives.normalize.reduction_init import fold_starts
from looprules.primitives.normalize.single_assignment import fill_whole, rename_updates
from looprules.primitives.normalize.sink_conditions import branches, under
from looprules.primitives.normalize.spellings.windows import mask_windows
from looprules.primitives.normalize.storage import lift_declarations, privatize_scratch, trimmed
from looprules.primitives.support.sites import block_names
from looprules.tir.nodes import TRUE, Body, Buffer, If, PrimFunc, Stmt
from looprules.tir.visit import replace_buffers


def normalize(func: PrimFunc) -> PrimFunc:
    """Always legal. Nests that have threads are left alone, unless they are only partly bound; in the others:

    - locals declared outside all loops are written out, or become temporaries, and temporaries become global;
    - a temporary that each iteration of a loop fills anew becomes that iteration's own;
    - a loop over a window of keys, whose dot products are reduced later, runs over all keys under a mask;
    - a local that is assigned several times, with no loop between, becomes a `Let` for each value;
    - a block that only groups others is opened, and an independent loop is distributed over its statements;
    - any other loop is distributed if no dependence runs backwards and every part is then a stage;
    - if rules would not know the parts, and do then: uneven loops are padded under a mask, conditions sink through
      loops, a loop whose variable is divided becomes several, and a block around loops is opened,
      a `while` loop that counts becomes a `for` loop, a counter that steers stores gets a scan of its own, several
      stores at loaded indices become one, and subscripts that divide a flat position are simplified;
    - if rules still would not, independent loops go outside those that carry a dependence;
    - an element that a block stores and then loads is handed on in a local;
    - a temporary loses the room that no loop reaches;
    - a temporary that is stored under a mask, or updated in place, is stored once and whole;
    - loops that were split or fused are undone, and a predicate that masks points moves into the body;
    - statements outside any block get one, and a block that uses a loop directly gets an iterator for it;
    - a recurrence gets reduce iterators, and one through an argument gets a temporary for its state;
    - a nest that only starts a reduction's results becomes its init;
    - a condition on scalars and sizes around whole nests moves into their blocks.
    """
    func = privatize_scratch(mask_windows(lift_declarations(func), function_facts(func)))
    fixed = joint_footprint(filter(is_bound, func.body))
    moved = {
        t: replace(t, scope="global") for t in func.temps if t.scope != "global" and not fixed.touches(t)
    }
    facts, names, temps = function_facts(func), set(block_names(func)), [moved.get(t, t) for t in func.temps]
    runs = list(branches(replace_buffers(func.body, moved), TRUE, temps, facts))
    body: list[Stmt] = []
    for n, (condition, run) in enumerate(runs):
        made: list[Buffer] = []
        nests = _plain_nests(run, made, names, facts, temps if len(runs) == 1 else None)
        if condition != TRUE:
            others = joint_footprint(stmt for _, other in runs[:n] + runs[n + 1 :] for stmt in other)
            own = [temp for temp in temps if not others.touches(temp)]
            if not (nests := under(condition, nests, own, made, names, facts)):
                made = []
                nests = _plain_nests((If(condition, run),), made, names, facts)
        body += nests
        temps += made
    return replace(func, body=tuple(body), temps=tuple(temps))


def _plain_nests(
    body: Body, temps: list[Buffer], names: set[str], facts: Facts, own: list[Buffer] | None = None
) -> Body:
    """`own` are the function's temporaries, if `body` is all of it."""
    nests: list[Stmt] = []
    for nest in body:
        if is_bound(nest):
            nests += unbound(nest, temps, names, facts)
        else:
            nests += with_rows_first(loosened(nest, facts), temps, names, facts)
    body, private = tuple(nests), [] if own is None else [t for t in (*own, *temps) if t.scope == "global"]
    if own is not None and (smaller := trimmed(body, private, facts)):
        body = replace_buffers(body, smaller)
        for buffers in (own, temps, private):
            buffers[:] = [smaller.get(buffer, buffer) for buffer in buffers]
    body = fold_starts(expose_scans(fill_whole(body, private, facts), temps, names, facts), private, facts)
    body = body if own is None else state_in_temporaries(body, private, temps, names, facts)
    return tuple(plain_stage(nest, facts) for nest in rename_updates(body, private, temps, facts))
