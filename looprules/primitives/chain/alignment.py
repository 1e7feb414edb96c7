"""Steps that end where a loaded length does, so that no tile holds keys past it.

What lies there may be NaN, so a tile of values would need zeros in its place, and TMA supplies zeros only
outside a tensor. With the steps moved back, the first tile starts before the tensor instead. A loaded start is
the mirror image.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from looprules.analysis.numerics.float_terms import canonical, implies
from looprules.analysis.patterns.chain.match_follower import MAXIMA, Leader
from looprules.primitives.chain.roll_match import Roll, Rolled
from looprules.primitives.chain.shared_axis import Member
from looprules.primitives.support.refusals import Obstacle
from looprules.primitives.support.speculation import is_safe
from looprules.tir.build import binary, cast, fold
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Binary, Cast, Expr, Var
from looprules.tir.visit import buffers_read, buffers_written, loads, subexprs, variables

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


@dataclass(frozen=True)
class Edge:
    """Keys count only before `at`, if `is_end`, or else from there on. `tests` are the conditions that say so."""

    at: Expr
    is_end: bool
    tests: frozenset[Expr]

    def shift(self, extent: Expr, padded: Expr) -> Expr:
        """The key at which steps over `padded` keys start, for an axis of `extent`."""
        at = cast(extent.dtype, fold("max", fold("min", self.at, cast(DType.INT64, extent)), 0))
        return binary("-", at, padded) if self.is_end else at


def loaded_edge(found: Roll) -> Edge:
    """The first loaded limit on the keys that all rows share, and past which no reduction has a term."""
    members = [*found.producers, *(each.member for each in found.reductions)]
    limits: dict[tuple[Expr, bool], set[Expr]] = {}
    for member in members:
        for test, limit in _limits(member):
            limits.setdefault(limit, set()).update((test, canonical(test, member.facts)))
    written = {buffer for member in members for buffer in buffers_written(member.block)}
    for (at, is_end), tests in limits.items():
        if written.isdisjoint(buffers_read(at)) and all(_ends(each, tests) for each in found.reductions):
            return Edge(at, is_end, frozenset(tests))
    raise Obstacle("No loaded length, or start, hides the same keys from all rows and all reductions.")


def _limits(member: Member) -> Iterator[tuple[Expr, tuple[Expr, bool]]]:
    outer, key = {it.var for it in member.outer}, member.axis.var
    own = {it.var for it in member.block.iters} - outer
    for test in subexprs(member.block.body):
        if isinstance(test, Binary) and test.op in _MIRRORED:
            for op, ours, other in ((test.op, test.a, test.b), (_MIRRORED[test.op], test.b, test.a)):
                is_shared = loads(other) and own.isdisjoint(variables(other))
                if _is_key(ours, key) and is_shared and is_safe(other, member.facts):
                    at = canonical(cast(DType.INT64, other), member.facts)
                    yield test, (at + 1 if op in ("<=", ">") else at, op in ("<", "<="))


def _is_key(expr: Expr, key: Var) -> bool:
    return expr is key or (isinstance(expr, Cast) and expr.dtype is DType.INT64 and expr.value is key)


def _ends(each: Rolled, tests: set[Expr]) -> bool:
    """Whether `each` has no terms where `tests` fail, but for weights of 0."""
    facts = each.member.facts
    if each.follower and each.follower.use != "exponent":
        return False
    if each.term:
        guards = [*each.term.guards, *each.term.own]
        if each.leader and each.follower and each.follower.is_weight:
            guards += each.leader.as_leader.mask
    else:
        leader = Leader.of(each.reduction, facts)
        guards = leader.mask if leader and leader.kind in MAXIMA else []
    return any(implies(guards, test, facts) for test in tests)
