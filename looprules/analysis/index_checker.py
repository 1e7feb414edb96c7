"""Program slicing for `check_indices`: the part of a function that computes the indices which data decides.

The slice runs first, as a function of its own. So the real one keeps its plan, and has written nothing when a bad
index is found.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import Facts, facts_in_body
from looprules.analysis.arith.normal_form import is_index_or_condition
from looprules.tir.attrs import Attrs
from looprules.tir.build import all_of, binary, cast, const, in_range, negate, or_zero, select
from looprules.tir.distinct import without_promise
from looprules.tir.dtypes import DType
from looprules.tir.evaluator.empty_inits import with_empty_inits
from looprules.tir.evaluator.reductions import find_reductions
from looprules.tir.nests import first_step, loop_chain, wrap
from looprules.tir.nodes import (
    FALSE,
    TRUE,
    Alloc,
    Binary,
    Block,
    Body,
    Buffer,
    Expr,
    If,
    Let,
    Load,
    Loop,
    PrimFunc,
    Select,
    Stmt,
    Store,
    Var,
    While,
)
from looprules.tir.signature import outputs
from looprules.tir.visit import (
    bodies,
    buffers_read,
    buffers_written,
    loads,
    map_bodies,
    map_exprs,
    map_operands,
    map_own_exprs,
    operands,
    own_exprs,
    replace_buffers,
    subexprs,
    substitute_body,
    variables,
)

# An index is reported within these bounds, so that its code fits an int64.
_LARGEST = 1 << 61


@dataclass(frozen=True)
class IndexChecker:
    """`func` takes the original's arguments, which it only reads, then a zeroed int64 for each of `axes`.

    It leaves there 0, or the code of an index that is out of bounds on that axis of that buffer. `guarded` is the
    function to run after that.
    """

    func: PrimFunc
    axes: tuple[tuple[Buffer, int], ...]
    guarded: PrimFunc


def index_of(code: int) -> int:
    return -(code // 2) if code % 2 else code // 2 - 1


def _code(position: Expr, extent: Expr) -> Expr:
    near = binary("max", binary("min", cast(DType.INT64, position), _LARGEST), -_LARGEST)
    return or_zero(negate(in_range(position, extent)), select(near < 0, 1 - near * 2, near * 2 + 2))


def index_checker(func: PrimFunc) -> IndexChecker | None:
    """None if data decides no index."""
    guards = _Guards(func, records=True)
    plain = map_exprs(with_empty_inits(func.body, find_reductions(func.body)), without_promise)
    body = guards.body(plain, Facts.of(func), is_decided_by_data=False)
    if not guards.results:
        return None
    results = {*guards.results.values()}
    needed = set(results)
    while not needed.issuperset(used := buffers_read(sliced := _slice(body, needed, results))):
        needed.update(used)
    # What the slice writes must not reach the caller, and it runs with no threads of its own.
    copies = {b: Buffer(f"{b.name}_copy", b.shape, b.dtype) for b in outputs(func) if b in needed}
    temps = {b: replace(b, scope="global") for b in func.temps if b in needed}
    body = (*map(_copy, copies, copies.values()), *replace_buffers(sliced, copies | temps))
    own = [*copies.values(), *temps.values()]
    body = tuple(new for nest in body for new in _by_row(nest, results, own))
    params = (*func.params, *guards.results.values())
    checker = PrimFunc(f"{func.name}_indices", params, body, tuple(own), func.assumptions)
    # Two kernels may round floats differently, and then the check does not speak for the function.
    if any(expr.dtype.is_float for expr in subexprs(sliced)):
        func = replace(func, body=_Guards(func, records=False).body(func.body, Facts.of(func), False))
    return IndexChecker(checker, tuple(guards.results), func)


def _copy(source: Buffer, copy: Buffer) -> Stmt:
    at = tuple(Var(f"i{axis}", extent.dtype) for axis, extent in enumerate(source.shape))
    loops = [Loop(var, extent, ()) for var, extent in zip(at, source.shape, strict=True)]
    return wrap(loops, (Store(copy, at, Load(source, at)),))[0]


def _by_row(nest: Stmt, results: set[Buffer], temps: list[Buffer]) -> Body:
    """Unless `nest` is a plain reduction, gives each outer iteration its own record, so that it can have a thread."""
    if not isinstance(nest, Loop) or loads(nest.extent):
        return (nest,)
    loops, inner = loop_chain(nest)
    if all(isinstance(stmt, Store | Let) for stmt in inner) and not any(loads(loop.extent) for loop in loops):
        return (nest,)
    extent = binary("max", nest.extent, 0)
    rows = {b: Buffer(f"{b.name}_rows", (extent,), b.dtype) for b in buffers_written(nest) if b in results}
    temps += rows.values()
    starts = tuple(Store(row, (nest.var,), const(0, row.dtype)) for row in rows.values())
    body = replace_buffers(nest.body, rows, lambda _: (nest.var,))
    at = Var(nest.var.name, nest.var.dtype)
    merges = tuple(Store(b, (), binary("max", Load(b, ()), Load(row, (at,)))) for b, row in rows.items())
    return Loop(nest.var, nest.extent, starts + body), *([Loop(at, nest.extent, merges)] if rows else [])


class _Guards:
    """Makes an access that data may send out of bounds read 0 or write nothing there, and `records` it."""

    def __init__(self, func: PrimFunc, records: bool) -> None:
        self._records = records
        self.results: dict[tuple[Buffer, int], Buffer] = {}
        self._from_data = {p for p in func.params if isinstance(p, Var) and not p.dtype.is_index}
        self._stops: list[Buffer] = []  # for each `while` around, whether an index in it was bad

    def body(self, body: Body, facts: Facts, is_decided_by_data: bool) -> Body:
        return tuple(new for stmt in body for new in self._stmt(stmt, facts, is_decided_by_data))

    def _stmt(self, stmt: Stmt, facts: Facts, is_decided_by_data: bool) -> Iterator[Stmt]:
        before: list[Stmt] = []

        def guarded(expr: Expr, when: Expr = TRUE) -> Expr:
            match expr:
                case Select() | Binary("and" | "or"):
                    first, *arms = operands(expr)
                    first = guarded(first, when)
                    tests = [negate(first)] if getattr(expr, "op", "") == "or" else [first, negate(first)]
                    arms = [
                        guarded(arm, all_of((when, test))) for arm, test in zip(arms, tests, strict=False)
                    ]
                    parts = iter((first, *arms))
                    return map_operands(expr, lambda _: next(parts))
                case Load():
                    element = Load(expr.buffer, tuple(guarded(i, when) for i in expr.indices))
                    return or_zero(inside(element, when), element)
            return map_operands(expr, lambda operand: guarded(operand, when))

        def inside(element: Load, when: Expr) -> Expr:
            tests = []
            for axis, (position, extent) in enumerate(
                zip(element.indices, element.buffer.shape, strict=True)
            ):
                test = in_range(without_promise(position), extent)
                may_run = is_decided_by_data or self._is_data(when)
                if self._is_data(test) or (may_run and not facts.assuming(when).prove(test)):
                    tests.append(test)
                    before.extend(self._record(element.buffer, axis, or_zero(when, _code(position, extent))))
            return all_of(tests)

        if isinstance(stmt, While) and self._records:
            self._stops.append(stop := Buffer("stop", (), DType.BOOL, "local"))
            yield from (Alloc(stop), Store(stop, (), FALSE))
        if isinstance(stmt, Block):
            predicate = guarded(stmt.predicate)
            stmt = map_own_exprs(replace(stmt, predicate=TRUE), lambda expr: guarded(expr, predicate))
            stmt = replace(stmt, predicate=predicate) if isinstance(stmt, Block) else stmt
        else:
            stmt = map_own_exprs(stmt, guarded)
        if isinstance(stmt, Store) and (test := inside(stmt.target, TRUE)) != TRUE:
            yield from (*before, If(test, (stmt,)))
            return
        match stmt:
            case Let(var, value) | Loop(var, value) if self._is_data(value):
                self._from_data.add(var)
            case Block():
                self._from_data.update(it.var for it in stmt.iters if self._is_data(it.value))
        is_decided = is_decided_by_data or any(map(self._is_data, own_exprs(stmt)))
        inner = iter(
            [self.body(b, facts_in_body(facts, stmt, n), is_decided) for n, b in enumerate(bodies(stmt))]
        )
        stmt = map_bodies(stmt, lambda _: next(inner))
        if isinstance(stmt, While) and self._records:
            # With zeros in place of what it should have read, it might never end.
            stmt = While(all_of((negate(Load(self._stops.pop(), ())), stmt.condition)), (*stmt.body, *before))
        yield from (*before, stmt)

    def _is_data(self, expr: Expr) -> bool:
        """Whatever the check of sizes cannot follow: loads, floats, and all else that is no index arithmetic."""
        return not is_index_or_condition(expr, self._from_data)

    def _record(self, buffer: Buffer, axis: int, code: Expr) -> Iterator[Stmt]:
        if self._records:
            result = self.results.setdefault(
                (buffer, axis), Buffer(f"{buffer.name}_bad{axis}", (), DType.INT64)
            )
            yield Store(result, (), binary("max", Load(result, ()), code))
            yield from (Store(stop, (), Binary("or", Load(stop, ()), code > 0)) for stop in self._stops)


def _slice(body: Body, needed: set[Buffer], results: set[Buffer]) -> Body:
    """Only the stores to `needed`, and what they use. Loops lose their threads and hints."""
    kept: Body = ()
    for stmt in reversed(body):
        stmt = map_bodies(stmt, lambda inner: _slice(inner, needed, results))
        match stmt:
            case Store(buffer) | Alloc(buffer) if buffer in needed:
                kept = (stmt, *kept)
            case Let() if stmt.var in variables(kept):
                kept = (stmt, *kept)
            case Loop() | If() | While() | Block() if any(bodies(stmt)):
                kept = (*_simplified(stmt, only_records=results.issuperset(buffers_written(stmt))), *kept)
    return kept


def _simplified(stmt: Stmt, only_records: bool) -> Body:
    """A record may be made once or many times, and needs no block around it."""
    match stmt:
        case Loop() if only_records and stmt.var not in variables(stmt.body):
            return _under(stmt.extent > 0, stmt.body)
        case Loop():
            return (Loop(stmt.var, stmt.extent, stmt.body),)
        case Block() if only_records:
            body = (*_under(first_step(stmt.iters), stmt.init), *stmt.body)
            return _under(stmt.predicate, substitute_body(body, stmt.bindings))
        case Block():
            return (replace(stmt, annotations=Attrs()),)
    return (stmt,)


def _under(condition: Expr, body: Body) -> Body:
    return body if condition == TRUE or not body else (If(condition, body),)
