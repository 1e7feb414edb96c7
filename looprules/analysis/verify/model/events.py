"""Lists what a function does that can go wrong: its loads, stores, divisions and blocks."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

from looprules.analysis.arith.facts import Facts
from looprules.analysis.patterns.assignments import always_stored
from looprules.analysis.verify.model.block_bindings import Frame
from looprules.analysis.verify.model.context import Place
from looprules.tir.build import as_int, negate
from looprules.tir.nodes import (
    DIVISIONS,
    Alloc,
    Assert,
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
    Scope,
    Select,
    Store,
    Var,
    While,
)
from looprules.tir.visit import buffers_written, operands, own_exprs


@dataclass(frozen=True, eq=False)
class CheckedAccess:
    """A load or a store of `element`, as the text has it.

    `serial` counts events in the order of the text. `audience` is the scope that the statement writes to,
    which decides the threads that run it. `frame` is the innermost block.
    """

    element: Load
    is_write: bool
    place: Place
    serial: int
    launch: int
    audience: Scope
    frame: Frame | None
    in_init: bool

    @property
    def buffer(self) -> Buffer:
        return self.element.buffer

    @cached_property
    def indices(self) -> tuple[Expr, ...]:
        """Over loop variables."""
        return tuple(map(self.place.resolve, self.element.indices))

    @cached_property
    def local_indices(self) -> tuple[Expr, ...]:
        """Over block iterators."""
        return tuple(map(self.place.localize, self.element.indices))

    @cached_property
    def is_static(self) -> bool:
        return all(map(self.place.is_static, self.element.indices))

    def __str__(self) -> str:
        return f"`{self.element}`{in_block(self.frame)}"


@dataclass(frozen=True, eq=False)
class Division:
    """An index division by something other than a literal."""

    expr: Binary
    place: Place
    frame: Frame | None


def in_block(frame: Frame | None) -> str:
    return f" in block `{frame.block.name}`" if frame else ""


@dataclass(frozen=True)
class _Cursor:
    """What the walk carries down besides the place."""

    launch: int
    audience: Scope = "local"
    frame: Frame | None = None
    in_init: bool = False


class Events:
    """The events of a function, in the order of its text."""

    def __init__(self, func: PrimFunc) -> None:
        self.func = func
        self.facts = Facts.of(func)
        self.by_buffer: dict[Buffer, list[CheckedAccess]] = defaultdict(list)
        self.divisions: list[Division] = []
        self.frames: list[Frame] = []
        self.loops: dict[int, list[tuple[Loop, Place]]] = defaultdict(list)
        # The loops in each iteration of which a buffer is made afresh.
        self.allocated_in: dict[Buffer, frozenset[Var]] = {}
        # Second descriptions of stores that are listed already, which some proofs find easier to use.
        self.implied: dict[Buffer, list[CheckedAccess]] = defaultdict(list)
        self._serial = 0
        data = frozenset(p for p in func.params if isinstance(p, Var) and not p.dtype.is_index)
        self.top = place = Place(self.facts, opaque=data)
        for launch, stmt in enumerate(func.body):
            place = self._body((stmt,), place, _Cursor(launch))

    def writes(self, buffer: Buffer) -> list[CheckedAccess]:
        return [event for event in self.by_buffer.get(buffer, ()) if event.is_write]

    def _body(self, body: Body, place: Place, at: _Cursor) -> Place:
        for stmt in body:
            if isinstance(stmt, Block):
                self._block(Frame(stmt, place, at.launch, at.frame), at)
                continue
            here = replace(at, audience=stmt.buffer.scope) if isinstance(stmt, Store) else at
            for expr in own_exprs(stmt):
                self._expr(expr, place, here)
            match stmt:
                case Store():
                    self.by_buffer[stmt.buffer].append(self._event(stmt.target, True, place, here))
                case Let():
                    place = place.naming(stmt.var, stmt.value)
                case Alloc():
                    self.allocated_in[stmt.buffer] = frozenset(place.ranges)
                case Assert() if place.is_static(stmt.condition):
                    place = place.under(stmt.condition)
                case Loop():
                    self.loops[at.launch].append((stmt, place))
                    self._body(stmt.body, place.inside(stmt), at)
                case While():
                    self._expr(stmt.condition, place.undecided(), at)
                    self._body(stmt.body, place.undecided(), at)
                case If():
                    self._body(stmt.then, place.under(stmt.condition), at)
                    self._body(stmt.otherwise, place.under(negate(stmt.condition)), at)
                    self._imply(always_stored((stmt,)), place, at)
        return place

    def _block(self, frame: Frame, at: _Cursor) -> None:
        block = frame.block
        self.frames.append(frame)
        scopes = {buffer.scope for buffer in buffers_written(block)}
        at = _Cursor(at.launch, scopes.pop() if len(scopes) == 1 else "local", frame)
        self._expr(block.predicate, frame.outside, at)
        for it in block.iters:
            self._expr(it.value, frame.place, at)
        if block.init:
            self._body(block.init, frame.init_place(), replace(at, in_init=True))
            if frame.init_stands_apart:
                self._imply(always_stored(block.init), frame.first_step_place(), at)
            elif frame.points is None and (box := frame.box_place()):
                self._imply(always_stored(block.init), box, replace(at, in_init=True))
        self._body(block.body, frame.body_place(), at)

    def _expr(self, expr: Expr, place: Place, at: _Cursor) -> None:
        if isinstance(expr, Select):
            self._expr(expr.condition, place, at)
            self._expr(expr.then, place.under(expr.condition), at)
            self._expr(expr.otherwise, place.under(negate(expr.condition)), at)
        elif isinstance(expr, Binary) and expr.op in ("and", "or"):
            self._expr(expr.a, place, at)
            self._expr(expr.b, place.under(expr.a if expr.op == "and" else negate(expr.a)), at)
        else:
            for operand in operands(expr):
                self._expr(operand, place, at)
            if isinstance(expr, Load):
                self.by_buffer[expr.buffer].append(self._event(expr, False, place, at))
            elif (
                isinstance(expr, Binary)
                and expr.op in DIVISIONS
                and not as_int(expr.b)
                and place.is_static(expr.b)
            ):
                self.divisions.append(Division(expr, place, at.frame))

    def _imply(self, elements: list[Load], place: Place, at: _Cursor) -> None:
        for element in elements:
            here = replace(at, audience=element.buffer.scope)
            self.implied[element.buffer].append(self._event(element, True, place, here))

    def _event(self, element: Load, is_write: bool, place: Place, at: _Cursor) -> CheckedAccess:
        self._serial += 1
        return CheckedAccess(
            element, is_write, place, self._serial, at.launch, at.audience, at.frame, at.in_init
        )
