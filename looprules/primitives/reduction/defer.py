"""defer_reduction: carries partial sums through a loop, and adds them up once, after it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from looprules.analysis.memory.accesses import accesses_to
from looprules.analysis.memory.ownership import provides
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.match_reduction import match_reduction
from looprules.primitives.cache.at_loop import block_on_loops
from looprules.primitives.chain.shared_axis import reshaped
from looprules.primitives.support.def_use import readers, with_temp, writers
from looprules.primitives.support.names import fresh_copy, new_block_name, new_buffer_name
from looprules.primitives.support.reduction_nest import ReductionNest
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import Site, find_block, find_loop
from looprules.tir.build import as_int, const
from looprules.tir.nodes import (
    TRUE,
    Binary,
    Block,
    BlockIter,
    Body,
    Buffer,
    Expr,
    IterKind,
    Load,
    Loop,
    PrimFunc,
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import blocks, buffers_read, replace_buffers, stores, substitute_body


def defer_reduction(func: PrimFunc, loop: Var) -> tuple[PrimFunc, tuple[str, str, str]]:
    """Gives each iteration of `loop`, a reduce loop of a step's sum, a running total of its own.

    Legal when the sum's only use is `total = total * factor + sum` or `total = total + sum`, the total starts
    from zero, and nothing else reads it until the steps are over: being linear, the update may be made part by
    part. Returns the blocks that clear the parts, update them and add them up, whose last loops are like `loop`.
    """
    site = find_loop(func, loop)
    with refusing("defer the reduction over", site):
        summing, step = _sum_in(site)
        carry, total = _carry_of(step, summing)
        clear = _clearing(total, carry)
    count = site.stmt.extent
    moved = {old: reshaped(old, len(old.shape), 0, [count]) for old in (total, step)}
    parts = moved[total] = replace(moved[total], name=new_buffer_name(func, f"{total.name}_parts"))

    def in_parts(body: Body, part: Var) -> Body:
        return replace_buffers(body, moved, lambda element: (*element.indices, part))

    nest, old = ReductionNest.around(summing), summing.stmt
    body, init = (in_parts(substitute_body(part, nest.bindings), loop) for part in (old.body, old.init))
    summed = [each.var for each in nest.reduce_loops if each.var is not loop]
    func = summing.replace(block_on_loops(old.name, summing.loops, body, TRUE, init, summed))

    def for_each_part(block: Block, kind: IterKind, body: Callable[[Var], Body]) -> Loop:
        var, part = Var(loop.name, loop.dtype), Var(f"v{loop.name}", loop.dtype)
        iters = (*block.iters, BlockIter(part, kind, count, var))
        return Loop(var, count, (replace(block, iters=iters, body=body(part)),))

    for block in (clear.stmt, carry.stmt):
        func = find_block(func, block.name).replace(
            for_each_part(block, "spatial", partial(in_parts, block.body))
        )

    name, target = new_block_name(func, f"{old.name}_total"), stores(clear.stmt)[0].target
    adding = for_each_part(
        replace(clear.stmt, name=name, init=clear.stmt.body),
        "reduce",
        lambda part: (
            Store(total, target.indices, Binary("+", target, Load(parts, (*target.indices, part)))),
        ),
    )
    after = fresh_copy((find_block(clear.replace(adding), name).nest.stmt,))
    steps = find_block(func, carry.stmt.name).ancestor(len(clear.nest.parents))
    func = with_temp(steps.replace(steps.stmt, *after), parts)
    temps = tuple(moved[step] if temp is step else temp for temp in func.temps)
    return replace(func, temps=temps), (clear.stmt.name, carry.stmt.name, name)


def _sum_in(site: Site[Loop]) -> tuple[Site[Block], Buffer]:
    inside = [find_block(site.func, block.name) for block in blocks(site.stmt)]
    reduction = match_reduction(inside[0].stmt, inside[0].facts) if len(inside) == 1 else None
    if (
        reduction is None
        or reduction.reducer.kinds != ("sum",)
        or reduction.init != reduction.reducer.identity
    ):
        raise Obstacle("It must hold one block, which is one sum that starts from zero.")
    nest, buffer = ReductionNest.around(inside[0]), reduction.targets[0].buffer
    others = [each for each in nest.reduce_loops if each is not site.stmt]
    if len(others) in (0, len(nest.reduce_loops)) or not all(as_int(x.extent) for x in nest.reduce_loops):
        raise Obstacle("It must be one of several reduce loops, all of constant extents.")
    if (
        buffer.dtype.is_half
        or inside[0].stmt.predicate != TRUE
        or len(inside[0].loops) != len(inside[0].parents)
    ):
        raise Obstacle("The sum must be wider than 16 bits, and run under no condition.")
    nest.require_regular(reduction)
    return inside[0], buffer


def _users(sites: list[Site[Stmt]], but: Site[Block]) -> list[Site[Block]]:
    """The blocks that hold `sites`, apart from one."""
    owners = [next((p for p in reversed(site.parents) if isinstance(p, Block)), None) for site in sites]
    if None in owners:
        raise Obstacle("A statement outside any block uses the sum or its total.")
    names = dict.fromkeys(block.name for block in owners if block and block.name != but.stmt.name)
    return [find_block(but.func, name) for name in names]


def _carry_of(step: Buffer, summing: Site[Block]) -> tuple[Site[Block], Buffer]:
    func = summing.func
    users = _users([*readers(func, step), *writers(func, step)], summing)
    match users[0].stmt.body if len(users) == 1 and not users[0].stmt.init and step in func.temps else ():
        case (Store(value=Binary("+", kept, Load() as added)) as store,) if added.buffer is step:
            rest: list[Expr] = [*added.indices, *store.indices]
            if isinstance(kept, Binary) and kept.op == "*":
                kept, factor = (kept.a, kept.b) if kept.a == store.target else (kept.b, kept.a)
                rest.append(factor)
            if kept == store.target and not any({step, store.buffer} & {*buffers_read(x)} for x in rest):
                return users[0], store.buffer
    raise Obstacle(f"`{step.name}` must be a temporary, used only in `total = total * factor + {step.name}`.")


def _clearing(total: Buffer, carry: Site[Block]) -> Site[Block]:
    """The block that starts the total from zero, in a nest beside the loop over steps."""
    func = carry.func
    found = _users(writers(func, total), carry)
    match found[0].stmt.body if len(found) == 1 and not found[0].stmt.init and total in func.temps else ():
        case (Store() as store,) if (
            store.value == const(0, total.dtype) and not footprint(found[0].stmt).reads
        ):
            nest = found[0].nest
        case _:
            raise Obstacle(f"`{total.name}` must be a temporary that one other block clears.")
    steps = carry.ancestor(min(len(nest.parents), len(carry.parents)))
    if steps.route[:-1] != nest.route[:-1] or steps.route <= nest.route:
        raise Obstacle(
            f"`{total.name}` must be cleared once, beside the loop that carries it and before that."
        )
    (clearing,) = accesses_to(total, nest.stmt)
    if not all(provides(clearing, access, nest.facts) for access in accesses_to(total, steps.stmt)):
        raise Obstacle(f"Some elements of `{total.name}` may not have been cleared.")
    for reader in readers(func, total):
        is_later = (
            reader.route[: len(steps.route)] > steps.route
            and reader.route[: len(steps.route) - 1] == steps.route[:-1]
        )
        if not (carry.holds(reader) or is_later):
            raise Obstacle(f"`{total.name}` is read before all its steps have been added.")
    return found[0]
