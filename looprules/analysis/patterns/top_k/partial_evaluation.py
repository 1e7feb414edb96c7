"""Runs statements on symbols: counters become numbers, loops unroll, and an oracle decides comparisons."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Self, TypeAlias

from looprules.analysis.arith.facts import Facts
from looprules.analysis.patterns.match_argmax import bare
from looprules.tir.build import INTEGER_OPS, as_int, cast, const, negate
from looprules.tir.dtypes import DType
from looprules.tir.limits import MAX_EXPR_SIZE
from looprules.tir.nodes import (
    COMPARISONS,
    FALSE,
    TRUE,
    Alloc,
    Binary,
    Block,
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
    Select,
    Store,
    Var,
    While,
)
from looprules.tir.visit import map_operands

# No loop over the results of a top-k takes more iterations than this.
MAX_ITERATIONS = 256

# From a condition whose operands are evaluated to its truth, or to a condition again if that is not known.
Oracle: TypeAlias = Callable[[Expr], Expr]
# From such a condition and the values that its arms leave to the value after them.
Join: TypeAlias = Callable[[Expr, Expr, Expr], Expr]


class NotFollowed(Exception):
    """What the statements do depends on something that is not known."""


def undecided(condition: Expr) -> Expr:
    return condition


@dataclass
class Machine:
    """`memory` has what was stored to the `written` buffers. An element that is not in it stands for itself."""

    facts: Facts
    written: Collection[Buffer]
    oracle: Oracle = undecided
    memory: dict[Load, Expr] = field(default_factory=dict)
    names: dict[Var, Expr] = field(default_factory=dict)
    join: Join = Select

    def fork(self) -> Self:
        return replace(self, memory=dict(self.memory), names=dict(self.names))

    def run(self, body: Body) -> None:
        for stmt in body:
            match stmt:
                case Let():
                    self.names[stmt.var] = _small(self.value(stmt.value))
                case Store():
                    self.store(self.locate(stmt.target), self.value(stmt.value))
                case Alloc():
                    self.memory = {e: v for e, v in self.memory.items() if e.buffer is not stmt.buffer}
                case If():
                    self.branch(self.value(stmt.condition), stmt.then, stmt.otherwise)
                case Loop():
                    extent = as_int(self.value(stmt.extent))
                    if extent is None or extent > MAX_ITERATIONS:
                        raise NotFollowed
                    for n in range(extent):
                        self.names[stmt.var] = const(n, stmt.var.dtype)
                        self.run(stmt.body)
                case While():
                    self._repeat(stmt)
                case Block() if not stmt.init and stmt.predicate == TRUE:
                    self.names |= {it.var: cast(it.var.dtype, self.value(it.value)) for it in stmt.iters}
                    self.run(stmt.body)
                case _:
                    raise NotFollowed

    def store(self, element: Load, value: Expr) -> None:
        self._require_apart(element)
        self.memory[element] = _small(value)

    def load(self, element: Load) -> Expr:
        if element not in self.memory:
            self._require_apart(element)
        return self.memory.get(element, element)

    def locate(self, element: Load) -> Load:
        return Load(element.buffer, tuple(self.facts.simplify_index(self.value(i)) for i in element.indices))

    def value(self, expr: Expr) -> Expr:
        match expr:
            case Var():
                return cast(expr.dtype, self.names[expr]) if expr in self.names else self._asked(expr)
            case Const():
                return expr
            case Load():
                element = self.locate(expr)
                return self._asked(self.load(element) if expr.buffer in self.written else element)
            case Select():
                condition = self.value(expr.condition)
                if isinstance(condition, Const):
                    return self.value(expr.then if condition.value else expr.otherwise)
                return self._choose(condition, self.value(expr.then), self.value(expr.otherwise))
            case Binary(op="and" | "or" | "&" | "|") if expr.dtype is DType.BOOL:
                return self._connect(expr)
            case Call(op="not"):
                return negate(self.value(expr.args[0]))
        return self._asked(_folded(map_operands(expr, self.value)))

    def _asked(self, expr: Expr) -> Expr:
        return self.oracle(expr) if expr.dtype is DType.BOOL and not isinstance(expr, Const) else expr

    def _choose(self, condition: Expr, then: Expr, otherwise: Expr) -> Expr:
        if then == otherwise:
            return then
        if (then, otherwise) in ((TRUE, FALSE), (FALSE, TRUE)):
            return condition if then == TRUE else negate(condition)
        return self.join(condition, then, otherwise)

    def _connect(self, expr: Binary) -> Expr:
        neutral = TRUE if expr.op in ("and", "&") else FALSE
        a = self.value(expr.a)
        if isinstance(a, Const):
            return self.value(expr.b) if a == neutral else a
        b = self.value(expr.b)
        if isinstance(b, Const):
            return a if b == neutral else b
        return Binary("and" if neutral == TRUE else "or", a, b)

    def branch(self, condition: Expr, then: Body, otherwise: Body) -> None:
        if isinstance(condition, Const):
            return self.run(then if condition.value else otherwise)
        other = self.fork()
        self.run(then)
        other.run(otherwise)
        self.memory = {
            element: self._choose(condition, self.load(element), other.load(element))
            for element in self.memory | other.memory
        }

    def _repeat(self, loop: While) -> None:
        for _ in range(MAX_ITERATIONS):
            if (condition := self.value(loop.condition)) == FALSE:
                return
            if condition != TRUE:
                break
            self.run(loop.body)
        raise NotFollowed

    def _require_apart(self, element: Load) -> None:
        """Elements with different subscripts must be different: they may differ by a constant only."""
        other = next((known for known in self.memory if known.buffer is element.buffer), element)
        for a, b in zip(element.indices, other.indices, strict=True):
            if a != b and as_int(a - b) is None and as_int(self.facts.simplify_index(a - b)) is None:
                raise NotFollowed


def _small(value: Expr) -> Expr:
    if value.summary.size > MAX_EXPR_SIZE:
        raise NotFollowed
    return value


def _folded(expr: Expr) -> Expr:
    match expr:
        case Cast(dtype, value) if bare(value).dtype is dtype:
            return bare(value)
        case Binary(op, Const() as a, Const() as b) if op in COMPARISONS:
            return const(INTEGER_OPS[op](a.value, b.value), DType.BOOL)  # type: ignore[arg-type]
        case Binary(op, Const() as a, Const() as b) if op in INTEGER_OPS and a.dtype.is_integer:
            if b.value or op not in ("//", "%"):
                return const(INTEGER_OPS[op](int(a.value), int(b.value)), expr.dtype)
    return expr


def compared(op: str, signs: Collection[float]) -> Expr | None:
    """The truth of `a op b` if `a - b` has one of `signs`, or None if they disagree. NaN is a sign too."""
    truths = {INTEGER_OPS[op](sign, 0) for sign in signs}  # type: ignore[arg-type]
    return const(truths.pop(), DType.BOOL) if len(truths) == 1 else None
