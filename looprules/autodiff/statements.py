"""Writes equations out as loop nests."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, groupby

from looprules.analysis.arith.comparisons import OPPOSITE
from looprules.analysis.arith.facts import Facts
from looprules.analysis.numerics.float_terms import uncast
from looprules.analysis.patterns.reducer import Reducer, Slot
from looprules.autodiff.equations import (
    Equation,
    Fold,
    Verbatim,
    components,
    instantiate,
    is_recurrence,
    plain_extent,
)
from looprules.autodiff.simplify import operations, tidy
from looprules.primitives.support.names import fresh_copy
from looprules.tir.build import binary, const
from looprules.tir.nests import guarded, wrap
from looprules.tir.nodes import (
    Binary,
    Block,
    BlockIter,
    Body,
    Buffer,
    Call,
    Cast,
    Const,
    Expr,
    If,
    Let,
    Load,
    Loop,
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import always_computed, loads, map_exprs, rewrite, subexprs, swap, variables

_SPATIAL, _REDUCE = "ijlmpq", "krstuw"


def as_statements(equations: Sequence[Equation], facts: Facts) -> tuple[Body, list[Buffer]]:
    """The nests, and the buffers that they write."""
    body: list[Stmt] = []
    writer = _Writer(facts)
    for component in components(equations):
        body += (
            writer.recurrence(component, {}) if is_recurrence(component) else writer.nests(component[0], {})
        )
    return tuple(body), writer.buffers


class _Writer:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.buffers: list[Buffer] = []

    def recurrence(self, equations: Sequence[Equation], steps: Mapping[Var, Expr]) -> Body:
        """`equations` under the source's loops, of which those in `steps` stand outside."""
        depth, body = len(steps), list[Stmt]()
        for source, group in groupby(equations, lambda equation: equation.scope[depth : depth + 1]):
            members = list(group)
            if not source:
                body += (stmt for equation in members for stmt in self.nests(equation, steps))
                continue
            extent = members[0].buffer.shape[depth]
            var = Var(source[0].name, extent.dtype)
            own = {equation.buffer for equation in members}
            carries = any(
                e.indices[depth] != q.axes[depth] for q in members for e in q.loads if e.buffer in own
            )
            step = extent - 1 - var if carries and members[0].is_adjoint else var
            outside, self.facts = self.facts, self.facts.with_loop(var, extent)
            body.append(Loop(var, extent, self.recurrence(members, {**steps, source[0]: step})))
            self.facts = outside
        return tuple(body)

    def nests(self, equation: Equation, steps: Mapping[Var, Expr]) -> Body:
        self.buffers.append(equation.buffer)
        given = dict(zip(equation.axes, steps.values(), strict=False))
        ranges = {axis: extent for axis, extent in equation.ranges.items() if axis not in given}
        fold, name = equation.fold, equation.buffer.name

        def nest(
            spatial: Mapping[Var, Expr], body: Body, reduce: Mapping[Var, Expr], init: Body = ()
        ) -> Body:
            if given:
                body = map_exprs(body, lambda expr: tidy(instantiate(expr, given), self.facts))
                reduce = {var: instantiate(extent, given) for var, extent in reduce.items()}
            return _nest(None if given or (reduce and not init) else name, spatial, reduce, init, body)

        if isinstance(equation.update, Verbatim):
            self.buffers += equation.update.scratch
            around = {axis: ranges[axis] for axis in equation.axes[len(given) : len(equation.scope)]}
            body = map_exprs(equation.update.body, lambda expr: instantiate(expr, given))
            return _nest(None, around, {}, (), fresh_copy(body))
        if fold is None:
            return nest(ranges, _with_locals(Store(equation.buffer, equation.axes, equation.value)), {})
        start, step = self._fold(equation, fold)
        is_box = not any(loads(n) or equation.iterations.keys() & variables(n) for n in fold.loops.values())
        if is_box and not fold.at and not given:
            return nest(ranges, guarded(fold.guard, step), fold.loops, start)
        free = {axis: extent for axis, extent in ranges.items() if axis not in fold.at}
        # Along the last axis neighbours touch neighbouring elements, so it is the innermost loop if it may be.
        last = equation.axes[-1:] if fold.at else ()
        inner = {
            v: free.pop(v)
            for v in last
            if v in free and not any(v in variables(n) for n in fold.loops.values())
        }
        return (*nest(ranges, start, {}), *nest(free, guarded(fold.guard, step), {**fold.loops, **inner}))

    def _fold(self, equation: Equation, fold: Fold) -> tuple[Body, Body]:
        """The statements that start an element, and those of one step."""
        buffer, at = equation.buffer, tuple(fold.at.get(axis, axis) for axis in equation.axes)
        slot = fold.kind and Slot(fold.kind, fold.term.dtype)
        if fold.position is None:
            new = Reducer((slot,)).combine([Load(buffer, at)], [fold.term])[0] if slot else fold.term
            return (Store(buffer, equation.axes, equation.value),), _with_locals(Store(buffer, at, new))
        unset = Store(buffer, equation.axes, const(-1, buffer.dtype))
        if fold.kind is None:
            return (unset,), (Store(buffer, at, binary("max", Load(buffer, at), fold.position)),)
        best = Buffer(buffer.name.removesuffix("_at") + "_best", buffer.shape, fold.term.dtype)
        self.buffers.append(best)
        order = Slot("arg_value", best.dtype, largest=fold.kind.endswith("max"), nan_wins="nan" in fold.kind)
        term = Let(Var("term", best.dtype), fold.term)
        take = Store(best, at, term.var), Store(buffer, at, fold.position)
        step = term, If(order.beats(term.var, Load(best, at)), take)
        return (Store(best, equation.axes, equation.value), unset), step


def _names(letters: str) -> Iterator[str]:
    return (f"{letter}{round_ or ''}" for round_ in count() for letter in letters)


def _nest(
    name: str | None, spatial: Mapping[Var, Expr], reduce: Mapping[Var, Expr], init: Body, body: Body
) -> Body:
    """A block, or with no `name` bare loops."""
    loops: list[Loop] = []
    iters: list[BlockIter] = []
    new: dict[Var, Expr] = {}
    for ranges, letters in ((spatial, _SPATIAL), (reduce, _REDUCE)):
        for (old, extent), letter in zip(ranges.items(), _names(letters), strict=False):
            extent = plain_extent(instantiate(extent, new))
            loops.append(Loop(Var(letter, extent.dtype), extent, ()))
            new[old] = loops[-1].var
            if name is not None:
                new[old] = var = Var(f"v{letter}", extent.dtype)
                iters.append(
                    BlockIter(var, "spatial" if ranges is spatial else "reduce", extent, loops[-1].var)
                )
    init, body = (
        map_exprs(part, lambda expr: rewrite(instantiate(expr, new), _readable)) for part in (init, body)
    )
    return wrap(loops, body if name is None else (Block(name, tuple(iters), body, init),))


def _with_locals(store: Store) -> Body:
    """Names the costly parts that `store` repeats."""
    lets: list[Let] = []
    while True:
        exprs = [*(let.value for let in lets), store.value]
        counts = Counter(part for expr in exprs for part in subexprs(expr))
        certain = (part for expr in exprs for part in always_computed(expr) if part.dtype.is_float)
        repeated = [part for part in certain if _deserves_a_name(part, counts[part])]
        if not repeated:
            return (*sorted(lets, key=lambda let: _rank(let, lets)), store)
        part = max(repeated, key=lambda part: part.summary.size)
        var = Var(_name_of(part), part.dtype)
        lets = [*(Let(let.var, swap(let.value, {part: var})) for let in lets), Let(var, part)]
        store = replace(store, value=swap(store.value, {part: var}))


def _deserves_a_name(part: Expr, uses: int) -> bool:
    return uses > 1 and (operations(part) > 1 or (uses > 2 and isinstance(part, Cast) and bool(loads(part))))


def _name_of(part: Expr) -> str:
    match uncast(part):
        case Call(op):
            return op
        case Load(buffer):
            return buffer.name.lower()
    return "value"


def _readable(expr: Expr) -> Expr:
    """Comparisons of indices as one would write them: the simplifier leaves `0 < step` as `step * -1 < 0`."""
    match expr:
        case Binary(op, left, Const(bound, dtype)) if op in OPPOSITE and dtype.is_index:
            match left:
                case Binary("*", x, Const(value=-1)) if x.summary.is_pure:
                    return Binary(op, const(-bound, dtype), x)
                case Binary("-", Const(value=start), x) if x.summary.is_pure:
                    return Binary(op, const(start - bound, dtype), x)
        case Call("not", (Binary(op, a, b),)) if op in OPPOSITE and a.dtype.is_index:
            return Binary(OPPOSITE[op], a, b)
    return expr


def _rank(let: Let, lets: Sequence[Let]) -> int:
    return 1 + max((_rank(other, lets) for other in lets if other.var in variables(let.value)), default=0)
