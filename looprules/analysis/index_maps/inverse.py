"""Inverts an access: from an element to the loop variables or iterators that touch it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.index_maps.iter_map import invert
from looprules.tir.build import as_int
from looprules.tir.dtypes import DType
from looprules.tir.nodes import TRUE, Expr, Var
from looprules.tir.visit import loads, substitute, variables


@cache
def _placeholder(position: int, dtype: DType) -> Var:
    return Var(f"index{position}", dtype if dtype.is_index else DType.INT64)


@dataclass(frozen=True, slots=True)
class Inverse:
    """The variables that some indices determine, as functions of those indices' values."""

    results: tuple[Var, ...]
    values: Mapping[Var, Expr]

    def at(self, element: Sequence[Expr]) -> dict[Var, Expr]:
        given = dict(zip(self.results, element, strict=True))
        return {var: substitute(value, given) for var, value in self.values.items()}


def inverse_of(
    indices: Sequence[Expr],
    ranges: Mapping[Var, Expr],
    facts: Facts,
    predicate: Expr = TRUE,
    varying: Collection[Var] = (),
) -> Inverse:
    """Inverts `indices` over `ranges`. The variables of `varying` are neither constant nor to be solved for."""
    return _inverse_of(tuple(indices), tuple(ranges.items()), facts, predicate, frozenset(varying))


def tells_apart(
    indices: Sequence[Expr], ranges: Mapping[Var, Expr], facts: Facts, among: Iterable[Var] | None = None
) -> bool:
    """Whether `indices` are injective: their values determine all of `ranges`, or just those `among`."""
    moving = {var for var in (ranges if among is None else among) if as_int(ranges[var]) != 1}
    return moving <= set(indices) or moving <= inverse_of(indices, ranges, facts).values.keys()


@lru_cache(maxsize=4096)
def _inverse_of(
    indices: tuple[Expr, ...],
    ranges: tuple[tuple[Var, Expr], ...],
    facts: Facts,
    predicate: Expr,
    varying: frozenset[Var],
) -> Inverse:
    results = tuple(_placeholder(n, value.dtype) for n, value in enumerate(indices))
    extents = dict(ranges)
    if all(value in extents for value in indices) and len(set(indices)) == len(extents):
        return Inverse(results, {var: results[indices.index(var)] for var in extents})
    usable = [
        n for n, value in enumerate(indices) if is_index(value) and varying.isdisjoint(variables(value))
    ]
    values = invert([indices[n] for n in usable], extents, [results[n] for n in usable], facts, predicate)
    unsolved = varying | {var for var, _ in ranges}
    closed = {v: e for v, e in values.items() if unsolved.isdisjoint(variables(e)) and not loads(e)}
    return Inverse(results, closed)
