"""Primitives that note something and move no code: annotations, scopes and assumptions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral

from looprules.analysis.arith.facts import function_facts
from looprules.errors import ScheduleError
from looprules.primitives.support.def_use import BufferArg, buffer_of, replace_temp, require_scope
from looprules.primitives.support.names import new_buffer_name
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import Site, find_block, find_loop
from looprules.tir.attrs import Attrs, AttrValue
from looprules.tir.build import negate
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Block, Expr, Loop, PrimFunc, Scope, Var
from looprules.tir.operators import Operators
from looprules.tir.signature import symbols
from looprules.tir.visit import loads, variables


def annotate(func: PrimFunc, target: str | Var, key: str, value: object) -> PrimFunc:
    """Sets an annotation on a block or a loop."""
    site = _find(func, target)
    with refusing("annotate", site):
        if not isinstance(key, str):
            raise Obstacle(f"The key {key!r} is not a string.")
        return site.replace(replace(site.stmt, annotations=site.stmt.annotations.set(key, _attr(value))))


def unannotate(func: PrimFunc, target: str | Var, key: str) -> PrimFunc:
    site = _find(func, target)
    with refusing("unannotate", site):
        if key not in site.stmt.annotations:
            raise Obstacle(f"It has no annotation {key!r}.")
    return site.replace(replace(site.stmt, annotations=site.stmt.annotations.without(key)))


def _find(func: PrimFunc, target: str | Var) -> Site[Block | Loop]:
    return find_loop(func, target) if isinstance(target, Var) else find_block(func, target)


def _attr(value: object) -> AttrValue:
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, list | tuple):
        return tuple(map(_attr, value))
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return Attrs({key: _attr(item) for key, item in value.items()})
    raise Obstacle(f"{value!r} is not a number, a string, or a list or dictionary of those.")


def set_scope(func: PrimFunc, block: str, buffer: BufferArg, scope: Scope) -> PrimFunc:
    """Moves a temporary that `block` writes to another kind of memory, and names it after that."""
    site = find_block(func, block)
    with refusing("set the scope in", site):
        require_scope(scope)
        old = buffer_of(site.stmt, buffer, "write")
        if old not in func.temps:
            raise Obstacle(f"`{old.name}` is not a temporary of the function. Use cache_write.")
    if old.scope == scope:
        return func
    name = new_buffer_name(func, f"{old.name.removesuffix(f'_{old.scope}')}_{scope}")
    return replace_temp(func, old, replace(old, name=name, scope=scope, strides=()))


def assume(func: PrimFunc, condition: Expr) -> PrimFunc:
    """Narrows the function to the sizes and scalars for which `condition` holds. Each call checks it."""
    if not isinstance(condition, Operators) or condition.dtype is not DType.BOOL:
        raise ScheduleError(
            f"cannot assume `{condition}`: it is not a condition in the IR, such as `n <= 4096`"
        )
    known = set(symbols(func))
    if loads(condition) or not known.issuperset(variables(condition)):
        raise ScheduleError(
            f"cannot assume `{condition}`: only sizes and scalar parameters can be checked at a call"
        )
    facts = function_facts(func)
    if facts.prove(negate(condition)):
        raise ScheduleError(f"cannot assume `{condition}`: it is never true in `{func.name}`")
    return func if facts.prove(condition) else replace(func, assumptions=(*func.assumptions, condition))


def mark_scheduled(func: PrimFunc) -> PrimFunc:
    """Says that each top-level statement is one launch, and that rules are to leave the function alone."""
    return replace(func, attrs=func.attrs.set("tir.is_scheduled", True))
