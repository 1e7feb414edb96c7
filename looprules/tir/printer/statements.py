"""Statements, functions and modules as TVMScript."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Any, assert_never

from looprules.tir.attrs import Attrs, AttrValue
from looprules.tir.nodes import (
    DEFAULT_ALIGN,
    TRUE,
    Alloc,
    Assert,
    Block,
    BlockIter,
    Body,
    Buffer,
    Effect,
    Expr,
    If,
    IRModule,
    Let,
    Loop,
    PrimFunc,
    Stmt,
    Store,
    Var,
    While,
)
from looprules.tir.printer.expressions import ExprPrinter
from looprules.tir.printer.names import Names
from looprules.tir.signature import buffer_params, sizes, symbols
from looprules.tir.visit import replace_buffers, replace_variables, variables

INDENT = "    "
LINE_WIDTH = 110


def print_expr(expr: Expr) -> str:
    return ExprPrinter(Names()).alone(expr)


def print_stmt(stmt: Stmt | Body) -> str:
    printer = Printer()
    printer.body(stmt if isinstance(stmt, tuple) else (stmt,))
    return "\n".join(printer.lines)


def print_func(func: PrimFunc) -> str:
    printer = Printer()
    printer.function(func, Names().fresh(func.name))
    return "\n".join(printer.lines) + "\n"


class _Unprinted(ExprPrinter):
    """Expressions declare nothing, so names do not depend on their text."""

    def text(self, *args: Any, **options: Any) -> str:
        return ""

    alone = converted = access = text


def with_printed_names(func: PrimFunc) -> PrimFunc:
    """`func` with the names that its own variables and buffers would have after printing and parsing."""
    printer = Printer()
    printer.exprs = _Unprinted(printer.names)
    printer.function(func, func.name)
    outer = {*func.params, *symbols(func)}
    names = {owner: name for owner, name in printer.names.changed.items() if owner not in outer}
    moved = {old: replace(old, name=name) for old, name in names.items() if isinstance(old, Buffer)}
    new = {old: replace(old, name=name) for old, name in names.items() if isinstance(old, Var)}
    body = replace_variables(replace_buffers(func.body, moved), new)
    return replace(func, body=body, temps=tuple(moved.get(temp, temp) for temp in func.temps))


def print_module(module: IRModule) -> str:
    names, functions = Names(), []
    for name, func in module.items():
        printer = Printer(depth=1)
        printer.function(func, names.fresh(name))
        functions.append("\n".join(printer.lines))
    return "@I.ir_module\nclass Module:\n" + ("\n\n".join(functions) or f"{INDENT}pass") + "\n"


class Printer:
    def __init__(self, depth: int = 0) -> None:
        self.lines: list[str] = []
        self.depth = depth
        self.names = Names()
        self.exprs = ExprPrinter(self.names)
        self.loop_extents: dict[Var, Expr] = {}

    def line(self, text: str) -> None:
        self.lines.append(INDENT * self.depth + text)

    @contextmanager
    def indented(self) -> Iterator[None]:
        start = len(self.lines)
        self.depth += 1
        with self.names.scope():
            yield
        if len(self.lines) == start:
            self.line("pass")
        self.depth -= 1

    def function(self, func: PrimFunc, name: str) -> None:
        scalars = {param for param in func.params if isinstance(param, Var)}
        symbols = [size for size in sizes(func) if size not in scalars]
        for owner in (*func.params, *symbols, *func.temps):
            self.names.declare(owner)
        # Python evaluates annotations before the body declares the symbols, so such shapes go in the body.
        handles = {
            buffer: self.names.fresh(f"{self.names[buffer]}_handle")
            for buffer in buffer_params(func)
            if any(variables(extent) for extent in (*buffer.shape, *buffer.strides))
        }
        self.line("@T.prim_func")
        self._signature(name, [self._parameter(param, handles) for param in func.params])
        with self.indented():
            if func.attrs:
                self.line(f"T.func_attr({_attr(func.attrs)})")
            for symbol in symbols:
                self.line(f"{self.names[symbol]} = T.{symbol.dtype}()")
            for buffer, handle in handles.items():
                self.line(f"{self.names[buffer]} = T.match_buffer({handle}, {self._layout(buffer)})")
            for assumption in func.assumptions:
                self.line(f"T.assume({self.exprs.text(assumption)})")
            for temp in func.temps:
                self.line(f"{self.names[temp]} = T.alloc_buffer({self._layout(temp)})")
            self._top_level(func.body)

    def _signature(self, name: str, params: list[str]) -> None:
        header = f"def {name}({', '.join(params)}):"
        if len(INDENT * self.depth + header) <= LINE_WIDTH:
            self.line(header)
        else:
            for text in (f"def {name}(", *(f"{INDENT}{param}," for param in params), "):"):
                self.line(text)

    def _parameter(self, param: Buffer | Var, handles: dict[Buffer, str]) -> str:
        if isinstance(param, Var):
            return f"{self.names[param]}: T.{param.dtype}"
        if param in handles:
            return f"{handles[param]}: T.handle"
        return f"{self.names[param]}: T.Buffer({self._layout(param)})"

    def _layout(self, buffer: Buffer) -> str:
        shape, strides = (
            ", ".join(map(self.exprs.alone, row)) + "," * (len(row) == 1)
            for row in (buffer.shape, buffer.strides)
        )
        scope = f', scope="{buffer.scope}"' * (buffer.scope != "global")
        align = f", align={buffer.align}" * (buffer.align != DEFAULT_ALIGN)
        return f'({shape}), "{buffer.dtype}"{scope}{align}' + f", strides=({strides})" * bool(strides)

    def _top_level(self, body: Body) -> None:
        for stmt in body:
            if isinstance(stmt, Alloc):
                # Here T.alloc_buffer would make one of the function's temporaries.
                self._allocate("decl_buffer", stmt.buffer)
            elif isinstance(stmt, Block) and stmt.name == "root":
                self.line('with T.block("root"):')  # which the parser takes off again
                with self.indented():
                    self._block(stmt)
            else:
                self.stmt(stmt)

    def body(self, body: Body) -> None:
        for stmt in body:
            self.stmt(stmt)

    def _suite(self, header: str, body: Body) -> None:
        self.line(f"{header}:")
        with self.indented():
            self.body(body)

    def stmt(self, stmt: Stmt) -> None:
        exprs = self.exprs
        match stmt:
            case Store():
                self.line(f"{exprs.access(stmt.buffer, stmt.indices)} = {exprs.converted(stmt.value)}")
            case Let():
                value = exprs.converted(stmt.value)
                self.line(f"{self.names.declare(stmt.var)}: T.{stmt.var.dtype} = {value}")
            case Alloc():
                self._allocate("alloc_buffer", stmt.buffer)
            case Loop():
                self._loop(stmt)
            case If():
                self._if(stmt)
            case While():
                self._suite(f"while {exprs.text(stmt.condition)}", stmt.body)
            case Assert():
                self.line(
                    f"assert {exprs.text(stmt.condition)}" + f", {_string(stmt.message)}" * bool(stmt.message)
                )
            case Effect():
                self.line(exprs.text(stmt.call))
            case Block():
                self._block(stmt)
            case _:
                assert_never(stmt)

    def _allocate(self, construct: str, buffer: Buffer) -> None:
        layout = self._layout(buffer)
        self.line(f"{self.names.declare(buffer)} = T.{construct}({layout})")

    def _if(self, stmt: If, keyword: str = "if") -> None:
        self._suite(f"{keyword} {self.exprs.text(stmt.condition)}", stmt.then)
        match stmt.otherwise:
            case (If() as chained,):
                self._if(chained, "elif")
            case (_, *_):
                self._suite("else", stmt.otherwise)

    def _loop(self, loop: Loop) -> None:
        nest = _grid(loop)
        args = [self.exprs.alone(level.extent) for level in nest]
        if loop.thread is not None:
            args.append(f'thread="{loop.thread}"')
        if loop.annotations:
            args.append(f"annotations={_attr(loop.annotations)}")
        if loop.var.dtype is not loop.extent.dtype:
            args.append(f'dtype="{loop.var.dtype}"')
        callee = "T.grid" if len(nest) > 1 else "range" if _is_plain(loop) else f"T.{loop.kind}"
        self.loop_extents |= {level.var: level.extent for level in nest}
        with self.names.scope():
            targets = ", ".join(self.names.declare(level.var) for level in nest)
            self._suite(f"for {targets} in {callee}({', '.join(args)})", nest[-1].body)

    def _block(self, block: Block) -> None:
        self.line(f"with T.block({_string(block.name)}):")
        with self.indented():
            for follows_loops, run in groupby(block.iters, self._follows_loop):
                self._iterators(list(run), follows_loops)
            if block.predicate != TRUE:
                self.line(f"T.where({self.exprs.text(block.predicate)})")
            if block.annotations:
                self.line(f"T.block_attr({_attr(block.annotations)})")
            if block.init:
                self._suite("with T.init()", block.init)
            self.body(block.body)

    def _follows_loop(self, it: BlockIter) -> bool:
        """Whether T.axis.remap gives exactly this iterator."""
        if not isinstance(it.value, Var) or it.kind == "opaque":
            return False
        return self.loop_extents.get(it.value) == it.extent and it.var.dtype is it.value.dtype

    def _iterators(self, iters: Sequence[BlockIter], follows_loops: bool) -> None:
        if follows_loops and len(iters) > 1:
            kinds = "".join(it.kind[0].upper() for it in iters)
            loops = ", ".join(self.exprs.text(it.value) for it in iters)
            targets = ", ".join(self.names.declare(it.var) for it in iters)
            self.line(f'{targets} = T.axis.remap("{kinds}", [{loops}])')
            return
        for it in iters:
            args = f"{self.exprs.alone(it.extent)}, {self.exprs.alone(it.value)}"
            dtype = f', dtype="{it.var.dtype}"' * (it.var.dtype is not it.extent.dtype)
            self.line(f"{self.names.declare(it.var)} = T.axis.{it.kind}({args}{dtype})")


def _is_plain(loop: Loop) -> bool:
    return loop.kind == "serial" and not loop.annotations and loop.var.dtype is loop.extent.dtype


def _grid(loop: Loop) -> list[Loop]:
    """`loop`, and the loops directly inside it that can share its T.grid."""
    nest = [loop]
    while _is_plain(loop) and len(nest[-1].body) == 1:
        inner = nest[-1].body[0]
        if not isinstance(inner, Loop) or not _is_plain(inner):
            break
        if {outer.var for outer in nest} & set(variables(inner.extent)):
            break
        nest.append(inner)
    return nest


def _string(text: str) -> str:
    return '"' + "".join('\\"' if c == '"' else repr(c)[1:-1] for c in text) + '"'


def _attr(value: AttrValue) -> str:
    match value:
        case str():
            return _string(value)
        case Attrs():
            return "{" + ", ".join(f"{_string(key)}: {_attr(item)}" for key, item in value.items()) + "}"
        case tuple():
            return f"[{', '.join(map(_attr, value))}]"
        case float() if not math.isfinite(value):
            return f'T.float64("{value}")'
    return repr(value)
