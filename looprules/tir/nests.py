"""Taking loop nests apart, and putting them together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from looprules.tir.build import all_of, eq, product
from looprules.tir.nodes import TRUE, Block, BlockIter, Body, Expr, If, Loop, Stmt, Var


def loop_chain(nest: Stmt) -> tuple[list[Loop], Body]:
    """The perfectly nested loops at the top of `nest`, and the body of the innermost."""
    loops: list[Loop] = []
    body: Body = (nest,)
    while len(body) == 1 and isinstance(body[0], Loop):
        loops.append(body[0])
        body = body[0].body
    return loops, body


def lone_block(nest: Stmt) -> tuple[list[Loop], Block | None]:
    """The loops of `nest`, and the block that stands alone in them, unless one of them has threads."""
    loops, body = loop_chain(nest)
    is_alone = len(body) == 1 and not any(loop.thread for loop in loops)
    return loops, body[0] if is_alone and isinstance(body[0], Block) else None


def wrap(loops: Sequence[Loop], body: Body) -> Body:
    """`body` under `loops`, outermost first, whose own bodies are dropped."""
    for loop in reversed(loops):
        body = (Loop(loop.var, loop.extent, body, loop.kind, loop.thread, loop.annotations),)
    return body


def unflatten(position: Expr, extents: Sequence[Expr]) -> list[Expr]:
    """The indices, in loops of these extents, of the iteration at `position`: the inverse of `flat_index`."""
    digits = (position // product(extents[n + 1 :]) for n in range(len(extents)))
    return [digit % extents[n] if n else digit for n, digit in enumerate(digits)]


def ranges_of(loops: Iterable[Loop]) -> dict[Var, Expr]:
    return {loop.var: loop.extent for loop in loops}


def guarded(condition: Expr, body: Body) -> Body:
    """`body`, run only where `condition` holds."""
    return body if condition == TRUE else (If(condition, body),)


def first_step(iters: Iterable[BlockIter]) -> Expr:
    """The condition under which a block with these iterators runs its init."""
    return all_of(eq(it.var, 0) for it in iters if it.kind == "reduce")
