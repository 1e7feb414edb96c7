"""Lowers some nodes of an FX graph to one prim func."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_arg

from looprules.tir.build import as_int
from looprules.tir.nodes import Body, Buffer, Expr, PrimFunc, Var
from looprules.tir.visit import blocks, buffers_read, buffers_written
from looprules.torch.lowering.builder import Builder, Index, Tensor, computed_in, in_buffer
from looprules.torch.lowering.dataflow import is_recomputed
from looprules.torch.lowering.sizes import Layout, Sizes, Unsupported
from looprules.torch.lowering.table import LOWERINGS, Kind, Site
from looprules.torch.lowering.views import base_of, span, view_of

# So many of its operators go into a function's name.
MAX_NAMED = 4


@dataclass(frozen=True)
class Operand:
    """A parameter, which is the memory of `node`'s value, laid out as `layout`, seen as a dense `buffer`."""

    node: Any
    layout: Layout
    buffer: Buffer


@dataclass(frozen=True)
class Lowered:
    """`func` takes the inputs, the values of the symbols, and the outputs. `origins` has each block's node."""

    func: PrimFunc
    inputs: tuple[Operand, ...]
    symbols: dict[Any, Var]
    outputs: tuple[Operand, ...]
    origins: dict[str, Any]
    device: Any


def kind_of(node: Any) -> Kind | None:
    """A result that is taken out of a tuple has the kind of the operator that made it."""
    if node.target is operator.getitem:
        return kind_of(node.args[0])
    lowering = LOWERINGS.get(str(node.target)) if node.op == "call_function" else None
    return lowering.kind if lowering else None


def why_not_lowered(node: Any, symbols: Collection[Any]) -> str | None:
    if kind_of(node) is None:
        return "it has no lowering"
    try:
        lowering = _Lowering(symbols)
        made = lowering.apply(node)
        # An element is built only when it is asked for.
        for tensor in made if isinstance(made, tuple) else [made]:
            tensor.at([Var("i")] * tensor.rank)
    except Unsupported as reason:
        return str(reason)
    except TypeError as error:
        return f"it has an argument that its lowering does not read ({error})"
    return None


def lower_region(nodes: Sequence[Any], results: Sequence[Any], symbols: Collection[Any]) -> Lowered:
    """`nodes` are in order, and `results` are those that others need."""
    lowering = _Lowering(symbols)
    for node in nodes:
        lowering.add(node, is_result=node in results)
    return lowering.finish(results)


def lower_function(inputs: Mapping[Any, str], nodes: Sequence[Any], results: Sequence[Any]) -> PrimFunc:
    """A whole graph of constant sizes, with a row-major parameter for each named input and each result."""
    lowering = _Lowering(())
    params = [lowering.declare(node, name) for node, name in inputs.items()]
    direct = [node for node in results if results.count(node) == 1 and node.meta["val"].is_contiguous()]
    for node in nodes:
        lowering.add(node, is_result=any(node is base_of(result) for result in results))
    written = [lowering.row_major(node, node in direct and node in nodes) for node in results]
    return lowering.function([*params, *written], lowering.live(written))


class _Lowering:
    def __init__(self, symbols: Collection[Any]) -> None:
        self._sizes = Sizes(symbols)
        self._builder = Builder(self._sizes)
        self._values: dict[Any, Any] = {}
        self._buffers: dict[Any, Buffer] = {}
        self._origins: dict[str, Any] = {}
        self._inputs: dict[tuple[Any, tuple[Expr, ...]], Operand] = {}

    def add(self, node: Any, *, is_result: bool) -> None:
        origin = node.args[0] if node.target is operator.getitem else node
        value = self.apply(node) if origin is node else self._values[origin][node.args[1]]
        if isinstance(value, Tensor):
            layout = self._layout(node.meta["val"])
            stored = layout.dtype if is_result or _must_round(node) else computed_in(layout.dtype)
            self._buffers[node] = buffer = self._builder.store(_name(origin), value, layout.order, stored)
            value = in_buffer(buffer, layout.order, layout.dtype)
        self._values[node] = value
        for nest in self._builder.body[len(self._origins) :]:
            self._origins[blocks(nest)[0].name] = origin

    def apply(self, node: Any) -> Any:
        traced = node.meta.get("val")
        results = [
            self._layout(tensor) for tensor in (traced if isinstance(traced, tuple | list) else [traced])
        ]
        if not all(result.is_dense and as_int(result.offset) == 0 for result in results):
            raise Unsupported("its result is not dense")
        if 0 in map(as_int, results[0].shape):
            raise Unsupported("its result is empty")
        lowering = LOWERINGS[str(node.target)]
        args, options = map_arg((node.args, node.kwargs), self._argument)
        return lowering.function(Site(node, results[0], self._builder), *args, **options)

    def declare(self, node: Any, name: str) -> Buffer:
        layout = self._layout(node.meta["val"])
        buffer = Buffer(name, layout.shape, layout.dtype)
        self._values[node] = in_buffer(buffer, tuple(range(len(layout.shape))))
        return buffer

    def row_major(self, node: Any, is_stored_so: bool) -> Buffer:
        if is_stored_so:
            return self._buffers[node]
        value = self._argument(node)
        assert isinstance(value, Tensor)
        return self._builder.store("result", value, tuple(range(value.rank)), value.dtype)

    def function(self, params: Sequence[Buffer | Var], body: Body) -> PrimFunc:
        temps = tuple(buffer for buffer in buffers_written(body) if buffer not in params)
        # What a profiler shows. The operators that cost most come first.
        origins = sorted(
            (self._origins[block.name] for block in blocks(body) if block.name in self._origins),
            key=lambda node: kind_of(node) == "elementwise",
        )
        name = "_".join(["looprules", *list(dict.fromkeys(map(_name, origins)))[:MAX_NAMED]])
        return PrimFunc(name, tuple(params), body, temps, tuple(self._sizes.assumptions))

    def live(self, results: Sequence[Buffer]) -> Body:
        """The nests that `results` need, and the checks of indices."""
        needed, kept = set(results), []
        for nest in reversed(self._builder.body):
            if not (written := buffers_written(nest)) or not needed.isdisjoint(written):
                needed.update(buffers_read(nest))
                kept.append(nest)
        return tuple(reversed(kept))

    def finish(self, results: Sequence[Any]) -> Lowered:
        outputs = tuple(
            Operand(node, self._layout(node.meta["val"]), self._buffers[node]) for node in results
        )
        written, symbols = [operand.buffer for operand in outputs], self._sizes.variables
        read = set(buffers_read(body := self.live(written)))
        inputs = tuple(operand for operand in self._inputs.values() if operand.buffer in read)
        func = self.function([*(operand.buffer for operand in inputs), *symbols.values(), *written], body)
        return Lowered(func, inputs, symbols, outputs, self._origins, results[0].meta["val"].device)

    def _argument(self, node: Any) -> Tensor | Expr:
        traced = node.meta.get("val")
        if isinstance(traced, torch.SymInt | int):
            return self._sizes.of(traced)
        layout, base = self._layout(traced), base_of(node)
        if 0 in map(as_int, layout.shape):
            return Tensor(layout.shape, layout.dtype, _no_element, layout.order)
        if is_recomputed(base) and base not in self._values:
            self._values[base] = self.apply(base)
        if node is base and base in self._values:
            tensor: Tensor = self._values[base]
            return tensor
        whole = self._layout(base.meta.get("val"))
        offset = self._sizes.simplify(layout.offset - whole.offset)
        if base in self._values:
            return view_of(self._values[base], offset, layout)
        # An input takes the shape of the view that reads it, which spares its subscripts their divisions.
        if layout.is_dense and as_int(offset) == 0:
            return in_buffer(self._input(base, whole, layout.physical_shape), layout.order)
        shape = (
            self._sizes.shape_under(layout, whole) if whole.is_dense else (self._sizes.simplify(span(whole)),)
        )
        return view_of(in_buffer(self._input(base, whole, shape), tuple(range(len(shape)))), offset, layout)

    def _input(self, base: Any, layout: Layout, shape: tuple[Expr, ...]) -> Buffer:
        buffer = Buffer(f"In{len(self._inputs)}", shape, layout.dtype)
        return self._inputs.setdefault((base, shape), Operand(base, layout, buffer)).buffer

    def _layout(self, tensor: Any) -> Layout:
        if not isinstance(tensor, torch.Tensor):
            raise Unsupported(f"it works on a {type(tensor).__name__}")
        if tensor.layout is not torch.strided or tensor.is_neg() or tensor.is_nested:
            raise Unsupported("a tensor is not plainly strided")
        return self._sizes.layout(tensor)


def _no_element(indices: Index) -> Expr:
    raise Unsupported("it reads an empty tensor")


def _is_tensor(node: Any) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _name(node: Any) -> str:
    return str(node.target).split(".")[1].strip("_")


def _must_round(node: Any) -> bool:
    """A 16-bit value between two elementwise operators stays in float32, as in Inductor. A cast always rounds."""

    def is_arithmetic(one: Any) -> bool:
        is_like = _is_tensor(one) and one.meta["val"].dtype is node.meta["val"].dtype
        return kind_of(one) == "elementwise" and is_like

    return not all(map(is_arithmetic, (node, *node.users)))
