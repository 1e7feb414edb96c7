"""The IR. A function means its sequential execution: bindings, scopes and annotations never change values.

Variables and buffers are equal only to themselves; every other node compares by its fields.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypeVar

from looprules.errors import Error, UnknownNameError
from looprules.tir.attrs import Attrs
from looprules.tir.dtypes import DType
from looprules.tir.operators import Operators, Summary

# fmt: off
BinaryOp: TypeAlias = Literal[
    "+", "-", "*", "/", "//", "%", "truncdiv", "truncmod", "min", "max",
    "<<", ">>", "&", "|", "^", "and", "or", "<", "<=", ">", ">=", "==", "!=",
]
ThreadAxis: TypeAlias = Literal[
    "blockIdx.x", "blockIdx.y", "blockIdx.z", "clusterRank", "threadIdx.x", "threadIdx.y", "threadIdx.z",
]
# fmt: on
LoopKind: TypeAlias = Literal["serial", "parallel", "unroll", "vectorized", "thread_binding"]
IterKind: TypeAlias = Literal["spatial", "reduce", "opaque"]
Scope: TypeAlias = Literal["global", "shared", "local"]

COMPARISONS = frozenset({"<", "<=", ">", ">=", "==", "!="})
DIVISIONS = frozenset({"//", "%", "truncdiv", "truncmod"})
GRID_AXES: tuple[ThreadAxis, ...] = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
BLOCK_AXES: tuple[ThreadAxis, ...] = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
DEFAULT_ALIGN = 16

Tree = TypeVar("Tree", bound=Operators)
_PURE_TYPES = frozenset({DType.BOOL, DType.INT32, DType.INT64})
_set = object.__setattr__


def _summarised_when_unpickled(kind: type[Tree]) -> type[Tree]:
    """A pickle holds an expression's fields alone."""
    set_fields = kind.__setstate__  # type: ignore[attr-defined]

    def restore(self: Any, state: object) -> None:
        set_fields(self, state)
        self.__post_init__()

    kind.__setstate__ = restore  # type: ignore[attr-defined]
    return kind


@dataclass(frozen=True, slots=True, eq=False)
class Buffer:
    """An array whose first element lies at a multiple of `align` bytes.

    It is dense and row-major unless it has `strides`, in elements. A temporary's may only pad its rows.
    """

    name: str
    shape: tuple[Expr, ...]
    dtype: DType
    scope: Scope = "global"
    align: int = DEFAULT_ALIGN
    strides: tuple[Expr, ...] = ()


# A pickle holds the fields in order, and those of version 1 end before `strides`.
Buffer.__setstate__ = lambda self, state: self.__init__(*state)  # type: ignore[attr-defined]


@_summarised_when_unpickled
@dataclass(frozen=True, slots=True, eq=False)
class Var(Operators):
    """A size, scalar parameter, loop variable, block iterator or local. `name` is a hint for printing."""

    name: str
    dtype: DType = DType.INT32

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __post_init__(self) -> None:
        _set(self, "summary", Summary(id(self), (), self.dtype in _PURE_TYPES))
        self.summary.variables = (self,)


@_summarised_when_unpickled
@dataclass(frozen=True, slots=True, eq=False)
class Const(Operators):
    """A literal, already rounded to `dtype`. NaN equals NaN here, and 0.0 differs from -0.0."""

    value: int | float
    dtype: DType

    def __post_init__(self) -> None:
        label = self.dtype, repr(self.value) if self.dtype.is_float else self.value
        _set(self, "summary", Summary(label, (), self.dtype in _PURE_TYPES))


@_summarised_when_unpickled
@dataclass(frozen=True, slots=True, eq=False)
class Load(Operators):
    buffer: Buffer
    indices: tuple[Expr, ...]

    def __post_init__(self) -> None:
        _set(self, "summary", Summary(self.buffer, self.indices, False))
        self.summary.loads = None

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype


@_summarised_when_unpickled
@dataclass(frozen=True, slots=True, eq=False)
class Binary(Operators):
    """Both operands have one type. `//` and `%` round down; `and` and `or` skip `b` when `a` decides."""

    op: BinaryOp
    a: Expr
    b: Expr
    dtype: DType = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        _set(self, "dtype", DType.BOOL if self.op in COMPARISONS else self.a.dtype)
        _set(self, "summary", Summary(self.op, (self.a, self.b), True, self.op))


@_summarised_when_unpickled
@dataclass(frozen=True, slots=True, eq=False)
class Cast(Operators):
    dtype: DType
    value: Expr

    def __post_init__(self) -> None:
        _set(self, "summary", Summary(self.dtype, (self.value,), self.dtype in _PURE_TYPES))


@_summarised_when_unpickled
@dataclass(frozen=True, slots=True, eq=False)
class Select(Operators):
    """Evaluates only the arm that `condition` chooses."""

    condition: Expr
    then: Expr
    otherwise: Expr

    def __post_init__(self) -> None:
        _set(self, "summary", Summary(None, (self.condition, self.then, self.otherwise), True))

    @property
    def dtype(self) -> DType:
        return self.then.dtype


@_summarised_when_unpickled
@dataclass(frozen=True, slots=True, eq=False)
class Call(Operators):
    """A function of `tir.functions`, or in a lowered kernel a device helper."""

    op: str
    args: tuple[Expr, ...]
    dtype: DType

    def __post_init__(self) -> None:
        _set(self, "summary", Summary((self.op, self.dtype), self.args, self.op == "not", self.op))


Expr: TypeAlias = Var | Const | Load | Binary | Cast | Select | Call

TRUE = Const(1, DType.BOOL)
FALSE = Const(0, DType.BOOL)


@dataclass(frozen=True, slots=True)
class Store:
    """`value` has the buffer's type."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr

    @property
    def target(self) -> Load:
        """The element that it writes."""
        return Load(self.buffer, self.indices)


@dataclass(frozen=True, slots=True)
class Let:
    """Names the present value of `value` for the statements after this one in the same body."""

    var: Var
    value: Expr


@dataclass(frozen=True, slots=True)
class Alloc:
    """Makes a fresh, uninitialised buffer for the statements after this one in the same body."""

    buffer: Buffer


@dataclass(frozen=True, slots=True)
class Loop:
    """Runs `body` for each `var` in `range(extent)`. `thread` is set when `kind` is "thread_binding"."""

    var: Var
    extent: Expr
    body: Body
    kind: LoopKind = "serial"
    thread: ThreadAxis | None = None
    annotations: Attrs = field(default_factory=Attrs)


@dataclass(frozen=True, slots=True)
class If:
    condition: Expr
    then: Body
    otherwise: Body = ()


@dataclass(frozen=True, slots=True)
class While:
    condition: Expr
    body: Body


@dataclass(frozen=True, slots=True)
class Assert:
    """Stops the program unless `condition` holds."""

    condition: Expr
    message: str = ""


@dataclass(frozen=True, slots=True)
class Effect:
    """A device helper called for what it does, such as a barrier. Only lowered kernels hold these."""

    call: Call


@dataclass(frozen=True, slots=True)
class BlockIter:
    """An iterator that claims to range over `range(extent)` and takes `value` in each instance."""

    var: Var
    kind: IterKind
    extent: Expr
    value: Expr


@dataclass(frozen=True, slots=True)
class Block:
    """A named computation, run where `predicate` (over loop variables) holds.

    `init` runs before `body` in each instance whose reduce iterators are all 0, and once for each
    spatial point if the reduction is empty.
    """

    name: str
    iters: tuple[BlockIter, ...]
    body: Body
    init: Body = ()
    predicate: Expr = TRUE
    annotations: Attrs = field(default_factory=Attrs)

    @property
    def ranges(self) -> dict[Var, Expr]:
        return {it.var: it.extent for it in self.iters}

    @property
    def bindings(self) -> dict[Var, Expr]:
        return {it.var: it.value for it in self.iters}


Stmt: TypeAlias = Store | Let | Alloc | Loop | If | While | Assert | Effect | Block
Body: TypeAlias = tuple[Stmt, ...]


@dataclass(frozen=True, slots=True, repr=False)
class PrimFunc:
    """A function over buffers and scalars. Once scheduled, each top-level statement is one launch.

    `temps` live for the whole call. `assumptions` are about sizes and scalars, and each call checks them.
    """

    name: str
    params: tuple[Buffer | Var, ...]
    body: Body
    temps: tuple[Buffer, ...] = ()
    assumptions: tuple[Expr, ...] = ()
    attrs: Attrs = field(default_factory=Attrs)

    @property
    def is_scheduled(self) -> bool:
        return bool(self.attrs.get("tir.is_scheduled"))

    def script(self) -> str:
        """TVMScript that parses back to an equal function."""
        from looprules.tir.printer import print_func

        return print_func(self)

    __repr__ = script


class IRModule(Mapping[str, PrimFunc]):
    """Functions by name."""

    def __init__(self, functions: Mapping[str, PrimFunc]) -> None:
        if not isinstance(functions, Mapping) or not all(isinstance(f, PrimFunc) for f in functions.values()):
            raise Error('an IRModule takes a dict from names to prim funcs, as in IRModule({"main": func})')
        self._functions = dict(functions)

    def __getitem__(self, name: str) -> PrimFunc:
        if name not in self._functions:
            raise UnknownNameError(f"the module has no function {name!r}, only {list(self)}")
        return self._functions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._functions)

    def __len__(self) -> int:
        return len(self._functions)

    def script(self) -> str:
        """TVMScript that parses back to an equal module."""
        from looprules.tir.printer import print_module

        return print_module(self)

    __repr__ = script
