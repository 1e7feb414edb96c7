"""Reaching stores: proves that a store has written what a load reads, by naming its iteration."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.verify.model.context import covers_once, mentions
from looprules.analysis.verify.model.events import CheckedAccess
from looprules.analysis.verify.model.ownership import Link, iterators_for, links
from looprules.tir.build import all_of, eq, in_range, index
from looprules.tir.nodes import Expr, Var
from looprules.tir.visit import substitute


def provides(write: CheckedAccess, read: CheckedAccess, pinned: Mapping[Var, Expr], facts: Facts) -> bool:
    """Whether `write` stores the element of `read` earlier in the same iteration of their common loops.

    Its loops in `pinned` have to take those values, and `facts` hold at `read`.
    """
    if write.serial > read.serial:
        return False
    given: dict[Var, Expr] = {var: var for var in write.place.common_loops(read.place)}
    if any(given.setdefault(var, value) is not value for var, value in pinned.items()):
        return False
    iterators = iterators_for(write, read) if write.place.entry is not None else {}
    if iterators and not given and _covered(write, read, iterators):
        return True
    return any(
        _decides(link, read, iterators) and _reaches(link, given, facts) for link in links(write, read)
    )


def _decides(link: Link, read: CheckedAccess, iterators: Mapping[Var, Expr]) -> bool:
    """Whether the equalities of `link` are enough for the two elements to be the same."""
    if link.ours == link.write.indices and link.theirs == read.indices:
        return True
    return link.ours == tuple(map(link.write.place.resolve, iterators)) and _same_element(
        link.write, read, iterators
    )


def _same_element(write: CheckedAccess, read: CheckedAccess, iterators: Mapping[Var, Expr]) -> bool:
    unsolved = (write.place.local_ranges.keys() | write.place.ranges.keys()) - iterators.keys()
    pairs = zip(write.local_indices, read.local_indices, strict=True)
    same = all_of(eq(substitute(ours, iterators), theirs) for ours, theirs in pairs)
    return not mentions(write.local_indices, unsolved) and read.place.local_facts.prove(same)


def _covered(write: CheckedAccess, read: CheckedAccess, iterators: Mapping[Var, Expr]) -> bool:
    """A block that covers its domain runs with any iterators in it, whatever its loops are."""
    place, entry = write.place, write.place.entry
    if entry is None:
        return False
    iterators = {var: iterators.get(var, index(0)) for var in place.local_ranges}
    conditions = [*(in_range(var, n) for var, n in place.local_ranges.items()), *place.local_guards]
    if mentions(conditions, entry.ranges) or not _same_element(write, read, iterators):
        return False
    always = entry.without(entry.ranges).guards
    if not read.place.local_facts.prove(substitute(all_of((*always, *conditions)), iterators)):
        return False
    own = {var: extent for var, extent in place.local_ranges.items() if var not in place.ranges}
    return covers_once(entry, entry.ranges, [place.resolve(var) for var in own], list(own.values()))


def _reaches(link: Link, given: Mapping[Var, Expr], facts: Facts) -> bool:
    """Whether the store runs in an iteration where the two sides of `link` are equal."""
    place = link.write.place
    # The two may share variables, so the reader's side goes in only after the pinned loops have.
    slots = tuple(Var("wanted", value.dtype) for value in link.theirs)
    known = {**given, **dict(zip(slots, link.theirs, strict=True))}
    for fixed in dict.fromkeys(((), tuple(given))):
        solved = replace(link, theirs=slots).solve(fixed)
        iteration = {
            var: given[var]
            if var in given
            else facts.simplify_index(substitute(solved.get(var, index(0)), known))
            for var in place.ranges
        }
        equal = (eq(substitute(a, iteration), b) for a, b in zip(link.ours, link.theirs, strict=True))
        runs = (*(in_range(var, extent) for var, extent in place.ranges.items()), *place.guards)
        if all(map(facts.prove, equal)) and all(facts.prove(substitute(part, iteration)) for part in runs):
            return True
    return False
