"""States questions about instances of events, and puts a point that answers one into words."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from looprules.analysis.arith.isl_bridge import NoPoint, Point, Unknown, comes_first
from looprules.analysis.verify.model.context import Place
from looprules.analysis.verify.model.counterexamples import Instances, Values
from looprules.analysis.verify.model.events import CheckedAccess
from looprules.analysis.verify.report import Finding
from looprules.tir.build import all_of, eq
from looprules.tir.host import host_int
from looprules.tir.nodes import FALSE, TRUE, Expr, PrimFunc, Var
from looprules.tir.signature import symbols
from looprules.tir.visit import substitute


@dataclass(frozen=True)
class Instance:
    """One run of the statement at `place`, in which loop `var` has the value `names[var]`."""

    place: Place
    names: Mapping[Var, Var]

    @staticmethod
    def at(place: Place) -> Instance:
        return Instance(place, {var: var for var in place.ranges})

    @staticmethod
    def another(place: Place, sharing: Collection[Var] = ()) -> Instance:
        """A second run, with variables of its own except for the loops of `sharing`."""
        return Instance(place, {v: v if v in sharing else Var(v.name, v.dtype) for v in place.ranges})

    def of(self, expr: Expr) -> Expr:
        return substitute(expr, self.names)

    def all(self, besides: Collection[Var] = ()) -> Instances:
        """Its possible values. The loops of `besides` get theirs elsewhere."""
        ranges = {self.names[v]: self.of(n) for v, n in self.place.ranges.items() if v not in besides}
        return Instances(ranges, tuple(map(self.of, self.place.guards)))

    def describe(self, point: Point) -> str:
        """Such as "threadIdx.x=3, k=0"."""
        values = (
            f"{loop.thread or loop.var.name}={point.values[self.names[loop.var]]}"
            for loop in self.place.loops
            if self.names[loop.var] in point.values
        )
        return ", ".join(values) or "its only run"


def same_element(a: CheckedAccess, first: Instance, b: CheckedAccess, second: Instance) -> Expr:
    """Subscripts that come from data are left out, so they may be equal."""
    pairs = zip(a.indices, b.indices, strict=True)
    static = ((x, y) for x, y in pairs if a.place.is_static(x) and b.place.is_static(y))
    return all_of(eq(first.of(x), second.of(y)) for x, y in static)


def precedes(first: Instance, second: Instance, on_a_tie: bool = False) -> Expr:
    """Whether `first` runs before `second`. `on_a_tie` is the answer within one iteration of their loops."""
    pairs = ((first.names[var], second.names[var]) for var in first.place.common_loops(second.place))
    return comes_first([(a, b) for a, b in pairs if a is not b], TRUE if on_a_tie else FALSE)


def show_indices(name: str, indices: Iterable[Expr], point: Point) -> str:
    return f"{name}[{', '.join(str(host_int(value, point.values)) for value in indices) or '()'}]"


def show_values(names: Sequence[Var], values: Values) -> str:
    return ", ".join(f"{var.name}={values[var]}" for var in names if var in values)


def conclude(
    func: PrimFunc,
    answer: NoPoint | Point | Unknown,
    explain: Callable[[Point], str],
    doubt: str | None = None,
) -> Finding | None:
    """`doubt` says why a point need not be one that a run of the program reaches."""
    if isinstance(answer, NoPoint):
        return None
    if doubt is not None:
        return Finding("unknown", doubt)
    if isinstance(answer, Unknown):
        return Finding("unknown", f"No proof and no counterexample was found: {answer.reason}.")
    return Finding("refuted", with_sizes(func, answer, explain))


def with_sizes(func: PrimFunc, point: Point, explain: Callable[[Point], str]) -> str:
    when = show_values(symbols(func), point.values)
    text = explain(point)
    return f"With {when}: {text}." if when else f"{text[0].upper()}{text[1:]}."


def doubt_about(*events: CheckedAccess) -> str | None:
    for event in events:
        if not event.is_static:
            return f"{event} has an index loaded from data."
        if event.place.choices:
            return f"Whether {event} happens depends on a value loaded from data."
    return None
