"""What a statement reads and writes, in terms of the loops around each access."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import inf

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.memo import by_identity
from looprules.tir.build import all_of, conjuncts, negate
from looprules.tir.limits import MAX_LOCAL_SIZE
from looprules.tir.nests import first_step
from looprules.tir.nodes import (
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
    Select,
    Stmt,
    Store,
    Var,
    While,
)
from looprules.tir.visit import loads, operands, own_exprs, substitute, variables


@dataclass(frozen=True, eq=False)
class AccessScope:
    """Where an access stands within the statement that was searched.

    It happens in the iterations of `loops` where all `guards` hold; if `exact`, in each of them once.
    `lets` gives the values of the index-valued locals, `values` those and the block iterators in terms of
    loop variables, and `opaque` holds the variables whose values come from data. `local` gives the extents
    of the innermost block's iterators and of the loops inside that block.
    """

    loops: tuple[Loop, ...] = ()
    guards: tuple[Expr, ...] = ()
    blocks: tuple[Block, ...] = ()
    values: Mapping[Var, Expr] = field(default_factory=dict)
    lets: Mapping[Var, Expr] = field(default_factory=dict)
    local: Mapping[Var, Expr] = field(default_factory=dict)
    opaque: frozenset[Var] = frozenset()
    private: frozenset[Buffer] = frozenset()
    exact: bool = True
    in_init: bool = False
    repeats: bool = False  # inside a `while`

    def but(self, **changes: object) -> AccessScope:
        """Like `dataclasses.replace`, but much quicker."""
        changed = object.__new__(AccessScope)
        vars(changed).update(vars(self), **changes)
        return changed

    def resolve(self, expr: Expr) -> Expr:
        return substitute(expr, self.values) if self.values else expr

    def is_static(self, expr: Expr) -> bool:
        """Whether a resolved expression is the same whatever the buffers hold."""
        return not loads(expr) and (not self.opaque or self.opaque.isdisjoint(variables(expr)))

    def under(self, condition: Expr) -> AccessScope:
        if condition == TRUE:
            return self
        parts = conjuncts(self.resolve(condition))
        static = [part for part in parts if self.is_static(part)]
        return self.but(guards=(*self.guards, *static), exact=self.exact and len(static) == len(parts))


@dataclass(slots=True, eq=False)
class Access:
    """A load or a store. `indices` are over loop variables, and `written` over block iterators."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    is_write: bool
    context: AccessScope
    written: tuple[Expr, ...]

    @property
    def block(self) -> Block | None:
        """The innermost block around the access."""
        return self.context.blocks[-1] if self.context.blocks else None

    @property
    def ranges(self) -> dict[Var, Expr]:
        """The extent of each loop around the access, outermost first."""
        return {loop.var: self.context.resolve(loop.extent) for loop in self.context.loops}

    @property
    def guard(self) -> Expr:
        return all_of(self.context.guards)

    @property
    def load(self) -> Load:
        return Load(self.buffer, self.written)

    def in_block(self, outside: Facts) -> Facts:
        """What is known about the variables of `written`, given the facts outside the statement."""
        return outside.with_loops(self.context.local)

    def in_loops(self, outside: Facts) -> Facts:
        """What is known in the loops around the access, given the facts outside the statement."""
        return outside.with_loops(self.ranges)

    def facts(self, outside: Facts) -> Facts:
        """What is known whenever the access happens."""
        facts = self.in_loops(outside)
        return facts.assuming(self.guard) if self.context.guards else facts


@by_identity
def accesses(stmt: Stmt) -> tuple[Access, ...]:
    """The accesses of `stmt` in the order of the text, but for those to buffers allocated inside it."""
    found: list[Access] = []
    _in_body((stmt,), AccessScope(), found)
    return tuple(found)


def accesses_to(buffer: Buffer, stmt: Stmt) -> list[Access]:
    return [access for access in accesses(stmt) if access.buffer is buffer]


def by_buffer(found: Iterable[Access]) -> dict[Buffer, list[Access]]:
    groups: dict[Buffer, list[Access]] = {}
    for access in found:
        groups.setdefault(access.buffer, []).append(access)
    return groups


def _in_body(body: Body, context: AccessScope, found: list[Access]) -> None:
    for stmt in body:
        if isinstance(stmt, Block):
            _in_block(stmt, context, found)
            continue
        if isinstance(stmt, While):
            repeated = context.but(exact=False, repeats=True)
            _in_expr(stmt.condition, repeated, found)
            _in_body(stmt.body, repeated, found)
            continue
        for expr in own_exprs(stmt):
            _in_expr(expr, context, found)
        match stmt:
            case Store():
                _record(stmt.buffer, stmt.indices, True, context, found)
            case Let():
                context = _define(context, stmt.var, stmt.value, MAX_LOCAL_SIZE)
                if stmt.var not in context.opaque:
                    lets = {**context.lets, stmt.var: substitute(stmt.value, context.lets)}
                    context = context.but(lets=lets)
            case Alloc():
                context = context.but(private=context.private | {stmt.buffer})
            case Loop():
                exact = context.exact and context.is_static(context.resolve(stmt.extent))
                local = {**context.local, stmt.var: substitute(stmt.extent, context.lets)}
                inside = context.but(loops=(*context.loops, stmt), local=local, exact=exact)
                _in_body(stmt.body, inside, found)
            case If():
                _in_body(stmt.then, context.under(stmt.condition), found)
                _in_body(stmt.otherwise, context.under(negate(stmt.condition)), found)


def _define(context: AccessScope, var: Var, value: Expr, largest: float = inf) -> AccessScope:
    value = context.resolve(value)
    if is_index(value) and value.summary.size <= largest and context.is_static(value):
        return context.but(values={**context.values, var: value})
    return context.but(opaque=context.opaque | {var})


def _in_block(block: Block, context: AccessScope, found: list[Access]) -> None:
    _in_expr(block.predicate, context, found)
    context = context.under(block.predicate).but(blocks=(*context.blocks, block), local=block.ranges)
    for it in block.iters:
        _in_expr(it.value, context, found)
        context = _define(context, it.var, it.value)
    if block.init:
        _in_body(block.init, context.under(first_step(block.iters)).but(in_init=True), found)
    _in_body(block.body, context, found)


def _in_expr(expr: Expr, context: AccessScope, found: list[Access]) -> None:
    if expr.summary.loads == ():
        return
    if isinstance(expr, Select):
        _in_expr(expr.condition, context, found)
        for arm, condition in ((expr.then, expr.condition), (expr.otherwise, negate(expr.condition))):
            if loads(arm):
                _in_expr(arm, context.under(condition), found)
    elif isinstance(expr, Binary) and expr.op in ("and", "or"):
        _in_expr(expr.a, context, found)
        if loads(expr.b):
            _in_expr(expr.b, context.under(expr.a if expr.op == "and" else negate(expr.a)), found)
    else:
        for operand in operands(expr):
            _in_expr(operand, context, found)
        if isinstance(expr, Load):
            _record(expr.buffer, expr.indices, False, context, found)


def _record(
    buffer: Buffer, indices: tuple[Expr, ...], is_write: bool, context: AccessScope, found: list[Access]
) -> None:
    if buffer not in context.private:
        written = tuple(substitute(index, context.lets) for index in indices) if context.lets else indices
        found.append(Access(buffer, tuple(map(context.resolve, indices)), is_write, context, written))
