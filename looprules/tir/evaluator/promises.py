"""Turns each `T.distinct` into an assertion, so that evaluating a function tests its promises."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from looprules.tir.build import negate
from looprules.tir.distinct import has_promise, promised_locals
from looprules.tir.dtypes import DType
from looprules.tir.evaluator.memory import Memory
from looprules.tir.nodes import TRUE, Assert, Body, Buffer, Load, Stmt, Store
from looprules.tir.visit import rewrite_stmts


def with_promises_checked(body: Body, memories: dict[Buffer, Memory]) -> Body:
    """Adds to `memories`, for each store with a promise, a record of the elements that it has written."""
    promised = promised_locals(body)

    def check(stmt: Stmt) -> Body:
        if not (isinstance(stmt, Store) and stmt.buffer in memories and has_promise(stmt.indices, promised)):
            return (stmt,)
        memory, seen = memories[stmt.buffer], replace(stmt.buffer, dtype=DType.BOOL)
        memories[seen] = Memory(memory.name, np.zeros(len(memory.data), bool), memory.shape)
        message = f"T.distinct promises that `{stmt.target}` writes no element twice"
        return Assert(negate(Load(seen, stmt.indices)), message), Store(seen, stmt.indices, TRUE), stmt

    return rewrite_stmts(body, check)
