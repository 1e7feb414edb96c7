"""Simplifies equations, and inlines those that are not worth a temporary."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from looprules.analysis.arith.facts import Facts
from looprules.analysis.numerics.float_terms import is_literal, refutation, unwiden
from looprules.analysis.patterns.reducer import Reducer, Slot
from looprules.autodiff.derivatives import plus
from looprules.autodiff.equations import Equation, components, instantiate, needed
from looprules.tir.build import all_of, as_int, conjuncts, const, in_range, index, negate, select
from looprules.tir.dtypes import DType, holds_exactly
from looprules.tir.nodes import FALSE, TRUE, Binary, Buffer, Call, Cast, Const, Expr, Load, Select, Var
from looprules.tir.visit import loads, map_operands, rewrite, variables

# Past this many nodes a formula reads better in two blocks. The rules may still inline it.
MAX_NODES = 160
# What a formula may cost that is computed again for each use.
FEW_OPERATIONS = 2


def tidy(expr: Expr, facts: Facts, known: Collection[Expr] = ()) -> Expr:
    """`expr` simplified where the conditions `known` hold. Nothing is stored twice, so those may load.

    Conditions decide other conditions, and leave subscripts alone: `X[j]` under `j == 0` is still the same load.
    """
    if facts.is_index(expr):
        return facts.simplify(expr)
    if expr.dtype is DType.BOOL and (expr in known or all(part in known for part in refutation(expr))):
        return TRUE if expr in known else FALSE
    match expr:
        case Load():
            return map_operands(
                expr, lambda i: facts.simplify_index(i) if facts.is_index(i) else tidy(i, facts, known)
            )
        case Select(condition, then, otherwise):
            condition = tidy(condition, facts, known)
            if isinstance(condition, Const):
                return tidy(then if condition.value else otherwise, facts, known)
            then = tidy(then, facts, (*known, *conjuncts(condition)))
            otherwise = tidy(otherwise, facts, (*known, *refutation(condition)))
            if isinstance(then, Select) and then.otherwise == otherwise:
                return Select(all_of([condition, then.condition]), then.then, otherwise)
            if otherwise == FALSE:
                return all_of([condition, then])
            return then if then == otherwise else Select(condition, then, otherwise)
        case Binary("and", a, b):
            a = tidy(a, facts, known)
            return a if a == FALSE else all_of([a, tidy(b, facts, (*known, *conjuncts(a)))])
        case Binary("or", a, b):
            a = tidy(a, facts, known)
            b = TRUE if a == TRUE else tidy(b, facts, (*known, *refutation(a)))
            return b if b == TRUE or a == FALSE else a if b == FALSE else Binary("or", a, b)
        case Binary(_, a, b) if expr.dtype is DType.BOOL and facts.is_index(a) and facts.is_index(b):
            decided = facts.assuming(all_of(known)).simplify(expr)
            return decided if isinstance(decided, Const) else facts.simplify(expr)
    match expr := map_operands(expr, partial(tidy, facts=facts, known=known)):
        case Call("not", (condition,)):
            return negate(condition)
        case Cast(dtype, value) if dtype.is_float and (exact := narrowed(value, dtype)) is not None:
            return exact
        case Binary("+", a, b) if expr.dtype.is_float:
            return a if is_literal(b, 0) else b if is_literal(a, 0) else _masked_once(a, b)
    return expr


def _masked_once(a: Expr, b: Expr) -> Expr:
    """`a + b`, in which two terms in a row under one mask share it."""
    if isinstance(b, Select) and is_literal(b.otherwise, 0):
        head, last = (a.a, a.b) if isinstance(a, Binary) and a.op == "+" else (None, a)
        if isinstance(last, Select) and (last.condition, last.otherwise) == (b.condition, b.otherwise):
            both = Select(b.condition, plus(last.then, b.then), b.otherwise)
            return both if head is None else plus(head, both)
    return plus(a, b)


def narrowed(value: Expr, dtype: DType) -> Expr | None:
    """`value` in `dtype`, if it only widens values of that type."""
    match value:
        case _ if value.dtype is dtype:
            return value
        case Const() if value.dtype.is_float and const(value.value, dtype).value == value.value:
            return const(value.value, dtype)
        case Cast(wide, inner) if inner.dtype.is_float and holds_exactly(wide, inner.dtype):
            return narrowed(inner, dtype)
        case Select(condition, then, otherwise):
            a, b = narrowed(then, dtype), narrowed(otherwise, dtype)
            return None if a is None or b is None else Select(condition, a, b)
    return None


def tidied(equation: Equation, facts: Facts) -> Equation:
    value, fold = tidy(equation.value, facts.with_loops(equation.ranges)), equation.fold
    if fold is None:
        return replace(equation, value=value)
    inside = facts.with_loops(equation.iterations)
    guard = tidy(fold.guard, inside)
    if fold.position is None and (pinned := _pinned(fold.loops, guard, inside)):
        var, only = pinned
        loops = {other: extent for other, extent in fold.loops.items() if other is not var}
        fold = replace(fold, loops=loops, guard=all_of([in_range(var, fold.loops[var]), guard]))
        return tidied(replace(equation, update=fold).map(partial(instantiate, values={var: only})), facts)
    term, *at = (tidy(part, inside, conjuncts(guard)) for part in (fold.term, *fold.at.values()))
    if fold.position is None and (guard == FALSE or (fold.kind == "sum" and is_literal(term, 0))):
        return replace(equation, value=value, update=None)
    if not fold.loops and not at and fold.position is None:
        new = Reducer((Slot(fold.kind, term.dtype),)).combine([value], [term])[0] if fold.kind else term
        return tidied(replace(equation, value=select(guard, new, value), update=None), facts)
    loops = {var: tidy(extent, facts) for var, extent in fold.loops.items()}
    fold = replace(fold, loops=loops, guard=guard, term=term, at=dict(zip(fold.at, at, strict=True)))
    return replace(equation, value=value, update=fold)


def _pinned(loops: Mapping[Var, Expr], guard: Expr, facts: Facts) -> tuple[Var, Expr] | None:
    """A loop of which only one iteration can pass `guard`, and that iteration."""
    if any(loads(extent) or loops.keys() & variables(extent) for extent in loops.values()):
        return None
    equalities = (c for c in conjuncts(guard) if isinstance(c, Binary) and c.op == "==")
    gaps = [c.a - c.b for c in equalities if facts.is_index(c.a) and facts.is_index(c.b)]
    for var, extent in loops.items():
        for only in (
            [index(0)] if as_int(extent) == 1 else [x for gap in gaps for x in (var - gap, var + gap)]
        ):
            if loops.keys().isdisjoint(variables(only := facts.simplify_index(only))):
                return var, only
    return None


def operations(expr: Expr) -> int:
    """What `expr` costs beyond moving, padding and widening data. A function or a division counts as many."""
    if expr.summary.is_pure or isinstance(expr, Load):
        return 0
    match expr:
        case Call() | Binary("/"):
            own = 10 if expr.dtype.is_float else 1
        case Cast(dtype, value):
            own = dtype.is_float and value.dtype.is_float and not holds_exactly(dtype, value.dtype)
        case Select(condition):
            own = bool(loads(condition))
        case _:
            own = isinstance(expr, Binary)
    return own + sum(map(operations, expr.summary.operands))


def inlined(
    equations: Sequence[Equation],
    roots: Collection[Buffer],
    facts: Facts,
    should: Callable[[Equation, Mapping[Buffer, Equation]], bool],
) -> list[Equation]:
    """What `roots` need, with each equation inlined that `should` be, given its readers."""
    table = {equation.buffer: equation for equation in needed(equations, roots)}
    readers: dict[Buffer, dict[Buffer, None]] = defaultdict(dict)
    for equation in table.values():
        for buffer in equation.reads:
            readers[buffer][equation.buffer] = None
    for buffer in list(table):
        equation = table[buffer] = tidied(table[buffer], facts)
        own = {b: table[b] for b in readers[buffer] if b in table and buffer in table[b].reads}
        if equation.update or buffer in roots or buffer in own or not should(equation, own):
            continue
        del table[buffer]

        for reader in own.values():
            table[reader.buffer] = _expanded(reader, equation, facts)
            for read in equation.reads:
                readers[read][reader.buffer] = None
    return needed(list(table.values()), roots)


def _expanded(reader: Equation, equation: Equation, facts: Facts) -> Equation:
    def expand(part: Expr) -> Expr:
        return (
            equation.at(part.indices) if isinstance(part, Load) and part.buffer is equation.buffer else part
        )

    return tidied(reader.map(partial(rewrite, change=expand)), facts)


def with_short_cycles(equations: Sequence[Equation], facts: Facts) -> list[Equation]:
    """Leaves in each recurrence only its state, so that the rules see a scan. The rest follows from that."""
    table = {equation.buffer: equation for equation in equations}
    for component in components(equations):
        cycle = [equation.buffer for equation in component]
        for buffer in list(cycle):
            equation, readers = table[buffer], {b: table[b] for b in cycle if buffer in table[b].reads}
            is_alike = all(
                r.buffer.shape == buffer.shape and not r.update for r in (equation, *readers.values())
            )
            if is_alike and buffer not in readers and _fits(equation, readers):
                table |= {b: _expanded(reader, equation, facts) for b, reader in readers.items()}
                cycle.remove(buffer)
    return list(table.values())


def only_moves(equation: Equation, readers: Mapping[Buffer, Equation]) -> bool:
    return operations(equation.value) == 0 and _fits(equation, readers)


def is_cheap(equation: Equation, readers: Mapping[Buffer, Equation]) -> bool:
    """Whether it costs nothing, or is computed only once for each element anyway, and not in a product."""
    if only_moves(equation, readers):
        return True
    uses = [(r, load) for r in readers.values() for load in {*r.loads} if load.buffer is equation.buffer]
    if not _fits(equation, readers) or any(r.update and not r.fold for r in readers.values()):
        return False
    is_once = [
        all(var in variables(load) or as_int(n) == 1 for var, n in reader.iterations.items())
        or (reader.fold is not None and load in loads(reader.value))
        for reader, load in uses
    ]
    return all(is_once) and (len(uses) == 1 or operations(equation.value) <= FEW_OPERATIONS)


def _fits(equation: Equation, readers: Mapping[Buffer, Equation]) -> bool:
    size = equation.value.summary.size
    if isinstance(unwiden(equation.value), Load | Const):
        return True
    return all(
        max(r.value.summary.size, r.fold.term.summary.size if r.fold else 0)
        + size * sum(load.buffer is equation.buffer for load in r.loads)
        <= MAX_NODES
        for r in readers.values()
    )
