"""One launch on its way from scheduled IR to printable code."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from looprules.analysis.facts import Facts
from looprules.cuda_emit.program import TensorMapArg
from looprules.target import Target
from looprules.tir.build import as_int, index, negate
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Body, Buffer, Call, Effect, Expr, If, Load, Loop, Stmt, Store, ThreadAxis, Var
from looprules.tir.visit import bodies, map_bodies, own_exprs, subexprs

GRID_AXES: tuple[ThreadAxis, ...] = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
BLOCK_AXES: tuple[ThreadAxis, ...] = ("threadIdx.x", "threadIdx.y", "threadIdx.z")


@dataclass(frozen=True, slots=True)
class Axis:
    """A thread axis of the launch. Every loop bound to it uses `var`."""

    var: Var
    extent: Expr


@dataclass(frozen=True)
class Kernel:
    """`facts` hold everywhere in `body`. Local and shared buffers are declared by `Alloc` once compacted.

    `written_once` are the buffers in which no element is stored twice, so that a store which would
    have been skipped harms nothing. `min_blocks` is how many blocks must fit a multiprocessor.
    """

    name: str
    body: Body
    facts: Facts
    target: Target
    axes: Mapping[ThreadAxis, Axis] = field(default_factory=dict)
    written_once: frozenset[Buffer] = frozenset()
    min_blocks: int | None = None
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
    """What holds in each of the bodies of `stmt`."""
    if isinstance(stmt, If):
        otherwise = facts.assuming(negate(stmt.condition)) if stmt.otherwise else facts
        return [facts.assuming(stmt.condition), otherwise]
    if isinstance(stmt, Loop) and stmt.thread is None:
        return [facts.with_loop(stmt.var, stmt.extent)]
    return [facts] * len(bodies(stmt))


def map_bodies_with_facts(stmt: Stmt, facts: Facts, change: Callable[[Body, Facts], Body]) -> Stmt:
    inner = iter(facts_in(stmt, facts))
    return map_bodies(stmt, lambda body: change(body, next(inner)))


@dataclass(frozen=True, slots=True, eq=False)
class Touch:
    """An access in lowered code, with the statement that makes it and those around that, outermost first."""

    element: Load
    writes: bool
    stmt: Stmt
    path: tuple[Stmt, ...]
    facts: Facts

    @property
    def loops(self) -> list[Loop]:
        return [stmt for stmt in self.path if isinstance(stmt, Loop)]


def own_touches(stmt: Stmt, path: tuple[Stmt, ...], facts: Facts) -> Iterator[Touch]:
    """The accesses of `stmt` itself, reads first."""
    exprs = [expr for own in own_exprs(stmt) for expr in subexprs(own)]
    written = [expr.args[0] for expr in exprs if isinstance(expr, Call) and expr.op == "write_to"]
    for expr in exprs:
        if isinstance(expr, Load):
            yield Touch(expr, any(expr is target for target in written), stmt, path, facts)
    if isinstance(stmt, Store):
        yield Touch(Load(stmt.buffer, stmt.indices), True, stmt, path, facts)


def touches(body: Body, facts: Facts, path: tuple[Stmt, ...] = ()) -> Iterator[Touch]:
    """Every access in `body`, in program order."""
    for stmt in body:
        yield from own_touches(stmt, path, facts)
        for inner, inner_facts in zip(bodies(stmt), facts_in(stmt, facts), strict=True):
            yield from touches(inner, inner_facts, (*path, stmt))
