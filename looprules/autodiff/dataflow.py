"""Array dataflow analysis: runs a function on symbols, to find the store that each load sees.

Each store becomes an equation with an axis for every loop around it. What a loop does to a buffer is then one of:
a fold, if it only accumulates or overwrites; a choice among those equations, if an element tells which iteration
stored it; or else a recurrence, which keeps the buffer's history.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from looprules.analysis.arith.facts import Facts, function_facts
from looprules.analysis.index_maps.inverse import inverse_of
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.numerics.float_terms import peel_mask
from looprules.analysis.numerics.repair import working_dtype
from looprules.analysis.patterns.reducer import Kind, Slot
from looprules.autodiff.equations import Equation, Fold, Verbatim, instantiate, new_axes, new_tensor
from looprules.autodiff.opening import as_accumulation, opened
from looprules.autodiff.preimage import preimage
from looprules.autodiff.scopes import Scope
from looprules.autodiff.selections import from_positions
from looprules.primitives.support.refusals import Obstacle
from looprules.tir.build import all_of, cast, const, eq, in_range, negate, select
from looprules.tir.distinct import without_promise
from looprules.tir.nests import guarded, wrap
from looprules.tir.nodes import (
    Alloc,
    Body,
    Buffer,
    Const,
    Expr,
    If,
    Let,
    Load,
    Loop,
    PrimFunc,
    Stmt,
    Store,
    Var,
)
from looprules.tir.signature import outputs
from looprules.tir.visit import (
    blocks,
    bodies,
    buffers_allocated,
    buffers_read,
    buffers_written,
    declared_variables,
    loads,
    map_exprs,
    map_operands,
    own_exprs,
    replace_buffers,
    statements,
    stores,
    variables,
)


@dataclass(frozen=True)
class Forward:
    """`before` has a buffer for what each output holds when the call starts. `aliases` only stand for others."""

    equations: list[Equation]
    before: dict[Buffer, Buffer]
    aliases: set[Buffer]


@dataclass(frozen=True)
class _Write:
    """An element has `value` where `condition` holds. `origins` are the stores that it stands for."""

    condition: Expr
    value: Expr
    origins: tuple[Store, ...]


@dataclass(frozen=True)
class _Contents:
    """What a buffer holds at `axes`: `base`, and over it each of `writes` in turn."""

    axes: tuple[Var, ...]
    base: Expr
    writes: tuple[_Write, ...] = ()

    @property
    def value(self) -> Expr:
        value = self.base
        for write in self.writes:
            value = select(write.condition, write.value, value)
        return value

    def then(self, *writes: _Write) -> _Contents:
        return replace(self, writes=(*self.writes, *writes))


@dataclass
class _Folding:
    """The folds that a loop at `depth` makes of its stores to one buffer."""

    depth: int
    overwrites: bool
    folds: list[Fold] = field(default_factory=list)


def as_equations(func: PrimFunc) -> Forward:
    """`func` must be `prepared`. Each output has an equation of its own."""
    flow = _Dataflow(func)
    for position, nest in enumerate(func.body):
        flow.add(nest, func.body[:position])
    for output in outputs(func):
        contents = flow.state[output]
        flow.equations.append(Equation(output, contents.axes, contents.value, block=output.name))
    return Forward(flow.equations, flow.before, flow.aliases)


class _Dataflow:
    def __init__(self, func: PrimFunc) -> None:
        self.facts = function_facts(func)
        self.before = {output: replace(output) for output in outputs(func)}
        self.equations: list[Equation] = []
        self.aliases: set[Buffer] = set()
        self.state: dict[Buffer, _Contents] = {}
        self._unset = {
            *func.temps,
            *(output for output in self.before if _is_stored_first(output, func.body)),
        }
        self._locals: dict[Var, Expr] = {}
        self._folding: dict[Buffer, _Folding] = {}
        self._block = ""
        for buffer in (*self.before, *func.temps):
            self._declare(buffer)

    def add(self, nest: Stmt, earlier: Body) -> None:
        self._block, top = next((block.name for block in blocks(nest)), ""), Scope(self.facts)
        if again := from_positions(nest, earlier, self.facts):
            self._keep(nest, top, "it selects values, but not all of them by position")
            (nest,) = again
        state, count = dict(self.state), len(self.equations)
        try:
            if _is_integer_work(nest):
                raise Obstacle("it computes only integers")
            self._run(opened(nest, self.facts), top)
        except Obstacle as obstacle:
            self.state, self.equations[count:], self._folding, self._locals = state, [], {}, {}
            self._keep(nest, top, str(obstacle))
        self._locals = {}
        self._unset -= {*buffers_written(nest)}

    def _keep(self, stmt: Stmt, scope: Scope, why: str) -> None:
        """Gives each buffer that `stmt` writes an equation that runs all of it."""
        inner = buffers_allocated(stmt)
        written = {buffer: self.state[buffer] for buffer in buffers_written(stmt) if buffer not in inner}
        results = {}
        for result, contents in written.items():
            own = {b: new_tensor(b.name, (*scope.box(), *b.shape), b.dtype, self.facts) for b in written}
            body = map_exprs(replace_buffers((stmt,), own, lambda e: (*scope.loops, *e.indices)), self._value)
            for buffer, old in written.items():
                if buffer not in self._unset:
                    loops = [Loop(axis, n, ()) for axis, n in zip(old.axes, buffer.shape, strict=True)]
                    body = (*wrap(loops, (Store(own[buffer], (*scope.loops, *old.axes), old.value),)), *body)
            tensor, zero = own.pop(result), const(0, result.dtype)
            update = Verbatim(guarded(scope.guard, body), tuple(own.values()), why)
            self._define(tensor, scope.unguarded, new_axes(result.shape), zero, update)
            kept = _Write(scope.guard, Load(tensor, (*scope.loops, *contents.axes)), tuple(stores(stmt)))
            results[result] = contents.then(kept)
        self.state |= results

    def _declare(self, buffer: Buffer) -> None:
        axes, old = new_axes(buffer.shape), self.before.get(buffer)
        self.state[buffer] = _Contents(axes, const(0, buffer.dtype) if old is None else Load(old, axes))

    def _run(self, body: Body, scope: Scope, own: frozenset[Buffer] = frozenset()) -> None:
        """`own` are the buffers that were declared inside the innermost loop."""
        for stmt in body:
            match stmt:
                case Alloc(buffer):
                    if any(loads(n) or not scope.is_uniform(n) for n in buffer.shape):
                        raise Obstacle(f"the shape of `{buffer.name}` changes as the loops run")
                    self._declare(buffer)
                    own |= {buffer}
                case Let(var, value):
                    value = self._value(value)
                    is_named = loads(value) and not isinstance(value, Load) and scope.is_tight
                    self._locals[var] = self._named(var.name, value, scope) if is_named else value
                case If(condition, then, otherwise):
                    condition = self._settled("taken", condition, scope)
                    self._run(then, scope.where(condition), own)
                    self._run(otherwise, scope.where(negate(condition)), own)
                case Store():
                    self._store(stmt, scope)
                case Loop():
                    self._loop(stmt, scope)
                case _:
                    why = "a `while` loop has no bound on its steps. Write `for` and `if` instead"
                    if not own >= footprint(stmt).writes - buffers_allocated(stmt):
                        raise Obstacle(why)
                    self._keep(stmt, scope, why)

    def _value(self, expr: Expr) -> Expr:
        """`expr` in terms of loops, inputs and equations."""
        if isinstance(expr, Var):
            return self._locals.get(expr, expr)
        expr = map_operands(expr, self._value)
        if isinstance(expr, Load) and (contents := self.state.get(expr.buffer)):
            return instantiate(contents.value, dict(zip(contents.axes, expr.indices, strict=True)))
        return expr

    def _settled(self, name: str, expr: Expr, scope: Scope) -> Expr:
        """A value for a `_Write`'s condition. That may come to define an alias, so it may not read one."""
        value = self._value(expr)
        return value if self.aliases.isdisjoint(buffers_read(value)) else self._named(name, value, scope)

    def _named(self, name: str, value: Expr, scope: Scope) -> Expr:
        if isinstance(value, Const):
            return value
        return self._define(new_tensor(name, scope.box(), value.dtype, self.facts), scope, (), value)

    def _define(
        self,
        buffer: Buffer,
        scope: Scope,
        more: Sequence[Var],
        value: Expr,
        update: Fold | Verbatim | None = None,
    ) -> Load:
        """Adds the equation of `buffer`, over the loops of `scope` and then `more`."""
        old = (*scope.loops, *more)
        axes = new_axes(buffer.shape)
        new = dict(zip(old, axes, strict=True))
        value = select(scope.guard, value, const(0, value.dtype))
        if isinstance(update, Fold):
            update = replace(update, at={new[axis]: subscript for axis, subscript in update.at.items()})
        equation = Equation(buffer, axes, value, update, self._block, tuple(scope.loops))
        self.equations.append(equation.map(lambda expr: instantiate(expr, new)))
        return Load(buffer, old)

    def _store(self, store: Store, scope: Scope) -> None:
        contents = self.state[store.buffer]
        if (folding := self._folding.get(store.buffer)) is None:
            indices = [without_promise(self._settled("at", i, scope)) for i in store.indices]
            value = self._named(store.buffer.name, self._value(store.value), scope)
            condition = all_of([scope.guard, *map(eq, contents.axes, indices)])
            self.state[store.buffer] = contents.then(_Write(condition, value, (store,)))
            return
        found = None if folding.overwrites else as_accumulation(store)
        kind, term = found or (None, store.value)
        mask, term = peel_mask(term, Slot(kind, term.dtype).identity.value) if kind else ([], term)
        loops, guard = scope.below(folding.depth)
        at = dict(zip(contents.axes, map(self._value, store.indices), strict=True))
        guard = all_of([guard, *map(self._value, mask)])
        folding.folds.append(Fold(kind, loops, guard, self._value(term), at))

    def _loop(self, loop: Loop, scope: Scope) -> None:
        inner = scope.inside(loop, self._settled("count", loop.extent, scope))
        own = buffers_allocated(loop)
        steps = [
            self._carry(buffer, loop, scope, inner)
            for buffer in buffers_written(loop)
            if buffer not in own and buffer not in self._folding
        ]
        for step in steps:
            next(step)
        self._run(loop.body, inner)
        for step in steps:
            next(step, None)

    def _carry(self, buffer: Buffer, loop: Loop, scope: Scope, inner: Scope) -> Iterator[None]:
        """Takes `buffer` through `loop`. It yields once, for the body to be run."""
        old, own = self.state[buffer], [store for store in stores(loop) if store.buffer is buffer]
        data = {*self._locals, *(stmt.var for stmt in statements(loop) if isinstance(stmt, Let))}
        owners = _owners(buffer, old.axes, loop, scope.facts, data)
        fixed = _fixed_subscripts(buffer, old.axes, loop, data)
        free = {axis: n for axis, n in zip(old.axes, buffer.shape, strict=True) if axis not in fixed}
        exists = all_of(
            in_range(fixed[v], n) for v, n in zip(old.axes, buffer.shape, strict=True) if v in fixed
        )
        is_here = all_of([scope.guard, *(eq(axis, subscript) for axis, subscript in fixed.items())])
        overwrites = owners is None and len(own) == 1 and buffer not in buffers_read(loop)
        if _only_accumulates(buffer, own, loop) or overwrites:
            self._folding[buffer] = _Folding(len(scope.loops), overwrites)
            yield
            value = select(exists, instantiate(old.value, fixed), const(0, buffer.dtype))
            for fold in self._folding.pop(buffer).folds:
                value = self._fold(buffer, fold, value, free, scope)
            self.state[buffer] = old.then(_Write(is_here, value, tuple(own)))
            return

        start = Buffer(buffer.name, (*inner.extents, *buffer.shape), buffer.dtype)
        self.aliases.add(start)
        self.state[buffer] = _Contents(old.axes, Load(start, (*inner.loops, *old.axes)))
        yield
        end, step = self.state[buffer], loop.var
        if owners is not None:
            facts = scope.facts.with_loops(dict(zip(old.axes, buffer.shape, strict=True)))
            earlier = _by_owner(end.writes, owners, step, step, facts.with_loop(step, inner.extents[-1]))
            self._define(start, inner.unguarded, old.axes, old.then(*earlier).value)
            self.state[buffer] = old.then(*_by_owner(end.writes, owners, step, inner.box()[-1], facts))
            return
        history = new_tensor(buffer.name, (*inner.box(), *free.values()), buffer.dtype, self.facts)
        last = self._define(
            history, inner.unguarded.where(exists), tuple(free), instantiate(end.value, fixed)
        )
        previous = instantiate(last, {step: step - 1})
        self._define(start, inner.unguarded, old.axes, select(eq(step, 0), old.value, previous))
        count = inner.box()[-1]
        final = _Write(all_of([is_here, count > 0]), instantiate(last, {step: count - 1}), tuple(own))
        self.state[buffer] = old.then(final)

    def _fold(self, buffer: Buffer, fold: Fold, start: Expr, free: Mapping[Var, Expr], scope: Scope) -> Expr:
        """The result of `fold` along the `free` axes of `buffer`."""
        at = {axis: subscript for axis, subscript in fold.at.items() if axis in free}
        found = preimage(at, free, fold.loops, scope.facts, ordered=fold.kind != "sum")
        guard = all_of([found.exists, instantiate(fold.guard, found.values), found.matches])
        dtype = working_dtype(buffer.dtype) if fold.kind == "sum" and buffer.dtype.is_float else buffer.dtype
        start, term = cast(dtype, start), instantiate(fold.term, found.values)
        tensor = new_tensor(buffer.name, (*scope.box(), *free.values()), dtype, self.facts)
        update = Fold(fold.kind, found.loops, guard, cast(dtype, term), found.at)
        return cast(buffer.dtype, self._define(tensor, scope, tuple(free), start, update))


def _is_stored_first(buffer: Buffer, body: Body) -> bool:
    for stmt in statements(body):
        if any(buffer in buffers_read(expr) for expr in own_exprs(stmt)):
            return False
        if isinstance(stmt, Store) and stmt.buffer is buffer:
            break
    return True


def _is_integer_work(nest: Stmt) -> bool:
    """Whether `nest` has no gradient, and is more than a map. The rules know it best as it was written."""
    written = footprint(nest).writes - buffers_allocated(nest)
    return not any(buffer.dtype.is_float for buffer in written) and not written.isdisjoint(buffers_read(nest))


def _only_accumulates(buffer: Buffer, own: Sequence[Store], loop: Loop) -> bool:
    kinds: set[Kind | None] = {found and found[0] for found in map(as_accumulation, own)}
    in_updates = sum(load.buffer is buffer for store in own for load in loads(store.value))
    return (
        len(kinds) == 1 and None not in kinds and in_updates == sum(e.buffer is buffer for e in loads(loop))
    )


def _fixed_subscripts(buffer: Buffer, axes: Sequence[Var], loop: Loop, data: set[Var]) -> dict[Var, Expr]:
    """The subscripts that are the same in every access of `loop`, and in every iteration."""
    inner = data.union(declared_variables((loop,)))
    accesses = [e for e in (*loads(loop), *(store.target for store in stores(loop))) if e.buffer is buffer]
    return {
        axis: subscripts[0]
        for axis, *subscripts in zip(axes, *(access.indices for access in accesses), strict=True)
        if len(set(subscripts)) == 1
        and not loads(subscripts[0])
        and inner.isdisjoint(variables(subscripts[0]))
    }


def _owners(
    buffer: Buffer, axes: Sequence[Var], loop: Loop, facts: Facts, data: set[Var]
) -> dict[Store, Expr] | None:
    """For each store to `buffer`, the one iteration of `loop` in which it can reach the element at `axes`."""
    found: dict[Store, Expr] = {}
    for store, ranges in _stores_in(loop, {}):
        if store.buffer is buffer:
            inverse = inverse_of(store.indices, ranges, facts, varying=data)
            if loop.var not in inverse.values:
                return None
            if found.setdefault(store, owner := inverse.at(axes)[loop.var]) != owner:
                return None
    return found


def _stores_in(stmt: Stmt, ranges: dict[Var, Expr]) -> Iterator[tuple[Store, dict[Var, Expr]]]:
    if isinstance(stmt, Store):
        yield stmt, ranges
    ranges = {**ranges, stmt.var: stmt.extent} if isinstance(stmt, Loop) else ranges
    for body in bodies(stmt):
        for inner in body:
            yield from _stores_in(inner, ranges)


def _by_owner(
    writes: Sequence[_Write], owners: Mapping[Store, Expr], step: Var, count: Expr, facts: Facts
) -> list[_Write]:
    """The `writes` of one `step` as those of the first `count`."""
    done: list[tuple[Expr, _Write]] = []
    for write in writes:
        for owner in dict.fromkeys(owners[store] for store in write.origins):
            reached = all_of([in_range(owner, count), instantiate(write.condition, {step: owner})])
            # A store that stands earlier in the body wins if its iteration is later.
            later = (all_of([other > owner, earlier.condition]) for other, earlier in done if other != owner)
            condition = facts.simplify(all_of([reached, *map(negate, later)]))
            done.append((owner, _Write(condition, instantiate(write.value, {step: owner}), write.origins)))
    return [write for _, write in done]
