"""The parts of a function that are being collected while its statements are read."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field

from looprules.tir.attrs import AttrValue
from looprules.tir.limits import MAX_NESTING
from looprules.tir.nodes import BlockIter, Body, Buffer, Expr, Let, Stmt, Var
from looprules.tir.parser.expressions.interpreter import Interpreter
from looprules.tir.parser.expressions.values import Value
from looprules.tir.parser.function.ranges import Ranges
from looprules.tir.parser.source import Refusal
from looprules.tir.visit import own_exprs, substitute


@dataclass
class FunctionDraft:
    temps: list[Buffer] = field(default_factory=list)
    assumptions: list[Expr] = field(default_factory=list)
    attrs: dict[str, AttrValue] = field(default_factory=dict)
    ranges: Ranges = field(default_factory=Ranges)
    blocks: int = 0
    # The assignment targets that define a local which is assigned again later.
    reassigned: set[ast.Name] = field(default_factory=set)
    macros: set[ast.AST] = field(default_factory=set)  # those whose locals `reassigned` covers


@dataclass
class BlockDraft:
    iters: list[BlockIter] = field(default_factory=list)
    predicates: list[Expr] = field(default_factory=list)
    attrs: dict[str, AttrValue] = field(default_factory=dict)
    init: Body | None = None


@dataclass
class BodyDraft:
    """One body, and where it is. `block` is set only for the body directly inside a block."""

    function: FunctionDraft
    python: Interpreter
    block: BlockDraft | None = None
    is_top_level: bool = False
    depth: int = 0
    in_thread_loop: bool = False  # one bound to threadIdx
    stmts: list[Stmt] = field(default_factory=list)
    # What this body's own locals and iterators stand for, in terms of the variables outside it.
    definitions: dict[Var, Expr] = field(default_factory=dict)

    def nested(self, block: BlockDraft | None = None) -> BodyDraft:
        if self.depth >= MAX_NESTING:
            raise Refusal(f"loops, blocks and conditions are nested past the limit of {MAX_NESTING} levels")
        python = self.python.nested()
        return BodyDraft(
            self.function, python, block, depth=self.depth + 1, in_thread_loop=self.in_thread_loop
        )

    def emit(self, stmt: Stmt) -> None:
        for expr in own_exprs(stmt):
            self.python.budget.spend(Value(expr).size)
        if isinstance(stmt, Let):
            self.definitions[stmt.var] = substitute(stmt.value, self.definitions)
        self.stmts.append(stmt)

    def hoisted(self, expr: Expr) -> Expr:
        """`expr` without this body's own variables, for a place that comes before the body."""
        if not self.definitions:
            return expr
        result = Value(substitute(expr, self.definitions))
        self.python.budget.spend(result.size)
        return result.expr

    def enclosing_block(self, construct: str) -> BlockDraft:
        if self.block is None:
            raise Refusal(f"{construct} belongs directly inside a `with T.block(...)`")
        return self.block
