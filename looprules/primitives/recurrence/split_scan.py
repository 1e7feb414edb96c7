"""split_scan: reduce-then-scan, which lets all the blocks of a grid share one long row."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.patterns.assignments import assign_together
from looprules.primitives.recurrence.scan_stage import scan_at
from looprules.primitives.support.def_use import new_temp
from looprules.primitives.support.names import fresh_nest, new_block_name
from looprules.primitives.support.refusals import Obstacle, refusing, require_positive
from looprules.primitives.support.sites import find_block
from looprules.tir.build import ceildiv, fold, index
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Block, BlockIter, Body, If, Let, Load, PrimFunc, Store, Var
from looprules.tir.visit import map_accesses, substitute_body


def split_scan(func: PrimFunc, block: str, chunk: int) -> tuple[PrimFunc, list[str]]:
    """Cuts the rows of a scan into pieces of `chunk` steps, and returns the two blocks that it puts first.

    One sums up each piece, and the other scans those summaries. The block itself then runs every piece on its
    own, from the state that this gave; if it has no outputs, it goes. Legal for a scan with one reduce iterator
    and an associative merge.
    """
    site = find_block(func, block)
    old, top = site.stmt, site.ancestor(0)
    with refusing("split the scan of", site):
        scan, steps = scan_at(site), [it for it in old.iters if it.kind == "reduce"]
        require_positive(chunk=chunk)
        if (merge := scan.merge) is None:
            raise Obstacle("Its update has no known associative merge.")
        if len(steps) > 1:
            raise Obstacle("It has several reduce iterators. Make them one with transform_block_layout.")
        if not all(top.facts.prove(it.extent >= 0) for it in old.iters if it.kind != "reduce"):
            raise Obstacle("The number of its rows may be negative, so its pieces would have no shape.")

    (step,), facts = steps, top.facts
    count = facts.simplify(fold("max", ceildiv(step.extent, chunk), 0))
    piece = BlockIter(Var("vpiece", step.var.dtype), "spatial", count, index(0))
    inner = BlockIter(Var(step.var.name, step.var.dtype), "reduce", index(chunk), index(0))
    position = piece.var * chunk + inner.var

    def iters(*ours: BlockIter) -> tuple[BlockIter, ...]:
        return tuple(new for it in old.iters for new in (ours if it is step else (it,)))

    def for_each_piece(name: str, dtype: DType) -> Load:
        nonlocal func
        func, element = new_temp(func, name, iters(piece), dtype)
        return element

    def in_piece(body: Body) -> Body:
        body = substitute_body(body, {step.var: position})
        return body if facts.divides(chunk, step.extent) else (If(position < step.extent, body),)

    names = merge.names([target.buffer.name for target in scan.targets])
    summary = [for_each_piece(f"{n}_piece", v.dtype) for n, v in zip(names, merge.identity, strict=True)]
    lets = [Let(Var(name, value.dtype), value) for name, value in zip(names, scan.values, strict=True)]
    update = assign_together(summary, merge.combine(summary, [let.var for let in lets]))
    sum_up = Block(
        new_block_name(func, f"{block}_pieces"),
        iters(piece, inner),
        in_piece((*lets, *update)),
        assign_together(summary, merge.identity),
    )

    given = scan.targets if scan.outputs else ()
    starts = [for_each_piece(f"{target.buffer.name}_start", target.dtype) for target in given]
    carry = Block(
        new_block_name(func, f"{block}_carry"),
        iters(replace(piece, kind="reduce")),
        (*assign_together(starts, given), *assign_together(scan.targets, merge.apply(scan.targets, summary))),
        substitute_body(old.init, {step.var: index(0)}),
    )

    made = [sum_up, carry]
    if scan.outputs:
        state = {target.buffer: for_each_piece(f"{target.buffer.name}_now", target.dtype) for target in given}
        init = tuple(Store(e.buffer, e.indices, v) for e, v in zip(state.values(), starts, strict=True))
        body = in_piece(map_accesses(old.body, lambda element: state.get(element.buffer, element)))
        made.append(replace(old, iters=iters(piece, inner), init=init, body=body))
    return replace(top, func=func).replace(*map(fresh_nest, made)), [sum_up.name, carry.name]
