"""Integer polynomials over atoms: the normal form of index arithmetic.

Nothing here knows a variable's range. `i * m + j` and `j + m * i` are the same polynomial, and whatever is
not a sum or a product is an atom.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, TypeAlias
from weakref import WeakValueDictionary

from looprules.tir.nodes import Expr, Var
from looprules.tir.visit import variables

AtomOp: TypeAlias = Literal["//", "%", "min", "max"]


@dataclass(eq=False)
class Leaf:
    """A variable, or an expression that we do not look into, such as a load."""

    expr: Expr
    variables: frozenset[Var]


@dataclass(eq=False)
class Compound:
    """`a op b`."""

    op: AtomOp
    a: Poly
    b: Poly
    variables: frozenset[Var]


Atom: TypeAlias = Leaf | Compound
# A product of atoms. They are sorted by address only to make equal products equal: whoever chooses
# between atoms, or prints them, goes by `Ranges.rank`.
Monomial: TypeAlias = tuple[Atom, ...]

# Equal atoms are one object, so comparing and hashing them costs nothing.
_LEAVES: WeakValueDictionary[Expr, Leaf] = WeakValueDictionary()
_COMPOUNDS: WeakValueDictionary[tuple[AtomOp, object], Compound] = WeakValueDictionary()


@lru_cache(maxsize=4096)  # It is quicker than the weak table, which keeps leaves unique.
def leaf(expr: Expr) -> Leaf:
    return _LEAVES.get(expr) or _LEAVES.setdefault(expr, Leaf(expr, frozenset(variables(expr))))


def compound(op: AtomOp, a: Poly, b: Poly) -> Compound:
    key = op, (a, b) if op in ("//", "%") else frozenset((a, b))
    return _COMPOUNDS.get(key) or _COMPOUNDS.setdefault(key, Compound(op, a, b, a.variables | b.variables))


def without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """`monomial / factors`, if it divides."""
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def shared_factors(a: Monomial, b: Monomial) -> Monomial:
    return tuple(atom for atom in dict.fromkeys(a) for _ in range(min(a.count(atom), b.count(atom))))


class Poly:
    """`constant` plus each monomial of `terms` times its coefficient, which is never 0. Immutable."""

    __slots__ = ("_hash", "_variables", "constant", "terms")

    def __init__(self, terms: dict[Monomial, int], constant: int = 0) -> None:
        self.terms = terms
        self.constant = constant
        self._hash: int | None = None
        self._variables: frozenset[Var] | None = None

    @staticmethod
    def of(value: Atom | int) -> Poly:
        return Poly({}, value) if isinstance(value, int) else Poly({(value,): 1})

    @staticmethod
    def term(monomial: Monomial, coefficient: int = 1) -> Poly:
        return Poly({monomial: coefficient}) if monomial and coefficient else Poly({}, coefficient)

    @staticmethod
    def sum(terms: Iterable[tuple[Monomial, int]]) -> Poly:
        total: dict[Monomial, int] = {}
        for monomial, coefficient in terms:
            total[monomial] = total.get(monomial, 0) + coefficient
        constant = total.pop((), 0)
        return Poly({monomial: c for monomial, c in total.items() if c}, constant)

    def items(self) -> Iterator[tuple[Monomial, int]]:
        """The terms, with the constant as the coefficient of the empty monomial."""
        yield from self.terms.items()
        if self.constant:
            yield (), self.constant

    @property
    def atoms(self) -> set[Atom]:
        return {atom for monomial in self.terms for atom in monomial}

    @property
    def variables(self) -> frozenset[Var]:
        if self._variables is None:
            self._variables = frozenset().union(*(atom.variables for atom in self.atoms))
        return self._variables

    def as_int(self) -> int | None:
        return None if self.terms else self.constant

    def as_term(self) -> tuple[Monomial, int] | None:
        """The only term, which may be a constant other than 0."""
        return next(self.items()) if len(self.terms) + bool(self.constant) == 1 else None

    def as_atom(self) -> Atom | None:
        match self.as_term():
            case ((atom,), 1):
                return atom
        return None

    def split(self, atom: Atom) -> tuple[Poly, Poly]:
        """The `(factor, rest)` for which this is `factor * atom + rest`, with no `atom` in `rest`."""
        factor: dict[Monomial, int] = {}
        rest: dict[Monomial, int] = {}
        for monomial, coefficient in self.terms.items():
            if atom in monomial:
                at = monomial.index(atom)
                factor[monomial[:at] + monomial[at + 1 :]] = coefficient
            else:
                rest[monomial] = coefficient
        constant = factor.pop((), 0)
        return Poly(factor, constant), Poly(rest, self.constant)

    def divide_terms(self, factors: Monomial, scale: int) -> tuple[Poly, Poly]:
        """The terms that `scale * factors` divides, divided by it, and the other terms."""
        quotient, rest = [], []
        for monomial, coefficient in self.items():
            others = None if coefficient % scale else without(monomial, factors)
            if others is None:
                rest.append((monomial, coefficient))
            else:
                quotient.append((others, coefficient // scale))
        return Poly.sum(quotient), Poly.sum(rest)

    def __sub__(self, other: Poly | int) -> Poly:
        return self.__add__(other, -1)

    def __add__(self, other: Poly | int, sign: int = 1) -> Poly:
        if isinstance(other, int):
            return Poly(self.terms, self.constant + sign * other)
        if not other.terms:
            return Poly(self.terms, self.constant + sign * other.constant)
        terms = self.terms.copy()
        for monomial, coefficient in other.terms.items():
            if total := terms.get(monomial, 0) + sign * coefficient:
                terms[monomial] = total
            else:
                del terms[monomial]
        return Poly(terms, self.constant + sign * other.constant)

    def __neg__(self) -> Poly:
        return self * -1

    def __mul__(self, other: Poly | int) -> Poly:
        if isinstance(other, int):
            if other in (0, 1):
                return self if other else ZERO
            return Poly({monomial: c * other for monomial, c in self.terms.items()}, self.constant * other)
        if not other.terms:
            return self * other.constant
        if not self.terms:
            return other * self.constant
        return Poly.sum(
            (tuple(sorted(a + b, key=id)), c * d) for a, c in self.items() for b, d in other.items()
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((frozenset(self.terms.items()), self.constant))
        return self._hash

    def __repr__(self) -> str:
        def show(atom: Atom) -> str:
            return str(atom.expr) if isinstance(atom, Leaf) else f"(({atom.a}) {atom.op} ({atom.b}))"

        return " + ".join("*".join([str(c), *map(show, monomial)]) for monomial, c in self.items()) or "0"


ZERO = Poly.of(0)
ONE = Poly.of(1)
