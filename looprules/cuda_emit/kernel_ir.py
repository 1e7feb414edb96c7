"""One launch on its way from scheduled IR to printable code."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from looprules.analysis.arith.facts import Facts, facts_in_body
from looprules.cuda_emit.program import TensorMapArg
from looprules.target import Target
from looprules.tir.build import as_int, index
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Body, Buffer, Call, Effect, Expr, Load, Loop, Stmt, ThreadAxis, Var
from looprules.tir.visit import bodies, map_bodies

# The helpers for atomic updates are named by this and the kind of update.
ATOMIC_PREFIX = "lr_atomic_"


@dataclass(frozen=True, slots=True)
class Axis:
    """A thread axis of the launch. Every loop bound to it uses `var`."""

    var: Var
    extent: Expr


@dataclass(frozen=True)
class KernelIR:
    """`facts` hold everywhere in `body`. Local and shared buffers are declared by `Alloc` once compacted.

    `written_once` are the buffers in which no element is stored twice, so that a store which would
    have been skipped harms nothing. `min_blocks` is how many blocks must fit a multiprocessor.
    `scalars` gives for each size and scalar of the function the variable that stands for it in `body`.
    """

    name: str
    body: Body
    facts: Facts
    target: Target
    axes: Mapping[ThreadAxis, Axis] = field(default_factory=dict)
    written_once: frozenset[Buffer] = frozenset()
    min_blocks: int | None = None
    scalars: Mapping[Var, Var] = field(default_factory=dict)
    tensor_maps: Mapping[Var, TensorMapArg] = field(default_factory=dict)

    def extent(self, axis: ThreadAxis) -> Expr:
        return self.axes[axis].extent if axis in self.axes else index(1)

    def threads(self, axis: ThreadAxis) -> int:
        """The extent of an axis within a block or a cluster, which is constant."""
        return as_int(self.extent(axis)) or 1


def effect(name: str, *args: Expr | int) -> Effect:
    return Effect(Call(name, tuple(map(index, args)), DType.BOOL))


def read_from(element: Load) -> Call:
    """The address of `element`, for a helper that reads there."""
    return Call("read_from", (element,), DType.UINT64)


def write_to(element: Load) -> Call:
    """The address of `element`, for a helper that writes there."""
    return Call("write_to", (element,), DType.UINT64)


def facts_in(stmt: Stmt, facts: Facts) -> list[Facts]:
    """What holds in each of the bodies of `stmt`. The kernel's facts have the thread axes already."""
    is_axis = isinstance(stmt, Loop) and stmt.thread is not None
    return [
        facts_in_body(facts, stmt, n) if body and not is_axis else facts
        for n, body in enumerate(bodies(stmt))
    ]


def map_bodies_with_facts(stmt: Stmt, facts: Facts, change: Callable[[Body, Facts], Body]) -> Stmt:
    inner = iter(facts_in(stmt, facts))
    return map_bodies(stmt, lambda body: change(body, next(inner)))
