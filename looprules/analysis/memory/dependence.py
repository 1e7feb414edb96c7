"""Dependence analysis: loop iterations are proved independent, shown to conflict by a witness, or unknown.

Each question first tries the cheap proof of `ownership.py` on a whole buffer, and then asks isl about each
pair of accesses. `facts` are those that hold just outside the statement that the accesses come from.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TypeAlias

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.isl_bridge import NoPoint, Point, Unknown, comes_first, find_point
from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.memory.accesses import Access, accesses, accesses_to, by_buffer
from looprules.analysis.memory.ownership import are_distinct, owned_loops, owners, provides
from looprules.tir.build import all_of, as_int, binary, eq
from looprules.tir.nodes import Block, Buffer, Expr, Load, Loop, Stmt, Var
from looprules.tir.visit import substitute


@dataclass(frozen=True, slots=True)
class Independent:
    """Proof that there is no such dependence."""

    def describe(self) -> str:
        return "No two iterations share an element."


@dataclass(frozen=True, slots=True)
class Conflict:
    """Two iterations that touch `element`, at least one to write it, when the sizes are `sizes`."""

    element: Load
    first: Mapping[Var, int]
    second: Mapping[Var, int]
    first_writes: bool
    second_writes: bool
    sizes: Mapping[Var, int]

    def describe(self) -> str:
        def show(values: Mapping[Var, int]) -> str:
            text = ", ".join(f"{var.name}={value}" for var, value in values.items())
            return f"({text})" if len(values) > 1 else text

        first, second = show(self.first), show(self.second)
        when = f" when {show(self.sizes)}" if self.sizes else ""
        if self.first_writes and self.second_writes:
            return f"Iterations {first} and {second} both write {self.element}{when}."
        writer, reader = (first, second) if self.first_writes else (second, first)
        return f"Iteration {writer} writes {self.element} and iteration {reader} reads it{when}."


Verdict: TypeAlias = Independent | Conflict | Unknown

# Given the values of the loops in two iterations, the condition under which their sharing an element matters.
Relation: TypeAlias = Callable[[Mapping[Var, Expr], Mapping[Var, Expr]], Expr]


def carried_dependence(loop: Loop, facts: Facts, ignore: Collection[Buffer] = ()) -> Verdict:
    """Whether one iteration of `loop` touches an element that another writes."""
    found = [access for access in accesses(loop) if access.buffer not in ignore and access.context.loops]
    return dependence_between(found, found, [loop.var], facts)


def dependence_between(
    first: Iterable[Access], second: Iterable[Access], loops: Sequence[Var], facts: Facts
) -> Verdict:
    """Whether an access of `first` and one of `second` conflict in different iterations of `loops`."""
    others = by_buffer(second)
    for buffer, group in by_buffer(first).items() if loops else ():
        both = [*group, *others.get(buffer, ())]
        if buffer not in others or not any(access.is_write for access in both) or are_distinct(both):
            continue
        owned = owned_loops(both, loops, facts)
        free = [var for var in loops if var not in owned]
        if free:
            verdict = _search(group, others[buffer], loops, owned, _differ(free), facts)
            if not isinstance(verdict, Independent):
                return verdict
    return Independent()


def reversed_dependence(
    nest: Stmt, old: Sequence[Var], new: Sequence[Var], facts: Facts, ignore: Collection[Buffer] = ()
) -> Verdict:
    """Whether running the outer loops of `nest` in the order `new` would swap two conflicting accesses."""

    def swapped(a: Mapping[Var, Expr], b: Mapping[Var, Expr]) -> Expr:
        return all_of((_precedes(a, b, old), _precedes(b, a, new)))

    for buffer, group in by_buffer(accesses(nest)).items():
        if buffer in ignore or not any(access.is_write for access in group) or are_distinct(group):
            continue
        owned = owned_loops(group, old, facts)
        if [var for var in old if var not in owned] != [var for var in new if var not in owned]:
            verdict = _search(group, group, old, owned, swapped, facts)
            if not isinstance(verdict, Independent):
                return verdict
    return Independent()


def reads_before_writes(stmt: Stmt, buffer: Buffer, facts: Facts) -> bool:
    """Whether each load of `buffer` in `stmt` gets the value from before `stmt`, as in `X[i] = X[i] + 1`."""
    group = accesses_to(buffer, stmt)
    for (n, read), (m, write) in product(enumerate(group), repeat=2):
        if write.is_write and not read.is_write:
            shared = [var for var in read.ranges if var in write.ranges]
            if m < n or read.context.repeats:
                return False
            if not isinstance(dependence_between([read], [write], shared, facts), Independent):
                return False
    return True


def init_comes_first(nest: Stmt, block: Block, facts: Facts) -> bool:
    """Whether, at each spatial point, `nest` runs the init of `block` at most once and before any update."""
    writes = _writes_of(block, nest)
    inits = {access.buffer: access for access in writes if access.context.in_init}
    updates = [access for access in writes if not access.context.in_init and access.buffer in inits]
    return all(_precedes_all(inits[update.buffer], update, facts) for update in updates)


def starts_afresh(nest: Stmt, block: Block, buffer: Buffer, facts: Facts) -> bool:
    """Whether `nest` stores the init of `block` to each element of `buffer` before it first updates it."""
    writes = [access for access in _writes_of(block, nest) if access.buffer is buffer]
    inits = [access for access in writes if access.context.in_init]
    updates = [access for access in writes if not access.context.in_init]
    reached = all(any(provides(init, update, facts) for init in inits) for update in updates)
    return reached and init_comes_first(nest, block, facts)


def _writes_of(block: Block, nest: Stmt) -> list[Access]:
    return [a for a in accesses(nest) if a.is_write and a.block is not None and a.block.name == block.name]


def _precedes_all(init: Access, update: Access, facts: Facts) -> bool:
    loops = [var for var in init.ranges if var in update.ranges]
    for owner in owners(init, facts):
        start, known = owner.of(update, facts), update.facts(facts)
        same: dict[Var, Expr] = {}
        for var in loops:
            if var not in start:
                break
            value = known.simplify_index(start[var])
            if not known.prove(var >= value):
                # The update's guard may help, once the outer loops are where the init has them.
                there = update.in_loops(facts).assuming(substitute(update.guard, same))
                if not there.prove(substitute(var >= value, same)):
                    break
            same[var] = substitute(value, same)
        else:
            return True
    return False


def _differ(loops: Sequence[Var]) -> Relation:
    return lambda a, b: binary("or", _precedes(a, b, loops), _precedes(b, a, loops))


def _search(
    first: Sequence[Access],
    second: Sequence[Access],
    loops: Sequence[Var],
    owned: Collection[Var],
    relation: Relation,
    facts: Facts,
) -> Verdict:
    """Goes through the pairs, of which two writes make the plainest witness."""
    pairs = [(a, b) for a in first for b in second if a.is_write or b.is_write]
    pairs.sort(key=lambda pair: sum(2 * access.context.in_init - access.is_write for access in pair))
    verdict: Verdict = Independent()
    for a, b in pairs:
        if len(owned_loops([a, b], loops, facts)) < len(loops):
            answer = _pair(a, b, loops, owned, relation, facts)
            if isinstance(answer, Conflict):
                return answer
            verdict = answer if isinstance(verdict, Independent) else verdict
    return verdict


def _pair(
    a: Access, b: Access, loops: Sequence[Var], owned: Collection[Var], relation: Relation, facts: Facts
) -> Verdict:
    ours = {var: var for var in a.ranges}
    theirs = {var: var if var in owned else Var(var.name, var.dtype) for var in b.ranges}
    conditions = [relation(ours, theirs)]
    for access, names in ((a, ours), (b, theirs)):
        for var, extent in access.ranges.items():
            conditions.append(names[var] >= 0)
            if access.context.is_static(extent):
                conditions.append(substitute(var < extent, names))
                facts = facts.with_loop(names[var], substitute(extent, names))
        conditions.append(substitute(access.guard, names))
    exact = a.context.exact and b.context.exact
    for x, y in zip(a.indices, b.indices, strict=True):
        if a.context.is_static(x) and b.context.is_static(y) and is_index(x) and is_index(y):
            conditions.append(eq(x, substitute(y, theirs)))
        else:
            exact = False
    answer = find_point(conditions, facts)
    if isinstance(answer, NoPoint):
        return Independent()
    if not exact:
        return Unknown(f"whether `{a.load}` and `{b.load}` meet in two iterations depends on the data")
    if isinstance(answer, Unknown):
        return Unknown(f"`{a.load}` and `{b.load}` may meet in two iterations, and {answer.reason}")
    return _witness(answer, a, b, loops, theirs)


def _witness(point: Point, a: Access, b: Access, loops: Sequence[Var], theirs: Mapping[Var, Var]) -> Conflict:
    element = Load(a.buffer, tuple(map(point.value_of, a.indices)))
    first = {var: as_int(point.value_of(var)) or 0 for var in loops}
    second = {var: as_int(point.value_of(theirs[var])) or 0 for var in loops}
    sizes = {var: n for var, n in point.values.items() if var not in a.ranges and var not in theirs.values()}
    return Conflict(element, first, second, a.is_write, b.is_write, sizes)


def _precedes(a: Mapping[Var, Expr], b: Mapping[Var, Expr], order: Sequence[Var]) -> Expr:
    return comes_first([(a[var], b[var]) for var in order])
