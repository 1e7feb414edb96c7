"""Bounds check: every subscript is within its buffer, and no index is divided by zero."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from looprules.analysis.arith.isl_bridge import Point
from looprules.analysis.verify.model.counterexamples import Instances, search, valid_sizes
from looprules.analysis.verify.model.events import CheckedAccess, Division, Events, in_block
from looprules.analysis.verify.model.witnesses import Instance, conclude, doubt_about, show_indices
from looprules.analysis.verify.report import Obligation, worst
from looprules.tir.build import all_of, binary, conjuncts, eq, in_range, negate, select, within_type
from looprules.tir.distinct import without_promise
from looprules.tir.dtypes import DType, holds_exactly
from looprules.tir.host import host_int
from looprules.tir.nodes import COMPARISONS, Binary, Call, Cast, Const, Expr, Select, Var
from looprules.tir.visit import buffers_read


@dataclass(frozen=True)
class Hazard:
    """The runs of a statement that would go wrong. If `doubt` is set, they may never happen."""

    runs: Instances
    explain: Callable[[Point], str]
    doubt: str | None


def bounds_claims(events: Events) -> Iterator[Obligation]:
    func, valid = events.func, valid_sizes(events.func)
    for text, found in hazards(events).items():
        findings = (conclude(func, search(valid, h.runs), h.explain, h.doubt) for h in found)
        yield Obligation.of("bounds", text, worst(findings))


def hazards(events: Events) -> dict[str, list[Hazard]]:
    """For each claim, what the simplifier could not rule out."""
    found: dict[str, list[Hazard]] = defaultdict(list)
    for division in events.divisions:
        found[f"no index is divided by zero{in_block(division.frame)}"] += _zero_divisor(division)
    for buffer, group in events.by_buffer.items():
        for event in group:
            claim = f"accesses to `{buffer.name}`{in_block(event.frame)} are in bounds"
            found[claim] += _outside(event, events)
    return found


def _zero_divisor(division: Division) -> Iterator[Hazard]:
    place, divisor = division.place, division.expr.b
    if place.prove(divisor > 0) or place.prove(divisor < 0):
        return
    run, subject = Instance.at(place), f"`{division.expr}`{in_block(division.frame)}"
    doubt = f"Whether {subject} is computed depends on a value loaded from data." if place.choices else None
    runs = run.all().where(eq(place.resolve(divisor), 0))
    yield Hazard(runs, lambda point: f"{subject} divides by zero at {run.describe(point)}", doubt)


def _outside(event: CheckedAccess, events: Events) -> Iterator[Hazard]:
    place, buffer, run = event.place, event.buffer, Instance.at(event.place)

    def explain(point: Point) -> str:
        pairs = zip(event.indices, buffer.shape, strict=True)
        at = ", ".join(str(host_int(i, point.values)) if place.is_static(i) else "..." for i, _ in pairs)
        shape = show_indices(buffer.name, map(place.resolve, buffer.shape), point)
        verb = "writes" if event.is_write else "reads"
        return f"{event} {verb} {buffer.name}[{at}] at {run.describe(point)}, but the shape is {shape}"

    for subscript, extent in zip(event.element.indices, buffer.shape, strict=True):
        if not (place.is_static(subscript) and all(map(place.is_static, buffer.shape))):
            if not _is_checked(event, subscript, extent, events):
                yield Hazard(run.all(), explain, f"{event} has an index loaded from data.")
        elif not place.prove(inside := in_range(subscript, extent)):
            # The simplifier may know that a product is not negative, and only isl how the guards bound it.
            doubted = [side for side in conjuncts(inside) if not place.prove_by_cases(side)]
            if not doubted:
                continue
            runs = run.all().where(negate(place.resolve(all_of(doubted))))
            yield Hazard(runs, explain, doubt_about(event) if place.choices else None)


def _is_checked(event: CheckedAccess, subscript: Expr, extent: Expr, events: Events) -> bool:
    """Whether the program itself keeps a loaded index in range, by a condition, a clamp or a remainder."""
    place, unknowns = event.place, dict[Expr, Expr]()

    def abstract(expr: Expr) -> Expr:
        """`expr` as index arithmetic over unknowns. Arithmetic on data may wrap, so it is an unknown too."""
        if place.is_static(expr):
            return place.localize(expr)
        match expr:
            case Const() if expr.dtype.is_integer and holds_exactly(DType.INT64, expr.dtype):
                return Const(expr.value, DType.INT64)
            case Cast() if holds_exactly(expr.dtype, expr.value.dtype):
                return abstract(expr.value)
            case Binary(op=op) if op in ("and", "or") or (
                expr.a.dtype.is_integer and op in {*COMPARISONS, "min", "max", "%"}
            ):
                return binary(op, abstract(expr.a), abstract(expr.b))
            case Call(op="not"):
                return negate(abstract(expr.args[0]))
            case Select() if expr.dtype.is_integer:
                return select(abstract(expr.condition), abstract(expr.then), abstract(expr.otherwise))
        unknown = Var("loaded", DType.BOOL if expr.dtype is DType.BOOL else DType.INT64)
        # A buffer that is written may change between the check and the use.
        return unknown if any(map(events.writes, buffers_read(expr))) else unknowns.setdefault(expr, unknown)

    value = abstract(without_promise(subscript))
    facts = place.local_facts.assuming(all_of(map(abstract, place.data_guards)))
    for expr, unknown in unknowns.items():
        if expr.dtype.is_integer and not expr.dtype.is_index and holds_exactly(DType.INT64, expr.dtype):
            facts = facts.assuming(within_type(unknown, expr.dtype))
    return place.is_static(extent) and facts.prove(in_range(value, place.localize(extent)))
