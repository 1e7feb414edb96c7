"""New blocks over the iterators of old ones, and temporaries for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from looprules.primitives.support.build_nest import new_loop
from looprules.primitives.support.cleanup import block_facts, tidy_block
from looprules.primitives.support.def_use import new_temp
from looprules.tir.build import binary, index
from looprules.tir.dtypes import DType
from looprules.tir.nests import wrap
from looprules.tir.nodes import (
    COMPARISONS,
    TRUE,
    Binary,
    Block,
    BlockIter,
    Body,
    Buffer,
    Cast,
    Expr,
    Load,
    PrimFunc,
    Stmt,
    Var,
)
from looprules.tir.visit import map_exprs, replace_variables, rewrite, substitute


def iterator(name: str, extent: Expr | int, value: Expr | None = None) -> BlockIter:
    """A spatial iterator. One with no `value` is for `new_nest` to bind."""
    loop = new_loop(name, index(extent))
    return BlockIter(loop.var, "spatial", loop.extent, index(0) if value is None else value)


def new_nest(
    name: str,
    outer: Sequence[BlockIter],
    own: Sequence[BlockIter],
    body: Body,
    init: Body = (),
    where: Expr = TRUE,
) -> Stmt:
    """A block with fresh copies of these iterators, and a loop for each of `own`. `where` is over the iterators."""
    stems = [it.var.name.removeprefix("v") for it in own]
    loops = [
        new_loop(s if s.isidentifier() else f"ax{s}", it.extent) for s, it in zip(stems, own, strict=True)
    ]
    iters = (*outer, *(replace(it, value=loop.var) for it, loop in zip(own, loops, strict=True)))
    block = Block(name, iters, body, init, substitute(where, {it.var: it.value for it in iters}))
    (nest,) = replace_variables(
        wrap(loops, (block,)), {it.var: Var(it.var.name, it.var.dtype) for it in iters}
    )
    return nest


def tidy_nest(
    func: PrimFunc,
    name: str,
    outer: Sequence[BlockIter],
    own: Sequence[BlockIter],
    body: Body,
    init: Body = (),
    where: Expr = TRUE,
) -> Stmt:
    """`new_nest` after a substitution. A comparison then has its index in the form that a subscript has."""
    block = tidy_block(Block(name, (*outer, *own), body, init), func)
    facts = block_facts(block, func, in_init=True)

    def uncast(expr: Expr) -> Expr:
        if (
            isinstance(expr, Binary)
            and expr.op in COMPARISONS
            and isinstance(expr.a, Cast)
            and facts.is_index(expr.a)
        ):
            return binary(expr.op, expr.a.value, expr.b)
        return expr

    body, init = (map_exprs(part, partial(rewrite, change=uncast)) for part in (block.body, block.init))
    return new_nest(name, outer, own, body, init, rewrite(where, uncast))


def stem_of(buffer: Buffer) -> str:
    """What temporaries that are derived from `buffer` are named after."""
    return buffer.name.removesuffix(f"_{buffer.scope}").removesuffix("_unscaled")


def temporary_like(
    func: PrimFunc, like: Load, suffix: str, iters: Sequence[BlockIter], dtype: DType
) -> tuple[PrimFunc, Load]:
    """A new temporary in the scope of `like`, with an element for each point of `iters`."""
    return new_temp(func, f"{stem_of(like.buffer)}_{suffix}", iters, dtype, like.buffer.scope)
