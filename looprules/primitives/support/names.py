"""Keeps the names of blocks and buffers, and loop variables, unique, so that each can serve as a handle."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from operator import attrgetter

from looprules.analysis.memo import by_identity
from looprules.primitives.support.build_nest import plain_nest
from looprules.primitives.support.sites import declaration
from looprules.tir.nodes import Block, Body, Buffer, Loop, PrimFunc, Stmt, Var
from looprules.tir.visit import (
    blocks,
    declared_variables,
    map_bodies,
    replace_variables,
    statements,
    substitute_body,
)


def with_unique_names(func: PrimFunc) -> PrimFunc:
    """`func`, with a suffix on each repeat of a block's name, and a new variable for each repeat of one."""
    keys = [key for stmt in statements(func.body) for key in _declared(stmt)]
    if "" not in keys and len(set(keys)) == len(keys):
        return func
    taken = {block.name for block in blocks(func.body)}
    seen: set[str | Var] = set()

    def fresh(var: Var) -> Var:
        var = Var(var.name, var.dtype) if var in seen else var
        seen.add(var)
        return var

    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Loop):
            var = fresh(stmt.var)
            stmt = replace(stmt, var=var, body=substitute_body(stmt.body, {stmt.var: var}))
        elif isinstance(stmt, Block):
            name = (
                stmt.name if stmt.name and stmt.name not in seen else unique_name(stmt.name or "block", taken)
            )
            taken.add(name)
            seen.add(name)
            renamed = {it.var: fresh(it.var) for it in stmt.iters}
            iters = tuple(replace(it, var=renamed[it.var]) for it in stmt.iters)
            init, body = substitute_body(stmt.init, renamed), substitute_body(stmt.body, renamed)
            stmt = replace(stmt, name=name, iters=iters, init=init, body=body)
        return map_bodies(stmt, lambda body: tuple(map(visit, body)))

    return replace(func, body=tuple(map(visit, func.body)))


def _declared(stmt: Stmt) -> list[str | Var]:
    if isinstance(stmt, Block):
        return [stmt.name, *(it.var for it in stmt.iters)]
    return [stmt.var] if isinstance(stmt, Loop) else []


def unique_name(name: str, taken: Collection[object]) -> str:
    """`name`, or the first of `name_1`, `name_2`, ... that is not taken."""
    return _first_free(name, taken.__contains__)


def _first_free(name: str, is_taken: Callable[[str], object]) -> str:
    candidate, count = name, 0
    while is_taken(candidate):
        count += 1
        candidate = f"{name}_{count}"
    return candidate


def new_buffer_name(func: PrimFunc, name: str) -> str:
    temps = list(map(attrgetter("name"), func.temps))
    return _first_free(name, lambda candidate: candidate in _names_of(func.params) or candidate in temps)


@by_identity
def _names_of(params: tuple[Buffer | Var, ...]) -> set[str]:
    return {param.name for param in params}


def new_block_name(func: PrimFunc, name: str) -> str:
    return _first_free(name, lambda candidate: declaration(func, candidate))


def fresh_copy(body: Body) -> Body:
    """`body` with variables of its own, so that it can stand beside the original."""
    return replace_variables(body, {var: Var(var.name, var.dtype) for var in declared_variables(body)})


def fresh_nest(block: Block) -> Stmt:
    """`block`, with variables of its own, in a nest with one loop for each iterator."""
    return fresh_copy((plain_nest(block),))[0]
