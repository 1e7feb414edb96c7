"""Use-definition links: from a local or a temporary's element to the expression that made it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.numerics.float_terms import uncast, unwiden
from looprules.analysis.patterns.assignments import net_updates
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.tir.build import as_int, index
from looprules.tir.nodes import Buffer, Expr, Let, Load, PrimFunc, Var
from looprules.tir.visit import buffers_read, statements, substitute


class Definitions:
    """`stages` has the temporaries that one stage alone writes, in the order of the function."""

    def __init__(self, func: PrimFunc) -> None:
        self.facts = function_facts(func)
        self._locals = {stmt.var: stmt.value for stmt in statements(func.body) if isinstance(stmt, Let)}
        self._writers: dict[Buffer, list[int]] = defaultdict(list)
        for position, nest in enumerate(func.body):
            for buffer in footprint(nest).writes:
                self._writers[buffer].append(position)
        temps = set(func.temps)
        self.stages = {
            buffer: stage
            for buffer, (position, *others) in self._writers.items()
            if buffer in temps
            and not others
            and isinstance(stage := as_stage(func.body[position], self.facts), Stage)
        }

    def of_local(self, expr: Expr) -> Expr:
        """The value of a local. Other expressions pass through."""
        while isinstance(expr, Var) and expr in self._locals:
            expr = self._locals[expr]
        return expr

    def _of_element(self, expr: Expr, reader: Buffer | None) -> Expr:
        """The value of an element, as the stage of `reader` could compute it. Others pass through."""
        if not isinstance(expr, Load) or (stage := self.stages.get(expr.buffer)) is None or stage.reduction:
            return expr
        for target, value in (net_updates(stage.block.body) or {}).items():
            at = iterators_at(stage, target, expr) if target.buffer is expr.buffer else None
            if at is not None and self.stay(buffers_read(value), expr.buffer, reader or expr.buffer):
                return substitute(value, at)
        return expr

    def forms(self, expr: Expr, reader: Buffer | None = None) -> list[Expr]:
        """`expr`, and what it turns into as names and widening casts at its top are written out."""
        forms = [unwiden(expr)]
        while (inner := unwiden(self._of_element(self.of_local(forms[-1]), reader))) is not forms[-1]:
            forms.append(inner)
        return forms

    def source(self, expr: Expr, reader: Buffer | None = None) -> Expr:
        """The operation that makes `expr`, behind its names and its casts between floats."""
        while (inner := uncast(self.forms(expr, reader)[-1])) is not expr:
            expr = inner
        return expr

    def stay(self, buffers: Iterable[Buffer], first: Buffer, last: Buffer) -> bool:
        """Whether nothing writes `buffers` from the stage of `first` to the stage of `last`."""
        start, end = self._writers[first][0], self._writers[last][0]
        return not any(start <= at <= end for buffer in buffers for at in self._writers.get(buffer, ()))


def iterators_at(stage: Stage, target: Load, element: Load) -> dict[Var, Expr] | None:
    """The spatial point at which `stage` stores `element`, if `target` is indexed by plain iterators."""
    at = {var: index(0) for var, extent in stage.ranges.items() if as_int(extent) == 1}
    at |= {i: value for i, value in zip(target.indices, element.indices, strict=True) if isinstance(i, Var)}
    return at if at.keys() >= stage.spatial.keys() else None
