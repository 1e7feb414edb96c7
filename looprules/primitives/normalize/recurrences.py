"""Brings a recurrence into the one form of a scan: state with an element for each row, and reduce iterators."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memory.dependence import Independent, dependence_between
from looprules.analysis.patterns.assignments import always_stored
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.primitives.normalize.iterators import with_block
from looprules.primitives.normalize.recognise import stage_of
from looprules.primitives.support.cleanup import with_indices_written_out
from looprules.primitives.support.names import fresh_nest, unique_name
from looprules.primitives.support.reorder_checks import accesses_over_iterators
from looprules.primitives.support.stages import last_fill
from looprules.tir.build import all_of, as_int, const, eq, index, negate, product, select, within_shape
from looprules.tir.nests import lone_block, loop_chain, wrap
from looprules.tir.nodes import (
    TRUE,
    Binary,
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
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import (
    blocks,
    loads,
    map_accesses,
    map_exprs,
    replace_buffers,
    rewrite_stmts,
    statements,
    stores,
    substitute,
    substitute_body,
    swap,
    variables,
)

# The most state that a thread can keep in registers.
MAX_STATE = 128


def expose_scans(nests: Body, temps: list[Buffer], names: set[str], facts: Facts) -> Body:
    """Leaves a nest as it is unless it becomes a stage. Adds to `temps` the state that it needs."""
    done: list[Stmt] = []
    for nest in nests:
        loops, body = loop_chain(nest)
        match body:
            case (Block() as block,) if _is_plain(block, loops) and not stage_of(nest, facts):
                block = _in_loop_order(block, loops, facts)
                joined = _with_first_step(done[-1], block, facts) if done else None
                for candidate in filter(None, (joined, block)):
                    made: list[Buffer] = []
                    if scan := _as_scan(_carried_in_state(candidate, made, facts), facts):
                        done = done[:-1] if candidate is joined else done
                        *start, nest = _with_start_apart(scan, names) if made else (scan,)
                        done += start
                        temps += made
                        break
        done.append(nest)
    return tuple(done)


def state_in_temporaries(
    nests: Body, own: Collection[Buffer], temps: list[Buffer], names: set[str], facts: Facts
) -> Body:
    """A recurrence with inner loops works on a copy of its state, if that is none of the `own` temporaries.

    The copy can then live in registers, where a state-space model's first and last state cannot.
    """
    done: list[Stmt] = []
    for nest in nests:
        copied_back: list[Stmt] = []
        for buffer in (b for b in _small_states(nest, facts) if b not in own):
            copy = Buffer(
                unique_name(f"{buffer.name}_state", {t.name for t in temps}), buffer.shape, buffer.dtype
            )
            fill = last_fill(buffer, done, facts)
            if fill:
                del done[fill[0]]
            for made, to, origin in ((done, copy, buffer), (copied_back, buffer, copy)):
                loops = [
                    Loop(Var(f"i{n}", extent.dtype), extent, ()) for n, extent in enumerate(buffer.shape)
                ]
                at = tuple(loop.var for loop in loops)
                store = Store(to, at, fill[1] if fill and to is copy else Load(origin, at))
                made.append(with_block(wrap(loops, (store,))[0], names, facts))
            (nest,) = replace_buffers((nest,), {buffer: copy})
            temps.append(copy)
        done += (nest, *copied_back)
    return tuple(done)


def _small_states(nest: Stmt, facts: Facts) -> list[Buffer]:
    """The buffers with a short vector for each row, which inner loops update by float arithmetic at each step."""
    loops, block = lone_block(nest)
    if block is None:
        return []
    extents = block.ranges
    updates = (store for stmt in block.body if isinstance(stmt, Loop) for store in stores(stmt))
    found = []
    for store in updates:
        rows, buffer = store.indices[: len(loops) - 1], store.buffer
        is_sum = (
            isinstance(store.value, Binary) and store.value.op == "+" and store.target in loads(store.value)
        )
        is_owned = rows and [extents.get(row) for row in rows if isinstance(row, Var)] == [
            *buffer.shape[: len(loops) - 1]
        ]
        is_small = facts.prove(product(buffer.shape[len(rows) :]) <= MAX_STATE)
        if is_sum and is_owned and is_small and buffer.dtype.is_float and buffer.scope == "global":
            found.append(buffer)
    return list(dict.fromkeys(found))


def _is_plain(block: Block, loops: list[Loop]) -> bool:
    """Whether it is straight-line code, with an iterator for each loop."""
    iters = {it.value: it.extent for it in block.iters}
    return (
        all(isinstance(stmt, Store | Let | If) for stmt in statements(block.body))
        and len(block.iters) == len(loops) > 0
        and all(iters.get(loop.var) == loop.extent and not loop.thread for loop in loops)
        and block.predicate == TRUE
    )


def _in_loop_order(block: Block, loops: list[Loop], facts: Facts) -> Block:
    body, inside = with_indices_written_out(block.body), facts.inside(block)
    body = map_accesses(body, lambda element: _at(element, {}, inside))
    iters = {it.value: it for it in block.iters}
    return replace(block, iters=tuple(iters[loop.var] for loop in loops), body=body)


def _as_scan(block: Block, facts: Facts) -> Stmt | None:
    """The block's nest, if it is a scan over the iterators that some store leaves out."""
    if all(it.kind != "reduce" for it in block.iters):
        if block.init:
            return None
        subscripts = [set(variables(store.target)) for store in stores(block.body)]
        spatial = [it for it in block.iters if as_int(it.extent) == 1 or all(it.var in s for s in subscripts)]
        block = _with_steps(block, [it.var for it in block.iters if it not in spatial])
    loops = [Loop(it.value, it.extent, ()) for it in block.iters if isinstance(it.value, Var)]
    (nest,) = wrap(loops, (block,))
    stage = as_stage(nest, facts, scans=True)
    return nest if isinstance(stage, Stage) and not stage.reduction else None


def _with_start_apart(nest: Stmt, names: set[str]) -> Body:
    """An init that loads an output gets a nest of its own, which is done before any thread stores there."""
    (block,) = blocks(nest)
    if not loads(block.init):
        return (nest,)
    name = unique_name(f"{block.name}_start", names)
    names.add(name)
    start = Block(name, tuple(it for it in block.iters if it.kind != "reduce"), block.init)
    return fresh_nest(start), *wrap(loop_chain(nest)[0], (replace(block, init=()),))


def _with_steps(block: Block, steps: list[Var]) -> Block:
    iters = (replace(it, kind="reduce" if it.var in steps else "spatial") for it in block.iters)
    return replace(block, iters=tuple(iters))


def _carried(block: Block, step: Var, facts: Facts) -> dict[Load, Load]:
    """The loads of what the step before this one stored, each with this step's store."""
    later = facts.inside(block).assuming(step >= 1)
    return {
        load: write
        for write in always_stored(block.body)
        for load in loads(block.body)
        if load.buffer is write.buffer and step in variables(write) and load != write
        if all(later.equal(a, substitute(b, {step: step - 1})) for a, b in _subscripts(load, write))
    }


def _at(element: Load, values: dict[Var, Expr], facts: Facts) -> Load:
    return Load(element.buffer, tuple(facts.simplify_index(substitute(i, values)) for i in element.indices))


def _subscripts(a: Load, b: Load) -> zip[tuple[Expr, Expr]]:
    return zip(a.indices, b.indices, strict=True)


def _carried_in_state(block: Block, made: list[Buffer], facts: Facts) -> Block:
    """Scalar replacement: in `Y[j] = Y[j - 1] + X[j]`, a new temporary holds what the last step stored."""
    step = next((it for it in block.iters if _carried(block, it.var, facts)), None)
    if step is None or block.init or any(it.kind == "reduce" for it in block.iters):
        return block
    rows = [it for it in block.iters if it is not step]
    found = accesses_over_iterators(block)
    if not all(facts.prove(it.extent >= 0) for it in rows):
        return block
    if not isinstance(dependence_between(found, found, [it.var for it in rows], facts), Independent):
        return block

    carried, init, before, body = _carried(block, step.var, facts), [], [], block.body
    first = facts.with_loops({it.var: it.extent for it in rows})
    at_first = loads(_simplified(substitute_body(block.body, {step.var: index(0)}), first))
    for load, write in carried.items():
        start, own = (_at(e, {step.var: index(0)}, first) for e in (load, write))
        if list(carried.values()).count(write) > 1:
            return block
        value: Expr = const(0, load.dtype)
        if start in at_first:
            if not first.prove(negate(all_of(eq(*pair) for pair in _subscripts(start, own)))):
                return block
            # The init runs even if there are no steps, and then the element need not exist.
            value = first.simplify(select(within_shape(start), start, value))
        buffer = Buffer(f"{write.buffer.name}_state", tuple(it.extent for it in rows), write.dtype)
        state, last = Load(buffer, tuple(it.var for it in rows)), Var("last", write.dtype)
        made.append(buffer)
        init.append(Store(buffer, state.indices, value))
        before.append(Let(last, state))
        body = _through(map_exprs(body, partial(swap, replacements={load: last})), write, state)
    return _with_steps(replace(block, init=tuple(init), body=(*before, *body)), [step.var])


def _through(body: Body, write: Load, state: Load) -> Body:
    def change(stmt: Stmt) -> Body:
        if not isinstance(stmt, Store) or stmt.target != write:
            return (stmt,)
        return Store(state.buffer, state.indices, stmt.value), replace(stmt, value=state)

    return rewrite_stmts(body, change)


def _simplified(body: Body, facts: Facts) -> Body:
    """`body` without the arms that `facts` rule out."""

    def decide(stmt: Stmt) -> Body:
        if isinstance(stmt, If) and isinstance(stmt.condition, Const):
            return stmt.then if stmt.condition.value else stmt.otherwise
        return (stmt,)

    return rewrite_stmts(map_exprs(body, facts.simplify), decide)


def _with_first_step(earlier: Stmt, block: Block, facts: Facts) -> Block | None:
    """Undoes loop peeling: takes in the nest just before, if that stores what the first step builds on."""
    step = next((it for it in block.iters if _carried(block, it.var, facts)), None)
    head = as_stage(earlier, facts)
    if step is None or block.init or not isinstance(head, Stage) or head.reduction:
        return None
    rows = [it for it in block.iters if it is not step]
    if [it.extent for it in rows] != list(head.ranges.values()):
        return None
    first = substitute_body(head.block.body, {a: b.var for a, b in zip(head.ranges, rows, strict=True)})
    known = facts.with_loops({it.var: it.extent for it in rows})
    known = known.assuming(all_of(map(within_shape, always_stored(first))))
    if not known.prove(step.extent >= 0):
        return None

    # In the first step, an element that the others name too is spelled as they spell it.
    rest = _simplified(substitute_body(block.body, {step.var: step.var - 1}), facts)
    named = [*(store.target for store in stores(rest)), *loads(rest)]

    def respelled(element: Load) -> Load:
        for other in (other for other in named if other.buffer is element.buffer):
            if all(
                known.equal(a, substitute(b, {step.var: index(0)})) for a, b in _subscripts(element, other)
            ):
                return other
        return element

    longer = BlockIter(step.var, step.kind, facts.simplify(step.extent + 1), step.value)
    iters = tuple(longer if it is step else it for it in block.iters)
    joined = replace(block, iters=iters, body=(If(eq(step.var, 0), map_accesses(first, respelled), rest),))
    # A row's first step now comes after the other steps of earlier rows.
    found = accesses_over_iterators(joined)
    verdict = dependence_between(found, found, [it.var for it in rows], facts)
    return joined if isinstance(verdict, Independent) else None
