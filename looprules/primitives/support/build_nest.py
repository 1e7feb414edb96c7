"""Building a new loop nest for a block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memory.regions import Span
from looprules.primitives.support.refusals import Obstacle
from looprules.primitives.support.sites import Site
from looprules.tir.build import all_of, as_int, conjuncts, index
from looprules.tir.nests import wrap
from looprules.tir.nodes import Block, BlockIter, Expr, IterKind, Loop, Stmt, Var
from looprules.tir.visit import loads, substitute, variables


def new_loop(name: str, extent: Expr) -> Loop:
    """A serial loop with no body yet. A constant extent is int32 if it fits, and the variable follows it."""
    constant = as_int(extent)
    extent = extent if constant is None else index(constant)
    return Loop(Var(name, extent.dtype), extent, ())


def new_iterator(position: int, kind: IterKind, extent: Expr, value: Expr) -> BlockIter:
    like = new_loop(f"v{position}", extent)
    return BlockIter(like.var, kind, like.extent, value)


def loops_below(site: Site[Stmt], outer: Site[Stmt]) -> list[Loop]:
    """The loops from `outer`, itself included, down to `site`."""
    return [parent for parent in site.parents[len(outer.parents) :] if isinstance(parent, Loop)]


def plain_nest(block: Block) -> Stmt:
    """`block` in a nest with one loop for each iterator."""
    loops = [new_loop(f"ax{n}", it.extent) for n, it in enumerate(block.iters)]
    iters = tuple(replace(it, value=loop.var) for it, loop in zip(block.iters, loops, strict=True))
    return wrap(loops, (replace(block, iters=iters),))[0]


def nest_over(block: Block, spans: Sequence[Span], facts: Facts, preserve_unit_loops: bool) -> Stmt:
    """`block` in a nest that takes each iterator through its span, as far as that lies in its domain."""
    loops: list[Loop] = []
    iters, bounds = [], []
    for it, span in zip(block.iters, spans, strict=True):
        value, inside = span.start, facts
        if preserve_unit_loops or as_int(span.extent) != 1:
            loops.append(new_loop(f"ax{len(loops)}", span.extent))
            value, inside = value + loops[-1].var, facts.inside(loops[-1])
        iters.append(replace(it, value=value))
        if as_int(span.start) != 0 or not facts.equal(span.extent, it.extent):
            bounds += [inside.simplify(bound) for bound in (value >= 0, value < it.extent)]
    return wrap(loops, (replace(block, iters=tuple(iters), predicate=all_of(bounds)),))[0]


def outer_variables(site: Site[Stmt]) -> list[Var]:
    """The variables of the loops and blocks around a statement."""
    found = [parent.var for parent in site.parents if isinstance(parent, Loop)]
    return found + [it.var for parent in site.parents if isinstance(parent, Block) for it in parent.iters]


def nest_beside(site: Site[Block], outer: Site[Stmt], block: Block) -> Stmt:
    """A nest for `block`, whose bindings are some of those at `site`, to stand beside `outer`.

    It has serial copies of the loops that those bindings use, and the part of the predicate that is about them.
    """
    below = loops_below(site, outer)
    used = {var for it in block.iters for var in variables(it.value)}
    for loop in reversed(below):
        if loop.var in used:
            used.update(variables(loop.extent))
    dropped = {loop.var for loop in below} - used
    copies: dict[Var, Expr] = {}
    loops: list[Loop] = []
    for loop in below:
        if loop.var in used:
            loops.append(new_loop(f"ax{len(loops)}", substitute(loop.extent, copies)))
            copies[loop.var] = loops[-1].var
    parts = [part for part in conjuncts(site.stmt.predicate) if dropped.isdisjoint(variables(part))]
    if len(parts) < len(conjuncts(site.stmt.predicate)):
        facts = site.facts.assuming(all_of(parts))
        bounds = (bound for it in block.iters for bound in (it.value >= 0, it.value < it.extent))
        parts += [bound for bound in bounds if not facts.prove(bound)]
    inside = (*(loop.extent for loop in loops), *parts, *(it.value for it in block.iters))
    if any(loads(expr) for expr in inside) or not all(
        isinstance(p, Loop) for p in site.parents[len(outer.parents) :]
    ):
        raise Obstacle("Which of its instances run depends on the data, so no other nest can mirror it.")
    if not dropped.isdisjoint(var for it in block.iters for var in variables(it.extent)):
        raise Obstacle("The extent of one of its iterators depends on a loop.")
    iters = tuple(
        BlockIter(i.var, i.kind, substitute(i.extent, copies), _renamed(i.value, copies)) for i in block.iters
    )
    return wrap(loops, (replace(block, iters=iters, predicate=_renamed(all_of(parts), copies)),))[0]


def _renamed(expr: Expr, copies: dict[Var, Expr]) -> Expr:
    """Like `substitute`, but a bare variable takes the type of its copy."""
    return copies.get(expr, expr) if isinstance(expr, Var) else substitute(expr, copies)
