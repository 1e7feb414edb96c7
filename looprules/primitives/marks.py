"""Primitives that say how code is to run and leave its meaning alone: bindings, scopes and annotations."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Literal, TypeAlias, cast, get_args

from looprules.analysis.accesses import footprint, function_facts
from looprules.analysis.dependence import Independent, carried_dependence
from looprules.errors import ScheduleError
from looprules.primitives.cooperation import require_cooperative
from looprules.primitives.exemptions import accumulators, scratch
from looprules.primitives.flow import BufferArg, buffer_of, require_scope
from looprules.primitives.simplify import reduce_loops
from looprules.primitives.tree import (
    Obstacle,
    Site,
    find_block,
    find_loop,
    new_buffer_name,
    refusing,
    symbols,
)
from looprules.tir.attrs import Attrs, AttrValue
from looprules.tir.build import as_int, negate
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Block, Buffer, Expr, Loop, PrimFunc, Scope, ThreadAxis, Var
from looprules.tir.operators import Operators
from looprules.tir.visit import blocks, loads, replace_buffers, statements, variables

# A virtual thread is an iteration of a serial loop, here as in the parser.
VirtualAxis: TypeAlias = Literal["vthread", "vthread.x", "vthread.y", "vthread.z"]


def bind(func: PrimFunc, loop: Var, axis: ThreadAxis | VirtualAxis) -> PrimFunc:
    """Spreads a loop over a thread axis. Legal when no iteration touches what another writes.

    Threads, and the blocks of a cluster, may also share a reduction whose order does not matter. Inside a
    loop on the same axis, threads may share the filling of a shared tile: see `cooperation`.
    """
    site = find_loop(func, loop)
    if axis in get_args(VirtualAxis):
        return site.replace(replace(site.stmt, kind="serial", thread=None))
    with refusing("bind", site):
        if axis not in get_args(ThreadAxis):
            raise Obstacle(f"{axis!r} is not a thread axis: use one of {', '.join(get_args(ThreadAxis))}.")
        for other in statements(site.stmt.body):
            if isinstance(other, Loop) and other.thread == axis:
                raise Obstacle(f"Loop `{other.var.name}`, inside it, is already bound to {axis}.")
        outer = [other for other in site.parents if isinstance(other, Loop) and other.thread == axis]
        for other in outer:
            require_cooperative(site, other)
        is_block = not axis.startswith("threadIdx")
        private: tuple[Scope, ...] = ("local", "shared") if is_block else ("local",)
        _require_parallel(site, may_reduce=not (outer or axis.startswith("blockIdx")), private=private)
    return site.replace(replace(site.stmt, kind="thread_binding", thread=cast(ThreadAxis, axis)))


def vectorize(func: PrimFunc, loop: Var) -> PrimFunc:
    """Marks a loop of constant extent whose iterations are independent, or the updates of a reduction."""
    site = find_loop(func, loop)
    with refusing("vectorize", site):
        _require_constant(site.stmt)
        _require_parallel(site, may_reduce=True, private=("local",))
    return site.replace(replace(site.stmt, kind="vectorized", thread=None))


def parallel(func: PrimFunc, loop: Var) -> PrimFunc:
    """Marks a loop whose iterations are independent."""
    site = find_loop(func, loop)
    with refusing("parallelize", site):
        _require_parallel(site, may_reduce=False, private=("local",))
    return site.replace(replace(site.stmt, kind="parallel", thread=None))


def unroll(func: PrimFunc, loop: Var) -> PrimFunc:
    """Marks a loop of constant extent to be written out in full."""
    site = find_loop(func, loop)
    with refusing("unroll", site):
        _require_constant(site.stmt)
    return site.replace(replace(site.stmt, kind="unroll", thread=None))


def _require_constant(loop: Loop) -> None:
    if as_int(loop.extent) is None:
        raise Obstacle(f"Its extent `{loop.extent}` is not a constant. Split it, and mark the inner loop.")


def _require_parallel(site: Site[Loop], may_reduce: bool, private: tuple[Scope, ...]) -> None:
    """`private` are the scopes of which each iteration gets its own memory."""
    loop, facts = site.stmt, site.facts
    if as_int(loop.extent) == 1:
        return

    def reduces(block: Block) -> bool:
        return bool(reduce_loops(block, [loop.var]))

    ignored, remark = accumulators(site, reduces) if may_reduce else ({}, "")
    verdict = carried_dependence(loop, facts, ignored)
    if not isinstance(verdict, Independent):
        own = [buffer for buffer in scratch(site, loop.var) if buffer.scope in private]
        verdict = carried_dependence(loop, facts, {*ignored, *own}) if own else verdict
    if not isinstance(verdict, Independent):
        if not may_reduce and any(map(reduces, blocks(loop))):
            remark = (
                f"\n`{loop.var.name}` is a reduce loop: bind it to threadIdx or clusterRank, or use rfactor."
            )
        raise Obstacle(verdict.describe() + remark)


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
    change: dict[Buffer, Buffer] = {old: replace(old, name=name, scope=scope)}
    body = (replace_buffers((top,), change)[0] if footprint(top).touches(old) else top for top in func.body)
    return replace(func, body=tuple(body), temps=tuple(change.get(temp, temp) for temp in func.temps))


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
