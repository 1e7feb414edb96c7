"""Ownership analysis: an element's owner is the iteration that its store's indices, inverted, lead back to.

If every access to a buffer leads back to the iteration that makes it, no two iterations share an element.
This needs only the simplifier, so it is quick, and it works where isl cannot: `f // n` with a symbolic `n`,
or `X[r, label[r]]`, whose first index is enough.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.index_maps.inverse import Inverse, inverse_of
from looprules.analysis.memory.accesses import Access
from looprules.tir.build import all_of, as_int, eq, in_range, index
from looprules.tir.distinct import promised_by
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Binary, Cast, Expr, Var
from looprules.tir.visit import substitute, variables


@dataclass(frozen=True, slots=True)
class Owner:
    """From an element to the iteration in which an access touches it, in two steps.

    Going to the block's iterators first, and from them to the loops, keeps each step simple where a reshape
    and a split cut an index at different places.
    """

    to_iterators: Inverse | None
    to_loops: Inverse

    def of(self, access: Access, facts: Facts) -> dict[Var, Expr]:
        """The owner of the element that `access` touches, in terms of the loops around `access`."""
        element: Sequence[Expr] = access.indices
        if self.to_iterators is not None:
            inside, values = access.in_block(facts), self.to_iterators.at(access.written).values()
            element = [access.context.resolve(inside.simplify_index(value)) for value in values]
        return {var: e for var, e in self.to_loops.at(element).items() if access.context.is_static(e)}


def owners(access: Access, facts: Facts) -> Iterator[Owner]:
    """The ways to invert `access`, the likeliest first. `facts` hold outside the statement searched."""
    context, ranges = access.context, access.ranges
    bounds = all_of(guard for guard in context.guards if not (isinstance(guard, Binary) and guard.op == "=="))
    if (step := _to_iterators(access, facts)) is not None:
        bindings = [context.resolve(var) for var in step.values]
        yield Owner(step, inverse_of(bindings, ranges, facts, bounds, context.opaque))
    yield Owner(None, inverse_of(access.indices, ranges, facts, bounds, context.opaque))


def _to_iterators(access: Access, facts: Facts) -> Inverse | None:
    context, block = access.context, access.block
    if block is None:
        return None
    outer = {*access.ranges, *context.values, *context.opaque}.difference(context.local)
    step = inverse_of(access.written, context.local, facts, varying=outer)
    zeros = {it.var: index(0) for it in block.iters if it.kind == "reduce" and context.in_init}
    return replace(step, values={**step.values, **zeros})


def owned_loops(group: Sequence[Access], loops: Collection[Var], facts: Facts) -> set[Var]:
    """Those of `loops` that have one value in all the accesses of `group` that touch one element."""
    writes = [access for access in group if access.is_write] or group
    writer = next((access for access in writes if not access.context.in_init), writes[0])
    ranges = writer.ranges
    others = {_signature(access): access for access in group}
    del others[_signature(writer)]
    owned = {var for var in loops if facts.prove(ranges[var] <= 1)}
    for value in _shared_values(writer, others.values(), facts):
        if writer.context.is_static(value) and (number := as_number(value, ranges, facts)) is not None:
            owned.update(var for var in number.digits if var in loops)
        if len(owned) == len(loops):
            return owned
    for owner in owners(writer, facts) if len(owned) < len(loops) else ():
        candidates = [var for var in loops if var in owner.to_loops.values and var not in owned]
        for access in others.values():
            if candidates:
                found, known = owner.of(access, facts), access.facts(facts)
                candidates = [var for var in candidates if var in found and known.equal(found[var], var)]
        owned.update(candidates)
        if len(owned) == len(loops):
            break
    return owned


def are_distinct(group: Sequence[Access]) -> bool:
    """Whether the accesses are one block's to one element, of which `T.distinct` promises another each time."""
    first = group[0]
    if first.block is None or (used := promised_by(first.written, first.block.body)) is None:
        return False
    if any(
        a.block is not first.block or a.indices != first.indices or a.ranges != first.ranges for a in group
    ):
        return False
    # A loop that moves no subscript plainly breaks the promise.
    moved = {var for each in used for var in variables(first.context.resolve(each))}
    return all(var in moved or as_int(extent) == 1 for var, extent in first.ranges.items())


def _shared_values(writer: Access, others: Collection[Access], facts: Facts) -> Iterator[Expr]:
    """Expressions that are plainly equal in any two of the accesses that touch one element."""
    for n, value in enumerate(writer.indices):
        if all(other.indices[n] == value for other in others):
            yield value
    if not others and (step := _to_iterators(writer, facts)) is not None:
        yield from map(writer.context.resolve, step.values)


@dataclass(frozen=True, slots=True)
class Number:
    """`offset` plus a sum of loop variables, each with a weight above all that the lower ones can add up to.

    That is what a split leaves, and its value determines every digit. `digits` has the lowest weight first.
    """

    digits: Mapping[Var, int]
    offset: Expr


def as_number(value: Expr, ranges: Mapping[Var, Expr], facts: Facts) -> Number | None:
    if not is_index(value):
        return None
    terms, constant = facts.terms(value)
    digits: dict[Var, int] = {}
    offset, reach = index(constant), 0.0
    for term, weight in sorted(terms.items(), key=lambda item: item[1]):
        term = term.value if isinstance(term, Cast) else term
        if ranges.keys().isdisjoint(variables(term)):
            offset += term * weight
        elif not isinstance(term, Var) or (weight <= reach and as_int(ranges[term]) != 1):
            return None
        elif (extent := as_int(ranges[term])) != 1:
            digits[term] = weight
            reach += math.inf if extent is None else weight * max(extent - 1, 0)
    return Number(digits, offset)


def _signature(access: Access) -> object:
    """Equal for accesses that touch the same elements in the same iterations."""
    return access.indices, access.context.guards, tuple(loop.var for loop in access.context.loops)


def provides(write: Access, read: Access, facts: Facts) -> bool:
    """Whether `write`, in some iteration of its statement, stores each element that `read` loads.

    The proof names that iteration. The two accesses come from different statements, both under `facts`.
    """
    if not write.context.exact:
        return False
    read, known = _in_bounds(read, facts)
    if write.context.in_init and write.block is not None:
        # An empty reduction stores its init too.
        extents = (it.extent for it in write.block.iters if it.kind == "reduce")
        known = known.assuming(all_of(write.context.resolve(extent) >= 1 for extent in extents))
    for owner in owners(write, facts):
        found = owner.of(read, facts)
        iteration = {var: known.simplify_index(found.get(var, 0)) for var in write.ranges}
        conditions = [*(eq(a, b) for a, b in zip(write.indices, read.indices, strict=True)), write.guard]
        conditions += [in_range(var, extent) for var, extent in write.ranges.items()]
        if all(known.prove(substitute(condition, iteration)) for condition in conditions):
            return True
    return False


def _in_bounds(read: Access, facts: Facts) -> tuple[Access, Facts]:
    """`read` with an unknown for each index from data, and what holds if it stays within its buffer."""
    indices, written = list(read.indices), list(read.written)
    known = read.facts(facts)
    for n, extent in enumerate(read.buffer.shape):
        if not (read.context.is_static(indices[n]) and is_index(indices[n])):
            indices[n] = written[n] = Var("loaded", DType.INT64)
        inside = in_range(indices[n], extent)
        known = known if known.prove(inside) else known.assuming(inside)
    return replace(read, indices=tuple(indices), written=tuple(written)), known
