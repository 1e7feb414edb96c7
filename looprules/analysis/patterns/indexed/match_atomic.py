"""Recognises the updates that atomics can make: those whose result is exactly the same in any order."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.assignments import net_updates
from looprules.analysis.patterns.match_reduction import match_updates
from looprules.analysis.patterns.reducer import Kind
from looprules.tir.annotations import ATOMIC
from looprules.tir.build import all_of, conjuncts, negate
from looprules.tir.dtypes import DType
from looprules.tir.nodes import (
    TRUE,
    Block,
    Body,
    Const,
    Expr,
    Load,
    Select,
)
from looprules.tir.visit import (
    always_computed,
    buffers_read,
    loads,
    own_exprs,
)

_INTEGER_ATOMICS = ("sum", "min", "max", "bitwise_and", "bitwise_or", "bitwise_xor")


@dataclass(frozen=True)
class Atomic:
    """`target` is combined with `value` by `kind`, or with no kind takes `value`, which is then a literal."""

    target: Load
    kind: Kind | None
    value: Expr


def atomic_updates(block: Block) -> tuple[Expr, list[Atomic]] | str:
    """The guard and the updates of `block`, if they give exactly the same result in any order; else why not."""
    found = None if block.init or steers_itself(block) else guarded_updates(block.body)
    if found is None:
        return "it does more than update one element of each buffer, under one condition"
    atomics = []
    for target, update in found[1].items():
        if isinstance(update, Const):
            atomics.append(Atomic(target, None, update))
            continue
        reduction = match_updates({target: update}, {target: target})
        if reduction is None or not found[1].keys().isdisjoint(loads(reduction.values[0])):
            return f"`{target.buffer.name}` is neither set to a literal nor updated as in a reduction"
        kind, dtype = reduction.reducer.slots[0].kind, target.dtype
        is_exact = dtype.is_integer and dtype.bits >= 32 and kind in _INTEGER_ATOMICS
        if not is_exact and not (dtype is DType.FLOAT32 and kind in ("min", "max")):
            return f"no atomic takes the {kind} of {dtype} values exactly, in whatever order"
        atomics.append(Atomic(target, kind, reduction.values[0]))
    return found[0], atomics


def is_atomic(block: Block) -> bool:
    """Whether `block` is marked as atomic, and may be."""
    return bool(block.annotations.get(ATOMIC)) and not isinstance(atomic_updates(block), str)


def steers_itself(block: Block) -> bool:
    return any(buffer in footprint(block).writes for e in own_exprs(block) for buffer in buffers_read(e))


def guarded_updates(body: Body) -> tuple[Expr, dict[Load, Expr]] | None:
    """The condition under which `body` touches the buffers that it writes, and what it then leaves in them."""
    updates, guards = net_updates(body), list[Expr]()
    while updates:
        peeled = {target: _peel(target, value, updates) for target, value in updates.items()}
        if len(conditions := {condition for condition, _ in peeled.values()}) > 1 or TRUE in conditions:
            break
        guards += conditions
        updates = {target: value for target, (_, value) in peeled.items()}
    # A subscript need not be valid where a condition keeps the block away from its element.
    if not updates or any(e in loads(v) and not _always_reads(v, e) for e, v in updates.items()):
        return None
    return all_of(guards), updates


def _always_reads(value: Expr, target: Load) -> bool:
    return any(
        part == target
        or (
            isinstance(part, Select)
            and all(_always_reads(arm, target) for arm in (part.then, part.otherwise))
        )
        for part in always_computed(value)
    )


def _peel(target: Load, value: Expr, targets: Mapping[Load, Expr]) -> tuple[Expr, Expr]:
    """The first condition without which `target` keeps its value, unless it reads one, and the rest."""
    if isinstance(value, Select) and target in (value.then, value.otherwise):
        is_negated = value.then == target
        first, *others = conjuncts(negate(value.condition) if is_negated else value.condition) or [TRUE]
        new = value.otherwise if is_negated else value.then
        if targets.keys().isdisjoint(loads(first)):
            return first, Select(all_of(others), new, target) if others else new
    return TRUE, value
