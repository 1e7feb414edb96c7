"""Precision analysis: the blocks whose last float32 bits are lost when their outputs are rounded."""

from __future__ import annotations

from collections import defaultdict
from typing import TypeAlias

from looprules.tir.nodes import (
    Binary,
    Block,
    Body,
    Buffer,
    Call,
    Cast,
    Expr,
    If,
    Let,
    Load,
    PrimFunc,
    Store,
    Var,
)
from looprules.tir.signature import outputs
from looprules.tir.visit import blocks, bodies, operands, own_exprs

# A value is held in a buffer or a local, steers an `if`, or is made by a block, which goes by its name.
Holder: TypeAlias = Buffer | Var | str
# Whatever flows into this has to be exact.
_EXACT = Var("exact")

# A small change in the operand of one of these can make a large change in its result.
STEP_FUNCTIONS = frozenset({"floor", "ceil", "trunc", "round", "nearbyint", "fmod", "reinterpret"})


def blocks_reaching_only_half_outputs(func: PrimFunc) -> set[str]:
    """The blocks whose values end only in 16-bit floats, and on the way become no integer and no index."""
    flow = _Flow()
    flow.add_body(func.body, (), ())
    pending: list[Holder] = [_EXACT, *(buffer for buffer in outputs(func) if not buffer.dtype.is_half)]
    exact = set(pending)
    while pending:
        new = flow.sources[pending.pop()] - exact
        exact |= new
        pending.extend(new)
    return {block.name for block in blocks(func.body)} - exact


class _Flow:
    """For each holder, those that its value is computed from."""

    def __init__(self) -> None:
        self.sources: dict[Holder, set[Holder]] = defaultdict(set)

    def add_body(self, body: Body, names: tuple[str, ...], conditions: tuple[Var, ...]) -> None:
        for stmt in body:
            match stmt:
                case Store():
                    self.sources[stmt.buffer].update(names, conditions)
                    self.add_value(stmt.value, stmt.buffer, names)
                    for subscript in stmt.indices:
                        self.add_value(subscript, _EXACT, names)
                    if not stmt.buffer.dtype.is_float:
                        self.sources[_EXACT].add(stmt.buffer)
                case Let():
                    self.add_value(stmt.value, stmt.var, names)
                case If():
                    condition = Var("condition")
                    self.add_value(stmt.condition, condition, names)
                    self.add_body(stmt.then + stmt.otherwise, names, (*conditions, condition))
                case _:
                    for expr in own_exprs(stmt):
                        self.add_value(expr, _EXACT, names)
                    for inner in bodies(stmt):
                        self.add_body(
                            inner, (*names, stmt.name) if isinstance(stmt, Block) else names, conditions
                        )

    def add_value(self, expr: Expr, into: Holder, names: tuple[str, ...]) -> None:
        match expr:
            case Var():
                self.sources[into].add(expr)
            case Load():
                self.sources[into].add(expr.buffer)
                into = _EXACT
            case Cast() if not (expr.dtype.is_float and expr.value.dtype.is_float):
                into = _EXACT
            case Call() if expr.op in STEP_FUNCTIONS:
                into = _EXACT
            case Call() | Binary(op="/") if expr.dtype.is_float:
                self.sources[into].update(names)
        for operand in operands(expr):
            self.add_value(operand, into, names)
