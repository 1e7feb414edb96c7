"""Rewrites loosely written loops into the shape that rules recognise: each block alone in a nest of its own."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from itertools import takewhile

from looprules.analysis.accesses import footprint, function_facts, joint_footprint
from looprules.analysis.dependence import Independent, carried_dependence
from looprules.analysis.facts import Facts
from looprules.analysis.reducers import match_reduction
from looprules.analysis.stages import Stage, as_stage, is_bound, loop_chain
from looprules.primitives.exemptions import scratch
from looprules.primitives.nests import plain_nest, visits_domain
from looprules.primitives.starts import fold_starts
from looprules.primitives.tree import block_names, find_loop, unique_name
from looprules.tir.attrs import Attrs
from looprules.tir.build import index, product
from looprules.tir.nodes import (
    TRUE,
    Alloc,
    Block,
    BlockIter,
    Body,
    Buffer,
    Const,
    Expr,
    If,
    Let,
    Load,
    Loop,
    PrimFunc,
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import (
    blocks,
    buffers_written,
    loads,
    map_accesses,
    replace_buffers,
    rewrite_stmts,
    statements,
    stores,
    substitute,
    substitute_body,
    variables,
)

# Every resident thread is given its private buffers at once, so they must be small.
MAX_PRIVATE_ELEMENTS = 1024


def normalize(func: PrimFunc) -> PrimFunc:
    """Always legal. Nests that have threads are left alone; in the others:

    - locals declared outside all loops are written out, or become temporaries, and temporaries become global;
    - a temporary that each iteration of a loop fills anew becomes that iteration's own;
    - a block that only groups others is opened, and an independent loop is distributed over its statements;
    - loops that were split or fused are undone, and a predicate that masks points moves into the body;
    - statements outside any block get one, and a block that uses a loop directly gets an iterator for it;
    - a nest that only starts a reduction's results becomes its init.
    """
    func = _privatize_scratch(_lift_declarations(func))
    fixed = joint_footprint(filter(is_bound, func.body))
    moved = {
        t: replace(t, scope="global") for t in func.temps if t.scope != "global" and not fixed.touches(t)
    }
    facts, names = function_facts(func), set(block_names(func))
    body: list[Stmt] = []
    made: list[Buffer] = []
    for nest in replace_buffers(func.body, moved) if moved else func.body:
        if is_bound(nest):
            body.append(nest)
        else:
            parts = _distribute(rewrite_stmts((nest,), _plain), (), made, facts)
            body += [_with_block(_lift_large_buffers(part, made, facts), names, facts) for part in parts]
    temps = (*(moved.get(temp, temp) for temp in func.temps), *made)
    return replace(func, body=fold_starts(tuple(body), facts), temps=temps)


def _lift_declarations(func: PrimFunc) -> PrimFunc:
    body: list[Stmt] = []
    temps, rest = list(func.temps), func.body
    while rest:
        stmt, rest = rest[0], rest[1:]
        if isinstance(stmt, Alloc):
            temps.append(stmt.buffer)
        elif not isinstance(stmt, Let):
            body.append(stmt)
        elif {load.buffer for load in loads(stmt.value)} & set(buffers_written(rest)):
            temps.append(Buffer(stmt.var.name, (), stmt.var.dtype))
            body.append(Store(temps[-1], (), stmt.value))
            rest = substitute_body(rest, {stmt.var: Load(temps[-1], ())})
        else:
            rest = substitute_body(rest, {stmt.var: stmt.value})
    return replace(func, body=tuple(body), temps=tuple(temps))


def _privatize_scratch(func: PrimFunc) -> PrimFunc:
    """Declares a temporary inside a nest's outer loops, if sharing it is all that ties their iterations."""
    for nest in func.body:
        loops, body = loop_chain(nest)
        touched = footprint(nest)
        if not loops or is_bound(nest) or len(touched.writes) < 2 or not touched.reads & touched.writes:
            continue
        site = find_loop(func, loops[-1].var)
        others = joint_footprint(other for other in func.body if other is not nest)
        own = [buffer for buffer in scratch(site, site.stmt.var) if not others.touches(buffer)]
        verdicts = (carried_dependence(site.stmt, site.facts, ignored) for ignored in ((), own))
        if own and [isinstance(verdict, Independent) for verdict in verdicts] == [False, True]:
            private = {buffer: replace(buffer, scope="local") for buffer in own}
            body = (*map(Alloc, private.values()), *replace_buffers(body, private))
            func = site.replace(replace(site.stmt, body=body))
            func = replace(func, temps=tuple(temp for temp in func.temps if temp not in private))
    return func


def _plain(stmt: Stmt) -> Body:
    """Drops the hints on a loop, since a rule chooses its own, and opens a block that only holds others."""
    if isinstance(stmt, Loop):
        return (replace(stmt, kind="serial", annotations=Attrs()),)
    if isinstance(stmt, Block) and _only_groups(stmt):
        return substitute_body(stmt.body, {it.var: it.value for it in stmt.iters})
    return (stmt,)


def _only_groups(block: Block) -> bool:
    return (
        bool(blocks(block.body))
        and not block.init
        and block.predicate == TRUE
        and all(it.kind != "reduce" and not loads(it.value) for it in block.iters)
        and all(isinstance(inner, Loop | Block | Store | Let | Alloc) for inner in block.body)
    )


def _distribute(body: Body, outer: tuple[Loop, ...], temps: list[Buffer], facts: Facts) -> Body:
    """Adds to `temps` the buffers that take the place of locals."""
    result: list[Stmt] = []
    for stmt in body:
        loops = (*outer, stmt) if isinstance(stmt, Loop) else ()
        if (
            not loops
            or loads(loops[-1].extent)
            or {loop.var for loop in outer} & set(variables(loops[-1].extent))
        ):
            result.append(stmt)
            continue
        loop = replace(loops[-1], body=_distribute(loops[-1].body, loops, temps, facts.inside(stmt)))
        if len(loop.body) == 1 or not any(isinstance(inner, Loop | Block) for inner in loop.body):
            result.append(loop)
            continue
        expanded, made = _expand_locals(loop.body, loops)
        is_plain = not any(isinstance(inner, Let | Alloc) for inner in expanded)
        if is_plain and isinstance(carried_dependence(replace(loop, body=expanded), facts), Independent):
            for inner in expanded:
                var = Var(loop.var.name, loop.var.dtype)
                result.append(Loop(var, loop.extent, substitute_body((inner,), {loop.var: var})))
            temps += made
        else:
            result.append(loop)
    return tuple(result)


def _expand_locals(body: Body, loops: tuple[Loop, ...]) -> tuple[Body, list[Buffer]]:
    """`body` with each of its own locals turned into a global buffer that has a place for every iteration."""
    here, shape = tuple(loop.var for loop in loops), tuple(loop.extent for loop in loops)
    done: list[Stmt] = []
    made: list[Buffer] = []
    while body:
        stmt, body = body[0], body[1:]
        if isinstance(stmt, Let) and not loads(stmt.value):
            body = substitute_body(body, {stmt.var: stmt.value})
        elif isinstance(stmt, Let):
            made.append(Buffer(stmt.var.name, shape, stmt.var.dtype))
            done.append(Store(made[-1], here, stmt.value))
            body = substitute_body(body, {stmt.var: Load(made[-1], here)})
        elif isinstance(stmt, Alloc) and not any(
            loads(n) or set(here) & set(variables(n)) for n in stmt.buffer.shape
        ):
            made.append(Buffer(stmt.buffer.name, shape + stmt.buffer.shape, stmt.buffer.dtype))
            body = _with_leading_indices(body, stmt.buffer, made[-1], here)
        else:
            done.append(stmt)
    return tuple(done), made


def _with_leading_indices(body: Body, old: Buffer, new: Buffer, leading: tuple[Expr, ...]) -> Body:
    return map_accesses(body, lambda e: Load(new, leading + e.indices) if e.buffer is old else e)


def _lift_large_buffers(nest: Stmt, temps: list[Buffer], facts: Facts) -> Stmt:
    """Moves to global memory the buffers inside `nest` that would not fit a thread."""
    loops, _ = loop_chain(nest)
    inner = {stmt.var for stmt in statements(nest) if isinstance(stmt, Loop | Let)}
    inner |= {it.var for block in blocks(nest) for it in block.iters}
    loops = list(
        takewhile(lambda loop: not loads(loop.extent) and not inner & set(variables(loop.extent)), loops)
    )
    for alloc in [stmt for stmt in statements(nest) if isinstance(stmt, Alloc)]:
        buffer = alloc.buffer
        shape = tuple(_largest(extent, loops, facts) for extent in buffer.shape)
        size = product(shape)
        fits = buffer.scope != "shared" and facts.prove(product(buffer.shape) <= MAX_PRIVATE_ELEMENTS)
        if not fits and not loads(size) and not inner & set(variables(size)):
            temps.append(Buffer(buffer.name, (*(loop.extent for loop in loops), *shape), buffer.dtype))
            moved = _with_leading_indices((nest,), buffer, temps[-1], tuple(loop.var for loop in loops))
            (nest,) = _without(moved, alloc)
    return nest


def _without(body: Body, gone: Stmt) -> Body:
    return rewrite_stmts(body, lambda stmt: () if stmt == gone else (stmt,))


def _largest(extent: Expr, loops: list[Loop], facts: Facts) -> Expr:
    """`extent` in the first or the last iteration of `loops`, if it is proved to be no larger in any other."""
    inside = reduce(Facts.inside, loops, facts)
    for ends in ({loop.var: loop.extent - 1 for loop in loops}, {loop.var: index(0) for loop in loops}):
        if not loads(extent) and inside.prove(extent <= (largest := substitute(extent, ends))):
            return largest
    return extent


def _with_block(nest: Stmt, names: set[str], facts: Facts) -> Stmt:
    loops, body = loop_chain(nest)
    if len(body) == 1 and isinstance(body[0], Block):
        block = body[0]
        if unsplit := _unsplit(block, loops, facts):
            return unsplit
    else:
        written = buffers_written(body)
        block = Block(unique_name(written[-1].name if written else "body", names), (), body)
        names.add(block.name)
    inner: Stmt = _with_iterators(_with_mask_inside(block, loops, facts), loops, facts)
    for loop in reversed(loops):
        inner = replace(loop, body=(inner,))
    return inner


def _unsplit(block: Block, loops: list[Loop], facts: Facts) -> Stmt | None:
    """The block with a loop for each iterator, if its loops were split or fused and their order does not matter."""
    if all(isinstance(it.value, Var | Const) for it in block.iters):
        return None
    used = {
        var
        for part in (block.init, block.body, *(it.extent for it in block.iters))
        for var in variables(part)
    }
    if used & {loop.var for loop in loops} or (block.init and not match_reduction(block, facts)):
        return None
    if not visits_domain(block.iters, loops, block.predicate, facts):
        return None
    nest = plain_nest(replace(block, predicate=TRUE))
    return nest if isinstance(as_stage(nest, facts), Stage) else None


def _with_mask_inside(block: Block, loops: list[Loop], facts: Facts) -> Block:
    """Turns a predicate that masks points of the block's domain into an `if`, unless it may mask the init."""
    extents = {loop.var: loop.extent for loop in loops}
    if block.predicate == TRUE or loads(block.predicate):
        return block
    if not all(isinstance(it.value, Var) and extents.get(it.value) == it.extent for it in block.iters):
        return block
    start = {var: index(0) for it in block.iters if it.kind == "reduce" for var in variables(it.value)}
    for loop in loops:
        facts = facts if loop.var in start else facts.inside(loop)
    if block.init and not facts.prove(substitute(block.predicate, start)):
        return block
    return replace(block, predicate=TRUE, body=(If(block.predicate, block.body),))


def _with_iterators(block: Block, loops: list[Loop], facts: Facts) -> Block:
    used = set(variables(block.init + block.body))
    direct = [loop for loop in loops if loop.var in used]
    if not direct or blocks(block.body):
        return block
    subscripts = [{var for i in store.indices for var in variables(i)} for store in stores(block.body)]
    iters = {it.value: it for it in block.iters}
    added = []
    for loop in direct:
        if loop.var not in iters:
            spatial = all(loop.var in moving for moving in subscripts)
            var = Var(f"v{loop.var.name}", loop.var.dtype)
            iters[loop.var] = BlockIter(var, "spatial" if spatial else "opaque", loop.extent, loop.var)
            added.append(iters[loop.var])
    values = {loop.var: iters[loop.var].var for loop in direct}
    init, body = substitute_body(block.init, values), substitute_body(block.body, values)
    block = replace(block, iters=(*block.iters, *added), init=init, body=body)

    # Calling a loop a reduction would change when an init runs, and how a 16-bit sum rounds.
    if init or any(buffer.dtype.is_half for buffer in buffers_written(body)):
        return block
    kinds = tuple(
        replace(it, kind="reduce") if it in added and it.kind == "opaque" else it for it in block.iters
    )
    reduction = replace(block, iters=kinds)
    return reduction if match_reduction(reduction, facts) else block
