"""Prints a lowered kernel as CUDA C++. It makes no choices that change what the kernel does."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from looprules.cuda_emit.kernel_ir import KernelIR
from looprules.cuda_emit.text.expressions import C_TYPES, Expressions
from looprules.cuda_emit.text.names import Names
from looprules.cuda_emit.threads.accesses import buffers_changed, buffers_loaded
from looprules.cuda_emit.threads.barriers import BARRIERS
from looprules.errors import EmitError
from looprules.tir.annotations import CLEAR_REGISTERS, MAX_UNROLL_STEP, UNROLL_FACTOR
from looprules.tir.build import as_int, product
from looprules.tir.nodes import (
    BLOCK_AXES,
    Alloc,
    Assert,
    Body,
    Buffer,
    Effect,
    Expr,
    If,
    Let,
    Load,
    Loop,
    Select,
    Stmt,
    Store,
    ThreadAxis,
    Var,
    While,
)
from looprules.tir.visit import (
    Node,
    applications,
    buffers_read,
    buffers_written,
    statements,
    subexprs,
    variables,
)

INDENT = "  "


def print_kernel(kernel: KernelIR, params: Sequence[Buffer | Var], shared: Mapping[Buffer, Expr]) -> str:
    """`shared` gives each shared buffer's offset in bytes."""
    return _Printer(kernel, shared).kernel(params)


def _beside_written(body: Body, written: set[Buffer]) -> set[Buffer]:
    """What one arm of a condition loads, where the other loads global memory that the kernel writes.

    NVCC 13.0 merges two such loads into one from a chosen address. If either pointer is `const __restrict__`, that
    load goes through the read-only cache, and may miss the kernel's own stores.
    """
    choices: list[tuple[Node, Node]] = [(s.then, s.otherwise) for s in statements(body) if isinstance(s, If)]
    choices += [(e.then, e.otherwise) for e in subexprs(body) if isinstance(e, Select)]
    return {
        buffer
        for arms in choices
        for own, other in (arms, arms[::-1])
        if any(read in written and read.scope == "global" for read in buffers_loaded(other))
        for buffer in buffers_loaded(own)
    }


class _Printer:
    def __init__(self, kernel: KernelIR, shared: Mapping[Buffer, Expr]) -> None:
        self._kernel, self._shared = kernel, shared
        self._names, self._lines, self._depth = Names(), list[str](), 1
        addresses = applications(kernel.body, ("read_from", "write_to"))
        self._in_vectors = {buffers_read(call)[0] for call in addresses}
        self._written = buffers_changed(kernel.body)
        self._beside_written = _beside_written(kernel.body, self._written)
        self._meets = any(isinstance(stmt, Effect) and stmt in BARRIERS for stmt in statements(kernel.body))
        local = {
            s.buffer for s in statements(kernel.body) if isinstance(s, Alloc) and s.buffer.scope != "shared"
        }
        scalars = {buffer for buffer in local if _length(buffer, kernel) == 1}
        packed = {
            buffer
            for buffer in (local & self._written) - set(buffers_written(kernel.body))
            if buffer.dtype.bytes < 4
        }
        clearing = (
            s for s in statements(kernel.body) if isinstance(s, Loop) and CLEAR_REGISTERS in s.annotations
        )
        self._cleared = {s.buffer for loop in clearing for s in loop.body if isinstance(s, Alloc)}
        self._exprs = Expressions(self._names, scalars, packed - scalars)

    def kernel(self, params: Sequence[Buffer | Var]) -> str:
        kernel = self._kernel
        bounds = [math.prod(map(kernel.threads, BLOCK_AXES)), *filter(None, [kernel.min_blocks])]
        head = f'extern "C" __global__ void __launch_bounds__({", ".join(map(str, bounds))})'
        if (cluster := kernel.threads("clusterRank")) > 1:
            head += f" __cluster_dims__({cluster}, 1, 1)"
        signature = f"{kernel.name}({', '.join(map(self._param, params))}) {{"
        used = set(variables(kernel.body))
        for name, axis in kernel.axes.items():
            if axis.var in used:
                self._define(axis.var, _builtin(name, cluster))
        for buffer, offset in self._shared.items():
            place = "lr_shared_memory()" + ("" if as_int(offset) == 0 else f" + {self._exprs.text(offset)}")
            pointer = f"{C_TYPES[buffer.dtype]}*"
            self._line(f"{pointer} const {self._names.declare(buffer, buffer.name)} = ({pointer})({place});")
        self._body(kernel.body)
        return "\n".join([head, signature, *self._lines, "}"])

    def _param(self, param: Buffer | Var) -> str:
        name, kind = self._names.declare(param, param.name), C_TYPES[param.dtype]
        if param in self._kernel.tensor_maps:
            return f"const __grid_constant__ lr_tensor_map {name}"
        if isinstance(param, Var):
            return f"{kind} {name}"
        if param not in self._written:
            return f"const {kind}* {'' if param in self._beside_written else '__restrict__ '}{name}"
        # `__restrict__` says that no other thread touches it, and would let accesses cross a barrier.
        return f"{kind}* {'' if self._meets else '__restrict__ '}{name}"

    def _line(self, text: str) -> None:
        self._lines.append(INDENT * self._depth + text)

    def _define(self, var: Var, value: str) -> None:
        self._line(f"const {C_TYPES[var.dtype]} {self._names.declare(var, var.name)} = {value};")

    def _body(self, body: Body) -> None:
        for stmt in body:
            self._stmt(stmt)

    def _nested(self, head: str, body: Body) -> None:
        self._line(f"{head} {{")
        self._depth += 1
        with self._names.scope():
            self._body(body)
        self._depth -= 1
        self._line("}")

    def _stmt(self, stmt: Stmt) -> None:
        text = self._exprs.text
        match stmt:
            case Store(buffer, indices, value):
                self._line(f"{text(Load(buffer, indices))} = {text(value)};")
            case Let(var, value):
                self._define(var, text(value))
            case Alloc(buffer):
                if buffer not in self._shared:
                    self._declare(buffer)
            case Loop():
                self._loop(stmt)
            case If():
                self._if(stmt, "if")
            case While(condition, body):
                self._nested(f"while ({text(condition)})", body)
            case Assert(condition):
                self._line(f"if (!({text(condition)})) __trap();")
            case Effect(call):
                self._line(f"{text(call)};")
            case _:
                raise EmitError(f"block `{stmt.name}` was not lowered")

    def _declare(self, buffer: Buffer) -> None:
        name, kind = self._names.declare(buffer, buffer.name), C_TYPES[buffer.dtype]
        length, start = _length(buffer, self._kernel), " = {}" if buffer in self._cleared else ""
        if buffer in self._exprs.scalars:
            self._line(f"{kind} {name}{start};")
        elif buffer in self._exprs.packed:
            self._line(f"lr_packed<{kind}, {length}> {name}{start};")
        else:
            self._line(
                f"{'alignas(16) ' if buffer in self._in_vectors else ''}{kind} {name}[{length}]{start};"
            )

    def _loop(self, loop: Loop) -> None:
        end = self._exprs.code(loop.extent).within(10)
        if any(isinstance(expr, Load) for expr in subexprs(loop.extent)):
            # The body may change what the extent reads, and a loop reads it once.
            self._define(stop := Var(f"{loop.var.name}_end", loop.extent.dtype), end)
            end = self._names[stop]
        limit, extent = loop.annotations.get(MAX_UNROLL_STEP), as_int(loop.extent)
        if isinstance(factor := loop.annotations.get(UNROLL_FACTOR), int):
            self._line(f"#pragma unroll {max(1, factor):d}")
        elif extent and (loop.kind == "unroll" or (isinstance(limit, int) and extent <= limit)):
            self._line("#pragma unroll")
        with self._names.scope():
            name = self._names.declare(loop.var, loop.var.name)
            self._nested(f"for ({C_TYPES[loop.var.dtype]} {name} = 0; {name} < {end}; ++{name})", loop.body)

    def _if(self, stmt: If, keyword: str) -> None:
        self._nested(f"{keyword} ({self._exprs.text(stmt.condition)})", stmt.then)
        if stmt.otherwise:
            self._lines.pop()
            match stmt.otherwise:
                case (If() as chained,):
                    self._if(chained, "} else if")
                case _:
                    self._nested("} else", stmt.otherwise)


def _builtin(axis: ThreadAxis, cluster: int) -> str:
    if axis == "clusterRank":
        return f"blockIdx.x % {cluster}"
    return f"blockIdx.x / {cluster}" if axis == "blockIdx.x" and cluster > 1 else axis


def _length(buffer: Buffer, kernel: KernelIR) -> int:
    length = kernel.facts.bounds(product(buffer.shape))[1]
    if length is None:
        raise EmitError(
            f"buffer `{buffer.name}` is private to a thread, but its size has no constant bound: "
            "allocate it at the top of the function, or assume a bound"
        )
    return max(length, 1)
