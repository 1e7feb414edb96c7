"""Everything that `=` means: a store, a local, a symbol, a buffer, a block iterator or a constant."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import replace

from looprules.tir.dtypes import DType
from looprules.tir.literals import NamedInt
from looprules.tir.nodes import Alloc, Buffer, Const, Let, Store, Var
from looprules.tir.parser.expressions.builder import buffer_store
from looprules.tir.parser.expressions.constructs import Axis, BufferSpec, ForwardBuffer, LetType
from looprules.tir.parser.expressions.interpreter import construct_name
from looprules.tir.parser.expressions.intrinsics import ScalarType
from looprules.tir.parser.expressions.values import Alias, Value, View, cast, value
from looprules.tir.parser.function.buffers import Handle, declared_shape, make_buffer, make_view, with_strides
from looprules.tir.parser.function.drafts import BodyDraft
from looprules.tir.parser.scope import Mutable
from looprules.tir.parser.source import Refusal
from looprules.tir.strides import PITCH_MULTIPLES, padded_strides
from looprules.tir.visit import loads, variables

# A larger expression stays a local, so that a chain of them does not grow exponentially.
MAX_ALIAS_SIZE = 64


def assign(body: BodyDraft, targets: Sequence[ast.expr], thing: object) -> None:
    pairs = [pair for target in targets for pair in body.python.unpack(target, thing)]
    if len(pairs) > 1 and any(_overwrites(body, target) for target, _ in pairs):
        # As in Python, `A[i], A[j] = A[j], A[i]` reads both before it writes either.
        pairs = [(target, snapshot(body, "value", part)) for target, part in pairs]
    for target, part in pairs:
        match target:
            case ast.Subscript():
                _store(body, target, part)
            case ast.Name():
                _define(body, target, part)
            case _:
                raise Refusal(f"{construct_name(target)} is not supported in a prim func")


def declare(body: BodyDraft, node: ast.AnnAssign) -> None:
    """`x: T.float32 = e`, which always makes a new local."""
    annotation = annotated_type(body.python.eval(node.annotation))
    if not isinstance(node.target, ast.Name):
        raise Refusal("only a name can have a type annotation")
    if node.value is None:
        if not isinstance(annotation, ScalarType):
            raise Refusal(f"`{node.target.id}` needs a value")
        _allocate_scalar(body, node.target.id, annotation.dtype, is_annotated=True)
        return
    thing = body.python.eval(node.value)
    if not isinstance(annotation, ScalarType | LetType) or isinstance(thing, Axis | Alias):
        _define(body, node.target, thing)
        return
    initial = cast(annotation, thing) if isinstance(annotation, ScalarType) else value(thing)
    _local(body, node.target, initial, is_annotated=True)


def annotated_type(annotation: object) -> object:
    """`T.int64()` is read as `T.int64`."""
    match annotation:
        case Value(expr=Var(name="", dtype=dtype)):
            return ScalarType(dtype)
    return annotation


def snapshot(body: BodyDraft, name: str, thing: object) -> object:
    """`thing` as it is now, whatever is stored later."""
    if not isinstance(thing, Value):
        return thing
    body.python.budget.spend(thing.size)
    return _let(body, name, thing) if loads(thing.expr) else thing


def _overwrites(body: BodyDraft, target: ast.expr) -> bool:
    return not isinstance(target, ast.Name) or isinstance(body.python.scope.get(target.id), Mutable)


def _store(body: BodyDraft, target: ast.Subscript, thing: object) -> None:
    try:
        buffer_store(body.python.eval(target.value), thing, body.python.eval(target.slice))
    except Refusal as error:
        raise body.python.source.error(target, str(error)) from None


def _define(body: BodyDraft, target: ast.Name, thing: object) -> None:
    name, names = target.id, body.python.scope.names
    match thing:
        case Alias():
            names[name] = thing.target
        case Axis():
            names[name] = _iterator(body, name, thing)
        case BufferSpec(construct="Buffer"):
            names[name] = ForwardBuffer()
        case BufferSpec():
            names[name] = _buffer(body, name, thing)
        case Value(expr=Var(name="", dtype=dtype)):
            names[name] = Value(Var(name, dtype))
        case Value() | int() | float():
            _scalar(body, target, thing)
        case tuple() | list():
            names[name] = type(thing)(
                _iterator(body, f"{name}{i}", part) if isinstance(part, Axis) else snapshot(body, name, part)
                for i, part in enumerate(thing)
            )
        case _:
            names[name] = thing


def _scalar(body: BodyDraft, target: ast.Name, thing: Value | int | float) -> None:
    scope = body.python.scope
    known = scope.get(target.id)
    if isinstance(known, Mutable):
        old, new = known.buffer.dtype, value(thing).expr.dtype
        # Before 2026 a second assignment made a new variable, which could have another type.
        is_new = target.id in scope.names and isinstance(thing, Value) and new is not old
        if is_new and not known.is_annotated and not body.python.is_2026:
            _local(body, target, value(thing), is_annotated=False, is_mutable=True)
            return
        is_narrower = isinstance(thing, Value) and new.bits == 64 > old.bits and bool(loads(thing.expr))
        if (is_narrower or (new.is_float and not old.is_float)) and not known.is_annotated:
            raise Refusal(
                f"`{target.id}` has the type {old} of its first value, and would truncate this {new}: "
                f"declare it as `{target.id}: T.{new} = ...`"
            )
        body.emit(Store(known.buffer, (), cast(old, thing).expr))
    elif target not in body.function.reassigned and _is_constant(body, thing):
        scope.names[target.id] = NamedInt(thing) if type(thing) is int else thing
    else:
        _local(body, target, value(thing), is_annotated=False)


def _is_constant(body: BodyDraft, thing: Value | int | float) -> bool:
    """Whether `thing` is the same throughout a call, so that shapes and extents can hold it as it is."""
    if not isinstance(thing, Value) or isinstance(thing.expr, Const):
        return True
    if not body.is_top_level or thing.size > MAX_ALIAS_SIZE:
        return False
    return not loads(thing.expr) and not any(var in body.definitions for var in variables(thing.expr))


def _local(
    body: BodyDraft, target: ast.Name, initial: Value, is_annotated: bool, is_mutable: bool = False
) -> None:
    if is_mutable or target in body.function.reassigned:
        buffer = _allocate_scalar(body, target.id, initial.expr.dtype, is_annotated)
        body.emit(Store(buffer, (), initial.expr))
    else:
        body.python.scope.names[target.id] = _let(body, target.id, initial)


def _let(body: BodyDraft, name: str, initial: Value) -> Value:
    var = Var(name, initial.expr.dtype)
    body.emit(Let(var, initial.expr))
    return Value(var)


def _allocate_scalar(body: BodyDraft, name: str, dtype: DType, is_annotated: bool) -> Buffer:
    buffer = Buffer(name, (), dtype, "local")
    body.emit(Alloc(buffer))
    body.python.scope.names[name] = Mutable(buffer, is_annotated)
    return buffer


def _iterator(body: BodyDraft, name: str, axis: Axis) -> Value:
    block = body.enclosing_block("T.axis")
    domain = axis.domain and (
        Value(body.hoisted(axis.domain[0].expr)),
        Value(body.hoisted(axis.domain[1].expr)),
    )
    axis = replace(axis, domain=domain, binding=Value(body.hoisted(axis.binding.expr)))
    iterator, meaning = body.function.ranges.iterator(name, axis)
    block.iters.append(iterator)
    body.definitions[iterator.var] = iterator.value
    return Value(meaning)


def _buffer(body: BodyDraft, name: str, spec: BufferSpec) -> View:
    if spec.construct == "match_buffer" and not isinstance(spec.source, Handle):
        return make_view(name, spec, body.python)
    shape = [extent.expr for extent in declared_shape(spec, body.python)]
    outer = [body.hoisted(extent) for extent in shape] if body.is_top_level else []
    lasts_whole_call = body.is_top_level and not any(map(loads, outer))
    buffer = make_buffer(name, spec, outer if lasts_whole_call else shape)
    if isinstance(spec.source, Handle):
        if not lasts_whole_call:
            raise Refusal(
                "a parameter is matched at the top of the function, with a shape that loads nothing"
            )
        if spec.source.buffer is not None:
            raise Refusal(f"`{spec.source.node.arg}` is already matched to `{spec.source.buffer.name}`")
        spec.source.buffer = buffer = with_strides(buffer, spec, body.python, body.hoisted)
    elif lasts_whole_call and spec.construct == "alloc_buffer":
        # Only padded rows are kept. Other strides could make elements overlap, and nobody sees a temporary.
        if spec.strides and buffer.scope == "global":
            padded = with_strides(buffer, spec, body.python, body.hoisted)
            if any(padded.strides == padded_strides(buffer.shape, n) for n in PITCH_MULTIPLES):
                buffer = padded
        body.function.temps.append(buffer)
    else:
        body.emit(Alloc(buffer))
    return View.of(buffer)
