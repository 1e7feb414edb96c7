"""The `T.` names that make statements. Each only describes what is asked for; the parser builds it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import get_args

from looprules.tir.attrs import Attrs, AttrValue
from looprules.tir.dtypes import DType
from looprules.tir.limits import MAX_RANK
from looprules.tir.literals import NamedInt, Number
from looprules.tir.nodes import DEFAULT_ALIGN, Const, IterKind, LoopKind, Scope, ThreadAxis
from looprules.tir.parser.expressions.values import (
    Region,
    Value,
    View,
    condition,
    describe,
    dtype_of,
    index_typed,
    operand,
    static_int,
)
from looprules.tir.parser.source import Refusal

SCOPES: dict[str, Scope] = {"": "global", "shared.dyn": "shared", **{s: s for s in get_args(Scope)}}
THREAD_AXES: dict[str, ThreadAxis] = {axis: axis for axis in get_args(ThreadAxis)}
REMAP_KINDS: dict[str, IterKind] = {"S": "spatial", "R": "reduce"}


@dataclass(frozen=True, eq=False)
class Range:
    description = "a loop range"
    start: Value
    stop: Value
    step: Value
    kind: LoopKind = "serial"
    thread: ThreadAxis | None = None
    annotations: Attrs = field(default_factory=Attrs)
    dtype: DType | None = None


@dataclass(frozen=True, eq=False)
class Grid:
    description = "a `T.grid`"
    ranges: tuple[Range, ...]


@dataclass(frozen=True, eq=False)
class Axis:
    """A block iterator. Without a `domain`, it has that of the loop that it is bound to."""

    description = "a block iterator"
    kind: IterKind
    domain: tuple[Value, Value] | None
    binding: Value
    dtype: DType | None = None


@dataclass(frozen=True, eq=False)
class BufferSpec:
    """A buffer that has no name yet. A string in `shape` is an expression that is still to be read."""

    description = "a buffer declaration"
    construct: str
    shape: tuple[Value | str, ...] | None
    dtype: DType | None
    scope: Scope
    align: int
    strides: tuple[object, ...]
    source: object = None


@dataclass(frozen=True, eq=False)
class BlockStart:
    description = "`T.block(...)`, which belongs in a `with`"
    name: str


@dataclass(frozen=True, eq=False)
class EnvThread:
    description = "a `T.env_thread`, which has no value until `T.launch_thread` is given it"
    axis: object


@dataclass(frozen=True, eq=False)
class Launch:
    """A thread loop around the body of its `with`, or else around the statements that follow it."""

    description = "`T.launch_thread(...)`, which belongs in a `with` or a statement of its own"
    loop: Range
    thread: EnvThread | None


class ForwardBuffer:
    """TVM prints `B = T.Buffer(...)` where `T.reads` names a temporary before the line that makes it."""

    description = "a `T.Buffer`, which is for parameters (make a temporary with T.alloc_buffer)"


class Hint:
    description = "`T.attr(...)`"


class Barrier:
    description = "a barrier"


class InitStart:
    description = "`T.init()`, which belongs in a `with`"


@dataclass(frozen=True, eq=False)
class Where:
    description = "`T.where(...)`, which is a block's predicate"
    condition: Value


@dataclass(frozen=True, eq=False)
class Assume:
    description = "`T.assume(...)`"
    condition: Value


@dataclass(frozen=True, eq=False)
class Annotate:
    description = "a set of attributes"
    on_block: bool
    attrs: Attrs


class HandleType:
    description = "`T.handle`"

    def __call__(self, dtype: object = None, storage_scope: object = None) -> HandleType:
        return self


class LetType:
    """`T.let`, which takes its type from the value, and `T.let[T.float32]`."""

    description = "`T.let`"

    def __getitem__(self, scalar_type: object) -> object:
        return scalar_type


class BufferType:
    """`T.Buffer(shape, dtype)` and `T.Buffer[shape, dtype]`."""

    description = "`T.Buffer` without a shape"

    def __call__(self, shape: object, dtype: object = None, **options: object) -> BufferSpec:
        return _buffer("Buffer", shape, dtype, **options)

    def __getitem__(self, key: object) -> BufferSpec:
        has_dtype = isinstance(key, tuple) and len(key) == 2 and isinstance(key[1], str)
        return self(*key) if isinstance(key, tuple) and has_dtype else self(key)


def _buffer(
    construct: str,
    shape: object,
    dtype: object,
    source: object = None,
    /,
    *,
    scope: object = "global",
    align: object = 0,
    strides: object = (),
    elem_offset: object = None,
    offset_factor: object = None,
    layout: object = None,
    **others: object,
) -> BufferSpec:
    for name in others:
        raise Refusal(f"T.{construct}'s `{name}=` is not supported")
    if layout not in (None, "default"):
        raise Refusal(f"T.{construct}'s `layout=` is not supported: buffers are row-major")
    if not isinstance(scope, str) or scope not in SCOPES:
        raise Refusal(f"the scope {describe(scope)} is not supported: use global, shared or local")
    offset = operand(0 if elem_offset is None else elem_offset)
    if isinstance(offset, Number | Const) and static_int(offset, "`elem_offset`"):
        raise Refusal("a constant `elem_offset` is not supported: pass a slice of the array")
    alignment = static_int(align, "`align`")
    if alignment > 0 and alignment & (alignment - 1):
        raise Refusal(f"`align` must be a power of two, not {alignment}")
    extents = None
    if shape is not None or source is None:
        extents = tuple(x if isinstance(x, str) else index_typed(x, "an extent") for x in _items(shape))
        if len(extents) > MAX_RANK:
            raise Refusal(f"a buffer of rank {len(extents)} is over the limit of {MAX_RANK}")
    return BufferSpec(
        construct,
        extents,
        None if dtype is None else dtype_of(dtype),
        SCOPES[scope],
        alignment if alignment > 0 else DEFAULT_ALIGN,
        () if strides is None else _items(strides),
        source,
    )


def _items(thing: object) -> tuple[object, ...]:
    return tuple(thing) if isinstance(thing, tuple | list) else (thing,)


def _allocator(construct: str, **fixed: object) -> Callable[..., BufferSpec]:
    return lambda shape, dtype=None, **options: _buffer(construct, shape, dtype, **fixed, **options)


def _match_buffer(param: object, shape: object = None, dtype: object = None, **options: object) -> BufferSpec:
    return _buffer("match_buffer", shape, dtype, param, **options)


def _variable_type(dtype: object) -> DType | None:
    if dtype is not None and not dtype_of(dtype).is_index:
        raise Refusal(f"a loop variable or iterator is an int32 or an int64, not a {dtype_of(dtype)}")
    return None if dtype is None else dtype_of(dtype)


def _loop(kind: LoopKind, thread: ThreadAxis | None = None) -> Callable[..., Range]:
    def loop(
        start: object,
        stop: object = None,
        step: object = None,
        *,
        annotations: object = None,
        dtype: object = None,
    ) -> Range:
        bounds = (*((0, start) if stop is None else (start, stop)), 1 if step is None else step)
        start, stop, step = (index_typed(bound, "a loop's bound") for bound in bounds)
        return Range(start, stop, step, kind, thread, attrs_of(annotations or {}), _variable_type(dtype))

    return loop


serial = _loop("serial")


def _thread_binding(start: object, stop: object = None, thread: object = None, **options: object) -> Range:
    if thread is None and isinstance(stop, str):
        stop, thread = None, stop
    if isinstance(thread, str) and thread.partition(".")[0] == "vthread":
        return serial(start, stop, **options)
    if not isinstance(thread, str) or thread not in THREAD_AXES:
        raise Refusal(f"{describe(thread)} is not a thread axis: use one of {', '.join(THREAD_AXES)}")
    return _loop("thread_binding", THREAD_AXES[thread])(start, stop, **options)


def _launch_thread(thread: object, extent: object) -> Launch:
    if isinstance(thread, EnvThread):
        return Launch(_thread_binding(extent, thread=thread.axis), thread)
    return Launch(_thread_binding(extent, thread=thread), None)


def _grid(*extents: object) -> Grid:
    return Grid(tuple(serial(*_items(extent)) for extent in extents))


def _axis(kind: IterKind) -> Callable[..., Axis]:
    def axis(dom: object, binding: object, dtype: object = None) -> Axis:
        bounds = serial(*_items(dom)[:2])
        value = index_typed(binding, "an iterator's binding")
        return Axis(kind, (bounds.start, bounds.stop), value, _variable_type(dtype))

    return axis


def _remap(kinds: object, bindings: object, dtype: object = None) -> Axis | tuple[Axis, ...]:
    loops = _items(bindings)
    if not isinstance(kinds, str) or set(kinds) - set(REMAP_KINDS):
        raise Refusal(f"T.axis.remap takes a string of S (spatial) and R (reduce), not {describe(kinds)}")
    if len(kinds) != len(loops):
        raise Refusal(f"T.axis.remap has {len(kinds)} kinds for {len(loops)} loops")
    axes = tuple(
        Axis(REMAP_KINDS[kind], None, index_typed(loop, "an iterator's binding"))
        for kind, loop in zip(kinds, loops, strict=True)
    )
    return axes[0] if len(axes) == 1 else axes


def _block(name: object = "", no_realize: object = False) -> BlockStart:
    if not isinstance(name, str):
        raise Refusal(f"a block's name must be a string, not {describe(name)}")
    return BlockStart(name)


def _where(predicate: object, *arms: object) -> Where:
    if arms:
        raise Refusal("T.where is a block's predicate: to choose between values, use T.if_then_else")
    return Where(condition(predicate))


def regions(*accessed: object) -> None:
    """`T.reads` and `T.writes`. Analysis works out what a block touches from its body."""


def _hint(*args: object) -> Hint:
    """`T.attr({key: value})` or `T.attr(node, key, value)`. Rules choose their own hints."""
    keys = args[0] if len(args) == 1 and isinstance(args[0], dict) else args[1:2]
    if keys and all(isinstance(key, str) and key.startswith(("pragma_", "hand_threaded")) for key in keys):
        return Hint()
    raise Refusal(
        "only hints such as `pragma_...` are supported: use T.block_attr, or a loop's `annotations=`"
    )


def attrs_of(items: object) -> Attrs:
    if not isinstance(items, dict) or not all(isinstance(key, str) for key in items):
        raise Refusal(f"attributes must be a dict with strings for keys, not {describe(items)}")
    keys = (f"tir.{key[5:]}" if key.startswith("tirx.") else key for key in items)
    pairs = zip(keys, items.values(), strict=True)
    return Attrs({key: _attr(x) for key, x in pairs if x is not None and not _mentions_the_function(x)})


def _mentions_the_function(thing: object) -> bool:
    """A hint about a buffer or a size is for one of TVM's passes, and no hint changes a value."""
    if isinstance(thing, tuple | list):
        return any(map(_mentions_the_function, thing))
    return isinstance(thing, View | Region) or (
        isinstance(thing, Value) and not isinstance(thing.expr, Const)
    )


def _attr(thing: object) -> AttrValue:
    match thing:
        case str() | Attrs():
            return thing
        case tuple() | list():
            return tuple(map(_attr, thing))
        case dict():
            return attrs_of(thing)
    x = operand(thing)
    if isinstance(x, Const):
        return bool(x.value) if x.dtype is DType.BOOL else x.value
    if not isinstance(x, Number):
        raise Refusal(f"an attribute must be a constant, not {describe(thing)}")
    return int(x) if isinstance(x, NamedInt) else x


AXES: dict[str, object] = {
    "spatial": _axis("spatial"),
    "S": _axis("spatial"),
    "reduce": _axis("reduce"),
    "R": _axis("reduce"),
    "opaque": _axis("opaque"),
    "scan": _axis("opaque"),
    "remap": _remap,
}

CONSTRUCTS: dict[str, object] = {
    "handle": HandleType(),
    "let": LetType(),
    "Buffer": BufferType(),
    "match_buffer": _match_buffer,
    "alloc_buffer": _allocator("alloc_buffer"),
    "sblock_alloc_buffer": _allocator("alloc_buffer"),
    "alloc_local": _allocator("alloc_buffer", scope="local"),
    "alloc_shared": _allocator("alloc_buffer", scope="shared"),
    "decl_buffer": _allocator("decl_buffer"),
    "serial": serial,
    "parallel": _loop("parallel"),
    "vectorized": _loop("vectorized"),
    "unroll": _loop("unroll"),
    "thread_binding": _thread_binding,
    "launch_thread": _launch_thread,
    "env_thread": lambda thread_tag, dtype=None: EnvThread(thread_tag),
    "tvm_storage_sync": lambda *scope, dtype=None: Barrier(),
    "grid": _grid,
    "block": _block,
    "sblock": _block,
    "init": lambda: InitStart(),
    "where": _where,
    "attr": _hint,
    "reads": regions,
    "writes": regions,
    "assume": lambda test: Assume(condition(test)),
    "evaluate": lambda thing: thing if isinstance(thing, Assume | Barrier) else None,
    "func_attr": lambda attrs: Annotate(False, attrs_of(attrs)),
    "block_attr": lambda attrs: Annotate(True, attrs_of(attrs)),
    "sblock_attr": lambda attrs: Annotate(True, attrs_of(attrs)),
    "target": lambda config, host=None: _attr(config),
}
