"""Turns buffer declarations into buffers and views."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from looprules.errors import ParseError
from looprules.tir.build import as_int
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Buffer, Expr, Load, Var
from looprules.tir.parser.expressions.constructs import BufferSpec
from looprules.tir.parser.expressions.interpreter import Interpreter
from looprules.tir.parser.expressions.values import (
    Region,
    Value,
    View,
    binary,
    describe,
    index_typed,
    integer,
    value,
)
from looprules.tir.parser.source import Refusal, Source
from looprules.tir.strides import strides_of
from looprules.tir.visit import loads

MAX_ELEMENTS = 2**63 - 1


@dataclass(eq=False)
class Handle:
    """A `T.handle` parameter, which `T.match_buffer` has yet to give a shape."""

    description = "a handle (give it a shape with T.match_buffer, and use the buffer that that gives)"
    node: ast.arg
    buffer: Buffer | None = None


def declared_shape(spec: BufferSpec, python: Interpreter) -> list[Value]:
    if spec.shape is None:
        raise Refusal(f"T.{spec.construct} needs a shape here")
    return [_read_extent(extent, python) if isinstance(extent, str) else extent for extent in spec.shape]


def _read_extent(text: str, python: Interpreter) -> Value:
    """An extent given as a string, in which a name that is no number yet is an int32 symbol."""
    try:
        source = Source(text)
        match source.tree.body:
            case [ast.Expr(value=expr)]:
                for name in _operand_names(expr):
                    if not _is_number(name, python):
                        python.scope.names[name] = Value(Var(name))
                return index_typed(Interpreter(source, python.scope, python.budget).eval(expr), "an extent")
    except ParseError as error:
        reason = str(error).partition("\n")[0].removeprefix("line 1: ")
        raise Refusal(f"cannot read the extent {describe(text)}: {reason}") from None
    raise Refusal(f"the extent {describe(text)} is not an expression")


def _operand_names(expr: ast.expr) -> list[str]:
    """The names that stand for numbers themselves, unlike `max` in `max(n, 1)` or `X` in `X.shape[0]`."""
    nodes = list(ast.walk(expr))
    heads = [node.func for node in nodes if isinstance(node, ast.Call)]
    heads += [node.value for node in nodes if isinstance(node, ast.Attribute | ast.Subscript)]
    return [node.id for node in nodes if isinstance(node, ast.Name) and node not in heads]


def _is_number(name: str, python: Interpreter) -> bool:
    """Anything else of that name around the function, such as a model `m`, cannot be what an extent means."""
    try:
        return isinstance(python.lookup(name), Value | int)
    except ParseError:
        return False


def make_buffer(name: str, spec: BufferSpec, shape: list[Expr]) -> Buffer:
    for extent in shape:
        if (as_int(extent) or 0) < 0:
            raise Refusal(f"`{name}` cannot have the negative extent {extent}")
    if math.prod(as_int(extent) or 1 for extent in shape) > MAX_ELEMENTS:
        raise Refusal(f"`{name}` has more elements than an int64 can count")
    if spec.strides and len(spec.strides) != len(shape):
        raise Refusal(f"`{name}` has rank {len(shape)}, but {len(spec.strides)} strides")
    return Buffer(name, tuple(shape), spec.dtype or DType.FLOAT32, spec.scope, spec.align)


def with_strides(
    buffer: Buffer, spec: BufferSpec, python: Interpreter, hoisted: Callable[[Expr], Expr]
) -> Buffer:
    given = (
        _read_extent(s, python) if isinstance(s, str) else index_typed(s, "a stride") for s in spec.strides
    )
    strides = tuple(hoisted(stride.expr) for stride in given)
    for stride in strides:
        if loads(stride) or (as_int(stride) or 0) < 0:
            raise Refusal(
                f"`{buffer.name}` cannot have the stride {stride}: it must load nothing, and not be negative"
            )
    pairs = zip(strides, strides_of(buffer), strict=False)
    is_dense = all(a == b or (as_int(a) is not None and as_int(a) == as_int(b)) for a, b in pairs)
    return buffer if is_dense else replace(buffer, strides=strides)


def make_view(name: str, spec: BufferSpec, python: Interpreter) -> View:
    """`T.match_buffer(X[i, 0:8], ...)`. No IR is made for it: its accesses become accesses of `X`."""
    match spec.source:
        case Region(view=whole, keys=keys):
            pass
        case View() as whole:
            keys = (slice(None),) * len(whole.extents)
        case Value(expr=Load() as load):
            whole, keys = View.of(load.buffer), tuple(map(Value, load.indices))
        case other:
            raise Refusal(f"T.match_buffer takes a handle or a region of a buffer, not {describe(other)}")
    if spec.dtype not in (None, whole.buffer.dtype):
        raise Refusal(f"a view of `{whole.name}` must be {whole.dtype} too, not {spec.dtype}")
    starts, lengths = zip(*map(_window, keys, whole.shape), strict=True) if keys else ((), ())
    sliced = [axis for axis, key in enumerate(keys) if isinstance(key, slice)]
    shape = [lengths[axis] for axis in sliced] if spec.shape is None else declared_shape(spec, python)
    # A view of lower rank leaves out the axes that are points, or else the leading ones.
    axes = sliced if len(sliced) == len(shape) else list(range(len(keys)))[max(len(keys) - len(shape), 0) :]
    extents = dict(zip(axes, shape, strict=False))
    pairs = [(as_int(extents.get(axis, value(1)).expr), as_int(n.expr)) for axis, n in enumerate(lengths)]
    if len(shape) > len(keys) or any(None not in pair and pair[0] != pair[1] for pair in pairs):
        raise Refusal(f"the shape of `{name}` is not that of the region of `{whole.name}` that it views")

    def place(indices: list[Value]) -> list[Value]:
        offsets = dict(zip(axes, indices, strict=True))
        return whole.place([binary("+", start, offsets.get(axis, 0)) for axis, start in enumerate(starts)])

    return View(name, whole.buffer, tuple(extent.expr for extent in shape), place)


def _window(key: object, extent: Value) -> tuple[Value, Value]:
    """The start and length of one axis of a region."""
    if not isinstance(key, slice):
        return integer(key, "an index"), value(1)
    if key.step is not None:
        raise Refusal("a slice with a step is not supported")
    start = integer(0 if key.start is None else key.start, "an index")
    return start, binary("-", extent if key.stop is None else integer(key.stop, "an index"), start)
