"""Writing down a schedule's calls as they are made."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from operator import attrgetter, countOf

from looprules.errors import ScheduleError
from looprules.primitives.handles import BlockRef, LoopRef
from looprules.primitives.loops.block_layout import IndexMap
from looprules.primitives.support.sites import declaration, find_block, find_loop
from looprules.primitives.trace.arguments import Term
from looprules.primitives.trace.trace import Step
from looprules.tir.build import index
from looprules.tir.nodes import (
    Binary,
    Block,
    Buffer,
    Call,
    Cast,
    Const,
    Expr,
    Load,
    Loop,
    PrimFunc,
    Select,
    Var,
)
from looprules.tir.signature import buffers, symbols
from looprules.tir.visit import blocks, operands, statements

Handle = BlockRef | LoopRef


class Recorder:
    """Turns calls into steps. A look-up such as `get_loops` is recorded only once its result is used."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._names: dict[Handle, str] = {}
        self._count = 0

    def copy(self) -> Recorder:
        other = Recorder()
        other.steps, other._names, other._count = list(self.steps), dict(self._names), self._count
        return other

    def record(
        self,
        func: PrimFunc,
        method: str,
        args: Sequence[object],
        options: Mapping[str, object],
        results: Handle | list[LoopRef] | None,
    ) -> None:
        """Adds a call that was made on `func`."""
        terms = tuple(self._term(arg, func) for arg in args)
        named = {key: self._term(value, func) for key, value in options.items()}
        names: str | tuple[str, ...] | None = None
        if results is not None:
            names = tuple(map(self._name, results)) if isinstance(results, list) else self._name(results)
        self.steps.append(Step(method, terms, named, names))

    def _name(self, handle: Handle) -> str:
        self._names[handle] = f"{'b' if isinstance(handle, BlockRef) else 'l'}{self._count}"
        self._count += 1
        return self._names[handle]

    def _look_up(self, handle: Handle, func: PrimFunc) -> None:
        if isinstance(handle, BlockRef):
            self.record(func, "get_block", [handle.name], {}, handle)
            return
        for block in blocks(find_loop(func, handle.var).stmt):
            loops = [LoopRef(loop.var) for loop in find_block(func, block.name).loops]
            if handle in loops:
                self.record(func, "get_loops", [BlockRef(block.name)], {}, loops)
                return
        every = [stmt.var for stmt in statements(func.body) if isinstance(stmt, Loop)]
        self.record(func, "get_loop", [every.index(handle.var)], {}, handle)

    def _term(self, value: object, func: PrimFunc) -> Term:
        match value:
            case None | bool() | str():
                return value
            case int() | Integral():
                return int(value)
            case float():
                return float(value) if math.isfinite(value) else ["float", str(value)]
            case BlockRef() | LoopRef():
                if value not in self._names:
                    self._look_up(value, func)
                return ["handle", self._names[value]]
            case Buffer():
                return _by_name("buffer", value, buffers(func))
            case IndexMap():
                indices = (0 if e == index(0) else self._expr(e, func, value.params) for e in value.indices)
                return ["map", len(value.params), *indices]
            case Var() | Const() | Load() | Binary() | Cast() | Select() | Call():
                return self._expr(value, func, ())
            case Sequence():
                return ["list", *(self._term(item, func) for item in value)]
            case Mapping():
                return ["dict", {key: self._term(item, func) for key, item in value.items()}]
        raise ScheduleError(f"a trace cannot hold the argument {value!r}")

    def _expr(self, expr: Expr, func: PrimFunc, params: Sequence[Var]) -> Term:
        inner = [self._expr(operand, func, params) for operand in operands(expr)]
        match expr:
            case Var():
                return ["param", params.index(expr)] if expr in params else self._variable(expr, func)
            case Const():
                return ["const", expr.dtype.value, self._term(expr.value, func)]
            case Load():
                return ["load", self._term(expr.buffer, func), *inner]
            case Binary():
                return ["binary", expr.op, *inner]
            case Cast():
                return ["cast", expr.dtype.value, *inner]
            case Select():
                return ["select", *inner]
            case Call():
                return ["call", expr.op, expr.dtype.value, *inner]

    def _variable(self, var: Var, func: PrimFunc) -> Term:
        if var in symbols(func):
            return _by_name("size", var, symbols(func))
        if (site := declaration(func, var)) and isinstance(block := site.stmt, Block):
            position = [it.var for it in block.iters].index(var)
            return ["iterator", self._term(BlockRef(block.name), func), position]
        return ["loop", self._term(LoopRef(var), func)]


def _by_name(kind: str, item: Buffer | Var, known: Sequence[Buffer | Var]) -> Term:
    if item not in known:
        raise ScheduleError(
            f"a trace cannot refer to `{item.name}`, which is not declared by the function itself"
        )
    is_unique = countOf(map(attrgetter("name"), known), item.name) == 1
    return [kind, item.name if is_unique else None, known.index(item)]
