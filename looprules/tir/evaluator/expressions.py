"""The value of an expression in each instance."""

from __future__ import annotations

from typing import assert_never

import numpy as np

from looprules.errors import EvaluationError
from looprules.tir.evaluator.instances import Instances
from looprules.tir.evaluator.memory import Memory
from looprules.tir.nodes import FALSE, TRUE, Binary, Buffer, Call, Cast, Const, Expr, Load, Select, Store, Var
from looprules.tir.semantics import Value, operation
from looprules.tir.visit import operands


def as_select(expr: Expr) -> Select | None:
    """`expr` as a choice between two arms, if it is one of the lazy kinds."""
    if isinstance(expr, Binary) and expr.op in ("and", "or"):
        return Select(expr.a, expr.b, FALSE) if expr.op == "and" else Select(expr.a, TRUE, expr.b)
    return expr if isinstance(expr, Select) else None


class Expressions:
    def __init__(self, memories: dict[Buffer, Memory]) -> None:
        self.memories = memories

    def value(self, expr: Expr, instances: Instances) -> Value:
        match expr:
            case Var():
                return instances[expr]
            case Const():
                return expr.dtype.numpy.type(expr.value)
            case Load():
                memory, address = self.locate(expr, instances)
                return memory.load(address, instances)
            case Select():
                return self._select(expr, instances)
            case Binary() | Cast() | Call():
                if (select := as_select(expr)) is not None:
                    return self._select(select, instances)
                return operation(expr)(*[self.value(operand, instances) for operand in operands(expr)])
            case _:
                assert_never(expr)

    def locate(self, access: Load | Store, instances: Instances) -> tuple[Memory, Value]:
        memory = self.memories.get(access.buffer)
        if memory is None:
            raise EvaluationError(f"`{access.buffer.name}` is used where it is not allocated")
        address = memory.address([self.value(index, instances) for index in access.indices])
        return memory, address + instances[access.buffer] if memory.private else address

    def masked(self, expr: Expr, instances: Instances, mask: Value) -> Value:
        """The value where `mask` holds. The other instances compute nothing, and their values mean nothing."""
        chosen = instances.where(mask)
        if chosen is None:
            return expr.dtype.numpy.type(0)
        value = self.value(expr, chosen)
        if chosen is instances or not value.ndim:
            return value
        result = np.zeros(instances.count, value.dtype)
        result[mask] = value
        return result

    def _select(self, expr: Select, instances: Instances) -> Value:
        condition = self.value(expr.condition, instances)
        if not condition.ndim:
            return self.value(expr.then if condition else expr.otherwise, instances)
        then = self.masked(expr.then, instances, condition)
        return np.where(condition, then, self.masked(expr.otherwise, instances, ~condition))
