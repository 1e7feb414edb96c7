"""A function as equations, each of which defines every element of one tensor, once.

An equation may read earlier steps of itself or of later equations: that is a recurrence.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from looprules.analysis.arith.facts import Facts
from looprules.analysis.patterns.reducer import Kind
from looprules.errors import GradientError
from looprules.tir.build import as_int, binary, cast, index
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Body, Buffer, Expr, Load, Var
from looprules.tir.visit import loads, map_exprs, map_operands, own_exprs, statements


@dataclass(frozen=True)
class Fold:
    """For each iteration of `loops` where `guard` holds, an element is combined with `term` by `kind`.

    With no `kind` it takes the term. `at` gives the element along the axes that are scattered to, and the rest may
    not use those. With a `position`, the tensor holds that for the term which wins, and starts from -1.
    """

    kind: Kind | None
    loops: Mapping[Var, Expr]
    guard: Expr
    term: Expr
    at: Mapping[Var, Expr] = field(default_factory=dict)
    position: Expr | None = None


@dataclass(frozen=True)
class Verbatim:
    """Statements that run as written, in each iteration of the scope, and also write `scratch`.

    `why` says what keeps them from being taken apart.
    """

    body: Body
    scratch: tuple[Buffer, ...]
    why: str


@dataclass(frozen=True)
class Equation:
    """`buffer[axes]` is `value`, and then what `update` makes of it. `block` names the source.

    The first axes are the iterations of the source's loops `scope`, which a recurrence runs in order, or in
    reverse if it `is_adjoint`.
    """

    buffer: Buffer
    axes: tuple[Var, ...]
    value: Expr
    update: Fold | Verbatim | None = None
    block: str = ""
    scope: tuple[Var, ...] = ()
    is_adjoint: bool = False

    @property
    def element(self) -> Load:
        return Load(self.buffer, self.axes)

    @property
    def ranges(self) -> dict[Var, Expr]:
        return dict(zip(self.axes, self.buffer.shape, strict=True))

    @property
    def fold(self) -> Fold | None:
        return self.update if isinstance(self.update, Fold) else None

    @property
    def iterations(self) -> dict[Var, Expr]:
        """The loops that its fold runs in."""
        if self.fold is None:
            return self.ranges
        return {**{axis: n for axis, n in self.ranges.items() if axis not in self.fold.at}, **self.fold.loops}

    @property
    def exprs(self) -> list[Expr]:
        match self.update:
            case Fold(_, loops, guard, term, at):
                return [self.value, *loops.values(), guard, term, *at.values()]
            case Verbatim(body):
                return [expr for stmt in statements(body) for expr in own_exprs(stmt)]
        return [self.value]

    @cached_property
    def loads(self) -> list[Load]:
        own = (self.buffer, *self.update.scratch) if isinstance(self.update, Verbatim) else ()
        return [load for expr in self.exprs for load in loads(expr) if load.buffer not in own]

    @cached_property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(load.buffer for load in self.loads))

    def map(self, change: Callable[[Expr], Expr]) -> Equation:
        update = self.update
        if isinstance(update, Fold):
            loops, at = ({var: change(e) for var, e in part.items()} for part in (update.loops, update.at))
            update = replace(update, loops=loops, guard=change(update.guard), term=change(update.term), at=at)
        elif update is not None:
            update = replace(update, body=map_exprs(update.body, change))
        return replace(self, value=change(self.value), update=update)

    def at(self, indices: Sequence[Expr]) -> Expr:
        return instantiate(self.value, dict(zip(self.axes, indices, strict=True)))

    def refusal(self, why: str) -> GradientError:
        return GradientError(f"cannot differentiate block `{self.block}`: {why}")


def instantiate(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    """Like `substitute`, but a whole subscript keeps the type of its replacement."""
    if isinstance(expr, Var):
        return cast(expr.dtype, values.get(expr, expr))
    if values.keys().isdisjoint(expr.summary.variables):
        return expr
    if isinstance(expr, Load):
        new = (values.get(i, i) if isinstance(i, Var) else instantiate(i, values) for i in expr.indices)
        return Load(expr.buffer, tuple(new))
    return map_operands(expr, lambda operand: instantiate(operand, values))


def plain_extent(extent: Expr) -> Expr:
    """A constant in int32, if it fits."""
    constant = as_int(extent)
    return extent if constant is None else index(constant)


def new_axes(shape: Iterable[Expr]) -> tuple[Var, ...]:
    return tuple(Var(f"v{n}", plain_extent(extent).dtype) for n, extent in enumerate(shape))


def new_tensor(name: str, extents: Iterable[Expr], dtype: DType, facts: Facts) -> Buffer:
    """A loop may have a negative extent, and a buffer may not."""
    shape = (plain_extent(n) if facts.prove(n >= 0) else binary("max", n, 0) for n in extents)
    return Buffer(name, tuple(shape), dtype)


def needed(equations: Sequence[Equation], roots: Collection[Buffer]) -> list[Equation]:
    """The equations of `roots`, and of all that those read."""
    by_buffer = {equation.buffer: equation for equation in equations}
    seen, waiting = set(roots), list(roots)
    while waiting:
        if equation := by_buffer.get(waiting.pop()):
            waiting += (new := [buffer for buffer in equation.reads if buffer not in seen])
            seen.update(new)
    return [equation for equation in equations if equation.buffer in seen]


def components(equations: Sequence[Equation]) -> list[list[Equation]]:
    """The strongly connected components, each after those that it reads. Their equations keep their order."""
    number = {equation.buffer: n for n, equation in enumerate(equations)}
    reads = [[number[buffer] for buffer in equation.reads if buffer in number] for equation in equations]
    # Gabow's path-based algorithm, with a stack of its own, since a function may have thousands of blocks.
    found: list[list[Equation]] = []
    depth: dict[int, int] = {}
    done: set[int] = set()
    path: list[int] = []
    roots: list[int] = []
    walk = [(-1, iter(range(len(equations))))]
    while walk:
        node, rest = walk[-1]
        if (following := next(rest, None)) is None:
            walk.pop()
            if walk and roots[-1] == depth[node]:
                members = sorted(path[roots.pop() :])
                del path[-len(members) :]
                done.update(members)
                found.append([equations[n] for n in members])
        elif following not in depth:
            roots.append(depth.setdefault(following, len(path)))
            path.append(following)
            walk.append((following, iter(reads[following])))
        elif following not in done:
            while roots[-1] > depth[following]:
                roots.pop()
    return found


def is_recurrence(component: Sequence[Equation]) -> bool:
    return len(component) > 1 or component[0].buffer in component[0].reads
