"""cp.async: the instruction, and the waits for it outside a software pipeline.

A loop tensorized as "cp.async" is one such copy. "async_copy" asks for one wherever a vector moves whole from
global to shared memory. Either way the waits follow from what the code touches, so no value depends on them.
"""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.index_maps.merge_dimensions import dimensions
from looprules.analysis.patterns.intrinsics.match_intrinsic import ASYNC_COPY
from looprules.cuda_emit.kernel_ir import KernelIR, effect, read_from, write_to
from looprules.cuda_emit.memory.liveness import is_written_once
from looprules.cuda_emit.threads.accesses import touches
from looprules.tir.annotations import ASYNC_VECTORS, STAGES, TENSORIZE
from looprules.tir.nests import ranges_of
from looprules.tir.nodes import TRUE, Body, Buffer, Effect, Expr, Load, Loop, Stmt
from looprules.tir.visit import bodies, buffers_read, buffers_written, map_bodies, statements

COPY_ASYNC = "lr_copy_async"


def copy_async(to: Load, origin: Load, size: int, valid: Expr = TRUE) -> Effect:
    """Starts a copy of `size` bytes, or of as many zeros unless `valid`."""
    if valid == TRUE:
        return effect(f"{COPY_ASYNC}<{size}>", write_to(to), read_from(origin))
    return effect(f"{COPY_ASYNC}_or_zero<{size}>", write_to(to), read_from(origin), valid)


def await_copies(kernel: KernelIR) -> KernelIR:
    """Lets copies run on together until a barrier, or until code that could tell."""
    if not any(map(_is_copy, statements(kernel.body))):
        return kernel
    body = tuple(_mark(stmt, None if kernel.target.has_async_copy else False) for stmt in kernel.body)
    copies = _copies(body)
    targets = set(buffers_written(copies))
    fragile = {
        *buffers_read(copies),
        *(b for b in targets - kernel.written_once if not _is_one_run(b, kernel)),
    }

    def only_copies(code: Body) -> bool:
        """Whether `code` starts copies, and does the same however long any takes."""
        if not _copies(code) or any(isinstance(stmt, Effect) for stmt in statements(code)):
            return False
        return targets.isdisjoint(buffers_read(code)) and fragile.isdisjoint(buffers_written(code))

    def wait(code: Body) -> Body:
        result: Body = ()
        for n, stmt in enumerate(code):
            if only_copies((stmt,)) and only_copies(code[n + 1 : n + 2]):
                result += (stmt,)
            elif only_copies((stmt,)) or _is_copy(stmt):
                result += (stmt, effect("lr_commit_copies"), effect("lr_wait_copies<0>"))
            else:
                result += (map_bodies(stmt, wait) if _copies((stmt,)) else stmt,)
        return result

    return replace(kernel, body=wait(body))


def _is_one_run(buffer: Buffer, kernel: KernelIR) -> bool:
    """Whether no element is stored twice, with `[f // n, f % n]` read as `[f]`, as when short rows are staged.

    It is not among `written_once`: the vectorizer would then test each vector twice, which short rows feel.
    """
    stores = [x for x in touches(kernel.body, kernel.facts) if x.writes and x.element.buffer is buffer]
    if len(stores) != 1:
        return False
    joined = dimensions(stores[0].element, kernel.facts.with_loops(ranges_of(stores[0].loops)))
    flat = Load(replace(buffer, shape=tuple(d.extent for d in joined)), tuple(d.index for d in joined))
    return is_written_once([replace(stores[0], element=flat)], kernel.facts)


def _mark(stmt: Stmt, asked: bool | None) -> Stmt:
    """Moves the annotation to the vectorized loops that it covers. `asked` is None until a loop decides."""
    if isinstance(stmt, Loop):
        if STAGES in stmt.annotations:
            asked = False  # A pipeline counts its groups of copies.
        elif asked is None and stmt.annotations.get(ASYNC_VECTORS):
            asked = True
        if asked and stmt.kind == "vectorized" and any(b.scope == "shared" for b in buffers_written(stmt)):
            stmt = replace(stmt, annotations=stmt.annotations.set(ASYNC_VECTORS, 1))
        else:
            stmt = replace(stmt, annotations=stmt.annotations.without(ASYNC_VECTORS))
    return map_bodies(stmt, lambda body: tuple(_mark(inner, asked) for inner in body))


def _is_copy(stmt: Stmt) -> bool:
    return isinstance(stmt, Loop) and (
        ASYNC_VECTORS in stmt.annotations or stmt.annotations.get(TENSORIZE) == ASYNC_COPY
    )


def _copies(body: Body) -> Body:
    """The loops that copy asynchronously, outside pipelines."""
    found: Body = ()
    for stmt in body:
        if _is_copy(stmt):
            found += (stmt,)
        elif not (isinstance(stmt, Loop) and STAGES in stmt.annotations):
            found += tuple(copy for inner in bodies(stmt) for copy in _copies(inner))
    return found
