"""From a scheduled function to a `Program`."""

from __future__ import annotations

from looprules.analysis.arith.facts import Facts
from looprules.cuda_emit.kernel_ir import KernelIR
from looprules.cuda_emit.lower import lower
from looprules.cuda_emit.memory.shared_memory import lay_out_shared
from looprules.cuda_emit.program import Argument, Launch, Program, ScalarArg, Size, as_size
from looprules.cuda_emit.text.helpers import with_helpers
from looprules.cuda_emit.text.names import identifier
from looprules.cuda_emit.text.printer import print_kernel
from looprules.errors import EmitError
from looprules.target import VECTOR_BYTES, Target
from looprules.tir.annotations import MIN_BLOCKS
from looprules.tir.build import all_of, within_type
from looprules.tir.dtypes import DType
from looprules.tir.limits import MAX_LOCAL_SIZE
from looprules.tir.nodes import Alloc, Body, Buffer, Expr, Let, Loop, PrimFunc
from looprules.tir.printer import with_printed_names
from looprules.tir.signature import buffers, symbols
from looprules.tir.visit import (
    applications,
    buffers_read,
    buffers_written,
    loads,
    statements,
    substitute,
    substitute_body,
    variables,
)


def emit_program(scheduled: PrimFunc, target: Target) -> Program:
    # Names in the CUDA come from those in the IR, and must not change when that is stored as text.
    func = with_printed_names(scheduled)
    nests = _nests(func)
    _check_scopes(func, nests)
    scalars = {var: var for var in symbols(func)}
    narrow = [var for var in scalars if var.dtype is DType.INT32]
    facts = Facts.of(func).assuming(all_of(within_type(var, var.dtype) for var in narrow))
    arrays = {buffer: position for position, buffer in enumerate(buffers(func))}

    sources, launches = [], []
    alignment: dict[Buffer, int] = {}
    for i, nest in enumerate(nests):
        name = f"{identifier(func.name).rstrip('_')}_kernel" + (f"_{i}" if len(nests) > 1 else "")
        kernel = lower(KernelIR(name, nest, facts, target, min_blocks=_min_blocks(nest), scalars=scalars))
        source, launch = _finish(kernel, arrays)
        sources.append(source)
        launches.append(launch)
        for call in applications(kernel.body, ("read_from", "write_to")):
            alignment |= {b: min(b.align, VECTOR_BYTES) for b in buffers_read(call)[:1] if b in arrays}
        alignment |= dict.fromkeys((arg.buffer for arg in kernel.tensor_maps.values()), VECTOR_BYTES)
    passed = {arg for launch in launches for arg in launch.args if isinstance(arg, Buffer)}
    workspace = tuple(temp for temp in func.temps if temp in alignment or temp in passed)
    source = with_helpers("\n\n".join(sources))
    arch = target.arch + "a" * ("wgmma.mma_async" in source)
    return Program(scheduled, target, arch, source, tuple(launches), workspace, alignment)


def _nests(func: PrimFunc) -> list[Body]:
    """Each top-level statement is a launch, except that a declaration keeps what follows it in its own."""
    nests: list[Body] = []
    body = func.body
    while body:
        stmt, body = body[0], body[1:]
        if not isinstance(stmt, Let | Alloc):
            nests.append((stmt,))
        elif not any(isinstance(s, Loop) and s.thread for s in statements(body)):
            return [*nests, (stmt, *body)]
        elif (
            isinstance(stmt, Let)
            and stmt.value.summary.size <= MAX_LOCAL_SIZE
            and set(buffers_read(stmt.value)).isdisjoint(buffers_written(body))
        ):
            body = substitute_body(body, {stmt.var: stmt.value})  # Each launch works it out again.
        else:
            name = stmt.var.name if isinstance(stmt, Let) else stmt.buffer.name
            raise EmitError(f"`{name}` is declared outside the launches: move it inside the thread loops")
    return nests


def _check_scopes(func: PrimFunc, nests: list[Body]) -> None:
    private = {temp for temp in func.temps if temp.scope != "global"}
    seen: set[Buffer] = set()
    for nest in nests:
        used = [buffer for buffer in (*buffers_read(nest), *buffers_written(nest)) if buffer in private]
        for buffer in used:
            if buffer in seen:
                raise EmitError(
                    f"{buffer.scope} buffer `{buffer.name}` is used by two launches: make it global"
                )
        seen.update(used)
    for param in func.params:
        if isinstance(param, Buffer) and param.scope != "global":
            raise EmitError(f"parameter `{param.name}` is in {param.scope} memory; a kernel's are global")


def _min_blocks(nest: Body) -> int | None:
    hints = (stmt.annotations.get(MIN_BLOCKS) for stmt in statements(nest) if isinstance(stmt, Loop))
    return next((int(hint) for hint in hints if isinstance(hint, int)), None)


def _finish(kernel: KernelIR, arrays: dict[Buffer, int]) -> tuple[str, Launch]:
    offsets, shared_bytes = lay_out_shared(kernel)
    grid = (
        kernel.extent("blockIdx.x") * kernel.threads("clusterRank"),
        kernel.extent("blockIdx.y"),
        kernel.extent("blockIdx.z"),
    )
    narrowed = kernel.scalars
    offsets = {buffer: substitute(offset, narrowed) for buffer, offset in offsets.items()}

    used = {*buffers_read(kernel.body), *buffers_written(kernel.body), *variables(kernel.body)}
    used.update(var for offset in offsets.values() for var in variables(offset))
    passed = (b for b in used if isinstance(b, Buffer) and b in arrays and b.scope == "global")
    pointers = sorted(passed, key=arrays.__getitem__)
    numbers = [var for var in narrowed if narrowed[var] in used]
    args: list[Argument] = [*pointers, *(ScalarArg(var, narrowed[var].dtype) for var in numbers)]
    args += kernel.tensor_maps.values()
    source = print_kernel(
        kernel, [*pointers, *(narrowed[var] for var in numbers), *kernel.tensor_maps], offsets
    )

    def size(extent: Expr) -> Size:
        if loads(extent):
            raise EmitError(f"the launch of `{kernel.name}` depends on data: {extent}")
        return as_size(extent)

    block = (kernel.threads("threadIdx.x"), kernel.threads("threadIdx.y"), kernel.threads("threadIdx.z"))
    blocks = (size(grid[0]), size(grid[1]), size(grid[2]))
    return source, Launch(
        kernel.name, blocks, block, size(shared_bytes), tuple(args), kernel.threads("clusterRank")
    )
